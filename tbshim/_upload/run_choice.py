"""Assigns streams to runs in the registry, waiting while another process has the folder."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads import Flag
from tbshim._folder import formats, leases, state_file
from tbshim._folder.event_files import writer_of_file
from tbshim._folder.journal_file import journal_of, journals_in
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import LogFolder, NoAccess, StoreError
from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import is_loss
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream
from tbshim._runs import migration, run_lease
from tbshim._runs.jobs import (
    CALLED_INIT,
    Decision,
    DecisionKind,
    RunJobs,
    StreamFacts,
    Urgency,
    decide_run,
)
from tbshim._runs.protocols import UploadStopped
from tbshim._runs.registry import Registry, has_stream
from tbshim._runs.run_record import (
    MAIN_KEY,
    OTHER_PROJECT_KEY,
    RunRecord,
    assigned_streams,
    derived_id,
    id_for_journal,
)

# Waits for a folder: for a process that is finishing with it, a store, or the disk.

# The job before usually finishes sooner: on a file system, this is 15 s.
_POLLS_BEFORE_A_LINE = 60

_Result = TypeVar("_Result")


class FolderBusy(Exception):
    """Another process is finishing one of the folder's runs, or may have just died."""


@contextlib.contextmanager
def editing_unless_busy(folder: LogFolder, registry: Registry) -> Iterator[list[RunRecord]]:
    """As `registry.editing`, but raise FolderBusy while some leader is worth waiting for."""
    # Most of the reading is done without the lock, which many ranks may be waiting for.
    states = leases.states_in(folder)
    if registry.folder is not folder:
        states |= leases.states_in(registry.folder)
    _raise_if_busy(states.values())
    with registry.editing() as runs:
        _raise_if_busy(run_lease.run_lease_state(registry, run.id) for run in runs)
        leases.clear_abandoned(registry.folder, states)
        yield runs


def retry_while_busy(
    attempt: Callable[[], _Result], folder: LogFolder, stop: Flag, reporter: Reporter
) -> _Result:
    """Return the result of `attempt`, once it does not raise FolderBusy.

    Raises UploadStopped if `stop` is set first.
    """
    polls = itertools.count()
    while True:
        with contextlib.suppress(FolderBusy):
            return attempt()
        if next(polls) == _POLLS_BEFORE_A_LINE:
            reporter.warn(f"waiting for another process to finish with {folder}")
        if folder.machine.wait(stop, folder.poll_seconds):
            raise UploadStopped(f"another process was still using {folder}")
        with contextlib.suppress(StoreError):
            folder.download()


def upload_orphaned_files(folder: LogFolder) -> None:
    """Upload the files that dead writers have left in the mirror of an object store."""
    paths = folder.not_uploaded()
    journals = [path for path in paths if path.match(formats.JOURNALS)]
    live = [path for path in journals if journal_stream.is_leased(path)]
    dead_writers = set(map(_writer_of_journal, journals)) - set(map(_writer_of_journal, live))
    event_files = [path for path in paths if writer_of_file(path.name) in dead_writers]
    folder.upload([*(path for path in journals if path not in live), *event_files])


def refresh_folder(folder: LogFolder, reporter: Reporter) -> None:
    """Download an object store's folder. Raises FolderBusy while the store does not answer."""
    try:
        folder.download()
        upload_orphaned_files(folder)
    except NoAccess:
        pass  # waiting would not help, and the appender says so
    except StoreError as error:
        reporter.failure("uploads wait until the object store answers", error)
        raise FolderBusy from error


