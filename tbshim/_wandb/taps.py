"""Turns what the program does to a Run object into notes, by patching that one object.

wandb drops rows whenever two writers move one run's step, so its rows wait in our queue.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import wandb
from wandb.sdk.data_types.base_types.media import Media

from tbshim._base.config import BRANCHES, LABELS
from tbshim._base.plain import plain_config
from tbshim._base.records import Note
from tbshim._base.worker import on_worker
from tbshim._replica.live import THREAD
from tbshim._replica.routes import matches


@contextlib.contextmanager
def patched(target: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original first. The follower, and a forked child, go around it."""
    before, original, pid = vars(target).get(name), getattr(target, name), os.getpid()

    @functools.wraps(original)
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


def settings_of(run: wandb.Run) -> dict[str, Any]:
    """A run of the program's, in the journal's words."""
    settings = {name: getattr(run, name) for name in ("project", "entity", *LABELS)}
    settings |= {"run_id": run.id, "tags": list(run.tags or ()), "mode": run.settings.mode}
    for name in BRANCHES:
        moment = getattr(run.settings, name)
        settings[name] = moment and f"{moment.run}?{moment.metric}={int(moment.value)}"
    made_up = ("dummy", f"dummy-{run.id}") if run.disabled else ()
    return {name: value for name, value in settings.items() if value and value not in made_up}


class Taps:
    def __init__(self, tell: Callable[[Note], None]) -> None:
        self.has_logged = False
        self._tell = tell
        self._run: wandb.Run | None = None
        self._logged: dict[str, Any] = {}  # the program's latest values; their row may be queued
        self._reductions: dict[str, Sequence[str]] = {}  # by defined name: min, max and so on
        self._patches = contextlib.ExitStack()

    def attach(self, run: wandb.Run, on_finish: Callable[..., None]) -> None:
        self._run, patch = run, self._patches.enter_context
        patch(patched(run.config, "_callback", self._configure))
        if run.disabled:  # its methods do nothing themselves
            patch(patched(run, "log", self._log_too))
            patch(patched(run, "finish", on_finish))
            patch(patched(run, "_finish", on_finish))
            patch(patched(wandb, "log", lambda _, *args, **kwargs: run.log(*args, **kwargs)))
            return
        # `wandb.watch` logs through `_log`, and `with wandb.init():` ends through `_finish`.
        patch(patched(run, "_log", lambda _, *args, **kwargs: self.log(*args, **kwargs)))
        patch(patched(run, "_finish", on_finish))
        patch(patched(run, "_define_metric", self._define))
        patch(patched(run.summary, "_update_callback", self._summarize))
        patch(patched(run.summary, "_get_current_summary_callback", self._read_summary))

    def note_the_end(self) -> None:
        """A disabled run's summary is a bare dict, so its writes are found by their traces."""
        if self._run and self._run.disabled:
            held = self._snapshot(dict(self._run.summary), "")
            plain = {k: v for k, v in held.items() if isinstance(v, int | float | str)}
            values = {k: v for k, v in plain.items() if v != self._logged.get(k)}
            self._tell(Note("summary", {"values": values, "by_program": True}))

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
        self._logged.update({k: v for k, v in values.items() if isinstance(v, int | float | str)})
        self._tell(Note("log", {"values": values, "step": step, "commit": commit}))

    def _log_too(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with contextlib.suppress(Exception):  # a disabled run takes anything
            self.log(*args, **kwargs)

    def _read_summary(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        summary = original()
        for name, value in self._logged.copy().items():
            patterns = (p for p in self._reductions if matches(name, p))
            if pattern := next(patterns, None):
                summary.setdefault(name, dict.fromkeys(self._reductions[pattern], value))
            else:
                summary[name] = value
        return summary

    def _define(self, original: Callable[..., Any], name: str, *args: Any) -> Any:
        metric = original(name, *args)
        self._reductions |= {name: metric.summary} if metric.summary else {}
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
        removed = [item.key[0] for item in record.remove if len(item.key) == 1]
        for name in (*values, *removed):
            self._logged.pop(name, None)
        data = {"values": self._snapshot(values, ""), "removed": removed, "by_program": True}
        self._tell(Note("summary", data))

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
        run = self._run if self._run and not self._run.disabled else None
        if run and isinstance(value, Media) and value.file_is_set() and not value.is_bound():
            value.bind_to_run(run, key, 0)  # copies the file
        return value
