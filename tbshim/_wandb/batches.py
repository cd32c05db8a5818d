"""Hands many rows to wandb's own thread at once.

`run.log` waits for that thread after every row, which takes the GIL from training several times.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import wandb
from wandb.proto.wandb_server_pb2 import ServerRequest  # type: ignore[attr-defined]


@contextlib.contextmanager
def batched(run: wandb.Run) -> Iterator[None]:
    """Hold this thread's rows back until the end, or until it publishes anything else."""
    interface: Any = run._interface
    if not all(hasattr(interface, name) for name in ("_publish", "_assign", "_asyncer", "_client")):
        yield  # another version of wandb
        return
    publish, thread, held = interface._publish, threading.get_ident(), list[ServerRequest]()

    async def write() -> None:
        for request in held:
            await interface._client.publish(request)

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