def call_with_timeout(
    folder: LogFolder,
    work: Callable[[], _Result],
    undo: Callable[[_Result], object],
    seconds: float,
) -> _Result:
    """Run work on a folder in the background. Raises what it raises, or TimeoutError.

    If it returns after all, its result is passed to `undo`.
    """
    outcomes: list[_Result | Exception] = []  # the first to be added counts

    def run() -> None:
        result = work()
        outcomes.append(result)
        if outcomes[0] is not result:
            undo(result)

    def on_error(what: str, error: Exception) -> None:
        outcomes.append(error)
        if outcomes[0] is not error:  # nobody is waiting for it any more
            report_background_error(what, error)

    done = folder.machine.queue("the lease", on_error).put(run)
    done.wait(seconds)
    outcomes.append(TimeoutError(f"{folder} was not free within {seconds:g} s"))
    outcome = outcomes[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _raise_if_busy(states: Iterable[LeaseState]) -> None:
    if any(state.will_end_soon for state in states):
        raise FolderBusy


def _writer_of_journal(path: Path) -> str:
    return formats.writer_of_stream(path.stem.removeprefix("tbshim-"))


# Gives streams their runs, by the rule in `_runs`, and records that in the registry.

# After this long, a job that has series of its own need not wait for the main series.
_OVERDUE_SECONDS = 60

# By journal: when this process first saw that its live writer had logged a scalar.
_first_scalar_seen: dict[Path, float] = {}


class InitArguments(NamedTuple):
    """What the script's `wandb.init` says, which the journal does not have yet."""

    settings: dict[str, Any]
    config: dict[str, Any]


class RunChoice(NamedTuple):
    """The run that a stream was given, and why, in words for the debug log."""

    run: RunRecord | None  # None while that is undecided
    reason: str
    nearest: RunRecord | None = None  # the run against which it was judged
    decision: Decision | None = None


class LiveWriter(NamedTuple):
    """What only a writer that chooses its own run has to say."""

    needs_separate_run: bool  # it cannot share a run that another process is using
    led_run_id: str | None = None  # of the run that this process is uploading to


@dataclass
class UnassignedStreams:
    """The streams of a folder that `assign_new_streams` could not give one of its runs."""

    live: list[str] = field(default_factory=list)  # they choose themselves, or are still in doubt
    has_undecided: bool = False
    # Streams of a run that another folder keeps, as a second writer's in the script's run.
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
        init_arguments: InitArguments | None = None,
    ) -> RunChoice:
        """Give a stream its run, which may be a new one, unless that cannot be decided yet."""
        runs = self._runs
        settings = stream.spec.settings.updated(init_arguments.settings if init_arguments else {})
        facts = _with_init_arguments(journal_stream.facts_of_journal(name, stream), init_arguments)
        busy = [run for run in runs if run_lease.is_busy(self._registry, run.id)]
        avoided = [
            run
            for run in busy
            if writer and writer.needs_separate_run and run.id != writer.led_run_id
        ]
        fed_so_far = next((run for run in runs if name in run.streams.undecided), None)
        if fed_so_far:  # it is judged as if it had never been there
            fed_so_far.streams.remove(name)
            self._jobs.pop(fed_so_far.id, None)
        named_id = _named_id(runs, settings, writer)
        choice = self._choose(facts, settings, named_id, avoided, urgency)
        kind = choice.decision.kind if choice.decision else DecisionKind.CONTINUES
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
        run.project = run.project or settings.project
        run.entity = run.entity or settings.entity
        if named_id and named_id != run.id and _may_share_id(settings):
            run.part_of = named_id
        if kind in (DecisionKind.ADDS_POINTS, DecisionKind.UNDECIDED):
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
            run_id = first_unused_name(named_id, [run.id for run in avoided])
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
        decision = decide_run(facts, jobs, urgency, resumes=bool(settings.resume))
        nearest = candidates[decision.run]
        reason = f"{decision.kind}, and it differs in {decision.differences}"
        if decision.kind is DecisionKind.UNDECIDED:
            return RunChoice(None, reason, nearest, decision)
        run = RunRecord(new_id) if decision.kind.makes_new_run else nearest
        return RunChoice(run, reason, nearest, decision)


def read_jobs(
    folder: LogFolder, state_folder: Path, run: RunRecord, opened: Mapping[str, JournalStream] = {}
) -> RunJobs:
    """Return a run's jobs, for a process that does not upload to it."""
    listed = run.streams.active
    indexes = journal_stream.load_finished_indexes(
        journal_stream.finished_indexes_path(state_folder, run.id), folder.path, listed
    )
    journals = {}
    files = []
    for name in listed:
        if "tfevents" in name and "/" not in name:
            settings = run.plain_file_settings()
            files.append(journal_stream.facts_of_file(name, folder.path / name, settings))
        elif name in opened:
            journals[name] = opened[name]
        elif name in indexes or journal_of(folder.path, name).exists():
            stream = JournalStream(folder, name, state_folder=state_folder, index=indexes.get(name))
            if not stream.index.is_over:
                stream.poll()
            journals[name] = stream
    return journal_stream.jobs_of(run.streams, journals, files)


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
        stream.poll()
        run_id = stream.spec.settings.run_id
        if run_id and (home := _other_folder_with_run(folder, runs, stream)):
            rest.folder_of_run[run_id] = home
    for stream in in_decision_order(streams):
        spec = stream.spec
        if stream.is_live and spec.settings.mode not in live_modes:
            rest.live.append(stream.name)
        elif spec.settings.run_id in rest.folder_of_run:
            rest.of_other_folders.append(stream)
        elif stream.index.has_points or spec.arguments or spec.hparams or spec.settings.has_run:
            urgency = urgency_of(stream, folder.machine.uptime())
            urgency = Urgency.HAS_ENDED if None in live_modes else urgency
            run = chooser.assign(stream.name, stream, urgency).run
            rest.has_undecided |= run is None or stream.name in run.streams.undecided
            if run is None:
                rest.live.append(stream.name)
    return rest


