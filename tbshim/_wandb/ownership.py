"""Whose run a writer feeds, and so who may end it."""

import enum
import os
from collections.abc import Callable
from typing import Any, Protocol

import wandb
from wandb.sdk.lib.module import unset_globals
from wandb.sdk.wandb_init import _set_global_run

from tbshim._base.config import LABELS
from tbshim._base.guard import Reporter
from tbshim._base.plain import plain_config
from tbshim._base.records import Note
from tbshim._base.worker import Flag
from tbshim._replica.live import LiveFollower
from tbshim._wandb import sdk
from tbshim._wandb.link import WandbLink
from tbshim._wandb.taps import Taps


class Owner(enum.Enum):
    NONE = enum.auto()  # the run has ended
    OURS = enum.auto()
    PROGRAM = enum.auto()


class Writer(Protocol):
    log_dir: str
    options: dict[str, Any]
    reporter: Reporter

    def note(self, note: Note) -> None: ...
    def describe(self, note: Note) -> None: ...
    def end_stream(self, exit_code: int) -> None: ...


_shares: list["Share"] = []
_last_ended: dict[str, Flag] = {}  # by log folder
_parents_run: object = None


class Share:
    """One run, from a writer's first point until the run ends."""

    def __init__(self, writer: Writer) -> None:
        run = wandb.run
        is_free = run is not _parents_run and not any(share.is_global for share in _shares)
        self.is_global: bool = is_free or (run is None and not _shares)
        joined = run if is_free and run and run._interface else None
        self.owner = Owner.PROGRAM if joined else Owner.OURS
        self._writer, self._taps = writer, Taps(writer.note)
        self._log_before, self._runs = wandb.log, list[wandb.Run]()
        options = writer.options | ({"mode": "disabled"} if run and run.disabled else {})
        self.link = WandbLink(options, writer.reporter, joined)
        self.link.on_start = self._started
        after = _last_ended.get(writer.log_dir)
        self.follower = LiveFollower(writer.log_dir, self.link, writer.reporter, after)
        _shares.append(self)
        if joined:
            self._runs.append(joined)
            self._taps.attach(joined, self._finished_by_program)
            self._describe(joined)
        elif self.is_global and not (run and run.disabled):
            wandb.log = self._taps.log  # it would raise until the run has started

    @property
    def is_programs(self) -> bool:
        return self.owner is Owner.PROGRAM

    def end(self) -> None:
        """Call before the stream is ended."""
        if self.is_programs:
            self._describe(self._runs[-1], with_config=False)
            self._runs, self.is_global = [], False
        self.owner, _last_ended[self._writer.log_dir] = Owner.NONE, self.follower.ended
        _shares.remove(self)
        self.let_go()

    def let_go(self) -> None:
        """Undo the patches. The follower may start the run as it ends, so this is done twice."""
        self._taps.detach()
        if wandb.run in self._runs:
            unset_globals()
        if self.is_global and wandb.run is None and not _shares:
            # Like any call after close(), the program's next `wandb.log` reopens the writer.
            wandb.log = self._taps.log if self._taps.has_logged else self._log_before

    def kill_core(self) -> None:
        sdk.kill_core()

    def _started(self, run: wandb.Run) -> None:
        """On the follower's thread: it has started the run, or started it again after a fault."""
        earlier, self._runs = self._runs, [*self._runs, run]
        if self.is_programs:  # its core process has died
            self.owner = Owner.OURS
        if self.owner is Owner.OURS:
            self._taps.attach(run, self._finished_by_program)
            for stale in earlier:  # the program may hold on to it
                stale.__dict__ = vars(run)
            if self.is_global and (wandb.run is None or wandb.run in earlier):
                _set_global_run(run)

    def _describe(self, run: wandb.Run, with_config: bool = True) -> None:
        """Put the program's settings in the journal, for a later sync."""
        settings = {name: getattr(run, name) for name in ("project", "entity", *LABELS)}
        settings |= {"run_id": run.id, "tags": list(run.tags or ())}
        self._writer.describe(Note("settings", {k: v for k, v in settings.items() if v}))
        if with_config:
            config = plain_config(dict(run.config), None)
            self._writer.describe(Note("config", config))

    def _finished_by_program(
        self, finish: Callable[..., None], exit_code: int | None = None
    ) -> None:
        is_programs, self._taps.has_logged = self.owner is Owner.PROGRAM, False
        self._writer.end_stream(exit_code or 0)
        if is_programs:
            finish(exit_code)


def _forget_parent() -> None:
    global _parents_run
    _parents_run = wandb.run
    _shares.clear()
    _last_ended.clear()


os.register_at_fork(after_in_child=_forget_parent)
