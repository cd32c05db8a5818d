"""The methods that both libraries have for media, embeddings and hyperparameters."""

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
from tbshim._writer.base_writer import BaseWriter, QueueingFileWriter, checked_tag
from tbshim._writer.dispatch import CallInfo, dispatcher
from tbshim._writer.session import Session
from tbshim._writer.tensors import MediaCall, UnencodedMedia, as_step, bfloat16_to_float32, size_of

# Keeps `torch.compile` from tracing a writer's methods: a call of one is a plain graph break.


def disable_dynamo_for(*classes: type) -> None:
    """Mark the public methods of these classes, once the script uses Dynamo."""
    methods = [
        method
        for owner in classes
        for name, method in vars(owner).items()
        if inspect.isfunction(method) and not name.startswith("_")
    ]
    when_imported("torch._dynamo", lambda: _mark(methods))


def _mark(methods: list[Any]) -> None:
    """`torch.compiler.disable` does this with a wrapper, which costs more than `add_scalar`."""
    with contextlib.suppress(ImportError):  # these are private, and older releases lack them
        from torch._C._dynamo.eval_frame import (
            _FrameAction,
            _FrameExecStrategy,
            set_code_exec_strategy,
        )

        with_all_it_calls = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
        for method in methods:
            set_code_exec_strategy(method.__code__, with_all_it_calls)
            method._torchdynamo_disable = True  # or it would be traced as a part of its caller


# TensorBoard's default histogram, as torch makes it, without torch's sort.

_BLOCK = 2**18  # values counted at once: more leave the cache, and fewer ask for the GIL more often
# Floats with the same 16 leading bits are within 7% of each other, and the edges are 10% apart.
_TRAILING_BITS = np.uint64(48)


def default_histogram(values: NDArray[Any], bins: Sequence[float]) -> Any:
    """Return the HistogramProto, or None unless the values are plain floats within the bins."""
    is_plain = type(values) is np.ndarray and values.dtype in (np.float16, np.float32, np.float64)
    if not (is_plain and values.size):
        return None
    edges, lowest_bins = _tables(tuple(bins))
    wide = np.ascontiguousarray(values, float).reshape(-1)
    low = wide.min()
    high = wide.max()
    if lowest_bins is None or not edges[0] < low <= high < edges[-1]:
        return None
    counts = np.zeros(len(edges), np.intp)  # by upper edge
    for start in range(0, len(wide), _BLOCK):
        block = wide[start : start + _BLOCK]
        leading_bits = (block.view(np.uint64) >> _TRAILING_BITS).view(np.int64)
        found = lowest_bins.take(leading_bits, mode="clip")  # the fastest mode; none is clipped
        found += block >= edges.take(found, mode="clip")
        counts += np.bincount(found, minlength=len(edges))
    first, last = edges.searchsorted([low, high], side="right")
    kept = slice(first - 1, last + 1)  # torch adds an empty first bin
    return HistogramProto(
        min=low,
        max=high,
        num=len(wide),
        sum=wide.sum(),
        sum_squares=wide.dot(wide),
        bucket_limit=edges[kept].tolist(),
        bucket=counts[kept].tolist(),
    )


