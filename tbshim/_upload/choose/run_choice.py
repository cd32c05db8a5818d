"""Gives streams their runs, by the rule in `_runs`, and records that in the registry."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._folder import state
from tbshim._folder.journal.finding import journal_of, journals_in
from tbshim._folder.journal.series import is_loss
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.verdict import CALLED_INIT, Decision, Urgency, Verdict, judge
from tbshim._upload.read import stream_facts
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.state import finished, live_folders, migration, run_lease
from tbshim._upload.state.registry import Registry, has_stream
from tbshim._upload.state.run_ids import derived_id, id_for_journal
from tbshim._upload.state.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord, assigned_streams

# After this long, a job that has series of its own need not wait for the main series.
_OVERDUE_SECONDS = 60

# By journal: when this process first saw that its live writer had logged a scalar.
_first_scalar_seen: dict[Path, float] = {}


class Asked(NamedTuple):
    """What the program's `wandb.init` says, which the journal does not have yet."""

    settings: dict[str, Any]
    config: dict[str, Any]


class RunChoice(NamedTuple):
    """The run that a stream was given, and why, in words for the debug log."""

    run: RunRecord | None  # None while that is undecided
    reason: str
    nearest: RunRecord | None = None  # the run against which it was judged
    verdict: Verdict | None = None


class LiveWriter(NamedTuple):
    """What only a writer that chooses its own run has to say."""

    keeps_apart: bool  # it cannot share a run that another process is using
    held_id: str | None = None  # of the run that this process is uploading to


@dataclass
class UnassignedStreams:
    """The streams of a folder that `assign_new_streams` could not give one of its runs."""

    live: list[str] = field(default_factory=list)  # they choose themselves, or are still in doubt
    is_in_doubt: bool = False
    # Streams of a run that another folder keeps, as a second writer's in the program's run.
    of_other_folders: list[JournalStream] = field(default_factory=list)
    folder_of_run: dict[str, Path] = field(default_factory=dict)  # those folders, by run id


