"""The checks of a file system. Each works in a temporary folder on it."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tbshim._cli.check.check_steps import Check, CheckFailed, run_python
from tbshim._folder import state
from tbshim._folder.leases import Lease
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import create_shared
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import THIS_MACHINE

_READ_RECORD = """
import pathlib
from tbshim._folder import state
print(state.read(pathlib.Path(sys.argv[1])).decode())
"""
_READ_LEASE = """
import pathlib
from tbshim._folder import leases
print(leases.state_of(pathlib.Path(sys.argv[1])).name)
"""


def folder_checks(folder: Path) -> list[Check]:
    def inside(check: Callable[[Path], None]) -> Callable[[], None]:
        return functools.partial(_in_temporary_folder, folder, check)

    return [
        Check(
            "rewrite",
            "a second process sees a file that was changed in place",
            "tbshim cannot store which run a folder has; keep the logs on another file system.",
            inside(_check_rewrite),
        ),
        Check(
            "lease",
            "a second process can tell whether a job is live",
            "A sync may mark a live job as failed, or upload twice; sync only after it has ended.",
            inside(_check_lease),
        ),
    ]


def _in_temporary_folder(folder: Path, check: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory(prefix=".tbshim-check-", dir=folder) as scratch:
        state.create_files(Path(scratch))
        check(Path(scratch))


def _check_rewrite(folder: Path) -> None:
    for content in ("first", "second"):
        state.write({folder / "record": content.encode()}, THIS_MACHINE)
        if _answer_of(_READ_RECORD, folder / "record") != content:
            raise CheckFailed("a second process did not see the new content")


def _check_lease(folder: Path) -> None:
    path = folder / "tbshim-check.run.lease"
    create_shared(writers_file := formats.writers_file(folder, "check"))
    lease = Lease(LogFolder(folder), path, writers_file)
    try:
        if _answer_of(_READ_LEASE, path) != "LIVE":
            raise CheckFailed("a live process was taken for dead")
    finally:
        lease.release()
    if _answer_of(_READ_LEASE, path) != "FREE":
        raise CheckFailed("a lease that was released still seemed to be held")


def _answer_of(source: str, path: Path) -> str:
    return run_python(source, path).stdout.strip()
