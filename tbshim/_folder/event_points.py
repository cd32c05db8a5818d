"""Reads the points out of events, and separates a script's settings from its measurements."""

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
from tbshim._base.plain_data import parse_argument, plain_config
from tbshim._base.records import Media, Point, series_name
from tbshim._base.reporter import OnProblem, Reporter, describe_error
from tbshim._folder import record_kinds as kinds

MIN_TEXTS_IN_DUMP = 10
# Bounds the memory for a file that has nothing but texts.
_MAX_TEXTS = 1000
_TENSORBOARD_ONLY = ("custom_scalars", "graph_keras_model", "graph_run_metadata_graph")
# A parsed proto takes about twice the memory of its bytes.
_MEMORY_PER_BYTE = 2
_TWO_COLUMN_RULE = re.compile(r" *:?-+:? *\| *:?-+:? *")
# The first two are Hugging Face Trainer's. Under any other tag, JSON is one argument's value.
_TAGS_OF_DUMPS = ("args", "model_config", "config", "hparams", "hyperparameters")

_Item = TypeVar("_Item")


class EventConverter:
    """Converts the events of one stream to points. It must get the events in order.

    An invalid value, such as a scalar with two elements, is reported to `on_problem` and skipped.
    """

    def __init__(self, on_problem: OnProblem) -> None:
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
            if plugin := value.metadata.plugin_data.plugin_name:
                self._plugins[value.tag] = plugin
            plugin = self._plugins.get(value.tag, "")
            try:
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


class SettingsFilter:
    """Passes on the points that belong in rows, and turns the others into journal records.

    Hyperparameters go to the run's config, and their metrics to its summary. Texts that come before
    the first scalar count as the script's arguments, and go to the config too. They stay out of the
    rows only if they are a dump: ten or more texts at one step, a table, or a JSON object.
    """

    def __init__(self, converter: EventConverter, reporter: Reporter) -> None:
        self.expects_arguments = False  # true from the start of a file to its first scalar
        self._converter = converter
        self._reporter = reporter
        self._argument_tags: set[str] = set()  # a tag that comes again is a series
        self._argument_tags_by_step: dict[int, set[str]] = defaultdict(set)  # with look-ahead
        self._arguments: dict[str, Any] = {}
        self._possible_samples: set[str] = set()  # the tags of arguments that are in rows too
        self._samples: list[str] = []  # those of them that have come again
        self._records: list[kinds.JournalRecord] = []
        self._trials: dict[str, dict[str, Any]] = {}  # the values of `add_hparams`, by sub-folder

    def begin_arguments(self) -> None:
        """Treat texts as arguments until the next scalar."""
        self.expects_arguments = True
        self._argument_tags.clear()
        self._argument_tags_by_step.clear()

    def look_ahead(self, event: Any, step: int) -> None:
        """Inspect a text event before the earlier texts are passed to `points_for_rows`.

        Only later texts show that a text is the first of a dump, or that it quotes a secret.
        """
        for tag, text in self._converter.points(event):
            if isinstance(text, str) and self._is_argument(tag):
                self._inspect_argument(tag, text, step)

    def with_look_ahead(
        self, items: Iterable[_Item], event_of: Callable[[_Item], Any]
    ) -> Iterator[_Item]:
        """Yield the same items. Consecutive texts are yielded after `look_ahead` has seen all."""
        waiting: list[_Item] = []
        for item in items:
            waiting.append(item)
            if self.expects_arguments and is_text(event := event_of(item)):
                self.look_ahead(event, event.step)
                if len(waiting) < _MAX_TEXTS:
                    continue
            yield from waiting
            waiting = []
        yield from waiting

    def points_for_rows(self, event: Any, subfolder: str) -> list[Point]:
        """Return the event's points that belong in rows, redacted."""
        if subfolder in self._trials:
            metrics = {t: v for t, v in self._converter.points(event) if isinstance(v, float)}
            if metrics:
                self._records.append(kinds.SummaryChange(metrics))
                self._add_to_trial(subfolder, metrics)
        elif event.file_version and not subfolder:
            self.begin_arguments()
        points = []
        for point in self._converter.points(event, subfolder):
            if isinstance(point.value, dict):
                hparams = plain_config(point.value, self._reporter)
                self._records.append(kinds.Hparams(hparams))
                if subfolder:
                    self._add_to_trial(subfolder, hparams)
            elif isinstance(point.value, str):
                if (text := self._text_for_row(point.tag, point.value, event.step)) is not None:
                    points.append(Point(point.tag, text))
            elif subfolder not in self._trials:
                if type(point.value) is not Media:
                    self.expects_arguments = False
                points.append(point)
        return points

    def pop_records(self) -> list[kinds.JournalRecord]:
        """Remove and return the records of the settings that were found since the last call."""
        records, self._records = self._records, []
        if self._arguments:  # together, since a value may quote the secret of a later argument
            records.append(kinds.Arguments(plain_config(self._arguments, self._reporter)))
            self._arguments = {}
        return records

    def _add_to_trial(self, subfolder: str, values: dict[str, Any]) -> None:
        self._trials[subfolder] = self._trials.get(subfolder, {}) | values
        self._records.append(kinds.Trials({subfolder: self._trials[subfolder]}))

    def _is_argument(self, tag: str) -> bool:
        return self.expects_arguments and tag not in self._argument_tags

    def _inspect_argument(self, tag: str, text: str, step: int) -> None:
        """Count an argument towards a dump and learn its secrets, unless that has been done."""
        if tag not in self._argument_tags_by_step[step]:
            self._argument_tags_by_step[step].add(tag)
            plain_config({tag: parse_argument(text)}, None)  # this remembers the secrets

    def _text_for_row(self, tag: str, text: str, step: int) -> str | None:
        """Return a text redacted, or None if it belongs to a dump. Keep it if it is an argument."""
        if not self._is_argument(tag):
            # A sample differs at each start, and must not make a restart look like another job.
            if tag in self._possible_samples and len(self._samples) < _MAX_TEXTS:
                self._possible_samples.remove(tag)
                self._samples.append(tag)
                self._records.append(kinds.Settings({"repeated_texts": [*self._samples]}))
            return redact.logged_text(tag, text)
        self._argument_tags.add(tag)
        self._inspect_argument(tag, text, step)
        dumped = _json_object(text)
        table = _table_of_settings(text)
        if dumped and tag in _TAGS_OF_DUMPS:
            self._arguments = dumped | self._arguments
        else:
            for name, value in (table or {tag: text}).items():
                self._arguments[name] = parse_argument(value)
        if dumped or table or len(self._argument_tags_by_step[step]) >= MIN_TEXTS_IN_DUMP:
            return None
        self._possible_samples.add(tag)
        is_secret = redact.remember_if_secret(tag, parse_argument(text))
        return redact.REDACTED if is_secret else redact.scrub(text)


