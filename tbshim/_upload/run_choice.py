"""Assigns streams to runs in the registry, waiting while another process is using the folder.

Ids that the user gives are handled here. The other rules of docs/runs.md are in `_runs/jobs.py`.
"""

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
from tbshim._folder.log_folder import LogFolder, NoAccess, StoreError
from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import is_loss
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream, facts_of_file, facts_of_journal
from tbshim._runs import jobs, migration, run_lease, run_record
from tbshim._runs.jobs import Decision, DecisionKind, RunJobs, StreamFacts, Urgency
from tbshim._runs.protocols import UploadStopped
from tbshim._runs.registry import Registry, has_stream
from tbshim._runs.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord, derived_id

# 15 s on a file system. The previous job usually finishes sooner.
_POLLS_BEFORE_WARNING = 60
# After this long, a job with series that the trainer lacks stops waiting for the main series.
_OVERDUE_SECONDS = 60

_Result = TypeVar("_Result")

# By journal: when this process first saw that its live writer had logged a scalar.
_first_scalar_seen: dict[Path, float] = {}


class InitArguments(NamedTuple):
    """The arguments of the script's `wandb.init`, which the journal does not have yet."""

    settings: dict[str, Any]
    config: dict[str, Any]


class RunChoice(NamedTuple):
    """The run that a stream was given."""

    run: RunRecord | None  # None while that is undecided
    reason: str  # for the debug log
    nearest: RunRecord | None = None  # the run that the stream was compared with
    decision: Decision | None = None


@dataclass
class UnassignedStreams:
    """The streams to which `assign_new_streams` could not give one of the folder's runs."""

    live: list[str] = field(default_factory=list)  # left to their writers, or undecided
    has_undecided: bool = False
    # Streams whose run is in another folder's registry, as for a second writer in the script's run.
    of_other_folders: list[JournalStream] = field(default_factory=list)
    folder_of_run: dict[str, Path] = field(default_factory=dict)  # those folders, by run id


