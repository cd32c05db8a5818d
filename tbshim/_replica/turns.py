"""Waits for a process that is finishing a folder's runs, and takes over what a dead one left."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from tbshim._base import stores
from tbshim._base.guard import Reporter
from tbshim._base.leases import Holder, holder_of, holders_in
from tbshim._base.worker import Flag
from tbshim._events.encoder import owner_of
from tbshim._events.journal import LEASE_SUFFIX, journal_path, streams_in
from tbshim._replica import registry
from tbshim._replica.identity import Identity
from tbshim._replica.link import GaveUp

POLL_SECONDS = 0.25
_POLLS_BEFORE_A_LINE = 60


class Busy(Exception):
    pass


@contextlib.contextmanager
def editing(log_dir: Path, state: Path) -> Iterator[list[Identity]]:
    """As `registry.editing`, but raises Busy while some holder is worth waiting for."""
    with registry.editing(state) as runs:
        holders = {holder for folder in {log_dir, state} for holder in holders_in(folder)}
        if holders & {Holder.UNDECIDED, Holder.FINISHING}:
            raise Busy
        yield runs


def attempts(log_dir: Path, stop: Flag, reporter: Reporter) -> Iterator[None]:
    """Yields until the caller has had its turn, and leaves the loop."""
    for attempt in itertools.count():
        yield
        if attempt == _POLLS_BEFORE_A_LINE:
            reporter.say(f"waiting for another process to finish with {stores.shown(log_dir)}")
        if stop.wait(POLL_SECONDS * (8 if stores.url_of(log_dir) else 1)):
            raise GaveUp(f"another process was still using {stores.shown(log_dir)}")
        with contextlib.suppress(stores.StoreError):
            stores.pull(log_dir)


def store_leftovers(folder: Path) -> None:
    """Upload what dead writers have left in a mirror."""
    if not stores.url_of(folder):
        return
    journals = [journal_path(folder, stream) for stream in streams_in(folder)]
    live = [j for j in journals if holder_of(j.with_suffix(LEASE_SUFFIX)) is not Holder.NOBODY]
    dead = {j.stem.split("-")[1] for j in journals} - {j.stem.split("-")[1] for j in live}
    files = [path for path in stores.unstored(folder) if owner_of(str(path)) in dead]
    stores.push([*(path for path in journals if path not in live), *files])
