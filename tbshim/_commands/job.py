"""The follower of one W&B run, in a process that only reads its folder."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.records import Piece
from tbshim._base.worker import Flag
from tbshim._events.journal import NewerFormat
from tbshim._replica import registry
from tbshim._replica.follower import Follower
from tbshim._replica.link import GaveUp
from tbshim._replica.registry import Claim, Identity, UnreadableRegistry
from tbshim._replica.streams import Streams

LIVE_WRITER = (
    "a live writer is feeding its run; wait for it to end, or start"
    ' the job with mode="disabled" to let --follow feed W&B'
)
_FOLLOW_IDLE_SECONDS = 5


class Job:
    def __init__(self, name: str, folder: Path, stop: Flag) -> None:
        self.name, self.folder, self._stop = name, folder, stop
        self.follower: Follower | None = None
        self.failed = self.is_open = False
        self._reporter = Reporter()

    def fail(self, problem: str) -> None:
        self.failed = True
        self._reporter.once(problem, problem)

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except (GaveUp, OSError, ValueError, UnreadableRegistry, NewerFormat) as error:
            self.fail(f"{self.folder}: {error}")
            if self.follower and self.is_open:
                self.follower.link.drop(self.follower.streams.exit_code())
                self._release(self.follower)

    def outcome(self) -> tuple[str, str, str]:
        """The points sent, the points skipped, and where the run is."""
        if (follower := self.follower) is None:
            return "0", "0", "FAILED" if self.failed else "no summaries"
        sent, identity = sum(map(follower.sent, follower.held.points)), follower.claim.identity
        skipped = sum(feed.skipped.total() for feed in follower.feeds.values()) + follower.refused
        place = f"offline run {identity.id}" if identity.offline_file else identity.url
        return (
            f"{sent - follower.refused:,}",
            f"{skipped:,}",
            "FAILED" if self.failed else str(place),
        )

    def open(self, state: Path, run: Identity, cfg: WandBConfig, follow: bool) -> None:
        """Call while the registry is being edited."""
        from tbshim._wandb.link import WandbLink
        from tbshim._wandb.sdk import options_for

        options: dict[str, Any] = options_for(cfg, self._reporter) | {"silent": True}
        if (link := WandbLink(options, self._reporter)).is_disabled():
            raise GaveUp("W&B is disabled in wandb's settings; pass --mode online")
        if registry.is_fed(state, run.id) or registry.is_fed(self.folder, run.id):
            raise GaveUp(LIVE_WRITER)
        run.project, run.entity = (
            run.project or options.get("project"),
            run.entity or options.get("entity"),
        )
        added = run.added_axes[-1] if run.added_axes else {}
        if not (cfg.axes or {}).items() <= added.items():
            run.added_axes.append({**added, **(cfg.axes or {})})
        streams = Streams(self.folder, run, self._reporter, self.fail)
        streams.current_pass, streams.default_name = len(run.added_axes), self.name
        streams.is_growing = follow
        claim = Claim(str(self.folder), state, run, self._reporter)
        self.follower, self.is_open = Follower(claim, streams, link, self._reporter), True
        self.follower.closing.set()
        # One pass fails at once, and can be run again.
        self.follower.expired, self.follower.waits_out_outages = self._stop, follow

    def send(self, files: list[str], show_progress: bool) -> None:
        if not (self.follower and self.is_open):
            return
        self.follower.streams.find(files)
        hidden = not (show_progress and sys.stderr.isatty())
        size = 0 if hidden else sum((self.folder / file).stat().st_size for file in files)
        with click.progressbar(length=size, label=self.name, file=sys.stderr, hidden=hidden) as bar:

            def on_piece(piece: Piece) -> bool:
                bar.update(piece.file_bytes)
                return self._stop.is_set

            self.follower.is_interrupted = on_piece
            self.follower.catch_up(_FOLLOW_IDLE_SECONDS)
            bar.update(size - bar.pos)
        self.follower.is_interrupted = lambda piece: False

    def finish(self, is_whole: bool) -> None:
        if self.follower and self.is_open:
            self.follower.finish(is_whole)
            self.failed |= bool(self.follower.refused) or not is_whole
            self._release(self.follower)

    def _release(self, follower: Follower) -> None:
        self.is_open = False
        follower.claim.release()
        self._reporter.wait_for_lines()
