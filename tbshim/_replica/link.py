"""What the follower asks of W&B, and how that can fail."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from tbshim._replica.registry import Claim
from tbshim._replica.rows import Row


class Unreachable(Exception):
    """The server does not answer; it may later."""


class GaveUp(Exception):
    """Nothing more will reach this run."""


class Cancelled(GaveUp):
    """The program has started a run in the place of this one."""


class Unreadable(Exception):
    """The run's rows cannot be read back."""


class Link(Protocol):
    """Any exception but GaveUp means that the run is to be dropped, and connected again."""

    claim: Claim
    is_joined: bool  # the run is the program's

    def is_disabled(self) -> bool: ...

    def connect(self, settings: Mapping[str, Any], config: Mapping[str, Any]) -> int:
        """Start or resume the run. Every row below the step returned is in it."""

    def next_step(self) -> int: ...

    def rows(self, start: int, stop: int) -> Iterable[Mapping[str, Any]]:
        """Read the run's rows back, by `_step`."""

    def define(self, axes: Mapping[str, str], programs: Mapping[str, Any]) -> None:
        """Give series their x-axes, unless the program's own definitions cover them."""

    def log(self, rows: list[Row], refuse: Callable[[Row, str, Exception], None]) -> None:
        """`refuse` hears of each value that is left out."""

    def update(self, part: str, values: Mapping[str, Any], overwrite: bool) -> None:
        """Write to the "config" or the "summary"."""

    def alert(self, title: str, text: str, level: str) -> None: ...

    def check(self) -> None:
        """Raise for a fault that has raised nothing yet."""

    def finish(self, exit_code: int, was_preempted: bool) -> None: ...

    def has_ended_whole(self) -> bool:
        """Whether the run has been finished, with every row in it."""

    def drop(self, exit_code: int) -> None: ...
