"""What each kind of journal record must look like, so that an odd one costs only itself."""

from typing import Any

import msgspec

from tbshim._folder.journal.stream_settings import StreamSettings


class _Exact(msgspec.Struct, forbid_unknown_fields=True):
    """A record whose meaning might change with a field that we do not know."""


class _Definition(_Exact):
    step_metric: str | None = None
    step_sync: bool | None = None
    hidden: bool | None = None
    summary: Any = None


class _End(msgspec.Struct):
    exit_code: int
    time: float
    awaits_exit: bool = False


class _File(_Exact):
    file: int
    name: str
    is_given_up: bool = False


class _Events(_Exact):
    file: int
    start: int
    end: int
    count: int
    step: int = 0
    subfolder: str = ""
    exact: str = ""
    instead: list[tuple[int, str, Any]] = []


class _Log(_Exact):
    step: int
    joins: bool
    holds: bool
    values: dict[str, Any]
    walltime: float
    lacks: list[str] = []


class _Summary(_Exact):
    values: dict[str, Any]
    removed: list[str] = []
    by_program: bool = False
    of_trial: bool = False
    lacks: list[str] = []


class _Alert(_Exact):
    title: str
    text: str
    level: str


class _Table(_Exact):
    tag: str
    step: int
    walltime: float
    header: list[str]
    labels: list[list[str]] | None
    cells: list[Any]


_SHAPES: dict[str, Any] = {
    "settings": StreamSettings,
    "trials": dict[str, dict[str, Any]],
    "define": dict[str, _Definition],
    "series": dict[str, tuple[int, int | None, int, int]],
    "not_finite": dict[str, tuple[int, int, int] | None],
    "live": dict[str, int],
    "end": _End,
    "file": _File,
    "events": _Events,
    "log": _Log,
    "summary": _Summary,
    "alert": _Alert,
    "table": _Table,
}


def check_record(topic: str, data: dict[str, Any]) -> None:
    """Raise ValueError unless a record has the shape of its topic."""
    if shape := _SHAPES.get(topic):
        msgspec.convert(data, shape)