class RunChooser:
    """Changes `runs`, the folder's records, as it gives streams their runs."""

    def __init__(
        self,
        folder: LogFolder,
        registry: Registry,
        runs: list[RunRecord],
        opened: Mapping[str, JournalStream] = {},
    ) -> None:
        self._opened = opened  # the journals that need not be read from their start again
        self._folder = folder
        self._registry = registry
        self._runs = runs
        self._jobs: dict[str, RunJobs] = {}  # by run id, once they have been needed

    def assign(
        self,
        name: str,
        stream: JournalStream,
        urgency: Urgency,
        writer: LiveWriter | None = None,
        asked: Asked | None = None,
    ) -> RunChoice:
        """Give a stream its run, which may be a new one, unless that cannot be decided yet."""
        runs = self._runs
        settings = stream.spec.settings.updated(asked.settings if asked else {})
        facts = _with_asked(stream_facts.facts_of_journal(name, stream), asked)
        busy = [run for run in runs if run_lease.is_busy(self._registry, run.id)]
        avoided = [
            run for run in busy if writer and writer.keeps_apart and run.id != writer.held_id
        ]
        fed_so_far = next((run for run in runs if name in run.streams.undecided), None)
        if fed_so_far:  # it is judged as if it had never been there
            fed_so_far.streams.remove(name)
            self._jobs.pop(fed_so_far.id, None)
        named_id = _named_id(runs, settings, writer)
        choice = self._choose(facts, settings, named_id, avoided, urgency)
        decision = choice.verdict.decision if choice.verdict else Decision.CONTINUES
        if (chosen := choice.run or fed_so_far) is None:
            return choice
        run = chosen
        written_in = settings.folder or self._folder.location()
        if not (named_id or settings.resume):
            run = fork_if_copy(self._registry, runs, run, name, written_in)
        if "/" not in name and not self._registry.original_of(run):
            run.written_in = written_in
        if run not in busy:  # a restart is not to find a run that was made only to keep apart
            run.key = _free_key(settings, avoided)
        run.address.project = run.address.project or settings.project
        run.address.entity = run.address.entity or settings.entity
        if named_id and named_id != run.id and _may_share_id(settings):
            run.address.part_of = named_id
        if decision in (Decision.ADDS_POINTS, Decision.UNDECIDED):
            run.streams.add([name])
            run.streams.undecided = [*run.streams.undecided, name]
            self._jobs.pop(run.id, None)
        else:
            self._add(run, facts)
        return choice._replace(run=run)

    def jobs_of(self, run: RunRecord) -> RunJobs:
        if run.id not in self._jobs:
            self._jobs[run.id] = read_jobs(
                self._folder, self._registry.folder.path, run, self._opened
            )
        return self._jobs[run.id]

    def _add(self, run: RunRecord, facts: StreamFacts) -> None:
        for other in self._runs:
            other.streams.remove(facts.key)
            if facts.launch and other.streams.launch == facts.launch and other is not run:
                other.streams.launch = None
        if run.id in self._jobs:
            self._jobs[run.id].add(facts)
        if facts.launch:
            ranks = run.streams.ranks if _is_of_launch(facts, run) else []
            run.streams.launch, run.streams.ranks = facts.launch, [*ranks, facts.rank]
        run.streams.add([facts.key])
        self._runs[:] = [*(other for other in self._runs if other.id != run.id), run]

    def _choose(
        self,
        facts: StreamFacts,
        settings: StreamSettings,
        named_id: str | None,
        avoided: list[RunRecord],
        urgency: Urgency,
    ) -> RunChoice:
        runs = self._runs
        own_id = id_for_journal(facts.key, settings)
        for run in reversed(runs):
            is_free = not (named_id or run.streams.active or run in avoided)
            is_free &= run.key != OTHER_PROJECT_KEY and _is_in_project(run, settings)
            if is_free and own_id in (run.id, *run.copied_from):
                return RunChoice(run, "that run, whose list of streams is lost, started with it")
        if named_id:
            run_id = first_free(named_id, [run.id for run in avoided])
            named = [run for run in runs if run.id == run_id and _is_in_project(run, settings)]
            return RunChoice(next(iter(named), RunRecord(run_id)), f"it names the id {named_id}")
        new_id = settings.run_id or own_id
        while any(new_id == run.id for run in runs):  # the stream is leaving the run that it began
            new_id = derived_id(new_id, "again")
        key = _free_key(settings, avoided)
        candidates = [run for run in runs if run.key == key and _is_in_project(run, settings)]
        candidates = [run for run in candidates if run.streams.active]
        for run in candidates:
            if _is_of_launch(facts, run):
                return RunChoice(run, "another rank of its job has that run")
        if settings.resume == "never" or settings.fork_from:
            return RunChoice(RunRecord(new_id), "it asks for a new run")
        if not candidates:
            return RunChoice(RunRecord(new_id), "the folder has no run for it yet")
        jobs = [self.jobs_of(run) for run in candidates]
        verdict = judge(facts, jobs, urgency, resumes=bool(settings.resume))
        nearest = candidates[verdict.run]
        reason = f"{verdict.decision}, and it differs in {verdict.differences}"
        if verdict.decision is Decision.UNDECIDED:
            return RunChoice(None, reason, nearest, verdict)
        run = RunRecord(new_id) if verdict.decision.makes_new_run else nearest
        return RunChoice(run, reason, nearest, verdict)


def read_jobs(
    folder: LogFolder, state_folder: Path, run: RunRecord, opened: Mapping[str, JournalStream] = {}
) -> RunJobs:
    """Return a run's jobs, for a process that does not upload to it."""
    listed = run.streams.active
    indexes = finished.load(finished.path_of(state_folder, run.id), folder.path, listed)
    journals = {}
    files = []
    for name in listed:
        if "tfevents" in name and "/" not in name:
            settings = run.without_journal.tag_settings()
            files.append(stream_facts.facts_of_file(name, folder.path / name, settings))
        elif name in opened:
            journals[name] = opened[name]
        elif name in indexes or journal_of(folder.path, name).exists():
            stream = JournalStream(folder, name, state_folder=state_folder, index=indexes.get(name))
            if not stream.index.is_over:
                stream.look()
            journals[name] = stream
    return stream_facts.jobs_of(run.streams, journals, files)