@dataclass
class RunChooser:
    """Assigns streams to runs by changing `runs`, the records of the folder's registry."""

    folder: LogFolder
    registry: Registry
    runs: list[RunRecord]
    # The next two are for a live writer that chooses its own run.
    opened: Mapping[str, JournalStream] = field(default_factory=dict)  # its journals, by name
    avoided: list[RunRecord] = field(default_factory=list)  # runs that it cannot share
    _jobs: dict[str, RunJobs] = field(default_factory=dict, init=False)  # a cache, by run id

    def assign(
        self, name: str, stream: JournalStream, urgency: Urgency, init: InitArguments | None = None
    ) -> RunChoice:
        """Give a stream its run, which may be a new one, unless that cannot be decided yet."""
        runs = self.runs
        facts = facts_of_journal(name, stream)
        if init:
            facts = _with_init_arguments(facts, init)
        settings = stream.spec.settings.updated(init.settings if init else {})
        busy = [run for run in runs if run_lease.is_busy(self.registry, run.id)]
        provisional = next((run for run in runs if name in run.streams.undecided), None)
        if provisional:  # decide as if the stream had never been in that run
            provisional.streams.remove(name)
            self._jobs.pop(provisional.id, None)
        is_open_in_script = name in self.opened and settings.is_in_script_run
        named_id = settings.run_id if is_open_in_script else _named_id(runs, settings)
        choice = self._choose(facts, settings, named_id, urgency)
        if (run := choice.run or provisional) is None:
            return choice
        written_in = settings.folder or self.folder.location()
        if not (named_id or settings.resume):
            run = fork_if_copy(self.registry, runs, run, name, written_in)
        if "/" not in name and not self.registry.original_of(run):
            run.written_in = written_in
        if run not in busy:  # a restart must not continue a run that only kept two jobs apart
            run.key = _free_key(settings, self.avoided)
        run.project = run.project or settings.project
        run.entity = run.entity or settings.entity
        # In these two cases, wandb itself lets several processes write to one run.
        may_share_id = settings.is_in_script_run or settings.mode == "shared"
        if named_id and named_id != run.id and may_share_id:
            run.part_of = named_id
        kind = choice.decision.kind if choice.decision else DecisionKind.CONTINUES
        if kind in (DecisionKind.ADDS_POINTS, DecisionKind.UNDECIDED):
            run.streams.add([name])
            run.streams.undecided = [*run.streams.undecided, name]
            self._jobs.pop(run.id, None)
        else:
            self._add(run, facts)
        return choice._replace(run=run)

    def jobs_of(self, run: RunRecord) -> RunJobs:
        if run.id not in self._jobs:
            state_folder = self.registry.folder.path
            self._jobs[run.id] = read_jobs(self.folder, state_folder, run, self.opened)
        return self._jobs[run.id]

    def _choose(
        self, facts: StreamFacts, settings: StreamSettings, named_id: str | None, urgency: Urgency
    ) -> RunChoice:
        """Return the run for a stream, without changing any record."""
        runs = [run for run in self.runs if run.is_in(settings.project, settings.entity)]
        if named_id:  # rules 1 and 2
            run_id = first_unused_name(named_id, [run.id for run in self.avoided])
            named = next((run for run in runs if run.id == run_id), RunRecord(run_id))
            return RunChoice(named, f"it names the id {named_id}")
        default_id = run_record.id_for_journal(facts.key, settings)
        for run in reversed(runs):
            is_used = run.streams.active or run in self.avoided or run.key == OTHER_PROJECT_KEY
            if not is_used and default_id in (run.id, *run.copied_from):
                return RunChoice(run, "that run, whose list of streams is lost, started with it")
        new_id = settings.run_id or default_id
        while any(new_id == run.id for run in self.runs):  # the stream leaves a run that it began
            new_id = derived_id(new_id, "again")
        key = _free_key(settings, self.avoided)
        candidates = [run for run in runs if run.key == key and run.streams.active]
        for run in candidates:
            if _is_new_rank_of(run, settings):
                return RunChoice(run, "another rank of its job has that run")
        if settings.resume == "never" or settings.fork_from:
            return RunChoice(RunRecord(new_id), "it asks for a new run")
        if not candidates:
            return RunChoice(RunRecord(new_id), "the folder has no run for it yet")
        jobs_by_run = [self.jobs_of(run) for run in candidates]
        decision = jobs.decide_run(facts, jobs_by_run, urgency, resumes=bool(settings.resume))
        nearest = candidates[decision.run]
        reason = f"{decision.kind}, and it differs in {decision.differences}"
        if decision.kind is DecisionKind.UNDECIDED:
            return RunChoice(None, reason, nearest, decision)
        run = RunRecord(new_id) if decision.kind.makes_new_run else nearest
        return RunChoice(run, reason, nearest, decision)

    def _add(self, run: RunRecord, facts: StreamFacts) -> None:
        """Move a stream to a run, and make that run the last in the registry."""
        launch = facts.settings.launch
        for other in self.runs:
            other.streams.remove(facts.key)
            if launch and other.streams.launch == launch and other is not run:
                other.streams.launch = None
        if run.id in self._jobs:
            self._jobs[run.id].add(facts)
        if launch:  # stored so that the launch's other ranks need not read any journal
            ranks = run.streams.ranks if _is_new_rank_of(run, facts.settings) else []
            run.streams.launch, run.streams.ranks = launch, [*ranks, facts.settings.rank]
        run.streams.add([facts.key])
        self.runs[:] = [*(other for other in self.runs if other.id != run.id), run]


def assign_new_streams(
    folder: LogFolder,
    registry: Registry,
    runs: list[RunRecord],
    live_modes: Collection[str | None] = ("disabled",),
    but: Collection[str] = (),
) -> UnassignedStreams:
    """Give each stream without a run the run that its writer would choose, and return the rest.

    A live stream is left to its writer, unless that writer's mode is in `live_modes`. Read-only
    callers include None there, and then no decision waits. The streams in `but` are skipped.
    """
    undecided = {name for run in runs for name in run.streams.undecided}
    skipped = {*run_record.assigned_streams(runs)} - undecided | {*but}
    names = [name for name in journals_in(folder.path) if name not in skipped]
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
    """Sort streams oldest first, except that in each job the first stream with a loss leads."""
    by_age = sorted(streams, key=lambda stream: stream.order)
    stream_of = {facts_of_journal(stream.name, stream): stream for stream in by_age}
    keys = {}
    for job in RunJobs(stream_of).jobs:
        with_loss = (facts for facts in job.streams if any(map(is_loss, facts.series)))
        first = stream_of[next(with_loss, job.streams[0])]
        for stream in map(stream_of.__getitem__, job.streams):
            keys[stream] = max(stream.order, first.order), stream is not first
    return sorted(keys, key=keys.__getitem__)