@functools.lru_cache(maxsize=4)
def _tables(bins: tuple[float, ...]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the edges, and for each 16 leading bits the lower of the two bins that it may mean.

    The second is None if the script has set finer bins, so that it may be more than two.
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


# The methods that both libraries have for media, embeddings and hyperparameters.
#
# The library's own code makes each summary. For media it runs later, on a copy of the arguments.

_MEDIA = (
    "add_histogram",
    "add_image",
    "add_images",
    "add_image_with_boxes",
    "add_video",
    "add_audio",
    "add_pr_curve",
    "add_pr_curve_raw",
    "add_mesh",
)
_BYTES_PER_CELL = 32  # a Python float and its place in a list


class _SummaryCatcher:
    """Is passed to a method of the library as its `self`, and keeps the summary that it makes.

    It also stands in for the file writer and the Comet logger that the method asks for.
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


class MediaWriter(BaseWriter):
    """A subclass names its `library`, and gets a guarded version of each `add_*` method of that."""

    _tbshim_library: ClassVar[Any]
    _tbshim_as_array: ClassVar[Any]
    default_bins: Any

    def __init_subclass__(cls, library: type | None = None) -> None:
        """The library's other methods need no restating: they end in `_get_file_writer()`."""
        super().__init_subclass__()
        if library:
            cls._tbshim_library = library
            for name, method in vars(library).items():
                if name.startswith("add_") and name not in vars(cls):
                    setattr(cls, name, _guarded(name, method))
            disable_dynamo_for(cls, BaseWriter, QueueingFileWriter, cls._tbshim_file_writer_class)

    @staticmethod
    def _tbshim_tag(tag: Any) -> str:
        """Return a tag as the library writes it."""
        return checked_tag(tag)

    def _tbshim_add_media(self, name: str, args: Any, kwargs: Any) -> None:
        session = self._tbshim_session
        call = MediaCall(getattr(self._tbshim_library, name), args, kwargs)
        tag = self._tbshim_tag(call.arguments["tag"])
        size = size_of(call.arguments)
        encode = functools.partial(type(self)._tbshim_media_summary, name, self.default_bins)
        may_defer = self._tbshim_reporter.guarded  # else a bad value is to raise at the call
        if name == "add_video" and not _has_moviepy():
            # The library writes the same empty summary, and prints a line at every call.
            self._tbshim_reporter.warn_once(
                "moviepy", "videos are left out: pip install 'moviepy<2'"
            )
            summary = Summary(value=[Summary.Value(tag=tag)])
        elif session and size and may_defer and _can_wait(name, size, session):
            info = CallInfo(session.recorder, CallKind.EVENT, "", self._tbshim_to_wandb, size)
            step = as_step(call.step)
            media = UnencodedMedia(name, size, encode, call.arguments)
            session.submit(info, tag, media, step, call.walltime)
            dispatcher.wake()  # so that the next call can use the same memory
            return
        else:
            summary = encode(**call.arguments)
        self._tbshim_file_writer.add_summary(summary, call.step, call.walltime)

    @classmethod
    def _tbshim_media_summary(cls, name: str, default_bins: list[float], **arguments: Any) -> Any:
        if name == "add_histogram":
            values = cls._tbshim_as_array(bfloat16_to_float32(arguments["values"]))
            bins = arguments.get("bins", "tensorflow")
            is_default = isinstance(bins, str) and bins == "tensorflow"
            is_plain = is_default and arguments.get("max_bins") is None
            if is_plain and (histogram := default_histogram(values, default_bins)):
                tag = cls._tbshim_tag(arguments["tag"])
                return Summary(value=[Summary.Value(tag=tag, histo=histogram)])
            arguments["values"] = _finite(values)
            if is_default:
                arguments["bins"] = _bins_that_cover(arguments["values"], default_bins)
        catcher = _SummaryCatcher(default_bins)
        getattr(cls._tbshim_library, name)(catcher, **arguments)
        if catcher.summary is None:
            raise ValueError("the library made nothing of it")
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
        mat = type(self)._tbshim_as_array(bfloat16_to_float32(mat))
        if self._tbshim_has_files:
            arguments = mat, metadata, label_img, global_step, tag, metadata_header
            self._tbshim_library.add_embedding(self, *arguments)
        try:
            check_table(mat.shape)
        except LimitExceeded as error:
            if self._tbshim_session and self._tbshim_session.uses_wandb and self._tbshim_to_wandb:
                self._tbshim_reporter.failure(f"{tag!r} is left out of W&B", error)
            return
        table = Table(
            tag=checked_tag(tag),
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
        """The library's `add_hparams` would build a second writer, which writes in the caller."""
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

    def _tbshim_call(self, name: str, args: Any, kwargs: Any) -> None:
        if name in _MEDIA:
            self._tbshim_add_media(name, args, kwargs)
        elif name == "add_embedding":
            self._tbshim_add_embedding(*args, **kwargs)
        else:
            getattr(self._tbshim_library, name)(self, *args, **kwargs)


def _guarded(name: str, inherited: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inherited)
    def method(self: MediaWriter, *args: Any, **kwargs: Any) -> None:
        if self._tbshim_active_session():
            self._tbshim_call(name, args, kwargs)

    return try_catch_guard(method)


def _can_wait(method: str, size: int, session: Session) -> bool:
    if session.needs_encoded_media:
        return False
    return session.queue.has_room_for_copy(size) and tensors.has_time_for(method, size)


def _label_rows(metadata: Any, has_header: bool) -> list[list[str]] | None:
    """Return an embedding's labels, as a row of texts for each vector."""
    if hasattr(metadata, "tolist"):
        metadata = metadata.tolist()
    if not metadata:
        return None
    if has_header:
        return [list(map(str, row)) for row in metadata]
    return [[str(label)] for label in metadata]


def _finite(values: Any) -> Any:
    """Return the values less NaN and infinities, which would fail a histogram."""
    values = values.astype(float, copy=False)
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if not values.size:
        raise ValueError("a histogram needs at least one finite value")
    return values


def _bins_that_cover(values: Any, default_bins: list[float]) -> Any:
    """The default bins end short of ±1e20."""
    lowest = min(values.min(), default_bins[0])
    highest = max(values.max(), default_bins[-1])
    return np.union1d(default_bins, [lowest, highest])


def _has_moviepy() -> bool:
    return bool(importlib.util.find_spec("moviepy") and importlib.util.find_spec("moviepy.editor"))


def _item(value: Any) -> Any:
    if hasattr(value, "item"):
        return value.item()
    return value
