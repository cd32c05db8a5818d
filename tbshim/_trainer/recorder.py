"""Gives a writer's calls their positions in its stream, for the disk and the follower alike."""

import time
from collections.abc import Callable
from typing import Any

from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.records import SCALAR_FORMS, Batch, Form, Note, Piece, series_name
from tbshim._events.appender import Appender, Entry
from tbshim._events.convert import Converter
from tbshim._events.journal import SETUP_TOPICS
from tbshim._replica.routes import STEP_AXIS, Routes
from tbshim._replica.source import Tail

_FLOAT32_EXACT, _FLOAT32_MAX = 2**24, 3.4e38
_FIRST_START_ONLY = ("resume", "resume_from", "fork_from")


class Recorder:
    """Only the dispatcher's thread calls it. A stream is a writer's calls for one run."""

    def __init__(
        self,
        writer_id: str,
        opening: list[Note],
        appender: Appender | None,
        on_batch: Callable[[Batch], None],
        reporter: Reporter,
    ) -> None:
        self.counts = Counts()  # for W&B
        self.tail: Tail | None = None
        self.bytes_taken = self.unrecorded = 0
        self._writer_id, self._opening, self._streams = writer_id, opening, 0
        self._appender, self._on_batch, self._reporter = appender, on_batch, reporter
        self._routes, self._converter = Routes(opening[0].data, reporter), Converter(reporter)
        self._converter.argument_tags = set()
        self._for_disk: list[Entry] = []
        self._position = 0
        self._step: int | None = None  # the latest one
        self._stepless_tags: set[str] = set()
        self._uncommitted: dict[str, Any] = {}  # of the program's `wandb.log`
        self._summary: dict[str, Any] = {}  # of `update_summary`

    def record(self, batch: Batch, to_wandb: bool, size: int) -> None:
        if batch.form is Form.NOTE:
            self._take_note(batch.values[0], batch.walltimes[0], size)
            return
        self._fill_in_steps(batch, to_wandb)
        size = batch.values[0].ByteSize() if batch.form is Form.EVENT else 0
        if batch.form is not Form.NEW_FILE:
            self._on_batch(batch)
        if batch.form in SCALAR_FORMS:
            self._add_scalars(batch, to_wandb)
        elif batch.form is Form.EVENT and batch.values[0].summary.value:
            self._add_event(batch, to_wandb, size)
        else:  # the file's own records, which need no line in the journal
            self._for_disk.append(Entry(Piece("", 0, 0, 0, size=size), batch, None))

    def lose(self, what: str, error: Exception, calls: int = 1) -> None:
        self._reporter.failure(what, error)
        self.unrecorded += calls

    def open_stream(self) -> Tail:
        if self.tail is None:
            self._streams, self._position = self._streams + 1, 0
            suffix = f"-{self._streams}" if self._streams > 1 else ""
            self.tail = Tail(self._writer_id + suffix, self.counts, bool(self._appender))
            self.tail.is_followed = self._opening[0].data["mode"] != "disabled"
            for note in (*self._opening, Note("settings", {"time": time.time()})):
                self._add_note(note)
            later = {k: v for k, v in self._opening[0].data.items() if k not in _FIRST_START_ONLY}
            self._opening[0] = Note("settings", later)
        return self.tail

    def publish(self) -> None:
        """Let the disk and the follower have what has been recorded."""
        for note in self._converter.take_notes():
            self._add_note(note)
        if self._appender and self._for_disk:
            self._appender.put(self._for_disk)
        self._for_disk = []
        if self.tail:
            self.tail.end = self._position

    def _add_scalars(self, batch: Batch, to_wandb: bool) -> None:
        piece, instead = self._piece(len(batch.tags) if to_wandb else 0), []
        if to_wandb:
            self._converter.argument_tags, folder = None, batch.folder
            piece.tags = [series_name(folder, tag) for tag in batch.tags] if folder else batch.tags
            piece.values, piece.steps, piece.walltimes = batch[3:]
            piece.ends = list(range(piece.start + 1, piece.end + 1))
            if not max(map(abs, batch.values)) <= _FLOAT32_EXACT:
                points = enumerate(zip(piece.tags, batch.values, strict=True))
                instead = [(n, tag, value) for n, (tag, value) in points if _would_change(value)]
        self._add(piece, batch, instead)

    def _add_event(self, batch: Batch, to_wandb: bool, size: int) -> None:
        event, folder = batch.values[0], batch.folder
        points = self._converter.sort(event, folder) if to_wandb else []
        piece, kept = self._piece(0), dict(points)
        piece.add_event(points, event, piece.start + bool(points))
        piece.size, self._position = size, piece.end
        written = self._converter.points(event, folder) if points else []
        texts = [(name, value) for name, value in written if isinstance(value, str | dict)]
        self._add(piece, batch, [(0, n, kept.get(n)) for n, value in texts if kept.get(n) != value])

    def _add(self, piece: Piece, batch: Batch, instead: list[tuple[int, str, Any]]) -> None:
        data = {"count": piece.end - piece.start} | ({"instead": instead} if instead else {})
        self._for_disk.append(Entry(piece, batch, Note("events", data)))
        self._offer(piece, sum(map(bool, map(self._routes.__getitem__, piece.tags))))

    def _take_note(self, note: Note, walltime: float, size: int) -> None:
        topic, data = note
        if topic == "log":
            self._take_log(data["values"], data["step"], data["commit"], walltime)
        elif topic == "table":
            self._add_note(note, bool(self._routes[data["tag"]]), size)
        elif topic == "end" and self.tail:
            self._take_log({}, None, True, walltime)
            self._add_note(Note("send", {}))
            if self._summary:  # the last rows must not go over these
                self._add_note(Note("summary", {"values": self._summary}))
            self.publish()
            self._add_note(note)
            self.publish()
            self.tail, self._summary = None, {}
        elif topic != "end":
            if topic == "summary":
                self._summary = {k: v for k, v in self._summary.items() if k not in data["values"]}
                self._summary |= {} if data.get("by_program") else data["values"]
            self._add_note(note)

    def _take_log(self, given: dict[str, Any], step: Any, commit: Any, walltime: float) -> None:
        values, self._uncommitted = self._uncommitted | given, {}
        if step is None and commit is False:
            self._uncommitted = values
            return
        holds = step is not None and not commit
        if STEP_AXIS in values:
            own = values.pop(STEP_AXIS)
            step = own if step is None and isinstance(own, int) else step
            values |= {f"tb/{STEP_AXIS}": own} if own != step else {}
        if values:
            self._step = self._step if step is None else step
            data = {"step": self._step or 0, "joins": step is None, "holds": holds}
            self._add_note(
                Note("log", data | {"values": values, "walltime": walltime}), len(values)
            )

    def _add_note(self, note: Note, points: int = 0, size: int = 0) -> None:
        piece = self._piece(0 if note.topic in SETUP_TOPICS else 1)
        piece.note, piece.size = note, size
        self._for_disk.append(Entry(piece, None, note))
        if note.topic in SETUP_TOPICS:
            self.open_stream().setup.take(note)
        self._offer(piece, points)

    def _piece(self, positions: int) -> Piece:
        stream, start = self.open_stream().stream, self._position
        self._position += positions
        return Piece(stream, start, self._position, time.time())

    def _offer(self, piece: Piece, points: int) -> None:
        self.counts.offered += points
        tail = self.open_stream()
        if tail.is_followed and piece.end > piece.start and not tail.add(piece):
            self.counts.drop("full", points)
            self._reporter.once("W&B", "the queue for W&B is full; points are dropped and counted")

    def _fill_in_steps(self, batch: Batch, to_wandb: bool) -> None:
        """`log` without a step takes the latest one, and moves on when a tag comes again."""
        step = self._step
        if batch.steps[0] is None:
            step = (step or 0) + (not self._stepless_tags.isdisjoint(batch.tags))
            self._move_to(step)
            self._stepless_tags.update(batch.tags)
            batch.steps[:] = [step] * len(batch.tags)
        elif batch.form in SCALAR_FORMS and to_wandb:
            latest = zip(reversed(batch.tags), reversed(batch.steps), strict=True)
            self._move_to(next((s for t, s in latest if self._routes.counts_iterations(t)), step))
        if batch.form is Form.EVENT:
            batch.values[0].step = batch.steps[0]

    def _move_to(self, step: int | None) -> None:
        if step != self._step:
            self._take_log({}, None, True, time.time())  # as in wandb, a new step commits
            self._step, self._stepless_tags = step, set()


def _would_change(value: float) -> bool:
    return abs(value) > (_FLOAT32_EXACT if type(value) is int else _FLOAT32_MAX)
