"""Tells the events that hold a program's settings from those that hold its measurements."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tbshim._base import redact
from tbshim._base.plain import learn_secrets, parse_argument, plain_config
from tbshim._base.records import Media, Point
from tbshim._base.reporter import Reporter
from tbshim._folder.events.convert import EventConverter
from tbshim._folder.journal.record_kinds import (
    Arguments,
    Hparams,
    JournalRecord,
    Settings,
    SummaryChange,
    Trials,
)

_TWO_COLUMN_RULE = re.compile(r" *:?-+:? *\| *:?-+:? *")
# The first two are Hugging Face Trainer's. Under any other tag, JSON is one argument's value.
_TAGS_OF_DUMPS = ("args", "model_config", "config", "hparams", "hyperparameters")
TEXTS_IN_A_DUMP = 10  # or more
# Bounds the memory for a file that has nothing but texts.
_MAX_FORESEEN = 1000

_Item = TypeVar("_Item")


class SettingsFilter:
    """Passes on the points that belong in rows, and keeps the others as journal records.

    Hyperparameters go to the run's config and their metrics to its summary. Texts that come before
    the first scalar are taken for the program's arguments, and go to the config too. They stay out
    of the rows only if they are a dump: ten or more at one step, a table, or a JSON object.
    """

    def __init__(self, converter: EventConverter, reporter: Reporter) -> None:
        self._converter = converter
        self._reporter = reporter
        self._argument_tags: set[str] | None = None  # None while texts are not arguments
        self._argument_tags_by_step: dict[int, set[str]] = defaultdict(set)  # and those foreseen
        self._arguments: dict[str, Any] = {}
        self._once_only: set[str] = set()  # arguments that are in rows too, and may be samples
        self._repeated: list[str] = []
        self._records: list[JournalRecord] = []
        self._trials: dict[str, dict[str, Any]] = {}  # the values of `add_hparams`, by sub-folder

    @property
    def takes_arguments(self) -> bool:
        return self._argument_tags is not None

    def begin_arguments(self) -> None:
        """Take texts for arguments, until the next scalar."""
        self._argument_tags = set()
        self._argument_tags_by_step.clear()

    def end_arguments(self) -> None:
        self._argument_tags = None

    def foresee(self, event: Any, step: int) -> None:
        """Look at a text ahead of its turn.

        Only so can the first text of a dump be known for one, or a secret that a later text names.
        """
        for tag, text in self._converter.points(event):
            if isinstance(text, str) and self._is_argument(tag):
                self._note_argument(tag, text, step)

    def foreseeing(
        self, items: Iterable[_Item], event_of: Callable[[_Item], Any]
    ) -> Iterator[_Item]:
        """Yield the items of stored events, each after the texts right behind it are foreseen."""
        texts: list[_Item] = []
        for item in items:
            if self.takes_arguments and is_text(event := event_of(item)):
                self.foresee(event, event.step)
                texts.append(item)
                if len(texts) == _MAX_FORESEEN:
                    yield from texts
                    texts = []
                continue
            if texts:
                yield from texts
                texts = []
            yield item
        yield from texts

    def points_for_rows(self, event: Any, subfolder: str) -> list[Point]:
        """Return the event's points that belong in rows, redacted."""
        if subfolder in self._trials:
            self._keep_metrics(event, subfolder)
        elif event.file_version and not subfolder:
            self.begin_arguments()
        points = []
        for point in self._converter.points(event, subfolder):
            if isinstance(point.value, dict):
                self._keep_hparams(point.value, subfolder)
            elif isinstance(point.value, str):
                if (text := self._text_for_row(point.tag, point.value, event.step)) is not None:
                    points.append(Point(point.tag, text))
            elif subfolder not in self._trials:
                if type(point.value) is not Media:
                    self.end_arguments()
                points.append(point)
        return points

    def take_records(self) -> list[JournalRecord]:
        """Return the settings that have been kept since the last call."""
        records = self._records
        self._records = []
        if self._arguments:  # together, since one may quote a secret that a later one names
            records.append(Arguments(plain_config(self._arguments, self._reporter)))
            self._arguments = {}
        return records

    def _keep_hparams(self, hparams: dict[str, Any], subfolder: str) -> None:
        hparams = plain_config(hparams, self._reporter)
        self._records.append(Hparams(hparams))
        if subfolder:
            self._add_to_trial(subfolder, hparams)

    def _add_to_trial(self, subfolder: str, values: dict[str, Any]) -> None:
        self._trials[subfolder] = self._trials.get(subfolder, {}) | values
        self._records.append(Trials({subfolder: self._trials[subfolder]}))

    def _keep_metrics(self, event: Any, subfolder: str) -> None:
        points = self._converter.points(event)
        if metrics := {tag: value for tag, value in points if isinstance(value, float)}:
            self._records.append(SummaryChange(metrics))
            self._add_to_trial(subfolder, metrics)

    def _is_argument(self, tag: str) -> bool:
        """A tag that comes a second time is a series, not an argument."""
        return self._argument_tags is not None and tag not in self._argument_tags

    def _note_argument(self, tag: str, text: str, step: int) -> None:
        self._argument_tags_by_step[step].add(tag)
        learn_secrets({tag: parse_argument(text)})

    def _note_repeat(self, tag: str) -> None:
        """A sample differs at each start, and must not make a restart look like another job."""
        if tag in self._once_only and len(self._repeated) < _MAX_FORESEEN:
            self._once_only.remove(tag)
            self._repeated.append(tag)
            self._records.append(Settings({"repeated_texts": [*self._repeated]}))

    def _text_for_row(self, tag: str, text: str, step: int) -> str | None:
        """Keep a text if it is an argument. Return it redacted, or None if it is of a dump."""
        if self._argument_tags is None or not self._is_argument(tag):
            self._note_repeat(tag)
            return redact.logged_text(tag, text)
        self._argument_tags.add(tag)
        if tag not in self._argument_tags_by_step[step]:
            self._note_argument(tag, text, step)
        dumped = _json_object(text)
        table = _table_of_settings(text)
        if dumped and tag in _TAGS_OF_DUMPS:
            self._arguments = dumped | self._arguments
        else:
            for name, value in (table or {tag: text}).items():
                self._arguments[name] = parse_argument(value)
        if dumped or table or len(self._argument_tags_by_step[step]) >= TEXTS_IN_A_DUMP:
            return None
        self._once_only.add(tag)
        if redact.remember_if_secret(tag, parse_argument(text)):
            return redact.REDACTED
        return redact.scrub(text)


def is_text(event: Any) -> bool:
    """Return whether an event is what `add_text` writes."""
    return any(value.metadata.plugin_data.plugin_name == "text" for value in event.summary.value)


def _json_object(text: str) -> dict[str, Any]:
    """Return nothing for any other text."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def _table_of_settings(text: str) -> dict[str, str]:
    """Return the rows of a Markdown table of names and values; nothing for any other text."""
    lines = [line.strip().removeprefix("|").removesuffix("|") for line in text.strip().splitlines()]
    if len(lines) < 3 or not _TWO_COLUMN_RULE.fullmatch(lines[1]):
        return {}
    settings = {}
    for line in lines[2:]:
        name, bar, value = line.partition("|")
        if not (bar and name.strip()):
            return {}
        settings[name.strip()] = value.strip()
    return settings
