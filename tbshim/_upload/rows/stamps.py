"""A stamp is the text with which a row says what it holds, such as `a1b2c3d4:120-150`.

It is uploaded with the row, in one write. So a run itself says what it has, whatever has become of
the job that sent it. docs/formats.md has the grammar.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._folder.storage import stored

STAMP_KEY = "_tbshim"


@dataclass(slots=True)
class Span:
    """The positions `start` up to `end` of a stream, and how many points for W&B they hold."""

    stream: str
    start: int
    end: int
    points: int = 0
    every: int = 1  # the stream's thinning
    thinned: int = 0  # how many further points it holds, which that leaves out
    is_last: bool = False  # its points were left out in another span, and are their series' last


class RecordId(NamedTuple):
    """Names one journal record."""

    stream: str
    position: int


@dataclass(slots=True)
class Stamp:
    """The positions that went into a row, and what else the next uploader needs to know of it."""

    spans: list[Span] = field(default_factory=list)
    in_pass: int = 0  # see `SentRanges`
    repeats: int = 0  # points of the spans that the row had already, as when logged both ways
    left_out: int = 0  # points that were too large for W&B, or that wandb could not encode
    axes: dict[str, str] = field(default_factory=dict)  # of the series that begin in this row
    # By name: the summary record whose value a point of this row replaces.
    overwritten: dict[str, RecordId] = field(default_factory=dict)

    @property
    def points(self) -> int:
        return sum(span.points for span in self.spans) - self.repeats

    def to_text(self) -> str:
        text = ",".join(map(_text_of_span, self.spans))
        # The first test is a short cut for the usual row.
        if self.in_pass or self.repeats or self.left_out or self.axes or self.overwritten:
            details = {name: value for name, value in stored.to_plain(self).items() if value}
            details.pop("spans", None)
            return f"{text} {json.dumps(details, separators=(',', ':'))}"
        return text or " {}"

    @classmethod
    def from_text(cls, text: Any) -> "Stamp | None":
        """Return None for anything that is not a stamp."""
        if not (text and isinstance(text, str)):
            return None
        spans, has_details, details = text.partition(" {")
        try:
            stamp = stored.from_plain(json.loads("{" + details), cls) if has_details else cls()
            stamp.spans = [_span_in(part) for part in spans.split(",") if part]
        except stored.DAMAGED:
            return None
        return stamp


def _text_of_span(span: Span) -> str:
    text = f"{span.stream}:{span.start}-{span.end}"
    if span.points != span.end - span.start:
        text += f"/{span.points}"
    if span.every > 1:
        text += f"~{span.every}+{'last' if span.is_last else span.thinned}"
    return text


def _span_in(text: str) -> Span:
    stream, _, numbers = text.rpartition(":")
    numbers, _, thinning = numbers.partition("~")
    positions, _, points = numbers.partition("/")
    start, end = map(int, positions.split("-"))
    span = Span(stream, start, end, int(points or end - start))
    if thinning:
        every, thinned = thinning.split("+")
        span.every, span.is_last = int(every), thinned == "last"
        span.thinned = 0 if span.is_last else int(thinned)
    return span
