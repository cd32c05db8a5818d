"""A run's labels and config according to its streams, and what a restart has changed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.records import Media
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading.plain_files import PlainFiles
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.jobs import differing_settings
from tbshim._settings.config import LABELS, START_POINT_SETTINGS

# What the specs of a run's streams say of the run together: its labels, config and so on.


@dataclass
class RunConfig:
    """A run's config."""

    values: dict[str, Any] = field(default_factory=dict)
    overwriting: set[str] = field(default_factory=set)  # the names that replace what the run has


@dataclass(frozen=True)
class StartPoint:
    """A rewind or a fork that a writer has asked for."""

    name: str  # under which the run's record remembers that it was made
    settings: dict[str, str]  # `resume_from` or `fork_from`
    kept_streams: list[str]  # that writer's stream and the later ones

    @property
    def last_step(self) -> int | None:
        """The last `_step` that a rewind leaves; None for a fork. wandb has checked its form."""
        moment = self.settings.get("resume_from")
        return int(float(moment.rpartition("=")[2])) if moment else None


def latest_settings(streams: RunStreams) -> StreamSettings:
    """Return the settings of the last stream; of this process's, if it has any."""
    all_streams = streams.all()
    own_streams = [stream for stream in all_streams if stream.own]
    if candidates := own_streams or all_streams:
        return candidates[-1].spec.settings
    return StreamSettings()


def merged_labels(streams: RunStreams) -> dict[str, Any]:
    """Return the run's name, group, tags, notes and job type: of each, the trainer's last."""
    of_trainer = streams.trainer_streams()
    trainers = [stream for stream in streams.all() if stream in of_trainer]
    sources = [s.spec.settings.given(LABELS) for s in trainers if streams.is_rebuilt(s)]
    if streams.record.streams.rebuilt_to:
        sources.append(streams.record.overrides.labels())
    sources += [s.spec.settings.given(LABELS) for s in trainers if not streams.is_rebuilt(s)]
    if not (streams.own() or streams.record.streams.rebuilt_to):
        sources.append(streams.record.overrides.labels())
    return {name: value for source in sources for name, value in source.items()}


def changed_labels(streams: RunStreams, sent: dict[str, Any]) -> dict[str, Any]:
    """Return the labels that differ from those that were sent.

    An evaluator that came first may have named the run. It then gets its default name back.
    """
    current = merged_labels(streams)
    if "name" in sent and "name" not in current:
        of_trainer = streams.trainer_streams()
        names = [s.spec.settings.default_name for s in streams.all() if s in of_trainer]
        is_of_others = any(s.spec.settings.name == sent["name"] for s in streams.all())
        if is_of_others and any(names):
            current["name"] = next(filter(None, names))
    return {name: value for name, value in current.items() if sent.get(name) != value}


def has_trainer_stream(streams: RunStreams) -> bool:
    """Return whether one of this uploader's own streams is the trainer's."""
    return any(stream.own for stream in streams.trainer_streams())


def new_start_point(streams: RunStreams) -> StartPoint | None:
    """Return the last rewind or fork that has not been made yet."""
    journals = streams.journals()
    first_to_ask: dict[str, str] = {}  # by its name: a stream
    for name, stream in journals.items():
        settings = stream.spec.settings
        if moment := settings.resume_from or settings.fork_from:
            # All the writers of a process ask for the same one.
            first_to_ask.setdefault(f"{settings.process} {moment}", name)
    for start_point, name in reversed(first_to_ask.items()):
        if start_point not in streams.record.streams.start_points_used:
            asked = journals[name].spec.settings.given(START_POINT_SETTINGS)
            names = list(journals)
            return StartPoint(start_point, asked, names[names.index(name) :])
    return None


