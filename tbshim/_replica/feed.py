"""Sorts records into what a W&B run holds: rows, config and summary."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from tbshim._base import redact
from tbshim._base.guard import Reporter
from tbshim._base.plain import parse_argument, plain_config
from tbshim._base.records import SCALAR_FORMS, Batch, Form, Media, ProgramLog, Tally, series_name
from tbshim._events.convert import Converter
from tbshim._replica.routes import MAX_NAMES, STEP_AXIS, Route, Routes
from tbshim._replica.rows import Rows
from tbshim._wandb import media

_IDLE_SECONDS = 30


class Feed:
    def __init__(self, routes: Routes, tally: Tally, reporter: Reporter) -> None:
        self.rows = Rows()
        self.summary: dict[str, Any] = {}
        self.hparams: dict[str, Any] = {}
        self.skipped: Counter[str] = Counter()
        self._routes, self._tally, self._reporter = routes, tally, reporter
        self._converter = Converter()
        self._arguments: dict[str, Any] = {}
        self._argument_tags: set[str] | None = None  # None once a scalar has been seen
        self._hparams_folders: set[str] = set()
        self._rowless: dict[str, list[Any]] = {}  # by file: the last span that no row accounts for
        self._uncommitted: dict[str, Any] = {}
        self._program_holds_rows = False

    def expect_arguments(self) -> None:
        """Until the next scalar, texts are the program's arguments."""
        self._argument_tags = set()

    def take_arguments(self) -> dict[str, Any]:
        arguments, self._arguments = self._arguments, {}
        return plain_config(arguments, self._reporter) if arguments else {}

    def discard_arguments(self, names: Collection[str]) -> None:
        self._arguments = {tag: value for tag, value in self._arguments.items() if tag not in names}

    def rowless_spans(self) -> list[list[Any]]:
        """The spans, at the end of each file, that hold nothing for a row."""
        spans = [span for file, span in self._rowless.items() if file and span[1] < span[2]]
        self._rowless.clear()
        return spans

    def send_idle_rows(self) -> None:
        if not self._program_holds_rows:
            self.rows.send_if_idle(_IDLE_SECONDS)

    def take(self, batch: Batch) -> None:
        span = self._rowless.get(batch.file)
        if span is None or span[2] != batch.start:
            span = self._rowless[batch.file] = [batch.file, batch.start, batch.start]
        if batch.ends and batch.file:
            span[2] = batch.ends[-1]
        if not batch.kind.to_wandb:
            return
        ends = batch.ends if batch.file else itertools.repeat(0)
        records = zip(batch.names(), batch.values, batch.steps, batch.walltimes, ends, strict=False)
        if batch.kind.form in SCALAR_FORMS:
            self._argument_tags = None
            self._note_skipped(batch.names())
            for name, value, step, walltime, end in records:
                if route := self._routes[name]:
                    self._put(route, value, step, walltime, span, end)
            return
        for name, value, step, walltime, end in records:
            if batch.kind.form is Form.EMBEDDING:
                points = [(name, Media(partial(media.table, *value), batch.kind.size))]
            else:
                points = self._event_points(value, batch.kind.folder)
            routed = [(route, point) for tag, point in points if (route := self._routes[tag])]
            self._tally.adjusted += len(routed)
            self._note_skipped([tag for tag, _ in points])
            for number, (route, point) in enumerate(routed, 1):
                # W&B holds an event only once it holds the last of its points.
                self._put(route, point, step, walltime, span, end if number == len(routed) else 0)

    def take_program_log(self, call: ProgramLog, walltime: float) -> None:
        values, step = {**self._uncommitted, **call.data}, call.step
        if step is None and call.commit is False:
            self._uncommitted = values
            return
        self._uncommitted = {}
        # wandb itself would hold such a row until the next step, however long that takes.
        self._program_holds_rows |= step is not None and not call.commit
        if STEP_AXIS in values:
            own = values.pop(STEP_AXIS)
            step = own if step is None and isinstance(own, int) else step
            if own != step:
                values[f"tb/{STEP_AXIS}"] = own
        if values:
            self._tally.adjusted += len(values)
            if step is None:
                self.rows.ride(values, walltime, counted=True).points += len(values)
            else:
                self.rows.add(values, step, walltime).points += len(values)

    def _note_skipped(self, tags: list[str]) -> None:
        if len(self.skipped) < MAX_NAMES:
            self.skipped.update(itertools.filterfalse(self._routes.__getitem__, tags))

    def _put(
        self, route: Route, value: Any, step: int, walltime: float, span: list[Any], end: int
    ) -> None:
        name, axis = route
        if axis == STEP_AXIS:
            row = self.rows.add({name: value}, step, walltime)
        else:
            row = self.rows.ride({name: value, axis: step}, walltime)
        row.points += 1
        file, start, _ = span
        if end > start:
            if row.spans and row.spans[-1][2] == start and row.spans[-1][0] == file:
                row.spans[-1][2] = end
            else:
                row.spans.append([file, start, end])
            span[1] = end

    def _event_points(self, event: Any, folder: str) -> list[tuple[str, Any]]:
        """An event's points for rows. Those for the config or the summary are put there."""
        if event.file_version and not folder:
            self.expect_arguments()
        points = []
        for tag, value in self._converter.points(event.summary):
            if isinstance(value, dict):
                self.hparams.update(plain_config(value, self._reporter))
                self._hparams_folders.add(folder)
            elif folder and folder in self._hparams_folders:
                self.summary.update(self.summary_entries({tag: value}))
            elif not isinstance(value, str):
                if not isinstance(value, Media):
                    self._argument_tags = None
                points.append((series_name(folder, tag), value))
            elif self._argument_tags is None or tag in self._argument_tags:
                # A tag like "next token" may well hold a word; a real key is long and unbroken.
                hidden = len(value) >= 20 and " " not in value and redact.is_secret(tag, value)
                points.append((tag, redact.REDACTED if hidden else redact.scrub(value)))
            else:
                self._argument_tags.add(tag)
                if not self._routes.excludes(tag):
                    self._arguments[tag] = parse_argument(value)
        return points

    def summary_entries(self, values: dict[str, Any]) -> dict[str, Any]:
        kept = {tag: value for tag, value in values.items() if not self._routes.excludes(tag)}
        return {self._routes.rename.get(tag, tag): value for tag, value in kept.items()}
