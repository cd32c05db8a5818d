"""Whose run a writer feeds, and so who may end it. docs/sharing.md has the rules as a table."""

import contextlib
import enum
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import wandb
from wandb.sdk.lib.module import unset_globals
from wandb.sdk.wandb_init import _set_global_run

from tbshim._base.guard import Reporter
from tbshim._base.plain import plain_config
from tbshim._base.records import Note
from tbshim._base.worker import Flag
from tbshim._replica.live import LiveFollower
from tbshim._wandb import sdk
from tbshim._wandb.late_init import Request
from tbshim._wandb.link import WandbLink
from tbshim._wandb.taps import Taps, patched, settings_of

# A program that calls `wandb.init` just after its first point should find no run in the way.
_GRACE_SECONDS = 1
_GRACE_AFTER_FINISH_SECONDS = 30
_RUN_START_SECONDS = 15


class Owner(enum.Enum):
    NONE = enum.auto()  # the run has ended
    OURS = enum.auto()
    PROGRAM = enum.auto()


class Writer(Protocol):
    log_dir: str
    options: dict[str, Any]
    names: dict[str, Any]  # the project, entity, run id and slot that its code asks for
    reporter: Reporter
    follows_programs_finish: bool

    def note(self, note: Note) -> None: ...
    def describe(self, note: Note) -> None: ...
    def is_second(self) -> bool: ...
    def end_stream(self, exit_code: int) -> None: ...
    def changing_run(self, keeps_points: bool) -> contextlib.AbstractContextManager[None]: ...


_shares: list["Share"] = []
_last_ended: dict[str, Flag] = {}  # by log folder
_our_runs: weakref.WeakSet[wandb.Run] = weakref.WeakSet()
_expecting: dict[Writer, contextlib.ExitStack] = {}
_init_patch = contextlib.ExitStack()
_parents_run: object = None


def programs_run() -> wandb.Run | None:
    run = wandb.run
    return None if run is _parents_run or run in _our_runs else run


def expect(writer: Writer) -> None:
    """Join before the first point if the program begins a row, as `wandb.watch` does.

    Once wandb has those values, our first row would go over them.
    """

    def log(original: Any, data: Any, step: Any = None, commit: Any = None) -> None:
        if commit is False and step is None and run:
            stop_expecting(writer)
            writer.note(Note("send", {}))
            original = run._log
        original(data, step, commit)

    if (run := programs_run()) and not run.disabled and not (_shares or _expecting):
        _expecting.setdefault(writer, contextlib.ExitStack()).enter_context(
            patched(run, "_log", log)
        )


def stop_expecting(writer: Writer | None = None) -> None:
    for expectant in list(_expecting):
        if writer in (None, expectant):
            _expecting.pop(expectant).close()


def share_for(writer: Writer) -> "Share":
    """Decide, at a writer's first point, which run it feeds."""
    stop_expecting()
    run = programs_run()
    share = next((s for s in _shares if s.is_programs and s.link.last_run is run), None)
    if run and not share:
        share = Share(writer, run)
    elif not (share and share.suits(writer)):
        ours = (s for s in _shares if not s.is_programs and s.folder == writer.log_dir)
        share = next((s for s in ours if s.suits(writer)), None) or Share(writer, None)
    share.admit(writer)
    return share


