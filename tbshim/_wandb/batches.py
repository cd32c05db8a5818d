"""Hands many rows to wandb's own thread at once.

`run.log` waits for that thread after every row, which takes the GIL from training several times.
"""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import wandb
from wandb.proto.wandb_server_pb2 import ServerRequest  # type: ignore[attr-defined]


class _Collector(list[bytes]):
    """Plays the socket, since each write to the real one gives the GIL away."""

    write = list.append

    async def drain(self) -> None:
        """There is always room."""


@contextlib.contextmanager
def batched(run: wandb.Run) -> Iterator[None]:
    """Hold this thread's rows back until the end, or until it publishes anything else."""
    interface: Any = run._interface
    client: Any = getattr(interface, "_client", None)
    has_parts = all(hasattr(interface, name) for name in ("_publish", "_assign", "_asyncer"))
    if not (has_parts and hasattr(client, "_writer")):
        yield  # another version of wandb
        return
    publish, thread, held = interface._publish, threading.get_ident(), list[ServerRequest]()

    async def write() -> None:
        corked = copy.copy(client)
        corked._writer = _Collector()
        for request in held[:-1]:
            await corked.publish(request)
        client._writer.write(b"".join(corked._writer))
        await client.publish(held[-1])  # it waits for room, and raises if the core is gone

    def send() -> None:
        if held:
            interface._asyncer.run(write)
            held.clear()

    def hold(record: Any, **options: Any) -> None:
        if threading.get_ident() == thread:
            if record.request.HasField("partial_history"):
                interface._assign(record)
                held.append(ServerRequest(record_publish=record))
                return
            send()
        publish(record, **options)

    interface._publish = hold
    try:
        yield
        send()
    finally:
        del interface._publish
