"""Reads the points out of events, and tells a script's settings from its measurements."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

from tbshim._base import redact
from tbshim._base.plain_data import learn_secrets, parse_argument, plain_config
from tbshim._base.records import Media, Point, series_name
from tbshim._base.reporter import Reporter, describe_error
from tbshim._folder.record_kinds import (
    Arguments,
    Hparams,
    JournalRecord,
    Settings,
    SummaryChange,
    Trials,
)

# Reads the points out of an event.

_TENSORBOARD_ONLY = ("custom_scalars", "graph_keras_model", "graph_run_metadata_graph")
# A parsed proto takes about twice the memory of its bytes.
_MEMORY_PER_BYTE = 2


class EventConverter:
    """Converts the events of one stream, in their order.

    A value that makes no sense, such as a scalar with two elements, is named to `on_problem` and
    left out.
    """

    def __init__(self, on_problem: Callable[[str], None]) -> None:
        self._on_problem = on_problem
        self._plugins: dict[str, str] = {}  # by tag; TensorFlow 1 names a tag's plugin only once

    def points(self, event: Any, subfolder: str = "") -> list[Point]:
        """Return an event's points. In a sub-folder of `add_scalars`, a tag becomes `main/key`."""
        points = []
        mesh_parts = []
        for value in event.summary.value:
            if value.HasField("simple_value"):
                points.append(Point(value.tag, value.simple_value))
                continue
            try:
                plugin = self._plugin_of(value)
                if plugin == "mesh":
                    mesh_parts.append(Point(mesh_data(value).name, value))
                elif point := _point_of(value, plugin):
                    points.append(point)
            except Exception as error:
                what = f"the value of {value.tag!r} at step {event.step}"
                self._on_problem(f"{what} cannot be read, and is skipped: {describe_error(error)}")
        if mesh_parts:
            mesh = Media("mesh", ([part.value for part in mesh_parts],), event.summary.ByteSize())
            points.append(Point(mesh_parts[0].tag, mesh))
        if subfolder:
            return [Point(series_name(subfolder, tag), value) for tag, value in points]
        return points

    def _plugin_of(self, value: Any) -> str:
        if plugin := value.metadata.plugin_data.plugin_name:
            self._plugins[value.tag] = plugin
        return self._plugins.get(value.tag, "")


def mesh_data(value: Any) -> Any:
    """Return what the mesh plugin has stored with one part of a mesh."""
    return MeshPluginData.FromString(value.metadata.plugin_data.content)


def _point_of(value: Any, plugin: str) -> Point | None:
    """Return None for a value that has no place in W&B."""
    field = value.WhichOneof("value")
    if plugin == "hparams":
        return Point(value.tag, _hparams(value))
    if field == "tensor" and plugin not in _TENSORBOARD_ONLY:
        return _tensor_point(value.tag, plugin, value.tensor)
    if field == "histo":
        size = _MEMORY_PER_BYTE * value.ByteSize()
        return Point(value.tag, Media("histogram", (value.histo,), size))
    if field == "image":
        return Point(value.tag, _encoded("images", [value.image.encoded_image_string]))
    if field == "audio":
        return Point(value.tag, _encoded("audio", [value.audio.encoded_audio_string]))
    return None


def _tensor_point(tag: str, plugin: str, tensor: Any) -> Point | None:
    strings = tensor.string_val
    if plugin == "images":  # TensorFlow 2: width, height, then the images
        return Point(tag, _encoded(plugin, strings[2:]))
    if plugin == "audio":  # TensorFlow 2: each clip, then its label
        return Point(tag, _encoded(plugin, strings[::2]))
    if tensor.dtype == DT_STRING:
        if plugin not in ("text", ""):
            return None
        text = "\n".join(string.decode(errors="replace") for string in strings)
        return Point(tag.removesuffix("/text_summary"), text)
    if plugin == "scalars" or not (plugin or tensor.tensor_shape.dim):
        return Point(tag, _number(tensor))
    return Point(tag, Media("tensor", (tag, plugin, tensor), _MEMORY_PER_BYTE * tensor.ByteSize()))


def _number(tensor: Any) -> int | float:
    floats = tensor.float_val or tensor.double_val
    if len(floats) == 1:  # the common case, at a fraction of numpy's cost
        return float(floats[0])
    # It brings numpy, and boto3 if that is installed, which most uploader processes can do without.
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(tensor)
    if array.size != 1 or array.dtype.kind == "c":
        raise ValueError(f"a scalar is one real number; this is {array.size} of {array.dtype}")
    number: int | float = array.item()
    return number


def _encoded(kind: str, items: list[bytes]) -> Media:
    return Media(kind, tuple(items), sum(map(len, items)))


def _hparams(value: Any) -> dict[str, Any]:
    session = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info
    hparams = {}
    for name, item in session.hparams.items():
        hparam = getattr(item, item.WhichOneof("kind") or "string_value")
        if isinstance(hparam, float) and hparam.is_integer():  # the format has no integers
            hparam = int(hparam)
        hparams[name] = hparam
    return hparams


# Tells the events that hold a script's settings from those that hold its measurements.

_TWO_COLUMN_RULE = re.compile(r" *:?-+:? *\| *:?-+:? *")
# The first two are Hugging Face Trainer's. Under any other tag, JSON is one argument's value.
_TAGS_OF_DUMPS = ("args", "model_config", "config", "hparams", "hyperparameters")
MIN_TEXTS_IN_DUMP = 10  # or more
# Bounds the memory for a file that has nothing but texts.
_MAX_FORESEEN = 1000

_Item = TypeVar("_Item")


class SettingsFilter:
    """Passes on the points that belong in rows, and keeps the others as journal records.

    Hyperparameters go to the run's config and their metrics to its summary. Texts that come before
    the first scalar are taken for the script's arguments, and go to the config too. They stay out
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

    def look_ahead(self, event: Any, step: int) -> None:
        """Look at a text ahead of its turn.

        Only so can the first text of a dump be known for one, or a secret that a later text names.
        """
        for tag, text in self._converter.points(event):
            if isinstance(text, str) and self._is_argument(tag):
                self._note_argument(tag, text, step)

    def with_look_ahead(
        self, items: Iterable[_Item], event_of: Callable[[_Item], Any]
    ) -> Iterator[_Item]:
        """Yield the items of stored events, each after the texts right behind it are foreseen."""
        texts: list[_Item] = []
        for item in items:
            if self.takes_arguments and is_text(event := event_of(item)):
                self.look_ahead(event, event.step)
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
        if dumped or table or len(self._argument_tags_by_step[step]) >= MIN_TEXTS_IN_DUMP:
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
