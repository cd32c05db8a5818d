"""Turns errors into log lines, once per cause."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from tbshim._base.config import WandBConfig, chosen
from tbshim._base.redact import scrub
from tbshim._base.worker import Flag, Worker, on_worker

_MAX_CAUSES = 1000

_Function = TypeVar("_Function", bound=Callable[..., Any])
_logger = logging.getLogger("tbshim")
# The program may wait for a worker while it holds a logging handler's lock, so none of them logs.
_voice = Worker("log lines", lambda what, error: None)


class Reporter:
    """Says each thing once. Unguarded, it keeps a worker's error for the caller to raise."""

    def __init__(self, guarded: bool = True, speaks_flags: bool | None = None) -> None:
        self.guarded, self.speaks_flags = guarded, speaks_flags  # else hints are in Python
        self._said: set[object] = set()
        self._unraised: list[Exception] = []
        self._last_line: Flag | None = None

    def say(self, message: str) -> None:
        log = functools.partial(_logger.warning, "tbshim: %s", scrub(message))
        if on_worker():
            self._last_line = _voice.put(log)
        else:
            self.wait_for_lines()
            log()

    def wait_for_lines(self) -> None:
        line, self._last_line = self._last_line, None
        if line:
            line.wait(1)

    def once(self, cause: object, message: str) -> None:
        if cause in self._said or len(self._said) >= _MAX_CAUSES:
            return
        self._said.add(cause)
        self.say(message)
        if len(self._said) == _MAX_CAUSES:
            self.say(f"that is {_MAX_CAUSES} distinct problems; stats() still counts losses")

    def failure(self, what: str, error: Exception) -> None:
        is_ours = type(error).__module__.startswith("tbshim")
        message = f"{what}: {error}" if is_ours else f"{what}: {type(error).__name__}: {error}"
        if not self.guarded and (what, type(error)) not in self._said:
            self._unraised.append(error)
        self.once((what, type(error)), message)

    def raise_worker_error(self) -> None:
        if self._unraised:
            raise self._unraised.pop(0)


@overload
def try_catch_guard(function: _Function) -> _Function: ...
@overload
def try_catch_guard() -> Callable[[_Function], _Function]: ...
def try_catch_guard(function: Callable[..., Any] | None = None) -> Any:
    """Make an Exception cost only the call: it is logged once per cause, and None is returned.

    On a method of an object whose `cfg.try_catch_guard` is False, errors raise.
    """
    if function is None:
        return try_catch_guard
    fallback = Reporter()

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            owner = args[0] if args else None
            reporter = cast(Reporter, getattr(owner, "_tbshim_reporter", fallback))
            if not _is_guarded(getattr(owner, "cfg", None), reporter.guarded):
                raise
            candidates = (*args[:2], *map(kwargs.get, ("tag", "main_tag")))
            tag = next((repr(value) for value in candidates if isinstance(value, str)), "")
            name = function.__name__.removeprefix("_tbshim").lstrip("_")
            reporter.failure(f"{name}({tag}) was skipped", error)
            return None

    return guarded


def _is_guarded(cfg: Any, otherwise: bool) -> bool:
    """The program may change `cfg` at any time; `install()` fills only what that leaves unset."""
    if isinstance(cfg, WandBConfig):
        return bool(chosen(cfg).get("try_catch_guard", otherwise))
    return getattr(cfg, "try_catch_guard", otherwise)
