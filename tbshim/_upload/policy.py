"""How a host sets up an uploader, and how it stops one."""

from dataclasses import dataclass, field
from typing import Any

from tbshim._base.threads.worker import Flag


@dataclass(frozen=True)
class UploadPolicy:
    """How an uploader behaves. Its host chooses this once."""

    idle_seconds: float  # an open row is sent when it has had no new value for this long
    wait_out_outages: bool = True  # at shutdown too, until the deadline
    takes_over: bool = False  # another uploader may have sent points of the live streams
    default_labels: dict[str, Any] = field(default_factory=dict)  # for a run without a name
    idle_count: int | None = None  # see `Patience`


@dataclass(frozen=True)
class StopSignals:
    """How a host, on any thread, tells an uploader to stop. A flag is never cleared."""

    # Someone is waiting for the end, so errors are no longer retried for ever.
    shutdown: Flag = field(default_factory=Flag)
    # The time for the shutdown has run out, so nothing is retried.
    deadline_passed: Flag = field(default_factory=Flag)
    # Stop reading after the current batch.
    interrupted: Flag = field(default_factory=Flag)
