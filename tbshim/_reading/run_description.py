"""Merges the specs of a run's streams into its labels and config, and warns of restarts."""

import shlex
from typing import Any, NamedTuple

from tbshim._base.records import Media
from tbshim._base.reporter import join_limited
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading.plain_files import PlainFiles
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.jobs import Job, differing_settings
from tbshim._settings.config import LABELS, START_POINT_SETTINGS

_MAX_CHANGES_NAMED = 10


class RunConfig(NamedTuple):
    """A run's config."""

    values: dict[str, Any]
    overwriting: dict[str, Any]  # those of the values that replace W&B's


class StartPoint(NamedTuple):
    """A rewind or a fork that a writer has asked for."""

    name: str  # the run's record lists it once the rewind or fork is done
    settings: dict[str, str]  # `resume_from` or `fork_from`
    kept_streams: list[str]  # that writer's stream and the later ones

    @property
    def last_step(self) -> int | None:
        """The last `_step` that a rewind keeps; None for a fork."""
        moment = self.settings.get("resume_from")  # wandb has checked its form
        return int(float(moment.rpartition("=")[2])) if moment else None


def latest_settings(streams: RunStreams) -> StreamSettings:
    """Return the settings of the last stream, preferring those of this uploader's trainer."""
    candidates = [stream for stream in streams.all() if stream.own] or streams.all()
    return candidates[-1].spec.settings if candidates else StreamSettings()


def is_own_job_trainer(streams: RunStreams) -> bool:
    """Return whether the job that this uploader works for is the run's trainer."""
    return any(stream.own for stream in streams.trainer_streams())


def description_version(streams: RunStreams) -> int:
    """Return a number that changes whenever any stream's spec does."""
    return sum(stream.spec.version + 1 for stream in streams.all())


def merged_labels(streams: RunStreams) -> dict[str, Any]:
    """Return the run's name, group, tags, notes and job type. The trainer's latest value wins.

    A rebuild's flags, which include the old run's labels, win over the streams that it rebuilt.
    A sync's flags win over all streams, but a live job's uploader ignores them.
    """
    before_rebuild: dict[str, Any] = {}
    later: dict[str, Any] = {}
    for stream in streams.trainer_streams():
        labels = before_rebuild if streams.is_rebuilt(stream) else later
        labels.update(stream.spec.settings.select(LABELS))
    flags = streams.record.overrides.labels()
    if streams.record.streams.rebuilt_to:
        return before_rebuild | flags | later
    return later if streams.own() else later | flags


def changed_labels(streams: RunStreams, sent: dict[str, Any]) -> dict[str, Any]:
    """Return the labels that differ from those that were sent.

    If an evaluator came first and named the run, the run gets the trainer's default name.
    """
    labels = merged_labels(streams)
    if "name" in sent and "name" not in labels:
        defaults = [stream.spec.settings.default_name for stream in streams.trainer_streams()]
        if any(defaults) and any(s.spec.settings.name == sent["name"] for s in streams.all()):
            labels["name"] = next(filter(None, defaults))
    return {name: value for name, value in labels.items() if sent.get(name) != value}


def merged_config(streams: RunStreams, is_joined: bool = False) -> RunConfig:
    """Return the run's config. Jobs other than the trainer only add names that it lacks.

    In a run that the script has started (`is_joined`), only live hparams replace W&B's values.
    """
    merged: dict[str, Any] = {}
    overwriting: set[str] = set()
    slurm_starts = []
    trainers = streams.trainer_streams()
    for stream in streams.all():
        excludes = streams.tag_mapping(stream, backfill=0).excludes
        spec = stream.spec.copy()
        if isinstance(stream, PlainFiles):
            earlier = {k: v for k, v in stream.config_sent_before.items() if not excludes(k)}
            merged = earlier | merged
        arguments = {k: v for k, v in spec.arguments.items() if not excludes(k)}
        values = arguments | spec.config | spec.hparams
        if stream not in trainers:
            merged = values | merged
            continue
        merged.update(values)
        if not is_joined:
            overwriting.update(values)
        elif stream.own:
            overwriting.update(spec.hparams)
        if spec.settings.slurm and spec.settings.slurm not in slurm_starts:
            slurm_starts.append(spec.settings.slurm)
    if slurm_starts:
        merged["slurm_starts"] = slurm_starts
        overwriting.add("slurm_starts")
    return RunConfig(merged, {name: merged[name] for name in merged if name in overwriting})


def script_config(streams: RunStreams) -> dict[str, Any]:
    """Return the config values that this uploader's trainer has given to wandb itself."""
    specs = [stream.spec for stream in streams.all() if stream.own]
    return {name: value for spec in specs for name, value in spec.programs_config.items()}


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
    return Media("trials", (trials,), size=0) if len(trials) > 1 else None


def new_start_point(streams: RunStreams) -> StartPoint | None:
    """Return the last rewind or fork that has not been done yet."""
    journals = streams.journals()
    first_streams: dict[str, str] = {}  # by start point: the first stream to ask for it
    for name, stream in journals.items():
        settings = stream.spec.settings
        if moment := settings.resume_from or settings.fork_from:
            # All the writers of a process ask for the same one.
            first_streams.setdefault(f"{settings.process} {moment}", name)
    for start_point, name in reversed(first_streams.items()):
        if start_point not in streams.record.streams.start_points_used:
            requested = journals[name].spec.settings.select(START_POINT_SETTINGS)
            names = list(journals)
            return StartPoint(start_point, requested, names[names.index(name) :])
    return None


def warn_about_restart(streams: RunStreams) -> None:
    """Warn if the trainer is a live restart that changes settings, or goes back in steps."""
    journals = streams.journals()
    jobs = streams.jobs()
    main = jobs.main_series or ""
    attempts = [job for job in jobs.trainers() if main in job.series]
    if len(attempts) < 2:
        return
    previous, last = attempts[-2:]
    live = [journals[s.key] for s in last.streams if s.key in journals]
    live = [s for s in live if (not s.own.stream.is_private if s.own else s.has_writer)]
    if not live:
        return
    if changes := join_limited(_changes(previous, last), _MAX_CHANGES_NAMED):
        message = f"this restart continues run {streams.record.wandb_id}, and changes {changes}"
        streams.reporter.warn_once(("changes", last.streams[0].key), message)
    # After a rewind, W&B itself drops the old branch.
    if jobs.main_restarts() or live[0].spec.settings.select(START_POINT_SETTINGS):
        return
    first_step = min(s.series[main].first for s in last.streams if main in s.series)
    activities = [s.activity for s in previous.streams if s.main_series in (None, main)]
    reached = [activity.last_step for activity in activities if not activity.is_open]
    if any(step is not None and first_step < step for step in reached):
        command = shlex.join(["tbshim", "rebuild", str(streams.folder)])
        streams.reporter.warn_once(
            "gone back",
            f"training has gone back to step {first_step}, so W&B will show both branches. That is"
            " harmless after an ordinary restart. For a run with only the new branch, stop the job"
            f" and run: {command}",
        )


def _changes(old: Job, new: Job) -> list[str]:
    """Return a phrase for the name, and for each config value, that a restart has changed."""
    before, after = old.streams[0], new.streams[0]
    changes = []
    if after.settings.name not in (None, old.name) and old.name:
        changes.append(f"its name from {old.name!r} to {after.settings.name!r}")
    if before.read_config and after.read_config:
        was, now = before.read_config(), after.read_config()
        names = [name for name in differing_settings(after, old) if name in was and name in now]
        changes += [f"{name} from {was[name]!r:.40} to {now[name]!r:.40}" for name in names]
    return changes
