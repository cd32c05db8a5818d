"""Notices a job that keeps sending more rows than W&B advises, and says what would do."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from tbshim._base.reporter import Reporter
from tbshim._upload.rows.grouping import Row

_ADVISED_ROWS = 1000  # a minute
_MINUTES = 5


@dataclass
class _Minute:
    """By the rows' own times, so that a backlog does not count as speed."""

    number: int
    first_step: int
    highest_step: int
    rows: int = 0


class RowRate:
    """Is told of the rows of live streams."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._minutes: deque[_Minute] = deque(maxlen=_MINUTES + 1)
        self._has_advised = False

    def add(self, rows: list[Row]) -> None:
        if self._has_advised:
            return
        for row in rows:
            # The program's own rows cannot be thinned, and a wall time is its to choose.
            if row.names_with_step or row.stepless_names or not math.isfinite(row.walltime):
                continue
            number = int(row.walltime // 60)
            if not self._minutes or number > self._minutes[-1].number:
                self._minutes.append(_Minute(number, row.step, row.step))
                self._advise(max((span.every for span in row.stamp.spans), default=1))
            minute = self._minutes[-1]
            minute.rows += 1
            minute.highest_step = max(minute.highest_step, row.step)

    def _advise(self, every: int) -> None:
        *whole, latest = self._minutes
        if len(whole) < _MINUTES or latest.number - whole[0].number != _MINUTES:
            return
        if self._has_advised or min(minute.rows for minute in whole) <= _ADVISED_ROWS:
            return
        steps = max(minute.highest_step - minute.first_step + 1 for minute in whole)
        round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        enough = next(n for n in round_numbers if steps <= n * _ADVISED_ROWS)
        if enough > every:
            self._has_advised = True
            rate = sum(minute.rows for minute in whole) // _MINUTES
            self._reporter.say(
                f"this job sends {rate:,} rows a minute, and W&B advises {_ADVISED_ROWS:,}."
                f" To thin what W&B gets, set every={enough} or TBSHIM_EVERY={enough}"
            )
