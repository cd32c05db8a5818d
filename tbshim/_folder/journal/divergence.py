"""Finds the series whose values have stopped being finite, for a stream's journal."""

import math
from collections.abc import Container, Sequence
from itertools import compress
from typing import NamedTuple

# A loss scaler in fp16 overflows once or twice in a row, and then recovers.
BAD_POINTS = 5


class Divergence(NamedTuple):
    """The latest points of a series, none of which is finite."""

    first_step: int
    points: int  # counted up to BAD_POINTS
    # The same for series that went together. Groups are numbered from 1; a series has 0 while it
    # is in none, which is for good if the stream has had no finite point of it.
    group: int = 0

    @property
    def is_sure(self) -> bool:
        return self.points >= BAD_POINTS


class DivergenceFinder:
    """Is told of a stream's numbers, in their order. While all are finite, it only adds them up."""

    def __init__(self) -> None:
        self._bad: dict[str, Divergence] = {}
        self._never_finite: set[str] = set()
        self._groups = 0
        self._finite_since_group: set[str] = set()
        self._written: set[str] = set()
        self._news: dict[str, Divergence | None] = {}

    def add(
        self,
        tags: Sequence[str],
        values: Sequence[float],
        steps: Sequence[int],
        earlier_tags: Container[str],
    ) -> None:
        """`earlier_tags` are those that the stream has had before these points."""
        if not self._bad and math.isfinite(sum(values)):
            return
        are_finite = list(map(math.isfinite, values))
        suspects = self._bad.keys() | set(compress(tags, (not finite for finite in are_finite)))
        groups_before = self._groups
        self._finite_since_group |= set(tags) - suspects
        seen: set[str] = set()
        for index in compress(range(len(tags)), map(suspects.__contains__, tags)):
            tag = tags[index]
            if are_finite[index]:
                self._note_finite(tag)
            else:
                self._note_bad(tag, steps[index], tag in seen or tag in earlier_tags)
            seen.add(tag)
            if self._groups > groups_before:
                groups_before = self._groups
                self._finite_since_group = set(tags[index:]) - suspects

    def take_news(self) -> dict[str, Divergence | None]:
        """Return the entries that are due in the journal. None says that a series has recovered."""
        news, self._news = self._news, {}
        return news

    def _note_finite(self, tag: str) -> None:
        self._finite_since_group.add(tag)
        self._never_finite.discard(tag)
        self._bad.pop(tag, None)
        if tag in self._written:
            self._written.remove(tag)
            self._news[tag] = None

    def _note_bad(self, tag: str, step: int, has_earlier_point: bool) -> None:
        before = self._bad.get(tag, Divergence(step, 0))
        if before.is_sure:
            return
        self._bad[tag] = bad = before._replace(points=before.points + 1)
        if not has_earlier_point:  # or a restart would take it to have been finite here
            self._never_finite.add(tag)
            self._write(tag, bad)
        if not bad.is_sure:
            return
        if bad.group or tag in self._never_finite:
            self._write(tag, bad)
        elif self._has_gone_with_last_group(tag):
            self._write(tag, bad._replace(group=self._groups))
        else:
            self._begin_group()

    def _has_gone_with_last_group(self, tag: str) -> bool:
        """A series that is seldom logged shows it much later."""
        is_group_bad = any(0 < bad.group == self._groups for bad in self._bad.values())
        return is_group_bad and tag not in self._finite_since_group

    def _begin_group(self) -> None:
        self._groups += 1
        for tag, bad in list(self._bad.items()):
            if not (bad.group or tag in self._never_finite):
                self._write(tag, bad._replace(group=self._groups))

    def _write(self, tag: str, bad: Divergence) -> None:
        self._bad[tag] = self._news[tag] = bad
        self._written.add(tag)
