"""The checks of a file system. Each works in a temporary folder on it."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tbshim._cli.check.check_steps import Check, CheckFailed, run_python
from tbshim._folder import locks
from tbshim._folder.leases import Lease
from tbshim._folder.storage.files import replacing
from tbshim._folder.storage.log_folder import LogFolder

_TRY_LOCK = """
import fcntl
try:
    fcntl.lockf(open(sys.argv[1], "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
except (BlockingIOError, PermissionError):
    print("held")
"""
_READ = "print(open(sys.argv[1]).read())"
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
            "locks",
            "a file lock keeps a second process out",
            "Writers that start together may get separate runs; set rank to log from one.",
            inside(_check_locks),
        ),
        Check(
            "rename",
            "a file can be replaced in one step",
            "tbshim cannot store which run a folder has; keep the logs on another file system.",
            inside(_check_rename),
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
        check(Path(scratch))


def _check_locks(folder: Path) -> None:
    with locks.exclusively(folder / "lock"):
        if _answer_of(_TRY_LOCK, folder / "lock") != "held":
            raise CheckFailed("a second process was not kept out")


def _check_rename(folder: Path) -> None:
    for content in ("first", "second"):
        with replacing(folder / "file") as file:
            file.write(content.encode())
        if _answer_of(_READ, folder / "file") != content:
            raise CheckFailed("a second process did not see the new file")


def _check_lease(folder: Path) -> None:
    path = folder / "tbshim-check.run.lease"
    lease = Lease(LogFolder(folder), path)
    try:
        if _answer_of(_READ_LEASE, path) != "LIVE":
            raise CheckFailed("a live process was taken for dead")
    finally:
        lease.release()
    if _answer_of(_READ_LEASE, path) != "FREE":
        raise CheckFailed("a lease that was released still seemed to be held")


def _answer_of(source: str, path: Path) -> str:
    return run_python(source, path).stdout.strip()
