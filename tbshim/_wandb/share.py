"""Gives a run one writer, by routing the program's own `log` and `finish` through ours.

wandb drops rows whenever two writers move one run's step. This is the only patch to wandb, and
it is undone when the last writer closes.
"""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import wandb
from wandb.sdk.data_types.base_types.media import Media

from tbshim._base.records import ProgramLog

_lock = threading.RLock()
_shares: list[Share] = []
_routes: dict[str, Share] = {}  # by run id
_originals: dict[str, Callable[..., Any]] = {}
_parents_run: object = None


class Share:
    """Decides, at a writer's first point, whether it joins the program's run or starts one."""

    def __init__(self, submit: Callable[[ProgramLog], None], end: Callable[[int], None]) -> None:
        self.worker: threading.Thread | None = None  # whose calls go straight to wandb
        self.joined = False
        self._submit, self._end = submit, end
        self._program_logs = False
        with _lock:
            run = wandb.run
            free = run is not None and run is not _parents_run and run.id not in _routes
            self.program_run = run if free else None
            self.is_global = free or (run is None and not _shares)
            self._log_before = wandb.log
            _shares.append(self)
            if self.program_run is None:
                if self.is_global:
                    wandb.log = self.log  # it would raise until the run has started
            elif not self.program_run.disabled:
                self.joined = True
                self.route(self.program_run.id)
                wandb.log = self.program_run.log

    def route(self, run_id: str) -> None:
        """Patch the class, so that the route is in place before `wandb.init` binds `wandb.log`."""
        with _lock:
            _routes[run_id] = self
            if not _originals:
                # `with wandb.init():` ends the run through `_finish`, without calling `finish`.
                for name in ("log", "_finish" if hasattr(wandb.Run, "_finish") else "finish"):
                    _originals[name] = getattr(wandb.Run, name)
                    setattr(wandb.Run, name, _routed(name, _originals[name]))

    def release(self) -> None:
        with _lock:
            _shares.remove(self)
            for run_id in [run_id for run_id, share in _routes.items() if share is self]:
                del _routes[run_id]
            if not _routes:
                while _originals:
                    setattr(wandb.Run, *_originals.popitem())
            if self.is_global and wandb.run is not None:
                wandb.log = wandb.run.log
            elif self.is_global and self._program_logs:
                wandb.log = self.log  # like any call after close(), it reopens the writer
            elif wandb.log == self.log:
                wandb.log = self._log_before

    def log(
        self,
        data: dict[str, Any],
        step: int | None = None,
        commit: bool | None = None,
        *,
        run: wandb.Run | None = None,
    ) -> None:
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise TypeError("wandb.log takes a mapping whose keys are strings")
        self._program_logs = True
        step = None if step is None else int(step)
        self._submit(ProgramLog(_snapshot(data, "", run), step, commit))

    def end(self, exit_code: int | None = None) -> None:
        self._program_logs = False
        self._end(exit_code or 0)


def _routed(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(run: wandb.Run, *args: Any, **kwargs: Any) -> Any:
        share = _routes.get(run.id) if _routes else None
        if share is None or share.worker is threading.current_thread():
            return original(run, *args, **kwargs)
        if name == "log":
            return share.log(*args, **kwargs, run=run)
        share.end(*args, **kwargs)
        return original(run, *args, **kwargs) if share.joined else None

    return method


def _snapshot(value: Any, key: str, run: wandb.Run | None) -> Any:
    """wandb reads a value during the call, so the program may change it right after."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {name: _snapshot(item, str(name), run) for name, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return copy.copy(value)
    if getattr(value, "__name__", type(value).__module__).startswith("matplotlib."):
        return wandb.Plotly.make_plot_media(value)
    if run and isinstance(value, Media) and value.file_is_set() and not value.is_bound():
        value.bind_to_run(run, key, 0)  # copies the file
    return value


def _forget_parent() -> None:
    global _lock, _parents_run
    _lock, _parents_run = threading.RLock(), wandb.run
    _shares.clear()
    _routes.clear()


os.register_at_fork(after_in_child=_forget_parent)
