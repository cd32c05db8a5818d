"""Makes a thread with much to do leave the GIL to training, every few milliseconds.

Otherwise training waits 5 ms for it each time that it lets go, which torch does in every operation.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter, sleep
from typing import TypeVar

# Less than Python's switch interval of 5 ms, and long beside the cost of a sleep.
_WORK_SECONDS = 0.002
# Training has the GIL for four fifths of the time, and a backlog still shrinks by thousands of
# points a second.
_REST_SECONDS = 0.008

_Item = TypeVar("_Item")


class _ThreadState(threading.local):
    """Whether this thread rests, and when it is next to."""

    may_rest: Callable[[], bool] | None = None
    rest_at = 0.0
    wait_for_gil = 0.0  # how much longer than asked for the last rest took


_state = _ThreadState()


@contextlib.contextmanager
def resting_while(may_rest: Callable[[], bool]) -> Iterator[None]:
    """Within this block, the thread rests in its `paced` loops whenever `may_rest` allows."""
    _state.may_rest = may_rest
    _state.rest_at = perf_counter() + _WORK_SECONDS
    try:
        yield
    finally:
        _state.may_rest = None


def paced(items: Iterable[_Item]) -> Iterable[_Item]:
    """Return the same items; inside `resting_while`, with rests between them."""
    if _state.may_rest is None:
        return items
    return _with_rests(items)


def _with_rests(items: Iterable[_Item]) -> Iterator[_Item]:
    for item in items:
        if perf_counter() > _state.rest_at:
            if _state.may_rest and _state.may_rest():
                _rest()
            _state.rest_at = perf_counter() + _WORK_SECONDS
        yield item


def _rest() -> None:
    """A step that holds the GIL makes the thread wait for it afterwards, which is rest too."""
    seconds = max(_WORK_SECONDS, _REST_SECONDS - _state.wait_for_gil)
    start = perf_counter()
    sleep(seconds)
    _state.wait_for_gil = perf_counter() - start - seconds
