"""Reads the points out of an event."""

from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

from tbshim._base.records import Media, Point, series_name
from tbshim._base.reporter import describe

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
                self._on_problem(f"{what} cannot be read, and is skipped: {describe(error)}")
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
    # It brings numpy, and boto3 if that is installed, which most side processes can do without.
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
