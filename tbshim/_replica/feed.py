"""Puts the pieces of a source that a run lacks into rows and the summary."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tbshim._base.pace import paced
from tbshim._base.records import Media, Note, Piece
from tbshim._replica.ledger import Held
from tbshim._replica.routes import MAX_NAMES, STEP_AXIS, Routes
from tbshim._replica.rows import Row, Rows


@dataclass
class Outbox:
    """What the feeds of one run have ready."""

    rows: Rows = field(default_factory=Rows)
    axes: dict[str, str] = field(default_factory=dict)  # new ones, by name
    # By name: the piece that wrote the summary, and its value. It stands until a later point.
    summary: dict[str, tuple[Piece, Any]] = field(default_factory=dict)
    new_in_summary: set[str] = field(default_factory=set)
    alerts: list[Piece] = field(default_factory=list)
    program_holds_rows: bool = False


class Feed:
    def __init__(self, routes_in: Callable[[int], Routes], held: Held, outbox: Outbox) -> None:
        self.routes = routes_in(held.current_pass)
        self.skipped: Counter[str] = Counter()
        self._routes_in, self._held, self._outbox = routes_in, held, outbox
        self._rowless: dict[str, list[Any]] = {}  # by stream: the last span that is in no row
        self._named: set[str] = set()

    def take(self, piece: Piece) -> None:
        span = self._rowless.get(piece.stream)
        if span is None or span[2] != piece.start:
            span = [piece.stream, piece.start, piece.start, 0]
        if piece.end > piece.start:
            span[2], self._rowless[piece.stream] = piece.end, span
        passes = self._held.passes[piece.stream]
        if piece.note:
            is_held = any(piece.start in spans for spans in passes.values())
            self._take_note(piece, piece.note, span, is_held and piece.end > piece.start)
            return
        whole, rows, routes = [(piece.start, piece.end)], self._outbox.rows, self.routes
        sent = [(self._routes_in(n), s) for n, s in passes.items() if s.gaps(*whole[0]) != whole]
        self._name(piece.tags)
        columns = piece.tags, piece.values, piece.steps, piece.walltimes, piece.ends
        points = zip(*columns, [*piece.ends[1:], 0], strict=False)
        for tag, value, step, walltime, end, after in paced(points):
            if (route := routes[tag]) is None:
                continue
            name, axis = route
            if sent and any(end - 1 in spans and then[tag] for then, spans in sent):
                rows.step = step if axis == STEP_AXIS else rows.step
                continue
            if axis == STEP_AXIS:
                row = rows.add({name: value}, step, walltime)
            else:
                row = rows.join({name: value, axis: step}, walltime)
            # W&B holds an event only once it holds the last of its points.
            self._account(row, name, span, end if after != end else span[1])

    def take_rowless_spans(self) -> list[list[Any]]:
        spans = [span for span in self._rowless.values() if self._held.lacks(*span[:3])]
        self._rowless.clear()
        return spans

    def _name(self, tags: list[str]) -> None:
        """Note the axis of each new series, and count the points that have none."""
        for tag in set(tags) - self._named if len(self._named) < MAX_NAMES else ():
            self._named.add(tag)
            if (route := self.routes[tag]) is None:
                self.skipped[tag] = 0
            elif self._held.axes.get(route.name) != route.axis:
                self._outbox.axes[route.name] = route.axis
        if self.skipped:
            self.skipped.update(filter(self.skipped.__contains__, tags))

    def _account(self, row: Row, name: str, span: list[Any], end: int) -> None:
        """The row now answers for one more point, and for its stream up to `end`."""
        last = row.spans[-1] if row.spans else None
        if last and last[2] == span[1] and last[0] == span[0]:
            last[2] = end
            last[3] += 1
        else:
            row.spans.append([span[0], span[1], end, 1])
        span[1] = end
        if name in self._outbox.summary:
            note, _ = self._outbox.summary.pop(name)
            row.marks.setdefault("overwritten", {})[name] = [note.stream, note.start]

    def _take_note(self, piece: Piece, note: Note, span: list[Any], is_held: bool) -> None:
        outbox, data = self._outbox, note.data
        if note.topic == "summary":
            values = data["values"] if data.get("by_program") else self._renamed(data["values"])
            for name in data.get("removed", ()):
                outbox.summary.pop(name, None)
            for name, value in values.items():
                outbox.summary[name] = piece, value
                outbox.new_in_summary.add(name)
                if self._held.overwritten.get(name) == [piece.stream, piece.start]:
                    del outbox.summary[name]
        elif note.topic == "alert":
            outbox.alerts.append(piece)
        elif note.topic == "send":
            outbox.rows.close_all()
        elif note.topic == "table" and not is_held and (route := self.routes[data["tag"]]):
            self._name([data["tag"]])
            table = Media("table", (data["cells"], data["labels"], data["header"]), 0)
            row = outbox.rows.add({route.name: table}, data["step"], data["walltime"])
            self._account(row, route.name, span, piece.end)
        elif note.topic == "log" and not is_held and (values := data["values"]):
            # wandb itself would hold such a row until the next step, however long that takes.
            outbox.program_holds_rows |= data["holds"]
            if data["joins"]:
                outbox.rows.step = data["step"]
                row = outbox.rows.join(values, data["walltime"], counted=True)
            else:
                row = outbox.rows.add(values, data["step"], data["walltime"])
            for name in values:
                self._account(row, name, span, piece.end)

    def _renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        routes = self.routes
        return {routes.name_of(tag): v for tag, v in values.items() if not routes.excludes(tag)}
