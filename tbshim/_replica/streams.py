"""The sources of one run, and what they say of it together."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tbshim._base.config import BRANCHES, LABELS
from tbshim._base.guard import Reporter
from tbshim._events.encoder import owner_of
from tbshim._events.journal import journal_path
from tbshim._replica.bare_files import BareFiles
from tbshim._replica.feed import Feed, Outbox
from tbshim._replica.identity import Identity
from tbshim._replica.ledger import Held
from tbshim._replica.routes import STEP_AXIS, Routes
from tbshim._replica.source import Source, Tail

AnySource = Source | BareFiles


class Streams:
    def __init__(
        self, folder: Path, run: Identity, reporter: Reporter, on_problem: Callable[[str], None]
    ) -> None:
        self.run = run
        self.current_pass = 0
        self.defaults: dict[str, Any] = {"default_name": folder.name}  # for a new run
        self.is_growing = False  # another process may still be writing
        self._folder, self._reporter, self._on_problem = folder, reporter, on_problem
        self._journals: dict[str, Source] = {}
        self._bare: dict[str, BareFiles] = {}  # by the stream that they follow, or ""

    def add_tail(self, owner: str, tail: Tail) -> None:
        self._journals[owner] = Source(self._folder, owner, self._on_problem, tail)

    def forget(self, stream: str) -> None:
        self._journals = {k: v for k, v in self._journals.items() if v.stream != stream}

    def find(self, files: list[str]) -> None:
        """Look for what the run's owners have written. `files` are the folder's event files."""
        for stream in self.run.owners:
            if stream not in self._journals and journal_path(self._folder, stream).exists():
                self._journals[stream] = Source(self._folder, stream, self._on_problem)
        own = [file for file in files if owner_of(file) in self.run.owners]
        if bare := [file for file in own if owner_of(file) not in self._journals]:
            settings = {name: getattr(self.run, name) for name in ("axes", "exclude", "rename")}
            self._add_bare("", settings, dict.fromkeys(bare, 0))
        for stream, source in self._journals.items():
            source.waits_for_events = self.is_growing
            source.refresh()
            if not (self.is_growing or source.is_live or source.setup.end or "/" in stream):
                self._find_unindexed(source, [file for file in own if owner_of(file) == stream])

    def sources(self) -> list[AnySource]:
        """Oldest first."""
        owners = [stream for stream in self.run.owners if stream in self._journals]
        found = [self._bare.get("")]
        return [s for s in (*found, *(x for o in owners for x in self._of(o))) if s is not None]

    def stored(self) -> list[AnySource]:
        """Those that this process is not writing."""
        return [source for source in self.sources() if not _tail_of(source)]

    def torn_ends(self) -> dict[str, int]:
        """Where each journal ends whose event files go on without it."""
        return {stream: self._journals[stream].end for stream in self._bare if stream}

    def fingerprint(self) -> str:
        """It changes whenever the run would."""
        journals = [(s.stream, s.end, s.setup.changes) for s in self._journals.values()]
        files = [self._folder / file for bare in self._bare.values() for file in bare.starts]
        sizes = [path.stat().st_size for path in files if path.exists()]
        state = sorted(journals), sorted(sizes), self.ending(), self.run.given, self.current_pass
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:16]

    def axes(self) -> set[str]:
        routes = (self._routes(source, self.current_pass) for source in self.sources())
        return {STEP_AXIS, *(axis for route in routes for axis in route.axes.values())}

    def tails(self) -> list[Tail]:
        return [source.tail for source in self._journals.values() if source.tail]

    def tail_of(self, stream: str) -> Tail | None:
        return next((tail for tail in self.tails() if tail.stream == stream), None)

    def may_grow(self, source: AnySource) -> bool:
        return self.is_growing or _tail_of(source) is not None

    def rewind(self) -> None:
        for source in self.sources():
            source.rewind()

    def feed(self, source: AnySource, held: Held, outbox: Outbox) -> Feed:
        return Feed(functools.cache(functools.partial(self._routes, source)), held, outbox)

    def count(self) -> tuple[Counter[str], Counter[str]]:
        """How many points each name would get in an empty run, and each tag would not."""
        sent, skipped = Counter[str](), Counter[str]()
        for source in self.sources():
            feed = self.feed(source, held := Held(self.current_pass), outbox := Outbox())
            for piece in source.pieces(held):
                feed.take(piece)
                sent.update(name for row in outbox.rows.take() for name in row.values)
            outbox.rows.close_all()
            sent.update(name for row in outbox.rows.take() for name in row.values)
            skipped += feed.skipped
        return sent, skipped

    def _routes(self, source: AnySource, in_pass: int) -> Routes:
        settings = source.setup.settings
        added = self.run.added_axes[in_pass - 1] if in_pass > 0 else {}
        given = {} if _tail_of(source) else self.run.given
        more = {"axes": settings.get("axes", {}) | added}
        more["exclude"] = [*settings.get("exclude", ()), *given.get("exclude", ())]
        more["rename"] = settings.get("rename", {}) | given.get("rename", {})
        return Routes(settings | more, self._reporter)

    def changes(self) -> int:
        return sum(source.setup.changes + 1 for source in self.sources())

    def settings(self) -> dict[str, Any]:
        """Those of the last writer. Labels that it leaves unset stay as they were."""
        settings: dict[str, Any] = {}
        for source in self.sources():
            settings = {k: v for k, v in settings.items() if k in LABELS} | source.setup.settings
        live = [owner for owner, source in self._journals.items() if source.tail]
        owners = [owner for owner in self.run.owners if owner in self._journals]
        branches = [_branch_of(self._journals[owner].setup.settings) for owner in owners]
        if new := [name for name in branches if name and name not in self.run.branched]:
            heirs = owners[branches.index(new[-1]) :]
            given = self._journals[heirs[0]].setup.settings
            settings["branch"] = new[-1], {name: given.get(name) for name in BRANCHES}, heirs
        settings |= {} if live else {k: v for k, v in self.run.given.items() if k in LABELS}
        has_files = all(tail.has_files for tail in self.tails())
        defaults = {} if "default_name" in settings else self.defaults
        return defaults | settings | {"live": live, "has_files": has_files}

    def config(self, is_joined: bool = False) -> tuple[dict[str, Any], set[str]]:
        """The config, and the names whose values replace those that the run has."""
        config: dict[str, Any] = {}
        overwriting: set[str] = set()
        for source in self.sources():
            setup, excludes = source.setup, self._routes(source, 0).excludes
            values = {**setup.arguments}
            if isinstance(source, BareFiles):
                config = {k: v for k, v in source.sent_before.items() if not excludes(k)} | config
            values = {k: v for k, v in values.items() if not excludes(k)} | {**setup.config}
            config |= values | (hparams := {**setup.hparams})
            is_current = _tail_of(source) is not None
            overwriting.update((hparams if is_current else ()) if is_joined else values | hparams)
        if starts := self.slurm_starts():
            config["slurm_starts"] = starts
            overwriting.add("slurm_starts")
        return config, overwriting

    def slurm_starts(self) -> list[dict[str, Any]]:
        starts = [source.setup.settings.get("slurm") for source in self.sources()]
        return [
            start for index, start in enumerate(starts) if start and start not in starts[:index]
        ]

    def definitions(self) -> dict[str, Any]:
        return {k: v for source in self.sources() for k, v in source.setup.define.copy().items()}

    def is_live(self) -> bool:
        return any(source.is_live for source in self._journals.values())

    def exit_code(self) -> int:
        return 1 if (code := self.ending()) is None else code

    def ending(self) -> int | None:
        """The status of the last process to write: None if it was killed, and 0 while it lives."""
        journals = [source for source in self.sources() if isinstance(source, Source)]
        if not journals:
            return self.run.exit_code
        last = journals[-1].setup.settings.get("process")
        journals = [source for source in journals if source.setup.settings.get("process") == last]
        if any(not (source.is_live or source.setup.end) for source in journals):
            return None
        ends = [source.setup.end for source in journals if source.setup.end]
        return int(max(ends, key=lambda end: end["time"])["exit_code"]) if ends else 0

    def _of(self, stream: str) -> tuple[Source, BareFiles | None]:
        return self._journals[stream], self._bare.get(stream)

    def _find_unindexed(self, source: Source, files: list[str]) -> None:
        """A crash of the machine can leave a journal shorter than its event files."""
        paths = {file: self._folder / file for file in (*files, *source.indexed)}
        sizes = {file: path.stat().st_size for file, path in paths.items() if path.exists()}
        source.refresh()  # after the sizes, in case the writer lives where its lock is not seen
        starts = {file: source.indexed.get(file, 0) for file in sizes}
        if starts := {file: start for file, start in starts.items() if start < sizes[file]}:
            self._add_bare(source.stream, source.setup.settings, starts)

    def _add_bare(self, after: str, settings: dict[str, Any], starts: dict[str, int]) -> None:
        if after not in self._bare:
            self._bare[after] = BareFiles(self._folder, settings, self._on_problem)
        self._bare[after].starts |= starts


def _tail_of(source: AnySource) -> Tail | None:
    return source.tail if isinstance(source, Source) else None


def _branch_of(settings: dict[str, Any]) -> str | None:
    """Names a rewind or a fork. All the writers of a process ask for the same one."""
    moment = settings.get("resume_from") or settings.get("fork_from")
    return moment and f"{settings['process']} {moment}"
