"""Turns what the program does to a Run object into notes, by patching that one object.

wandb drops rows whenever two writers move one run's step, so its rows wait in our queue.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import wandb
from wandb.sdk.data_types.base_types.media import Media

from tbshim._base.plain import plain_config
from tbshim._base.records import Note
from tbshim._base.worker import on_worker
from tbshim._replica.live import THREAD


@contextlib.contextmanager
def patched(target: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original first. The follower, and a forked child, go around it."""
    before, original, pid = vars(target).get(name), getattr(target, name), os.getpid()

    def patch(*args: Any, **kwargs: Any) -> Any:
        call = original or (lambda *args, **kwargs: None)
        if on_worker(THREAD) or os.getpid() != pid:
            return call(*args, **kwargs)
        return replacement(call, *args, **kwargs)

    vars(target)[name] = patch
    yield
    if vars(target).get(name) is patch:
        del vars(target)[name]
        vars(target).update({} if hasattr(type(target), name) else {name: before})


class Taps:
    def __init__(self, tell: Callable[[Note], None]) -> None:
        self.has_logged = False
        self._tell = tell
        self._run: wandb.Run | None = None
        self._patches = contextlib.ExitStack()

    def attach(self, run: wandb.Run, on_finish: Callable[..., None]) -> None:
        self._run, patch = run, self._patches.enter_context
        # `wandb.watch` logs through `_log`, and `with wandb.init():` ends through `_finish`.
        patch(patched(run, "_log", lambda _, *args, **kwargs: self.log(*args, **kwargs)))
        patch(patched(run, "_finish", on_finish))
        patch(patched(run, "_define_metric", self._define))
        patch(patched(run.config, "_callback", self._configure))
        patch(patched(run.summary, "_update_callback", self._summarize))

    def detach(self) -> None:
        self._patches.close()
        self._run = None

    def log(
        self, data: dict[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise TypeError("wandb.log takes a mapping whose keys are strings")
        self.has_logged, values = True, self._snapshot(data, "")
        step = None if step is None else int(step)
        self._tell(Note("log", {"values": values, "step": step, "commit": commit}))

    def _define(self, original: Callable[..., Any], name: str, *args: Any) -> Any:
        metric = original(name, *args)
        given = {"step_metric": metric.step_metric, "step_sync": metric.step_sync}
        given |= {"hidden": metric.hidden, "summary": metric.summary and ",".join(metric.summary)}
        self._tell(Note("define", {name: given}))
        return metric

    def _configure(self, original: Callable[..., None], **change: Any) -> None:
        original(**change)
        values = change.get("data") or {change.get("key"): change.get("val")}
        values = {k: v for k, v in values.items() if isinstance(k, str) and k != "_wandb"}
        if values:
            self._tell(Note("config", plain_config(values, None)))

    def _summarize(self, original: Callable[[Any], None], record: Any) -> None:
        original(record)
        values = {item.key[0]: item.value for item in record.update if len(item.key) == 1}
        self._tell(Note("summary", {"values": self._snapshot(values, ""), "by_program": True}))

    def _snapshot(self, value: Any, key: str) -> Any:
        """wandb reads a value during the call, so the program may change it right after."""
        if hasattr(value, "detach") and hasattr(value, "numel"):  # a tensor
            return value.item() if value.numel() == 1 else value.detach().to("cpu", copy=True)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return {name: self._snapshot(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | np.ndarray):
            return copy.copy(value)
        if isinstance(value, wandb.Histogram):
            return value.to_json()  # plain, so the journal can hold it
        if getattr(value, "__name__", type(value).__module__).startswith("matplotlib."):
            return wandb.Plotly.make_plot_media(value)
        if self._run and isinstance(value, Media) and value.file_is_set() and not value.is_bound():
            value.bind_to_run(self._run, key, 0)  # copies the file
        return value
