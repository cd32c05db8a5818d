"""Hooks on one Run object, which turn what the program does to it into journal records.

wandb drops rows whenever two writers move one run's step. So the program's rows go through our
queue, and the folder learns of its config, summary and definitions too.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import wandb

from tbshim._base.plain import plain_config
from tbshim._base.threads.daemons import on_our_thread
from tbshim._folder.journal.record_kinds import (
    Config,
    Definition,
    Definitions,
    JournalRecord,
    LogCall,
    SummaryChange,
)
from tbshim._settings.config import LABELS, START_POINT_SETTINGS
from tbshim._upload.live.upload_thread import THREAD_NAME
from tbshim._upload.rows.tag_mapping import matches
from tbshim._wandb import compat
from tbshim._wandb.compat import Part


@contextlib.contextmanager
def patched(
    owner: object, name: str, replacement: Callable[..., Any], for_uploader: bool = False
) -> Iterator[None]:
    """Replace a callable attribute for the length of the block.

    `replacement` gets the original as its first argument. The uploader's thread, and a forked
    child, still call the original. A patch `for_uploader` is for that thread alone.
    """
    own_value = vars(owner).get(name)
    original = getattr(owner, name) or _ignore
    pid = os.getpid()

    @functools.wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        if on_our_thread(THREAD_NAME) != for_uploader or os.getpid() != pid:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    vars(owner)[name] = patch
    yield
    if vars(owner).get(name) is patch:  # else someone has patched it since, and calls ours
        del vars(owner)[name]
        if not hasattr(type(owner), name):
            vars(owner)[name] = own_value


def settings_of(run: wandb.Run) -> dict[str, Any]:
    """Return the journal's settings for a run of the program's."""
    settings = {name: getattr(run, name) for name in ("project", "entity", *LABELS)}
    settings |= {"run_id": run.id, "tags": list(run.tags or ()), "mode": run.settings.mode}
    for name in START_POINT_SETTINGS:
        if moment := getattr(run.settings, name):
            settings[name] = f"{moment.run}?{moment.metric}={int(moment.value)}"
    placeholders = ["dummy", f"dummy-{run.id}"] if run.disabled else []
    return {name: value for name, value in settings.items() if value and value not in placeholders}


class RunHooks:
    """Passes each of the program's calls on a run to `on_record`."""

    def __init__(self, on_record: Callable[[JournalRecord], None]) -> None:
        self._on_record = on_record
        self._run: wandb.Run | None = None
        self._logged: dict[str, Any] = {}  # the program's latest values; their row may be queued
        self._reductions: dict[str, Sequence[str]] = {}  # by defined name: min, max and so on
        # Of the config. Any other name in it is ours, such as a guess from a logged text.
        self._programs_names: set[str] = set()
        self._resumed_names: set[str] = set()  # from an earlier attempt: the program's, or ours
        self._patches = contextlib.ExitStack()

    def attach(self, run: wandb.Run, on_finish: Callable[..., None]) -> None:
        """Hook a run. `on_finish` takes the place of its finish, and is given the original."""
        self._run = run
        # Not the public methods: `wandb.watch` and `with wandb.init():` go around those.
        hooks: dict[Part, Callable[..., Any]] = {
            Part.CONFIG_CALLBACK: self._on_config,
            Part.FINISH: on_finish,
        }
        if run.disabled:  # its public methods do nothing themselves
            self._patch(run, "log", self._on_disabled_log)
            self._patch(run, "finish", on_finish)
            self._patch(wandb, "log", lambda _, *args, **kwargs: run.log(*args, **kwargs))
        else:
            hooks[Part.LOG] = lambda _, *args, **kwargs: self.log(*args, **kwargs)
            hooks[Part.DEFINE_METRIC] = self._on_define_metric
            hooks[Part.SUMMARY_CALLBACK] = self._on_summary_write
            hooks[Part.SUMMARY_READER] = self._on_summary_read
        for part, hook in hooks.items():
            self._patch(*compat.hook_point(run, part), hook)
        self._let_programs_config_win(run)

    def detach(self) -> None:
        self._patches.close()
        self._run = None

    def log(
        self, data: dict[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        """Takes the place of `Run.log`."""
        record = log_record(self._run, data, step, commit)
        self._logged.update(_plain_values(record.values))
        self._on_record(record)

    def record_disabled_summary(self) -> None:
        """A disabled run's summary is a bare dict without hooks, so it is read at the end."""
        if self._run and self._run.disabled:
            held = _plain_values(_snapshot(dict(self._run.summary), "", self._run))
            written = {k: v for k, v in held.items() if v != self._logged.get(k)}
            self._on_record(SummaryChange(written, by_program=True))

    def _patch(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._patches.enter_context(patched(owner, name, replacement))

    def _let_programs_config_win(self, run: wandb.Run) -> None:
        if on_our_thread(THREAD_NAME):  # we have started the run, and its config is the folder's
            hook = patched(run.config, "update", self._on_our_config, for_uploader=True)
            self._patches.enter_context(hook)
        elif run.resumed:
            self._resumed_names = set(run.config.keys())
        else:
            self._programs_names = set(run.config.keys())
        self._patch(run.config, "setdefaults", self._on_config_defaults)
        with contextlib.suppress(compat.MissingPart):
            self._patch(*compat.hook_point(run, Part.CONFIG_CHECK), self._on_config_check)

    def _on_our_config(self, update: Callable[..., None], values: Any, **options: Any) -> None:
        update({k: v for k, v in values.items() if k not in self._programs_names}, **options)

    def _on_config_check(
        self, check: Callable[..., Any], key: str, value: Any, allow_val_change: bool | None = None
    ) -> Any:
        """wandb refuses a change of a value. That is to hold only for one that the program set."""
        is_programs = str(key).strip("-") in self._programs_names
        return check(key, value, allow_val_change if is_programs else True)

    def _on_config_defaults(self, original: Callable[[Any], None], d: Any) -> None:
        """Even a default of the program's replaces a value of ours."""
        if run := self._run:
            defaults = compat.config_values(d, include=None, exclude=None)
            ours = set(run.config.keys()) - self._programs_names - self._resumed_names
            if replacing := {name: value for name, value in defaults.items() if name in ours}:
                run.config.update(replacing)
        original(d)

    def _on_disabled_log(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with contextlib.suppress(Exception):  # a disabled run takes anything
            self.log(*args, **kwargs)

    def _on_summary_read(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The program expects to find in the summary what it has just logged."""
        summary = original()
        for name, value in self._logged.copy().items():
            if pattern := next((p for p in self._reductions if matches(name, p)), None):
                summary.setdefault(name, dict.fromkeys(self._reductions[pattern], value))
            else:
                summary[name] = value
        return summary

    def _on_summary_write(self, original: Callable[[Any], None], change: Any) -> None:
        original(change)
        values = {item.key[0]: item.value for item in change.update if len(item.key) == 1}
        removed = [item.key[0] for item in change.remove if len(item.key) == 1]
        for name in (*values, *removed):
            self._logged.pop(name, None)
        self._on_record(SummaryChange(_snapshot(values, "", self._run), removed, by_program=True))

    def _on_define_metric(self, original: Callable[..., Any], name: str, *args: Any) -> Any:
        metric = original(name, *args)
        arguments: Definition = {
            "step_metric": metric.step_metric,
            "step_sync": metric.step_sync,
            "hidden": metric.hidden,
            "summary": None,
        }
        if metric.summary:
            self._reductions = self._reductions | {name: metric.summary}
            arguments["summary"] = ",".join(metric.summary)
        self._on_record(Definitions({name: arguments}))
        return metric

    def _on_config(self, original: Callable[..., None], **change: Any) -> None:
        original(**change)
        values = change.get("data") or {change.get("key"): change.get("val")}
        values = {k: v for k, v in values.items() if isinstance(k, str) and k != "_wandb"}
        self._programs_names.update(values)
        if values:
            self._on_record(Config(plain_config(values, None)))


def log_record(
    run: wandb.Run | None, data: dict[str, Any], step: int | None = None, commit: bool | None = None
) -> LogCall:
    """Return the record for a call of `wandb.log`. Raises TypeError where wandb would."""
    if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
        raise TypeError("wandb.log takes a mapping whose keys are strings")
    step = None if step is None else int(step)
    return LogCall(_snapshot(data, "", run), step, commit)


def _snapshot(value: Any, key: str, run: wandb.Run | None) -> Any:
    """wandb reads a value during the call, so the program may change it right after."""
    if hasattr(value, "detach") and hasattr(value, "numel"):  # a tensor
        if value.numel() == 1:
            return value.item()
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {name: _snapshot(item, str(name), run) for name, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return copy.copy(value)
    if isinstance(value, wandb.Histogram):
        return value.to_json()  # plain, so the journal can hold it
    if getattr(value, "__name__", type(value).__module__).startswith("matplotlib."):
        return wandb.Plotly.make_plot_media(value)
    if run and not run.disabled and not isinstance(value, int | float | str):
        compat.copy_media_file(value, run, key)
    return value


def _plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a callback that is None."""