def is_text(event: Any) -> bool:
    """Return whether an event is what `add_text` writes."""
    return any(value.metadata.plugin_data.plugin_name == "text" for value in event.summary.value)


def mesh_data(value: Any) -> Any:
    """Return what the mesh plugin has stored with one part of a mesh."""
    return MeshPluginData.FromString(value.metadata.plugin_data.content)


def _point_of(value: Any, plugin: str) -> Point | None:
    """Return the point of a summary value, or None if W&B has no use for the value."""
    field = value.WhichOneof("value")
    if plugin == "hparams":
        return Point(value.tag, _hparams(value))
    if field == "tensor" and plugin not in _TENSORBOARD_ONLY:
        return _tensor_point(value.tag, plugin, value.tensor)
    if field == "histo":
        size = _MEMORY_PER_BYTE * value.ByteSize()
        return Point(value.tag, Media("histogram", (value.histo,), size))
    if field == "image":
        return Point(value.tag, _media_files("images", [value.image.encoded_image_string]))
    if field == "audio":
        return Point(value.tag, _media_files("audio", [value.audio.encoded_audio_string]))
    return None


def _tensor_point(tag: str, plugin: str, tensor: Any) -> Point | None:
    """Return the point of a tensor, or None if W&B has no use for the tensor."""
    strings = tensor.string_val
    if plugin == "images":  # TensorFlow 2: width, height, then the images
        return Point(tag, _media_files(plugin, strings[2:]))
    if plugin == "audio":  # TensorFlow 2: each clip, then its label
        return Point(tag, _media_files(plugin, strings[::2]))
    if tensor.dtype == DT_STRING:
        if plugin not in ("text", ""):
            return None
        text = "\n".join(string.decode(errors="replace") for string in strings)
        return Point(tag.removesuffix("/text_summary"), text)
    if plugin == "scalars" or not (plugin or tensor.tensor_shape.dim):
        return Point(tag, _number(tensor))
    return Point(tag, Media("tensor", (tag, plugin, tensor), _MEMORY_PER_BYTE * tensor.ByteSize()))


def _number(tensor: Any) -> Any:
    """Return the int or float in a scalar tensor. Raises ValueError for any other tensor."""
    floats = tensor.float_val or tensor.double_val
    if len(floats) == 1:  # the common case, at a fraction of NumPy's cost
        return float(floats[0])
    # This imports NumPy, and boto3 if that is installed. Most uploader processes need neither.
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(tensor)
    if array.size != 1 or array.dtype.kind == "c":
        raise ValueError(f"a scalar is one real number; this is {array.size} of {array.dtype}")
    return array.item()


def _media_files(kind: str, files: list[bytes]) -> Media:
    return Media(kind, tuple(files), sum(map(len, files)))


def _hparams(value: Any) -> dict[str, Any]:
    """Return the hyperparameters in a summary value of the hparams plugin."""
    session = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info
    hparams = {}
    for name, item in session.hparams.items():
        hparam = getattr(item, item.WhichOneof("kind") or "string_value")
        if isinstance(hparam, float) and hparam.is_integer():  # the format has no integers
            hparam = int(hparam)
        hparams[name] = hparam
    return hparams


def _json_object(text: str) -> dict[str, Any]:
    """Return the JSON object in a text; an empty dict for any other text."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def _table_of_settings(text: str) -> dict[str, str]:
    """Return the rows of a Markdown table of names and values; an empty dict for any other text."""
    lines = [line.strip().removeprefix("|").removesuffix("|") for line in text.strip().splitlines()]
    if len(lines) < 3 or not _TWO_COLUMN_RULE.fullmatch(lines[1]):
        return {}
    rows = [line.partition("|") for line in lines[2:]]
    if not all(bar and name.strip() for name, bar, _ in rows):
        return {}
    return {name.strip(): value.strip() for name, _, value in rows}
