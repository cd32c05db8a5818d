"""The writers' methods for media, embeddings and hyperparameters.

The library's own code makes each summary. For media it runs later, on a copy of the arguments.
"""

import contextlib
import functools
import importlib.util
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from tbshim._base.import_hooks import when_imported
from tbshim._base.plain_data import plain_config
from tbshim._base.records import CallKind
from tbshim._folder.record_kinds import Hparams, SummaryChange, Table, Trials
from tbshim._runs.protocols import LimitExceeded, check_table
from tbshim._settings.config import try_catch_guard
from tbshim._writer import tensors
from tbshim._writer.base_writer import BaseWriter, QueueingFileWriter, checked_text
from tbshim._writer.dispatch import CallInfo, dispatcher
from tbshim._writer.library_methods import LibraryMethods

_signature = functools.cache(inspect.signature)
_BYTES_PER_CELL = 32  # a Python float and its entry in a list
# Values that a histogram counts at once. More overflow the cache; fewer need the GIL more often.
_BLOCK = 2**18
# Floats with the same 16 leading bits are within 7% of each other, and bin edges are 10% apart.
_TRAILING_BITS = np.uint64(48)


class _SummaryCatcher:
    """A substitute for `self` in one of the library's methods. It keeps the summary that is made.

    It also plays the file writer and the Comet logger that the method asks for.
    """

    def __init__(self, default_bins: list[float]) -> None:
        self.default_bins = default_bins
        self.summary = None

    def add_summary(self, summary: Any, *_: Any) -> None:
        self.summary = summary

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_get_"):
            return lambda *args, **kwargs: self
        return lambda *args, **kwargs: None