class Share:
    """One run and the writers that feed it, from their first point until it ends."""

    def __init__(self, writer: Writer, joined: wandb.Run | None) -> None:
        self.owner = Owner.PROGRAM if joined else Owner.OURS
        self.folder, self.names, self.writers = writer.log_dir, writer.names, list[Writer]()
        self.is_global: bool = bool(joined) or not any(share.is_global for share in _shares)
        self.is_leftover = writer.follows_programs_finish and not joined
        self.environment = dict(os.environ)
        self._last_writer, self._prefixes = writer, dict[str, str]()
        self._taps = Taps(lambda note: [*self.writers, self._last_writer][0].note(note))
        self._log_before, self._runs = wandb.log, list[wandb.Run]()
        self.options = sdk.options_of(joined) if joined else {}
        self.link = WandbLink(writer.options | self.options, writer.reporter, joined)
        self.link.on_start = self._started
        grace = _GRACE_AFTER_FINISH_SECONDS if self.is_leftover else _GRACE_SECONDS
        after = _last_ended.get(self.folder)
        self.follower = LiveFollower(self.link, writer.reporter, after, grace, in_trainer=True)
        _shares.append(self)
        if joined:
            self._runs.append(joined)
            self._taps.attach(joined, self._finished_by_program)
            self.follower.wanted.set()
        elif self.is_global:
            wandb.log = self._taps.log  # it would raise until the run has started
        _watch_init()

    @property
    def is_programs(self) -> bool:
        return self.owner is Owner.PROGRAM

    @property
    def run(self) -> wandb.Run | None:
        return self.link.last_run

    @property
    def url(self) -> str | None:
        return self.link.url

    @property
    def dies_with_us(self) -> bool:
        """Not so a run that another process of the program has started, and goes on with."""
        run = self.run if self.is_programs else None
        return not (run and (run.disabled or run._is_attached or not run.settings.x_primary))

    def suits(self, writer: Writer) -> bool:
        """A writer that names another run gets that one."""
        run = settings_of(self._runs[-1]) if self.is_programs else {}
        return all(v in (self.names.get(k), run.get(k)) for k, v in writer.names.items())

    def admit(self, writer: Writer) -> None:
        self.writers.append(writer)
        if self.is_programs:
            self._describe(writer)

    def dismiss(self, writer: Writer) -> None:
        """Call before the writer's stream is ended. The last one to go ends the share."""
        self.writers.remove(writer)
        self._last_writer = writer
        if self.is_programs:  # it may have been renamed
            writer.describe(Note("settings", settings_of(self._runs[-1])))
        if not self.writers:
            if self.is_programs:
                self._runs, self.is_global = [], False
            self.owner, _last_ended[self.folder] = Owner.NONE, self.follower.ended
            _shares.remove(self)
            self.let_go()

    def let_go(self) -> None:
        """Undo the patches. The follower may start the run as it ends, so this is done twice."""
        self._taps.detach()
        if wandb.run in self._runs:
            unset_globals()
        if self.is_global and wandb.run is None and not any(s.is_global for s in _shares):
            # Like any call after close(), the program's next `wandb.log` reopens the writer.
            wandb.log = self._taps.log if self._taps.has_logged else self._log_before
        _watch_init()

    def kill_core(self) -> None:
        sdk.kill_core()

    def hand_over(self, request: Request) -> wandb.Run | None:
        """Make our run the program's, if it can be started."""
        self.follower.wanted.set()
        run = self.link.give_up_ownership(_RUN_START_SECONDS)
        if run:
            self.owner = Owner.PROGRAM
            _our_runs.difference_update(self._runs)
            wandb.setup().add_active_run(run)
            if not request.makes_new:
                _set_global_run(run)
            request.apply_to(run)
            for writer in self.writers:
                self._describe(writer)
            _watch_init()
        return run

    def _started(self, run: wandb.Run) -> None:
        """On the follower's thread: it has started the run, or started it again after a fault."""
        earlier, self._runs = self._runs, [*self._runs, run]
        _our_runs.update(self._runs)
        if self.is_programs:  # its core process has died
            self.owner, self.is_leftover = Owner.OURS, True
            _watch_init()
        if self.owner is Owner.OURS:
            self._taps.attach(run, self._finished_by_program)
            for stale in earlier:  # the program may hold on to it
                stale.__dict__ = vars(run)
            if self.is_global and programs_run() is None:
                _set_global_run(run)

    def _describe(self, writer: Writer) -> None:
        """Put the program's run in the journal, for a later sync."""
        run, folder = self._runs[-1], writer.log_dir
        if folder not in self._prefixes:
            name = os.path.basename(folder)
            name = os.path.relpath(folder) if f"{name}/" in self._prefixes.values() else name
            is_second = writer.is_second() or "" in self._prefixes.values()
            self._prefixes[folder] = f"{name}/" if is_second else ""
        place = {"prefix": self._prefixes[folder], "home": os.path.relpath(self.folder, folder)}
        writer.describe(Note("settings", settings_of(run) | place))
        writer.describe(Note("config", plain_config(dict(run.config), None)))

    def _finished_by_program(
        self, finish: Callable[..., None], exit_code: int | None = None
    ) -> None:
        is_programs, self._taps.has_logged = self.is_programs, False
        self._taps.note_the_end()
        for writer in self.writers[::-1]:
            writer.end_stream(exit_code or 0)
        if is_programs:
            finish(exit_code)
            self.follower.confirm()


def _init(init: Callable[..., wandb.Run], *args: Any, **kwargs: Any) -> wandb.Run:
    """The program's `wandb.init`, while a run is ours."""
    ours = [share for share in _shares if share.owner is Owner.OURS]
    request = Request(init, args, kwargs)
    if request.makes_new or programs_run():
        ours = [share for share in ours if request.takes_id_of(share.link)]
    first = next((s for s in ours if s.is_global or request.takes_id_of(s.link)), None)
    if first is None:
        return request.run()
    first.follower.claimed.wait(_RUN_START_SECONDS)
    is_other = request.names_other_than(first.link, first.environment)
    run = None if is_other or first.is_leftover else first.hand_over(request)
    movers = [first] if run is None else []
    movers += [s for s in ours if s is not first and s.names.items() <= first.names.items()]
    leaving: list[tuple[Writer, bool]] = []
    for share in movers:
        # What is in one run stays in that run alone, unless the program has named another.
        started = share.link.cancel()
        keeps_points = not started or (share is first and not share.is_leftover)
        if share is first and is_other and keeps_points:
            left = f", and leaves run {started.id} behind" if started else ""
            share.writers[0].reporter.say(f"the writer moves to the program's run{left}")
        leaving += [(writer, keeps_points) for writer in share.writers]
    with contextlib.ExitStack() as afterwards:
        for writer, keeps_points in reversed(leaving):  # they come back in their order
            afterwards.enter_context(writer.changing_run(keeps_points))
        if request.takes_id_of(first.link) and not run:
            first.follower.ended.wait(_RUN_START_SECONDS)
        return run or request.run()


def _watch_init() -> None:
    is_needed = any(share.owner is Owner.OURS for share in _shares)
    _init_patch.close()
    if is_needed:
        _init_patch.enter_context(patched(wandb, "init", _init))


def _forget_parent() -> None:
    global _parents_run
    _parents_run = wandb.run
    _shares.clear()
    _last_ended.clear()
    _expecting.clear()


os.register_at_fork(after_in_child=_forget_parent)
