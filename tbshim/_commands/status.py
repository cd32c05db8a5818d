"""`tbshim status`: how each run below a folder stands. It writes nothing."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tbshim._base import stores
from tbshim._base.guard import Reporter
from tbshim._base.leases import Holder, holders_in
from tbshim._commands.job import FOLDER_ERRORS
from tbshim._commands.survey import Folder
from tbshim._replica import audit, ledger, registry, turns
from tbshim._replica.identity import Identity
from tbshim._replica.ledger import Held
from tbshim._replica.link import Unreadable
from tbshim._replica.streams import Streams

if TYPE_CHECKING:
    from tbshim._wandb.server import Server


class Standing(NamedTuple):
    folder: str
    id: str | None  # None until a sync makes one
    url: str | None
    state: str
    points: int
    missing: int
    needs_audit: bool  # the ledger takes missing points for sent


class _Silent(Reporter):
    def say(self, message: str) -> None:
        """Hints are for whoever logs or syncs."""


def standings(
    folders: list[Folder], server: "Server | None", on_problem: Callable[[str], None]
) -> Iterator[Standing]:
    for folder in folders:
        try:
            while Holder.UNDECIDED in holders_in(folder.path):
                time.sleep(turns.POLL_SECONDS)
                stores.pull(folder.path)
            state = registry.state_folder(str(folder.path), read_only=True)
            runs = registry.read_runs(state)
            stored = {run.id for run in runs}
            for run in folder.targets(runs):
                standing = _standing(folder, state, run, server, on_problem)
                yield standing if run.id in stored else standing._replace(id=None)
        except (*FOLDER_ERRORS, Unreadable) as error:
            on_problem(f"{stores.shown(folder.path)}: {error}")


def _standing(
    folder: Folder,
    state: Path,
    run: Identity,
    server: "Server | None",
    on_problem: Callable[[str], None],
) -> Standing:
    streams = Streams(folder.path, run, _Silent(), on_problem)
    streams.current_pass = len(run.added_axes)
    streams.find(folder.files)
    held = ledger.look(registry.ledger_path(state, run.id), run.on_server, streams.current_pass)
    missing = unconfirmed = audit.compare(streams, held)[1]
    points, is_there = held.total + missing, run.url is not None
    if server:
        stop = server.next_step(run)
        rows = None if stop is None else lambda: server.rows(run, 0, stop)
        found, missing = audit.compare(streams, Held(streams.current_pass), rows)
        points, is_there = missing + sum(span[3] for span in found.spans), stop is not None
        if stop:
            missing += len(server.lacking_files(run, list(run.unconfirmed_media(state))))
    if streams.is_live() or registry.holder_of_run(state, run.id) is Holder.LIVE:
        word = "live"
    elif not is_there:
        word = "never sent"
    else:
        word = {None: "killed", 0: "finished"}.get(streams.ending(), "failed")
    url = run.url if is_there else None
    shown, needs_audit = stores.shown(folder.path), is_there and missing > unconfirmed
    return Standing(shown, run.wandb_id, url, word, points, missing, needs_audit)