class MediaWriter(BaseWriter, LibraryMethods):
    """Gives a subclass a guarded version of each `add_*` method of its `library` class."""

    _tbshim_library: ClassVar[Any]
    _tbshim_as_array: ClassVar[Any]
    _tbshim_tag = staticmethod(checked_text)  # returns a tag as the library writes it
    default_bins: Any

    def __init_subclass__(cls, library: type | None = None) -> None:
        super().__init_subclass__()
        if library:
            cls._tbshim_library = library
            for name, method in vars(library).items():
                if name.startswith("add_") and name not in vars(cls):
                    setattr(cls, name, _wrap_library_method(name, method))
            classes = cls, BaseWriter, QueueingFileWriter, cls._tbshim_file_writer_class
            when_imported("torch._dynamo", lambda: _disable_dynamo(*classes))

    def _tbshim_call(self, name: str, args: Any, kwargs: Any) -> None:
        """Handle a call of one of the library's `add_*` methods."""
        if name in tensors.MEDIA_METHODS:
            self._tbshim_add_media(name, args, kwargs)
        elif name == "add_embedding":
            self._tbshim_add_embedding(*args, **kwargs)
        else:  # it ends in our file writer
            getattr(self._tbshim_library, name)(self, *args, **kwargs)

    def _tbshim_add_media(self, name: str, args: Any, kwargs: Any) -> None:
        """Queue a copy of a media call's arguments. If that is not possible, encode it now."""
        session, reporter = self._tbshim_session, self._tbshim_reporter
        method = getattr(self._tbshim_library, name)
        arguments = _signature(method).bind(None, *args, **kwargs).arguments
        del arguments["self"]
        step = arguments.pop("global_step", None)
        walltime = tensors.walltime_or_now(arguments.pop("walltime", None))
        arguments = arguments.pop("kwargs", {}) | arguments
        tag = self._tbshim_tag(arguments["tag"])
        size = tensors.size_of(arguments)
        encode = functools.partial(type(self)._tbshim_media_summary, name, self.default_bins)
        if name == "add_video" and not _has_moviepy():
            # The library writes the same empty summary, but prints a message at every call.
            reporter.warn_once("moviepy", "videos are left out: pip install 'moviepy<2'")
            summary = Summary(value=[Summary.Value(tag=tag)])
        elif (
            session
            and size
            and reporter.guarded  # else a bad value must raise in the call
            and session.may_defer_encoding()
            and session.queue.has_room_for_copy(size)
            and tensors.has_time_to_encode(name, size)
        ):
            info = CallInfo(session.recorder, CallKind.EVENT, "", self._tbshim_to_wandb, size)
            media = tensors.UnencodedMedia(name, size, encode, arguments)
            session.submit(info, tag, media, tensors.as_step(step), walltime)
            dispatcher.wake()  # so that the next call can reuse the memory
            return
        else:
            summary = encode(**arguments)
        self._tbshim_file_writer.add_summary(summary, step, walltime)

    @classmethod
    def _tbshim_media_summary(cls, name: str, default_bins: list[float], **arguments: Any) -> Any:
        """Encode a media call as a `Summary`."""
        if name == "add_histogram":
            values = cls._tbshim_as_array(tensors.bfloat16_to_float32(arguments["values"]))
            bins = arguments.get("bins", "tensorflow")
            is_default = isinstance(bins, str) and bins == "tensorflow"
            is_plain = is_default and arguments.get("max_bins") is None
            if is_plain and (histogram := _default_histogram(values, default_bins)):
                tag = cls._tbshim_tag(arguments["tag"])
                return Summary(value=[Summary.Value(tag=tag, histo=histogram)])
            arguments["values"] = values = _finite(values)
            if is_default:  # those bins end short of ±1e20
                ends = min(values.min(), default_bins[0]), max(values.max(), default_bins[-1])
                arguments["bins"] = np.union1d(default_bins, ends)
        catcher = _SummaryCatcher(default_bins)
        getattr(cls._tbshim_library, name)(catcher, **arguments)
        if catcher.summary is None:
            raise ValueError("the library could not encode these arguments")
        if isinstance(catcher.summary, Summary):
            return catcher.summary
        return Summary.FromString(catcher.summary.SerializeToString())  # tensorboardX's own class

    def _tbshim_add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: Any = "default",
        metadata_header: Any = None,
    ) -> None:
        mat = type(self)._tbshim_as_array(tensors.bfloat16_to_float32(mat))
        if self._tbshim_has_files:
            arguments = mat, metadata, label_img, global_step, tag, metadata_header
            self._tbshim_library.add_embedding(self, *arguments)
        try:
            check_table(mat.shape)
        except LimitExceeded as error:
            session = self._tbshim_session
            if session and session.binding.uses_wandb and self._tbshim_to_wandb:
                self._tbshim_reporter.failure(f"{tag!r} is left out of W&B", error)
            return
        table = Table(
            tag=checked_text(tag),
            step=int(global_step or 0),
            walltime=time.time(),
            header=list(map(str, metadata_header or ["label"])),
            labels=_label_rows(metadata, has_header=bool(metadata_header)),
            cells=mat.tolist(),
        )
        self._tbshim_record(table, media_bytes=_BYTES_PER_CELL * mat.size)

    def _tbshim_add_trial(
        self, hparam_dict: Any, metric_dict: Any, name: Any, summarise: Callable[..., Any]
    ) -> None:
        """Do the work of `add_hparams`. The library would build a second writer, which blocks."""
        if not (session := self._tbshim_active_session()):
            return
        hparams = {key: _item(value) for key, value in hparam_dict.items()}
        metrics = {key: _item(value) for key, value in metric_dict.items()}
        folder = name or str(time.time())
        try:
            summaries = summarise(hparams, metrics)
            new_file = CallInfo(session.recorder, CallKind.NEW_FILE, folder, to_wandb=False)
            session.submit(new_file, "", None, 0, 0.0)
            file_writer = self._tbshim_file_writer_class(self, to_wandb=False, subfolder=folder)
            for summary, step in summaries:
                file_writer.add_summary(summary, step)
        finally:  # W&B takes values that event files refuse, and takes them exactly
            reporter = self._tbshim_reporter
            hparams = plain_config(hparams, reporter)
            metrics = plain_config(metrics, reporter)
            self._tbshim_record(Hparams(hparams), is_setting=True)
            self._tbshim_record(SummaryChange(metrics, of_trial=True), is_setting=True)
            self._tbshim_record(Trials({str(folder): hparams | metrics}), is_setting=True)


