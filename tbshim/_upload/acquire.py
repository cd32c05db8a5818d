"""Gets a run's lease, after waiting for any standby or sync that is finishing with the folder."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder import formats, leases
from tbshim._folder.disk import DiskQueue
from tbshim._folder.encoder import writer_of_file
from tbshim._folder.leases import LeaseState
from tbshim._folder.locations import open_folder
from tbshim._folder.log_folder import LogFolder, NoAccess, StoreError
from tbshim._upload import journal_stream, run_lease
from tbshim._upload.client import UploadStopped
from tbshim._upload.registry import Registry, UnreadableRegistry, registry_for
from tbshim._upload.run_choice import LiveWriter, assign_new_streams, assign_stream
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import MAIN_KEY, RunRecord

# Twice as long as a dead node's registry lock can hold us up. After that, the disk is hanging.
_DISK_SECONDS = 10
# A standby usually finishes sooner: on a file system, this is 15 s.
_POLLS_BEFORE_A_LINE = 60

_Result = TypeVar("_Result")


class FolderBusy(Exception):
    """Another process is finishing one of the folder's runs, or may have just died."""


@contextlib.contextmanager
def editing_unless_busy(folder: LogFolder, registry: Registry) -> Iterator[list[RunRecord]]:
    """As `registry.editing`, but raise FolderBusy while some holder is worth waiting for."""
    with registry.editing() as runs:
        states = leases.states_in(folder)
        if registry.folder is not folder:
            states |= leases.states_in(registry.folder)
        if states & {LeaseState.UNDECIDED, LeaseState.FINISHING}:
            raise FolderBusy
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
            reporter.say(f"waiting for another process to finish with {folder}")
        if stop.wait(folder.poll_seconds):
            raise UploadStopped(f"another process was still using {folder}")
        with contextlib.suppress(StoreError):
            folder.download()


def upload_leftovers(folder: LogFolder) -> None:
    """Upload the files that dead writers have left in the mirror of an object store."""
    paths = folder.not_uploaded()
    journals = [path for path in paths if path.match(formats.JOURNALS)]
    live = [path for path in journals if journal_stream.is_leased(folder, path)]
    dead_writers = set(map(_writer_of_journal, journals)) - set(map(_writer_of_journal, live))
    event_files = [path for path in paths if writer_of_file(path.name) in dead_writers]
    folder.upload([*(path for path in journals if path not in live), *event_files])


def lease_for_writer(
    folder: LogFolder, stream: str, settings: Mapping[str, Any], stop: Flag, reporter: Reporter
) -> RunLease:
    """Choose the run for a live writer's stream, and return its lease.

    If the disk fails or hangs, the lease is taken in a temporary folder, so that W&B still gets
    the points. Raises NewerFormat, or UploadStopped if `stop` is set while it waits.
    """
    retry_while_busy(lambda: _bring_up_to_date(folder, reporter), folder, stop, reporter)

    def attempt() -> RunLease:
        try:
            return _within_deadline(lambda: _choose_and_lease(folder, stream, settings, reporter))
        except OSError as error:
            reporter.failure("a restart will not find this W&B run", error)
            temporary = LogFolder(Path(tempfile.mkdtemp(prefix="tbshim-")))
            return _choose_and_lease(temporary, stream, settings, reporter)

    return retry_while_busy(attempt, folder, stop, reporter)


def _writer_of_journal(path: Path) -> str:
    return formats.writer_of_stream(path.stem.removeprefix("tbshim-"))


def _bring_up_to_date(folder: LogFolder, reporter: Reporter) -> None:
    """Raises FolderBusy while an object store does not answer."""
    try:
        folder.download()
        upload_leftovers(folder)
    except NoAccess:
        pass  # waiting would not help, and the appender says so
    except StoreError as error:
        reporter.failure("W&B waits until the object store says which run this is", error)
        raise FolderBusy from error


def _within_deadline(take_lease: Callable[[], RunLease]) -> RunLease:
    """Run a function on the disk's executor. Raises what it raises, or TimeoutError."""
    outcomes: list[RunLease | Exception] = []  # the first to be added counts

    def work() -> None:
        lease = take_lease()
        outcomes.append(lease)
        if outcomes[0] is not lease:
            lease.release()

    DiskQueue("the lease", lambda what, error: outcomes.append(error)).put(work).wait(_DISK_SECONDS)
    outcomes.append(TimeoutError(f"the disk did not answer within {_DISK_SECONDS} s"))
    outcome = outcomes[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _choose_and_lease(
    folder: LogFolder, stream: str, settings: Mapping[str, Any], reporter: Reporter
) -> RunLease:
    registry = registry_for(folder)
    _set_aside_if_unreadable(registry, reporter)
    with editing_unless_busy(folder, registry) as runs:
        home = assign_new_streams(folder, runs).folder_of_run.get(settings.get("run_id", ""))
        is_from_another_folder = bool(os.path.dirname(stream))
        if home is None or is_from_another_folder:
            writer = LiveWriter(
                is_leased=lambda run_id: run_lease.is_leased(registry, run_id),
                reserve=lambda run_id: run_lease.reserve_id(run_id, stream),
            )
            run, reason = assign_stream(runs, stream, settings, writer)
            reporter.debug(f"stream {stream} in {folder} goes to run {run.id}: {reason}")
            _say_if_run_is_unexpected(run, settings, reporter)
            return RunLease(folder, registry, run, reporter)
    path_from_home = os.path.relpath(folder.path / stream, home)
    return _choose_and_lease(open_folder(home), path_from_home, settings, reporter)


def _set_aside_if_unreadable(registry: Registry, reporter: Reporter) -> None:
    try:
        registry.read()
    except UnreadableRegistry as error:
        aside = registry.path.replace(f"{registry.path}.unreadable")
        reporter.say(f"{error}; it is now {aside.name}, and a new W&B run starts")


def _say_if_run_is_unexpected(
    run: RunRecord, settings: Mapping[str, Any], reporter: Reporter
) -> None:
    has_other_id = settings.get("run_id") not in (None, run.wandb_id, *run.copied_from)
    if run.copied_from and not run.address.name:
        reporter.say(f"this folder is a copy, so it has its own W&B run, {run.id}")
    elif has_other_id or settings.get("slot", MAIN_KEY) != run.key:
        reporter.say(f"another writer is live, so this one has its own W&B run, {run.id}")