def read_jobs(
    folder: LogFolder, state_folder: Path, run: RunRecord, opened: Mapping[str, JournalStream] = {}
) -> RunJobs:
    """Return a run's jobs. Unlike `RunStreams.jobs`, this does not list the event files."""
    indexes = journal_stream.load_finished_indexes(state_folder, folder.path, run)
    journals = {}
    files = []
    for name in run.streams.active:
        if "tfevents" in name and "/" not in name:
            files.append(facts_of_file(name, folder.path / name, run.plain_file_settings()))
        elif name in opened:
            journals[name] = opened[name]
        elif name in indexes or journal_of(folder.path, name).exists():
            stream = JournalStream(folder, name, state_folder=state_folder, index=indexes.get(name))
            if not stream.index.is_over:
                stream.poll()
            journals[name] = stream
    return journal_stream.jobs_of(run.streams, journals, files)


def urgency_of(stream: JournalStream, now: float) -> Urgency:
    """Return how long the choice of a stream's run may wait. `now` is from a monotonic clock."""
    if not stream.is_live:
        _first_scalar_seen.pop(stream.path, None)
        return Urgency.HAS_ENDED
    since = _first_scalar_seen.setdefault(stream.path, now) if stream.spec.series else now
    return Urgency.CAN_WAIT if now < since + _OVERDUE_SECONDS else Urgency.OVERDUE


def fork_if_copy(
    registry: Registry, runs: list[RunRecord], run: RunRecord, stream: str, written_in: str
) -> RunRecord:
    """Return the run that is to get a stream: `run`, or a fork of it if the folder is a copy.

    A copy of a folder shares the original's run, until it has a stream that the original lacks.
    Then a new run, with all the streams so far, replaces that run in `runs`.
    """
    original = registry.original_of(run)
    if original is None or run.written_in == written_in or has_stream(original, stream):
        return run
    fork = run.forked(derived_id(run.id, stream), written_in)
    runs[:] = [fork if other is run else other for other in runs]
    return fork


