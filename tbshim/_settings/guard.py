"""The decorator that turns an error in a logging call into a log line."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig, chosen_settings

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
    own_reporter = Reporter()

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            owner = next(iter(args), None)
            reporter: Reporter = getattr(owner, "_tbshim_reporter", own_reporter)
            if not _is_guarded(getattr(owner, "cfg", None), reporter.guarded):
                raise
            name = function.__name__.removeprefix("_tbshim").lstrip("_")
            reporter.failure(f"{name}({_tag_of_call(args, kwargs)}) was skipped", error)
            return None

    return guarded


def _tag_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for value in (*args[:2], kwargs.get("tag"), kwargs.get("main_tag")):
        if isinstance(value, str):
            return repr(value)
    return ""


def _is_guarded(config: Any, otherwise: bool) -> bool:
    """The program may change its config at any time; `install()` fills only what that leaves."""
    if isinstance(config, WandBConfig):
        return bool(chosen_settings(config).get("try_catch_guard", otherwise))
    return getattr(config, "try_catch_guard", otherwise)
