"""Passes the logging calls of forked children to their parent's writer, as tensorboardX does.

Each child has its own pipe, so a child that is killed blocks no other. A call is in the pipe when
it returns, so nothing is lost when a pool terminates its workers.
"""

import contextlib
import dataclasses
import os
import threading
import weakref
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._base.threads import Worker
from tbshim._writer.dispatch import FLUSH_SECONDS, CallInfo

# More than a pipe holds, so one round gets all that was sent before it began.
_CALLS_PER_ROUND = 4096
_BUSY_POLL_SECONDS = 0.001
_IDLE_POLL_SECONDS = 0.1

# The sessions that accept such calls, by `id`. A fork keeps the ids, and so serves grandchildren.
receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_from_children: list[Connection] = []
_to_parent: Connection | None = None
_send_lock = threading.RLock()
_forking = threading.local()  # its `pipe` is for the fork that this thread is making


def send_to_parent(session: object, info: CallInfo, *call: Any) -> bool:
    """Send a call, and wait while the pipe is full. Return False if no parent accepts it."""
    with _send_lock, contextlib.suppress(OSError):
        if _to_parent and id(session) in receivers:
            info = dataclasses.replace(info, recorder=None)  # type: ignore[arg-type]
            _to_parent.send((id(session), info, call))
            return True
    return False


def wait_for_calls(session: object) -> None:
    """Wait until the calls that children have made so far are queued."""
    if _from_children and id(session) in receivers:
        _worker.put(_receive).wait(FLUSH_SECONDS)


def _receive() -> float | None:
    """Queue the children's calls. Return the seconds until the next round, if a child is left."""
    ready = wait(_from_children.copy(), timeout=0)
    for pipe in _from_children.copy():
        if pipe in ready:
            _receive_from(pipe)
    if not _from_children:
        return None
    return _BUSY_POLL_SECONDS if ready else _IDLE_POLL_SECONDS


def _receive_from(pipe: Connection) -> None:
    for _ in range(_CALLS_PER_ROUND):
        try:
            if not pipe.poll():
                return
            session_id, info, call = pipe.recv()
        except (EOFError, OSError):  # the child has ended, perhaps in the middle of a call
            _from_children.remove(pipe)
            pipe.close()
            return
        if session := receivers.get(session_id):
            info.recorder = session.recorder
            session.submit(info, *call)


def _before_fork() -> None:
    _forking.pipe = None
    if receivers:
        with contextlib.suppress(OSError):  # the child then warns that its points are not written
            _forking.pipe = Pipe(duplex=False)


def _in_parent() -> None:
    if pipe := getattr(_forking, "pipe", None):
        read_end, write_end = pipe
        write_end.close()
        _from_children.append(read_end)
        _worker.put()


def _in_child() -> None:
    global _to_parent, _send_lock
    _send_lock = threading.RLock()
    _to_parent = None
    if pipe := getattr(_forking, "pipe", None):
        read_end, _to_parent = pipe
        read_end.close()
    while _from_children:  # or a sibling would not notice the parent's death
        _from_children.pop().close()


_worker = Worker("forked workers", Reporter().failure, _receive)
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
