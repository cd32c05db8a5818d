"""Finds the rows that the server always refuses, so that the rows behind them can arrive.

wandb uploads many rows at once, and stops for good when an upload is refused. So after a refusal,
rows are sent in groups that halve, and each group is waited for. A row that is refused alone is
held back, and the rows after it go one by one, since its neighbours may be like it. Once one has
arrived, each row that was held back is tried again, in case the server was refusing everything for
a while. Only then is it given up.
"""

from collections.abc import Callable

from tbshim._upload.rows.grouping import Row

# After this many refused rows without one that arrives, the rows may not be to blame.
_MAX_HELD_BACK = 16

# Sends rows, waits for them, and returns those that the server has refused, or lost with those.
Attempt = Callable[[list[Row]], list[Row]]


class RefusalSearch:
    """One of the next `suspects` rows is refused. With none, every row is passed on."""

    def __init__(self, suspects: int, attempt: Attempt) -> None:
        self._suspects = suspects
        self._attempt = attempt
        self._held_back: list[Row] = []  # refused once
        self._given_up: list[Row] = []  # refused twice
        self._has_passed_over = False

    @property
    def is_all_refused(self) -> bool:
        """Whether the server seems to refuse whatever it is sent."""
        return len(self._held_back) >= _MAX_HELD_BACK

    def send(self, rows: list[Row]) -> list[Row]:
        """Send rows until the search is over, and return the others."""
        while rows and (self._suspects or self._held_back):
            if self.is_all_refused:
                return self._try_newest(rows)
            size = max(1, self._suspects // 2)
            group, rows = rows[:size], rows[size:]
            lost = self._attempt(group)
            if not lost:
                self._suspects = max(0, self._suspects - len(group))
                rows = self.retry_held_back() + rows
            elif len(group) == 1:
                self._suspects = 0
                self._held_back += group
            else:
                self._suspects = len(lost)
                rows = lost + rows
        return rows

    def retry_held_back(self) -> list[Row]:
        """Give the rows that were held back their second try.

        If one arrives, the server was at fault, and the rest are returned to be sent as any others.
        """
        rows, self._held_back = self._held_back, []
        while rows and self._attempt(rows[:1]):
            self._given_up.append(rows.pop(0))
        return rows[1:]

    def has_held_back(self) -> bool:
        return bool(self._held_back)

    def take_given_up(self) -> list[Row]:
        """Remove and return the rows that were refused twice. Call it once an upload has worked."""
        rows, self._given_up = self._given_up, []
        return rows

    def take_passed_over(self) -> bool:
        """Return whether it is time to read the rows again that were neither sent nor held back."""
        is_time = self._has_passed_over and not self._held_back
        self._has_passed_over &= not is_time
        return is_time

    def _try_newest(self, rows: list[Row]) -> list[Row]:
        """A long stretch of refused rows is stepped over. They stay in the folder, as unsent."""
        has_arrived = not self._attempt(rows[-1:])
        self._has_passed_over |= len(rows) > 1 or not has_arrived
        return self.retry_held_back() if has_arrived else []
