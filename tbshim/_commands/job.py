"""The follower of one W&B run, in a process that only reads its folder."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbshim._base import stores
from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.leases import Holder
from tbshim._base.records import Piece
from tbshim._base.worker import Flag
from tbshim._commands.survey import Folder
from tbshim._events.journal import NewerFormat
from tbshim._replica import audit, ledger, registry
from tbshim._replica.follower import Follower
from tbshim._replica.identity import Identity
from tbshim._replica.link import GaveUp
from tbshim._replica.registry import Claim, UnreadableRegistry
from tbshim._replica.streams import Streams

if TYPE_CHECKING:
    from tbshim._wandb.server import Server

LIVE_WRITER = (
    "a live writer is feeding its run; wait for it to end, or start"
    " the job with WANDB_MODE=disabled to let --follow feed W&B"
)
FOLDER_ERRORS = (GaveUp, OSError, ValueError, UnreadableRegistry, NewerFormat)
_FOLLOW_IDLE_SECONDS = 5


@dataclass
class Terms:
    """What the jobs of one command have in common."""

    options: dict[str, Any]
    server: "Server"
    reporter: Reporter
    stop: Flag = field(default_factory=Flag)
    follows: bool = False
    verifies: bool = False
    waits_out_outages: bool = False
    axes: dict[str, str] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)  # settings that win over the journal's
    on_progress: Callable[[int], None] = lambda file_bytes: None


def terms_for(cfg: WandBConfig, reporter: Reporter, options: dict[str, Any]) -> Terms:
    from tbshim._wandb import sdk
    from tbshim._wandb.server import Server

    options = sdk.options_for(cfg, reporter) | options | sdk.NOT_THE_TRAINER
    sdk.start_core()
    return Terms(options, Server(options), reporter)


class Job:
    def __init__(self, folder: Folder, reporter: Reporter) -> None:
        self.folder, self._reporter = folder, reporter
        self.follower: Follower | None = None
        self.failed = self.is_open = False
        self._run: Identity | None = None

    def fail(self, problem: str) -> None:
        self.failed = True
        self._reporter.once(problem, problem)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except FOLDER_ERRORS as error:
            self.fail(f"{stores.shown(self.folder.path)}: {error}")
            if self.follower and self.is_open:
                self.follower.link.drop(self.follower.streams.exit_code())
                self._release(self.follower)

    def outcome(self) -> tuple[int, int, str]:
        """The points sent, the points skipped, and where the run is."""
        sent = skipped = 0
        if follower := self.follower:
            sent = sum(map(follower.sent, follower.held.points)) - follower.refused
            skipped = follower.refused + sum(f.skipped.total() for f in follower.feeds.values())
        if self.failed or not (run := self._run):
            return sent, skipped, "FAILED" if self.failed else "no summaries"
        return sent, skipped, f"offline run {run.id}" if run.offline_file else str(run.url)

    def prepare(self, state: Path, run: Identity, terms: Terms) -> None:
        from tbshim._wandb.link import WandbLink

        self._run, self._terms, self._scratch = run, terms, state / f".tbshim-upload-{run.id}"
        self._link = WandbLink(terms.options, self._reporter, None, terms.server, self._scratch)
        if self._link.is_disabled():
            raise GaveUp("W&B is disabled in wandb's settings; pass --mode online")

    def has_nothing_to_do(self, state: Path, run: Identity) -> bool:
        """Neither the folder nor the run has changed since the run was finished."""
        terms = self._terms
        if terms.follows or terms.verifies or not run.fingerprint or registry.is_fed(state, run.id):
            return False
        (streams := self._streams(run)).find(self.folder.files)
        if run.fingerprint != streams.fingerprint():
            return False
        held = ledger.look(registry.ledger_path(state, run.id), run.safe_step, streams.current_pass)
        return audit.compare(streams, held)[1] == 0 and self._link.is_as_it_was_left(run)

    def open(self, state: Path, run: Identity) -> None:
        """Call while the registry is being edited."""
        path, terms, self._run = self.folder.path, self._terms, run
        if registry.is_fed(state, run.id) or registry.is_fed(path, run.id):
            raise GaveUp(LIVE_WRITER)
        run.project = run.project or terms.options.get("project")
        run.entity = run.entity or terms.options.get("entity")
        streams = self._streams(run)
        holder = Holder.LIVE if terms.follows else Holder.FINISHING
        claim = Claim(str(path), state, run, self._reporter, holder)
        self.follower, self.is_open = Follower(claim, streams, self._link, self._reporter), True
        self.follower.closing.set()
        self.follower.expired, self.follower.doubts_all = terms.stop, terms.verifies
        self.follower.waits_out_outages = terms.waits_out_outages

    def send(self) -> None:
        if not ((follower := self.follower) and self.is_open):
            return
        follower.streams.find(self.folder.files)

        def on_piece(piece: Piece) -> bool:
            self._terms.on_progress(piece.file_bytes)
            return self._terms.stop.is_set

        follower.is_interrupted = on_piece
        follower.catch_up(_FOLLOW_IDLE_SECONDS)
        follower.is_interrupted = lambda piece: False

    def finish(self, is_whole: bool) -> None:
        if self.follower and self.is_open:
            self.follower.finish(is_whole)
            self.failed |= bool(self.follower.refused) or not is_whole
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._release(self.follower)

    def send_and_finish(self) -> None:
        with self.failing_alone():
            self.send()
            self.finish(is_whole=True)

    def _streams(self, run: Identity) -> Streams:
        terms, added = self._terms, run.added_axes[-1] if run.added_axes else {}
        run.given |= terms.given
        if not terms.axes.items() <= added.items():
            run.added_axes.append(added | terms.axes)
        streams = Streams(self.folder.path, run, self._reporter, self.fail)
        streams.current_pass, streams.is_growing = len(run.added_axes), terms.follows
        streams.defaults = {"default_name": self.folder.name, "default_group": self.folder.group}
        return streams

    def _release(self, follower: Follower) -> None:
        self.is_open = False
        follower.claim.release()
