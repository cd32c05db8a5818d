"""Has a thread with much to do leave the GIL to training, every few milliseconds.

Otherwise training waits 5 ms for it each time that it lets go, which torch does in every operation.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter, sleep
from typing import TypeVar

_WORK_SECONDS = _REST_SECONDS = 0.002

_Item = TypeVar("_Item")


class _Pace(threading.local):
    may_rest: Callable[[], bool] | None = None
    rest_at = 0.0


_pace = _Pace()


@contextlib.contextmanager
def resting_while(may_rest: Callable[[], bool]) -> Iterator[None]:
    """Within this, the thread rests in its `paced` loops."""
    _pace.may_rest, _pace.rest_at = may_rest, perf_counter() + _WORK_SECONDS
    try:
        yield
    finally:
        _pace.may_rest = None


def paced(items: Iterable[_Item]) -> Iterable[_Item]:
    return _with_rests(items, _pace.may_rest) if _pace.may_rest else items


def _with_rests(items: Iterable[_Item], may_rest: Callable[[], bool]) -> Iterator[_Item]:
    for item in items:
        if perf_counter() > _pace.rest_at:
            if may_rest():
                sleep(_REST_SECONDS)
            _pace.rest_at = perf_counter() + _WORK_SECONDS
        yield item
