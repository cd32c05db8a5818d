"""Estimates how long the queued media will take to encode.

Event files keep the order of the calls, so every later point waits that long, and a kill loses it.
"""

import os

# With the dispatcher's own round, a point then waits about a second.
_MAX_SECONDS = 0.75
# A call costs this much, in bytes, however small its array is.
_OVERHEAD_BYTES = 20_000
# Until one has been timed: about what a PNG of noise takes, and a histogram.
_FIRST_GUESS = 100e-9
_FIRST_GUESSES = {"add_histogram": 5e-9}

_seconds_per_byte = dict(_FIRST_GUESSES)  # by method
_waiting: dict[int, tuple[str, int]] = {}  # the method and the size, by the id of the call


def has_time_for(method: str, size: int) -> bool:
    """Return whether one more call may be queued. If not, its caller is to encode it."""
    calls = list(_waiting.copy().values())
    return not calls or sum(_estimate(*call) for call in [*calls, (method, size)]) <= _MAX_SECONDS


def add(call: object, method: str, size: int) -> None:
    _waiting[id(call)] = (method, size)


def remove(call: object) -> None:
    _waiting.pop(id(call), None)


def note_encoded(method: str, size: int, seconds: float) -> None:
    """Take a call's time into the average. It includes the waits for the GIL."""
    average = (_estimate(method, size) + seconds) / 2
    _seconds_per_byte[method] = average / (size + _OVERHEAD_BYTES)


def _estimate(method: str, size: int) -> float:
    return _seconds_per_byte.get(method, _FIRST_GUESS) * (size + _OVERHEAD_BYTES)


os.register_at_fork(after_in_child=_waiting.clear)
