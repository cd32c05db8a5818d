"""Passes the calls of forked children to their parent's writer, as tensorboardX does.

Each child has a pipe of its own, so one that is killed holds up no other. A call is in that pipe
when it returns, so nothing is lost when a pool terminates its workers.
"""

import contextlib
import os
import threading
import weakref
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Protocol

from tbshim._base.records import CallKind
from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Worker

# More than a pipe holds, so one round gets all that was sent before it began.
_CALLS_IN_A_ROUND = 4096
_BUSY_SECONDS = 0.001
_IDLE_SECONDS = 0.1


class ForwardedCall(NamedTuple):
    """The arguments of `Session.submit`, less the recorder."""

    kind: CallKind
    subfolder: str
    to_wandb: bool
    media_bytes: int
    tag: str
    value: Any
    step: Any
    walltime: float
    is_setting: bool


class Receiver(Protocol):
    """A session that takes the calls of its copies in forked children."""

    def submit_forwarded(self, call: ForwardedCall) -> None: ...


# By `id`, which a fork keeps. A child keeps its parent's too, and so serves its own children.
receivers: weakref.WeakValueDictionary[int, Receiver] = weakref.WeakValueDictionary()

_from_children: list[Connection] = []
_to_parent: Connection | None = None
_sending = threading.RLock()
_forking = threading.local()  # `pipe` is for the fork that this thread is making


def send_to_parent(receiver: int, call: ForwardedCall) -> bool:
    """Return False if there is no parent any more. It waits while the pipe is full."""
    with _sending, contextlib.suppress(OSError):
        if _to_parent:
            _to_parent.send((receiver, call))
            return True
    return False


def catch_up(seconds: float) -> None:
    """Wait until the calls that children have made so far are queued, or the time is up."""
    if _from_children:
        _worker.put(_receive).wait(seconds)


def _receive() -> float | None:
    """Return how soon to look again, or None if no child is left."""
    ready = wait(_from_children.copy(), timeout=0)
    for pipe in _from_children.copy():
        if pipe in ready:
            _receive_from(pipe)
    if not _from_children:
        return None
    return _BUSY_SECONDS if ready else _IDLE_SECONDS


def _receive_from(pipe: Connection) -> None:
    for _ in range(_CALLS_IN_A_ROUND):
        try:
            if not pipe.poll():
                return
            key, call = pipe.recv()
        except (EOFError, OSError):  # the child has ended, perhaps in the middle of a call
            _from_children.remove(pipe)
            pipe.close()
            return
        if receiver := receivers.get(key):
            receiver.submit_forwarded(call)


def _before_fork() -> None:
    _forking.pipe = None
    if receivers:
        with contextlib.suppress(OSError):  # the child then says that its points are not written
            _forking.pipe = Pipe(duplex=False)


def _in_parent() -> None:
    if pipe := getattr(_forking, "pipe", None):
        reading, writing = pipe
        writing.close()
        _from_children.append(reading)
        _worker.put()


def _in_child() -> None:
    global _to_parent, _sending
    _sending = threading.RLock()
    _to_parent = None
    if pipe := getattr(_forking, "pipe", None):
        reading, _to_parent = pipe
        reading.close()
    while _from_children:  # or a sibling would not notice that the parent has gone
        _from_children.pop().close()


_worker = Worker("forked workers", Reporter().failure, _receive)
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
