"""Finds a row that the server always refuses, so that the rows behind it can arrive.

wandb uploads many rows at once, and stops for good when an upload is refused. So after a refusal,
rows are sent in groups that halve, and each group is waited for. A row that is refused alone is
held back. It is tried once more after another row has arrived, in case the server was refusing
everything for a while. Only then is it counted as refused.
"""

from collections.abc import Callable

from tbshim._upload.rows import Row

# After this many refused rows without one that arrives, the rows are not to blame.
_MAX_HELD_BACK = 3


class RefusalSearch:
    """The search's state, which outlasts the connections. Each refusal ends a connection."""

    def __init__(self) -> None:
        self._suspects = 0  # one of the next so many rows is refused
        self._held_back: list[Row] = []  # refused once
        self._given_up: list[Row] = []  # refused twice, and not in the ledger yet
        self._in_flight: list[Row] = []
        self._is_second_try = False
        self._was_refused = False
        self._was_no_row_refused = False  # the last refused upload held none

    @property
    def is_making_progress(self) -> bool:
        """Whether to try again soon. If not, the server seems to refuse whatever it is sent."""
        return len(self._held_back) < _MAX_HELD_BACK and not self._was_no_row_refused

    def rows_to_skip(self) -> list[Row]:
        """Return the rows whose points are not to be built into rows again."""
        return [*self._held_back, *self._given_up]

    def note_refusal(self) -> None:
        """The last upload was refused for what it held."""
        self._was_refused = True

    def note_resumed(self, lost_rows: int) -> None:
        """The uploader has connected again, and found that so many of its rows had not arrived."""
        in_flight = self._in_flight
        self._in_flight = []
        if self._is_second_try and not lost_rows:  # it arrived just before some other fault
            del self._held_back[0]
        self._was_no_row_refused = self._was_refused and not lost_rows
        if self._was_refused and lost_rows:
            self._suspects = lost_rows
            if self._is_second_try:
                self._given_up.append(self._held_back.pop(0))
            elif len(in_flight) == 1:
                self._held_back += in_flight
        self._was_refused = False
        self._is_second_try = False

    def send(self, rows: list[Row], send_and_wait: Callable[[list[Row]], bool]) -> list[Row]:
        """Send rows until the search is over, and return the others.

        `send_and_wait` returns whether a group has arrived, and raises if it is refused.
        """
        while rows and (self._suspects or self._held_back or self._given_up):
            size = max(1, self._suspects // 2)
            self._in_flight = rows[:size]
            rows = rows[size:]
            has_arrived = send_and_wait(self._in_flight)
            self._suspects = max(0, self._suspects - len(self._in_flight))
            self._in_flight = []
            if not has_arrived:  # the server is away, and nothing can be learnt
                self._suspects = 0
                break
            self.retry_held_back(send_and_wait)
        return rows

    def retry_held_back(self, send_and_wait: Callable[[list[Row]], bool]) -> None:
        """Give each row that was refused once its second try."""
        while self._held_back:
            self._is_second_try = True
            send_and_wait(self._held_back[:1])
            self._is_second_try = False
            del self._held_back[0]

    def take_given_up(self) -> list[Row]:
        """Remove and return the rows that were refused twice. Call it once an upload has worked."""
        rows = self._given_up
        self._given_up = []
        return rows