def urgency_of(stream: JournalStream, now: float) -> Urgency:
    """Return how long the decision on a stream may wait. `now` is by a clock that is never set."""
    if not stream.has_writer or stream.spec.end:
        _first_scalar_seen.pop(stream.path, None)
        return Urgency.HAS_ENDED
    since = _first_scalar_seen.setdefault(stream.path, now) if stream.spec.series else now
    return Urgency.CAN_WAIT if now < since + _OVERDUE_SECONDS else Urgency.OVERDUE


def fork_if_copy(
    registry: Registry, runs: list[RunRecord], run: RunRecord, stream: str, written_in: str
) -> RunRecord:
    """Return the run that is to get a stream: this one, unless the folder has gone its own way.

    A copy of a folder shares the original's run, until it has a stream that the original lacks.
    Then a new run, with all the streams so far, takes that run's place in `runs`.
    """
    original = registry.original_of(run)
    if original is None or run.written_in == written_in or has_stream(original, stream):
        return run
    fork = run.forked(derived_id(run.id, stream), written_in)
    runs[:] = [fork if other is run else other for other in runs]
    return fork


def assign_new_streams(
    folder: LogFolder,
    registry: Registry,
    runs: list[RunRecord],
    live_modes: Collection[str | None] = ("disabled",),
    but: Collection[str] = (),
) -> UnassignedStreams:
    """Give each stream that has no run the one that its writer would have had. Return the rest.

    A live stream is left to its writer, unless that writer's mode is among `live_modes`. If
    they include None, the caller only looks, and no verdict waits. A writer's claim passes
    its own streams as `but`.
    """
    undecided = {name for run in runs for name in run.streams.undecided}
    assigned = {*assigned_streams(runs)} - undecided | {*but}
    names = [name for name in journals_in(folder.path) if name not in assigned]
    streams = [JournalStream(folder, name) for name in names]
    rest = UnassignedStreams()
    chooser = RunChooser(folder, registry, runs)
    for stream in streams:
        stream.look()
        run_id = stream.spec.settings.run_id
        if run_id and (home := _other_folder_with_run(folder, runs, stream)):
            rest.folder_of_run[run_id] = home
    for stream in in_order_of_judgement(streams):
        spec = stream.spec
        if stream.is_live and spec.settings.mode not in live_modes:
            rest.live.append(stream.name)
        elif spec.settings.run_id in rest.folder_of_run:
            rest.of_other_folders.append(stream)
        elif stream.index.has_points or spec.arguments or spec.hparams or spec.settings.has_run:
            urgency = urgency_of(stream, folder.machine.uptime())
            urgency = Urgency.HAS_ENDED if None in live_modes else urgency
            run = chooser.assign(stream.name, stream, urgency).run
            rest.is_in_doubt |= run is None or stream.name in run.streams.undecided
            if run is None:
                rest.live.append(stream.name)
    return rest


def in_order_of_judgement(streams: Iterable[JournalStream]) -> list[JournalStream]:
    """Return streams oldest first. But none comes before the first of its job that has a loss."""
    by_age = sorted(streams, key=lambda stream: stream.order)
    stream_of = {stream_facts.facts_of_journal(stream.name, stream): stream for stream in by_age}
    keys = {}
    for job in RunJobs(stream_of).jobs:
        with_loss = (facts for facts in job.streams if any(map(is_loss, facts.series)))
        leader = stream_of[next(with_loss, job.streams[0])]
        for stream in map(stream_of.__getitem__, job.streams):
            keys[stream] = max(stream.order, leader.order), stream is not leader
    return sorted(keys, key=keys.__getitem__)


