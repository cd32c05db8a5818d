"""Waits for a folder: for a process that is finishing with it, a store, or the disk."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads.worker import Flag
from tbshim._folder import leases
from tbshim._folder.events.file_names import writer_of_file
from tbshim._folder.leases import LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder, NoAccess, StoreError
from tbshim._upload.protocols import UploadStopped
from tbshim._upload.read import journal_stream
from tbshim._upload.state import run_lease
from tbshim._upload.state.registry import Registry
from tbshim._upload.state.run_record import RunRecord

# The job before usually finishes sooner: on a file system, this is 15 s.
_POLLS_BEFORE_A_LINE = 60

_Result = TypeVar("_Result")


class FolderBusy(Exception):
    """Another process is finishing one of the folder's runs, or may have just died."""


@contextlib.contextmanager
def editing_unless_busy(folder: LogFolder, registry: Registry) -> Iterator[list[RunRecord]]:
    """As `registry.editing`, but raise FolderBusy while some holder is worth waiting for."""
    # Most of the reading is done without the lock, which many ranks may be waiting for.
    states = leases.states_in(folder)
    if registry.folder is not folder:
        states |= leases.states_in(registry.folder)
    _raise_if_busy(states.values())
    with registry.editing() as runs:
        _raise_if_busy(run_lease.state_of_run(registry, run.id) for run in runs)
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
            reporter.say(f"waiting for another process to finish with {folder}")
        if folder.machine.wait(stop, folder.poll_seconds):
            raise UploadStopped(f"another process was still using {folder}")
        with contextlib.suppress(StoreError):
            folder.download()


def upload_leftovers(folder: LogFolder) -> None:
    """Upload the files that dead writers have left in the mirror of an object store."""
    paths = folder.not_uploaded()
    journals = [path for path in paths if path.match(formats.JOURNALS)]
    live = [path for path in journals if journal_stream.is_leased(path)]
    dead_writers = set(map(_writer_of_journal, journals)) - set(map(_writer_of_journal, live))
    event_files = [path for path in paths if writer_of_file(path.name) in dead_writers]
    folder.upload([*(path for path in journals if path not in live), *event_files])


def bring_up_to_date(folder: LogFolder, reporter: Reporter) -> None:
    """Download an object store's folder. Raises FolderBusy while the store does not answer."""
    try:
        folder.download()
        upload_leftovers(folder)
    except NoAccess:
        pass  # waiting would not help, and the appender says so
    except StoreError as error:
        reporter.failure("uploads wait until the object store answers", error)
        raise FolderBusy from error


def within_deadline(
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
    if any(state.is_worth_waiting_for for state in states):
        raise FolderBusy


def _writer_of_journal(path: Path) -> str:
    return formats.writer_of_stream(path.stem.removeprefix("tbshim-"))