def first_unused_name(name: str, taken: Collection[str | None]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not taken."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def save_home(folder: LogFolder, stream: str, home: Path) -> None:
    """Record a stream's home: the folder whose registry has its run. Raises OSError."""
    path_to_home = os.fsencode(os.path.relpath(home, folder.path))
    state_file.write({formats.home_path(folder.path, stream): path_to_home}, folder.machine)


def load_home(folder: Path, stream: str) -> str | None:
    """Return the relative path that `save_home` has recorded, unless it is the folder itself."""
    with contextlib.suppress(OSError):
        if (path := state_file.read(formats.home_path(folder, stream))) and path != b".":
            return os.fsdecode(path)
    return None


def home_of_live_run(folder: LogFolder, settings: StreamSettings) -> Path | None:
    """Return another folder whose registry has the run that the settings name, if it is live."""
    run_id = settings.run_id or ""
    home = run_lease.other_folder_of_run(run_id, folder)
    if home is None or settings.mode == "shared":
        return None
    with contextlib.suppress(Exception):  # a problem in another folder must not stop this one
        is_copy = any(run.id == run_id for run in Registry(folder).read())
        if is_copy and not run_lease.is_uploaded_from(home, run_id):
            return None
        for run in Registry(LogFolder(home, folder.machine)).read():
            if run.id == run_id and run.is_in(settings.project, settings.entity):
                return home
    return None


def _other_folder_with_run(
    folder: LogFolder, runs: list[RunRecord], stream: JournalStream
) -> Path | None:
    """Return the folder whose registry has the run that a stream names, if it is not this one."""
    settings = stream.spec.settings
    is_run_here = any(run.id == settings.run_id and run.streams.active for run in runs)
    path_to_home = "." if is_run_here else settings.home or "."
    path_to_home = load_home(folder.path, stream.name) or path_to_home
    home = Path(os.path.normpath(folder.path / path_to_home))
    if home != folder.path and journals_in(home):
        return home
    if _named_id(runs, settings) != settings.run_id or stream.is_live:
        return None
    return home_of_live_run(folder, settings)


def _with_init_arguments(facts: StreamFacts, arguments: InitArguments) -> StreamFacts:
    """Return the facts that a stream will have once its journal has a call of `wandb.init`."""
    config = {**(facts.read_config() if facts.read_config else {}), **arguments.config}
    return dataclasses.replace(facts, read_config=lambda: config).with_settings(
        name=arguments.settings.get("name") or facts.settings.name,
        asked_before_any_step=None if facts.series else jobs.CALLED_INIT,
    )


def _is_new_rank_of(run: RunRecord, settings: StreamSettings) -> bool:
    """Return whether a stream is a further rank of the run's latest launch."""
    is_same_launch = settings.launch is not None and settings.launch == run.streams.launch
    return is_same_launch and settings.rank not in run.streams.ranks


def _free_key(settings: StreamSettings, taken: list[RunRecord]) -> str:
    """Return a stream's run key, with a number added if one of these runs has that key."""
    keys = {run.key for run in taken} | {OTHER_PROJECT_KEY}
    return first_unused_name(settings.slot or MAIN_KEY, keys)


def _named_id(runs: list[RunRecord], settings: StreamSettings) -> str | None:
    """Return the run id that a stream asks for; if that run was rebuilt, the new run's id."""
    named_id = settings.run_id
    is_made_up = settings.mode == "disabled" and migration.has_made_up_id(settings)
    if is_made_up and named_id not in [run.id for run in runs]:
        return None
    rebuilt = [run for run in runs if run.streams.rebuilt_to and named_id in run.copied_from]
    return rebuilt[-1].id if rebuilt else named_id


class FolderBusy(Exception):
    """Another process is finishing one of the folder's runs, or may have just died."""


@contextlib.contextmanager
def editing_unless_busy(folder: LogFolder, registry: Registry) -> Iterator[list[RunRecord]]:
    """Edit the registry's runs, but raise FolderBusy while a lease is about to end."""
    # Most leases are read without the registry's lock, which many ranks may be waiting for.
    states = leases.states_in(folder)
    if registry.folder is not folder:
        states |= leases.states_in(registry.folder)
    if any(state.will_end_soon for state in states.values()):
        raise FolderBusy
    with registry.editing() as runs:
        if any(run_lease.run_lease_state(registry, run.id).will_end_soon for run in runs):
            raise FolderBusy
        leases.clear_abandoned(registry.folder, states)
        yield runs


def retry_while_busy(
    attempt: Callable[[], _Result], folder: LogFolder, stop: Flag, reporter: Reporter
) -> _Result:
    """Call `attempt` until it does not raise FolderBusy. Raises UploadStopped if `stop` is set."""
    polls = itertools.count()
    while True:
        with contextlib.suppress(FolderBusy):
            return attempt()
        if next(polls) == _POLLS_BEFORE_WARNING:
            reporter.warn(f"waiting for another process to finish with {folder}")
        if folder.machine.wait(stop, folder.poll_seconds):
            raise UploadStopped(f"another process was still using {folder}")
        with contextlib.suppress(StoreError):
            folder.download()


def refresh_folder(folder: LogFolder, reporter: Reporter) -> None:
    """Download an object store's folder. Raises FolderBusy while the store does not answer."""
    try:
        folder.download()
        upload_orphaned_files(folder)
    except NoAccess:
        pass  # waiting would not help, and the writer warns about it
    except StoreError as error:
        reporter.failure("uploads wait until the object store answers", error)
        raise FolderBusy from error


def upload_orphaned_files(folder: LogFolder) -> None:
    """Upload the files that dead writers have left in the local mirror of an object store."""

    paths = folder.not_uploaded()
    journals = [path for path in paths if path.match(formats.JOURNALS)]
    writers = {p: formats.writer_of_stream(p.stem.removeprefix("tbshim-")) for p in journals}
    live = [path for path in journals if journal_stream.is_leased(path)]
    dead_writers = set(writers.values()) - {writers[path] for path in live}
    event_files = [path for path in paths if writer_of_file(path.name) in dead_writers]
    folder.upload([*(path for path in journals if path not in live), *event_files])


def call_with_timeout(
    folder: LogFolder, work: Callable[[], _Result], undo: Callable[[_Result], Any], seconds: float
) -> _Result:
    """Call `work` in a background thread, and return its result. Raises its error or TimeoutError.

    If `work` returns after the timeout, its result is passed to `undo`.
    """
    outcomes: list[_Result | Exception] = []  # only the first counts

    def run() -> None:
        result = work()
        outcomes.append(result)
        if outcomes[0] is not result:
            undo(result)

    def on_error(what: str, error: Exception) -> None:
        outcomes.append(error)
        if outcomes[0] is not error:  # the caller has stopped waiting
            report_background_error(what, error)

    folder.machine.queue("access to the log folder", on_error).put(run).wait(seconds)
    outcomes.append(TimeoutError(f"{folder} was not free within {seconds:g} s"))
    outcome = outcomes[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