def first_free(name: str, taken: Collection[str | None]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not taken."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def note_home(folder: LogFolder, stream: str, home: Path) -> None:
    """Record which folder keeps the run of a stream. Raises OSError."""
    path_to_home = os.fsencode(os.path.relpath(home, folder.path))
    state.write({formats.home_path(folder.path, stream): path_to_home}, folder.machine)


def noted_home(folder: Path, stream: str) -> str | None:
    """Return the path to the folder that `note_home` has named, if that is another."""
    with contextlib.suppress(OSError):
        if (path := state.read(formats.home_path(folder, stream))) and path != b".":
            return os.fsdecode(path)
    return None


def _with_asked(facts: StreamFacts, asked: Asked | None) -> StreamFacts:
    if asked is None or facts.read_settings is None:
        return facts
    settings = {**facts.read_settings(), **asked.config}
    name = asked.settings.get("name") or facts.name
    before_steps = None if facts.series else CALLED_INIT
    return dataclasses.replace(
        facts, name=name, read_settings=lambda: settings, asked_before_any_step=before_steps
    )


def _is_of_launch(facts: StreamFacts, run: RunRecord) -> bool:
    """The verdict on a launch is in the record, so that its other ranks read no journals."""
    is_latest = facts.launch is not None and facts.launch == run.streams.launch
    return is_latest and facts.rank not in run.streams.ranks


def _is_in_project(run: RunRecord, settings: StreamSettings) -> bool:
    return run.address.is_in(settings.project, settings.entity)


def _may_share_id(settings: StreamSettings) -> bool:
    """Return whether wandb itself lets this process write to a run that another is writing to."""
    return settings.is_in_programs_run or settings.mode == "shared"


def _other_folder_with_run(
    folder: LogFolder, runs: list[RunRecord], stream: JournalStream
) -> Path | None:
    settings = stream.spec.settings
    is_kept_here = any(run.id == settings.run_id and run.streams.active for run in runs)
    path_to_home = "." if is_kept_here else settings.home or "."
    path_to_home = noted_home(folder.path, stream.name) or path_to_home
    home = Path(os.path.normpath(folder.path / path_to_home))
    if home != folder.path and journals_in(home):
        return home
    if _named_id(runs, settings, None) != settings.run_id or stream.is_live:
        return None
    return home_of_live_run(folder, settings)


def home_of_live_run(folder: LogFolder, settings: StreamSettings) -> Path | None:
    """Return another folder that keeps the run which the settings name, if that is unfinished."""
    home = live_folders.other_folder_with(settings.run_id or "", folder)
    if home is None or settings.mode == "shared":
        return None
    with contextlib.suppress(Exception):  # another folder's trouble is not this one's
        is_copy = any(run.id == settings.run_id for run in Registry(folder).read())
        if is_copy and not live_folders.is_uploaded_from(home, settings.run_id or ""):
            return None
        for run in Registry(LogFolder(home, folder.machine)).read():
            is_in_project = run.address.is_in(settings.project, settings.entity)
            if run.id == settings.run_id and is_in_project:
                return home
    return None


def _free_key(settings: StreamSettings, taken: list[RunRecord]) -> str:
    keys = {run.key for run in taken} | {OTHER_PROJECT_KEY}
    return first_free(settings.slot or MAIN_KEY, keys)


def _named_id(
    runs: list[RunRecord], settings: StreamSettings, writer: LiveWriter | None
) -> str | None:
    named_id = settings.run_id
    if writer and settings.is_in_programs_run:  # the program has that very run open
        return named_id
    is_of_no_run = settings.mode == "disabled" and migration.has_made_up_id(settings)
    if is_of_no_run and named_id not in [run.id for run in runs]:
        return None
    rebuilt = [run for run in runs if run.streams.rebuilt_to and named_id in run.copied_from]
    return rebuilt[-1].id if rebuilt else named_id