def _wrap_library_method(name: str, original: Callable[..., None]) -> Callable[..., None]:
    """Return a guarded method with the library's signature, and both our docstring and its own."""

    @functools.wraps(original)
    def method(self: MediaWriter, *args: Any, **kwargs: Any) -> None:
        if self._tbshim_active_session():
            self._tbshim_call(name, args, kwargs)

    docstrings = [inspect.getdoc(f) for f in (vars(LibraryMethods).get(name), original) if f]
    method.__doc__ = "\n\n".join(filter(None, docstrings))
    return try_catch_guard(method)


def _disable_dynamo(*classes: type) -> None:
    """Make each call of these classes' public methods a plain graph break for `torch.compile`.

    `torch.compiler.disable` does this with a wrapper, which costs more than `add_scalar` itself.
    """
    with contextlib.suppress(ImportError, AttributeError):  # older releases lack these names
        eval_frame = importlib.import_module("torch._C._dynamo.eval_frame")
        skip = eval_frame._FrameAction.SKIP
        skip_with_callees = eval_frame._FrameExecStrategy(skip, skip)
        for owner in classes:
            for name, method in vars(owner).items():
                if inspect.isfunction(method) and not name.startswith("_"):
                    eval_frame.set_code_exec_strategy(method.__code__, skip_with_callees)
                    vars(method)["_torchdynamo_disable"] = True  # or its caller would inline it


def _default_histogram(values: NDArray[Any], bins: Sequence[float]) -> Any:
    """Return torch's default histogram without its sort; None unless all are floats in the bins."""
    is_plain = type(values) is np.ndarray and values.dtype in (np.float16, np.float32, np.float64)
    if not (is_plain and values.size):
        return None
    edges, lowest_bins = _bin_tables(tuple(bins))
    doubles = np.ascontiguousarray(values, float).reshape(-1)
    low = doubles.min()
    high = doubles.max()
    if lowest_bins is None or not edges[0] < low <= high < edges[-1]:
        return None
    counts = np.zeros(len(edges), np.intp)  # by upper edge
    for start in range(0, len(doubles), _BLOCK):
        block = doubles[start : start + _BLOCK]
        leading_bits = (block.view(np.uint64) >> _TRAILING_BITS).view(np.int64)
        found = lowest_bins.take(leading_bits, mode="clip")  # the fastest mode; none is clipped
        found += block >= edges.take(found, mode="clip")
        counts += np.bincount(found, minlength=len(edges))
    first, last = edges.searchsorted([low, high], side="right")
    kept = slice(first - 1, last + 1)  # torch adds an empty first bin
    return HistogramProto(
        min=low,
        max=high,
        num=len(doubles),
        sum=doubles.sum(),
        sum_squares=doubles.dot(doubles),
        bucket_limit=edges[kept].tolist(),
        bucket=counts[kept].tolist(),
    )


@functools.lru_cache(maxsize=4)
def _bin_tables(bins: tuple[float, ...]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the edges, and for each 16 leading bits the lower of the two bins that it may mean.

    The second table is None if the script has set bins so fine that there are more than two.
    """
    edges = np.array(bins, float)
    starts = np.arange(2**16, dtype=np.uint64) << _TRAILING_BITS
    ends = np.roll(starts, -1) - np.uint64(1)
    bin_of_start = edges.searchsorted(starts.view(float), side="right")
    bin_of_end = edges.searchsorted(ends.view(float), side="right")
    is_finite = np.isfinite(ends.view(float))
    if abs(bin_of_start - bin_of_end)[is_finite].max() > 1:
        return edges, None
    return edges, np.minimum(bin_of_start, bin_of_end)


def _label_rows(metadata: Any, has_header: bool) -> list[list[str]] | None:
    """Return an embedding's labels, as a row of texts for each vector."""
    if hasattr(metadata, "tolist"):
        metadata = metadata.tolist()
    if not metadata:
        return None
    return [list(map(str, row if has_header else [row])) for row in metadata]


def _finite(values: Any) -> Any:
    """Return the values less NaN and infinities, which would fail a histogram."""
    values = values.astype(float, copy=False)
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if not values.size:
        raise ValueError("a histogram needs at least one finite value")
    return values


def _has_moviepy() -> bool:
    return bool(importlib.util.find_spec("moviepy") and importlib.util.find_spec("moviepy.editor"))


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