def merged_config(streams: RunStreams, is_joined: bool = False) -> RunConfig:
    """Return the config. In a run of the script's, only live hparams replace its own values.

    Any job but the trainer only adds names that the config does not have.
    """
    merged = RunConfig()
    of_trainer = streams.trainer_streams()
    for stream in streams.all():
        excludes = streams.tag_mapping(stream, backfill=0).excludes
        spec = stream.spec.copy()
        if isinstance(stream, PlainFiles):
            earlier = {k: v for k, v in stream.config_sent_before.items() if not excludes(k)}
            merged.values = earlier | merged.values
        arguments = {k: v for k, v in spec.arguments.items() if not excludes(k)}
        values = arguments | spec.config | spec.hparams
        if stream not in of_trainer:
            merged.values = values | merged.values
            continue
        merged.values.update(values)
        if not is_joined:
            merged.overwriting.update(values)
        elif stream.own:
            merged.overwriting.update(spec.hparams)
    if starts := slurm_starts(streams):
        merged.values["slurm_starts"] = starts
        merged.overwriting.add("slurm_starts")
    return merged


def script_config(streams: RunStreams) -> dict[str, Any]:
    """Return the config values that this uploader's trainer has given to wandb itself."""
    own = [stream.spec for stream in streams.all() if stream.own]
    return {name: value for spec in own for name, value in spec.programs_config.items()}


def slurm_starts(streams: RunStreams) -> list[dict[str, Any]]:
    """Return each Slurm attempt of the trainer, oldest first."""
    starts = []
    of_trainer = streams.trainer_streams()
    for stream in filter(of_trainer.__contains__, streams.all()):
        start = stream.spec.settings.slurm
        if start and start not in starts:
            starts.append(start)
    return starts


def metric_definitions(streams: RunStreams) -> dict[str, Any]:
    """Return the arguments of the script's `define_metric` calls, by name."""
    definitions: dict[str, Any] = {}
    for stream in streams.all():
        renamed = streams.tag_mapping(stream, backfill=0).key_of
        for name, arguments in stream.spec.define.copy().items():
            axis = arguments.get("step_metric")
            definitions[renamed(name) or name] = arguments | {"step_metric": axis and renamed(axis)}
    return definitions


def trials_table(streams: RunStreams) -> Media | None:
    """Return a table of the calls of `add_hparams`, if there are several."""
    trials: dict[str, dict[str, Any]] = {}
    for stream in streams.all():
        trials |= stream.spec.trials.copy()
    if len(trials) < 2:
        return None
    return Media("trials", (trials,), size=0)


def description_version(streams: RunStreams) -> int:
    """Return a number that changes whenever the description may have."""
    return sum(stream.spec.version + 1 for stream in streams.all())


# Finds what a live restart of the trainer has changed, of which its user is to hear.


class Restart(NamedTuple):
    """How the trainer's last attempt differs from the one before it."""

    key: str  # of its first stream
    went_back_to: int | None  # the step, if it has taken the main series back
    changes: list[str]  # to the run's name and settings, in words


def live_restart(streams: RunStreams) -> Restart | None:
    """Return None unless the trainer's last attempt is live, has curves, and is not its first."""
    journals = streams.journals()
    jobs = streams.jobs()
    main = jobs.main_series or ""
    attempts = [job for job in jobs.trainers() if main in job.series]
    if len(attempts) < 2:
        return None
    before, last = attempts[-2:]
    live = [journals[s.key] for s in last.streams if s.key in journals]
    live = [s for s in live if (not s.own.stream.is_private if s.own else s.has_writer)]
    if not live:
        return None
    first_step = min(s.series[main].first for s in last.streams if main in s.series)
    reached = [
        s.activity.last_step
        for s in before.streams
        if s.main_series in (None, main) and not s.activity.is_open
    ]
    has_gone_back = any(step is not None and first_step < step for step in reached)
    # After a rewind, W&B itself drops the old branch.
    if jobs.main_restarts() or live[0].spec.settings.given(START_POINT_SETTINGS):
        has_gone_back = False
    new, old = last.streams[0], before.streams[0]
    changes = []
    if new.name not in (None, before.name) and before.name:
        changes.append(f"its name from {before.name!r} to {new.name!r}")
    if new.read_settings and old.read_settings:
        was, now = old.read_settings(), new.read_settings()
        names = [
            name for name in differing_settings(new, before) if name in was.keys() & now.keys()
        ]
        changes += [f"{name} from {was[name]!r:.40} to {now[name]!r:.40}" for name in names]
    return Restart(new.key, first_step if has_gone_back else None, changes)