def in_decision_order(streams: Iterable[JournalStream]) -> list[JournalStream]:
    """Return streams oldest first. But none comes before the first of its job that has a loss."""
    by_age = sorted(streams, key=lambda stream: stream.order)
    stream_of = {journal_stream.facts_of_journal(stream.name, stream): stream for stream in by_age}
    keys = {}
    for job in RunJobs(stream_of).jobs:
        with_loss = (facts for facts in job.streams if any(map(is_loss, facts.series)))
        leader = stream_of[next(with_loss, job.streams[0])]
        for stream in map(stream_of.__getitem__, job.streams):
            keys[stream] = max(stream.order, leader.order), stream is not leader
    return sorted(keys, key=keys.__getitem__)


def first_unused_name(name: str, taken: Collection[str | None]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not taken."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def save_home(folder: LogFolder, stream: str, home: Path) -> None:
    """Record which folder keeps the run of a stream. Raises OSError."""
    path_to_home = os.fsencode(os.path.relpath(home, folder.path))
    state_file.write({formats.home_path(folder.path, stream): path_to_home}, folder.machine)


def load_home(folder: Path, stream: str) -> str | None:
    """Return the path to the folder that `save_home` has named, if that is another."""
    with contextlib.suppress(OSError):
        if (path := state_file.read(formats.home_path(folder, stream))) and path != b".":
            return os.fsdecode(path)
    return None


def _with_init_arguments(facts: StreamFacts, init_arguments: InitArguments | None) -> StreamFacts:
    if init_arguments is None or facts.read_settings is None:
        return facts
    settings = {**facts.read_settings(), **init_arguments.config}
    name = init_arguments.settings.get("name") or facts.name
    before_steps = None if facts.series else CALLED_INIT
    return dataclasses.replace(
        facts, name=name, read_settings=lambda: settings, asked_before_any_step=before_steps
    )


def _is_of_launch(facts: StreamFacts, run: RunRecord) -> bool:
    """The verdict on a launch is in the record, so that its other ranks read no journals."""
    is_latest = facts.launch is not None and facts.launch == run.streams.launch
    return is_latest and facts.rank not in run.streams.ranks


def _is_in_project(run: RunRecord, settings: StreamSettings) -> bool:
    return run.is_in(settings.project, settings.entity)


def _may_share_id(settings: StreamSettings) -> bool:
    """Return whether wandb itself lets this process write to a run that another is writing to."""
    return settings.is_in_script_run or settings.mode == "shared"


def _other_folder_with_run(
    folder: LogFolder, runs: list[RunRecord], stream: JournalStream
) -> Path | None:
    settings = stream.spec.settings
    is_kept_here = any(run.id == settings.run_id and run.streams.active for run in runs)
    path_to_home = "." if is_kept_here else settings.home or "."
    path_to_home = load_home(folder.path, stream.name) or path_to_home
    home = Path(os.path.normpath(folder.path / path_to_home))
    if home != folder.path and journals_in(home):
        return home
    if _named_id(runs, settings, None) != settings.run_id or stream.is_live:
        return None
    return home_of_live_run(folder, settings)


def home_of_live_run(folder: LogFolder, settings: StreamSettings) -> Path | None:
    """Return another folder that keeps the run which the settings name, if that is unfinished."""
    home = run_lease.other_folder_of_run(settings.run_id or "", folder)
    if home is None or settings.mode == "shared":
        return None
    with contextlib.suppress(Exception):  # another folder's trouble is not this one's
        is_copy = any(run.id == settings.run_id for run in Registry(folder).read())
        if is_copy and not run_lease.is_uploaded_from(home, settings.run_id or ""):
            return None
        for run in Registry(LogFolder(home, folder.machine)).read():
            is_in_project = run.is_in(settings.project, settings.entity)
            if run.id == settings.run_id and is_in_project:
                return home
    return None


def _free_key(settings: StreamSettings, taken: list[RunRecord]) -> str:
    keys = {run.key for run in taken} | {OTHER_PROJECT_KEY}
    return first_unused_name(settings.slot or MAIN_KEY, keys)


def _named_id(
    runs: list[RunRecord], settings: StreamSettings, writer: LiveWriter | None
) -> str | None:
    named_id = settings.run_id
    if writer and settings.is_in_script_run:  # the script has that very run open
        return named_id
    is_of_no_run = settings.mode == "disabled" and migration.has_made_up_id(settings)
    if is_of_no_run and named_id not in [run.id for run in runs]:
        return None
    rebuilt = [run for run in runs if run.streams.rebuilt_to and named_id in run.copied_from]
    return rebuilt[-1].id if rebuilt else named_id
