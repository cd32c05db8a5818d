"""The names of tbshim's event files, and what they say of their writer."""

import itertools
import os
import re
import socket
import time

_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")
_ORIGIN = re.compile(r"tfevents\.\d+\.(.+)\.\d+\.tbshim-")

_file_numbers = itertools.count()


def new_file_name(writer_id: str, suffix: str) -> str:
    """Return a name for a writer's next event file."""
    # TensorBoard reads a folder's files in name order, hence the padding.
    ending = f"{next(_file_numbers):06d}.tbshim-{writer_id}{suffix}"
    return f"events.out.tfevents.{int(time.time()):010d}.{this_origin()}.{ending}"


def new_name_for_wandb_alone(writer_id: str) -> str:
    """Return a name for a file of events that TensorBoard is not to read."""
    return f"tbshim-{next(_file_numbers):06d}.tbshim-{writer_id}.events"


def this_origin() -> str:
    """Return this host and process, as the name of an event file has them."""
    return f"{socket.gethostname()}.{os.getpid()}"


def origin_of_file(file: str) -> str:
    """Return `this_origin` of the tbshim writer that made an event file; "" if that is unknown."""
    match = _ORIGIN.search(os.path.basename(file))
    return match[1] if match else ""


def writer_of_file(file: str) -> str | None:
    """Return the id of the tbshim writer that made an event file; None for any other writer."""
    if match := _WRITER_ID.search(os.path.basename(file)):
        return match[1]
    return None


def stream_of_file(file: str) -> str:
    """Return the name under which a run lists an event file: its writer's id, or its own path."""
    return writer_of_file(file) or file
