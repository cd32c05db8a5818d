"""Hooks on a `wandb.Run` that turn the script's calls into journal records.

wandb drops rows if two parties advance one run's step. So the script's rows go through the writer's
queue. Its config, summary and metric definitions go both to wandb and to the journal.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import wandb

from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import Reporter
from tbshim._folder import record_kinds as kinds
from tbshim._folder.record_kinds import LogCall
from tbshim._rows.tag_mapping import matches
from tbshim._runs.protocols import UploadPhase
from tbshim._settings.config import LABELS, START_POINT_SETTINGS
from tbshim._settings.defaults import withheld
from tbshim._wandb import compat
from tbshim._wandb.compat import Internal

if TYPE_CHECKING:
    from tbshim._sharing.live_runs import LiveRun

_PLAIN_TYPES = frozenset((int, float, bool, str, type(None)))
_NOT_UPLOADING = (UploadPhase.FAILED, UploadPhase.DISABLED)

_counters: weakref.WeakKeyDictionary[wandb.Run, "StepCounter"] = weakref.WeakKeyDictionary()


class Patch:
    """Replaces a callable attribute until `remove`. It also replaces any earlier Patch of it.

    `replacement` gets the original as its first argument. A forked child still calls the original.
    """

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        if earlier := getattr(vars(owner).get(name), "tbshim_patch", None):
            earlier.remove()
        self.pid = pid = os.getpid()
        self._owner = owner
        self._name = name
        self._previous = vars(owner).get(name)
        original = getattr(owner, name) or (lambda *args, **kwargs: None)  # a callback may be None

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() != pid:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        vars(wrapper)["tbshim_patch"] = self
        vars(owner)[name] = self.wrapper = wrapper

    def remove(self) -> None:
        attributes = vars(self._owner)
        if attributes.get(self._name) is self.wrapper:  # else another library's patch calls ours
            del attributes[self._name]
            if not hasattr(type(self._owner), self._name):
                attributes[self._name] = self._previous


class StepCounter:
    """Counts a run's step as wandb would if only the script logged to it.

    `start` is the step so far. After a resume, the script may go back to an earlier checkpoint.
    """

    def __init__(self, start: int = 0) -> None:
        self.step = start
        self._has_explicit_step = False

    def record(self, plain: LogCall, step: int | None, commit: bool | None) -> LogCall:
        """Count a call, and return its record. `plain` is what `plain_values` has returned.

        Until the script has given a step, its calls have none, and join the writer's rows.
        """
        commits = step is None if commit is None else commit
        is_explicit = step is not None
        if step is not None:
            self.step = max(self.step, step) if self._has_explicit_step else step
            self._has_explicit_step = True
        elif self._has_explicit_step:
            step = self.step
        if commits and step in (None, self.step):
            self.step += 1
        return LogCall(plain.values, step, commits, plain.unencoded, plain.media, is_explicit)


class RunHooks:
    """Passes each of the script's calls on a run to a writer's journal.

    While the upload works, logged rows go only there, and not to wandb.
    """

    def __init__(self, live_run: "LiveRun") -> None:
        self._live_run = live_run
        self._steps = StepCounter()
        self._run: wandb.Run | None = None
        self._logged: dict[str, Any] = {}  # the script's latest values
        self._reductions: dict[str, Sequence[str]] = {}  # by defined name: min, max and so on
        self._script_names: set[str] = set()  # in the config
        self._summary_writes: dict[str, Any] = {}  # those that were not logged since
        self._undo = contextlib.ExitStack()

    def attach(self, run: wandb.Run) -> None:
        """Hook a run's private methods, as `wandb.watch` and `with` bypass the public ones."""
        self._run = run
        hooks: dict[Internal, Callable[..., Any]] = {Internal.CONFIG_CALLBACK: self._on_config}
        if run.disabled:  # its public methods do nothing themselves
            hooks[Internal.FINISH] = self._on_disabled_finish
            self._patch(run, "log", self._on_disabled_log)
            self._patch(run, "finish", self._on_disabled_finish)
            self._patch(wandb, "log", lambda _, *args, **kwargs: run.log(*args, **kwargs))
        else:
            _counters[run] = self._steps = StepCounter(compat.find(Internal.LOCAL_STEP, run))
            self._undo.callback(_counters.pop, run, None)
            _answer_step_locally()
            with contextlib.suppress(compat.MissingInternal):
                self._patch(*compat.hook_point(run, Internal.SEND_TELEMETRY), _unless_core_is_dead)
            hooks[Internal.FINISH] = self._live_run.on_script_finish
            hooks[Internal.LOG] = self._on_log
            hooks[Internal.DEFINE_METRIC] = self._on_define_metric
            hooks[Internal.SUMMARY_CALLBACK] = self._on_summary_write
            hooks[Internal.SUMMARY_READER] = self._on_summary_read
        for internal, hook in hooks.items():
            self._patch(*compat.hook_point(run, internal), hook)
        if run.resumed:  # wandb would refuse changes to the values that we took from logged texts
            compat.allow_config_changes(run)

    def detach(self) -> None:
        self._undo.close()
        self._run = None

    def run_settings(self) -> dict[str, Any]:
        """Return the journal's settings for the hooked run."""
        if not (run := self._run):
            return {}
        settings = {name: getattr(run, name) for name in ("project", "entity", *LABELS)}
        settings |= {"run_id": run.id, "tags": list(run.tags or ()), "mode": run.settings.mode}
        settings["withheld"] = withheld(vars(run.settings))
        for name in START_POINT_SETTINGS:
            if moment := getattr(run.settings, name):
                settings[name] = f"{moment.run}?{moment.metric}={int(moment.value)}"
        placeholders = ["dummy", f"dummy-{run.id}"] if run.disabled else []
        return {name: v for name, v in settings.items() if v and v not in placeholders}

    def let_script_override_config(self, run: wandb.Run) -> None:
        """Let the script replace the config values that tbshim has guessed from logged texts."""
        guesses = set(run.config.keys())

        def set_defaults(original: Callable[[Any], None], d: Any) -> None:
            defaults = compat.config_values(d, include=None, exclude=None)
            names = guesses.intersection(defaults) - self._script_names
            run.config.update({name: defaults[name] for name in names})
            original(d)

        compat.allow_config_changes(run)
        self._patch(run.config, "setdefaults", set_defaults)

    def _on_log(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._live_run.upload.status.state in _NOT_UPLOADING:
            _counters.pop(cast(wandb.Run, self._run), None)
            original(*args, **kwargs)
        else:
            self._log(*args, **kwargs)

    def _log(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        step = None if step is None else int(step)
        reporter = None if self._run and self._run.disabled else self._live_run.last_writer.reporter
        plain = plain_values(data, self._run_for_files(), step or self._steps.step, reporter)
        self._logged.update(plain.values)
        if self._summary_writes:
            for name in plain.values:
                self._summary_writes.pop(name, None)
        self._live_run.submit(self._steps.record(plain, step, commit))

    def _run_for_files(self) -> wandb.Run | None:
        """Return the Run that takes media files: this one or, if it is superseded, `wandb.run`."""
        for run in (self._run, wandb.run):
            if run and not (run.disabled or compat.is_detached(run)):
                return run
        return None

    def _on_disabled_finish(self, original: Any, exit_code: int | None = None, **_: Any) -> None:
        """Record a disabled run's summary, which is a plain dict without hooks. Then finish."""
        if self._run:
            summary = plain_values(dict(self._run.summary)).values
            written = {k: v for k, v in summary.items() if v != self._logged.get(k)}
            self._live_run.submit(kinds.SummaryChange(written, by_script=True))
        self._live_run.on_script_finish(original, exit_code)

    def _patch(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._undo.callback(Patch(owner, name, replacement).remove)

    def _on_disabled_log(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with contextlib.suppress(Exception):  # a disabled run accepts anything
            self._log(*args, **kwargs)

    def _on_summary_read(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the summary with the script's latest values, whose rows may still be queued."""
        summary = original()
        for name, value in self._logged.copy().items():
            if pattern := next((p for p in self._reductions if matches(name, p)), None):
                summary.setdefault(name, dict.fromkeys(self._reductions[pattern], value))
            else:
                summary[name] = value
        return summary | self._summary_writes

    def _on_summary_write(self, original: Callable[[Any], None], change: Any) -> None:
        original(change)
        values = {item.key[0]: item.value for item in change.update if len(item.key) == 1}
        plain = plain_values(values)  # wandb has dealt with any media
        removed = [item.key[0] for item in change.remove if len(item.key) == 1]
        for item in (*change.update, *change.remove):
            self._logged.pop(item.key[0], None)
            self._summary_writes.pop(item.key[0], None)
        self._summary_writes.update(plain.values)
        edit = kinds.SummaryChange(plain.values, removed, by_script=True, unencoded=plain.unencoded)
        self._live_run.submit(edit)

    def _on_define_metric(self, original: Callable[..., Any], name: str, *args: Any) -> Any:
        metric = original(name, *args)
        arguments: kinds.Definition = {
            "step_metric": metric.step_metric,
            "step_sync": metric.step_sync,
            "hidden": metric.hidden,
            "summary": ",".join(metric.summary or ()) or None,
        }
        if metric.summary:
            self._reductions = self._reductions | {name: metric.summary}
        self._live_run.submit(kinds.Definitions({name: arguments}))
        return metric

    def _on_config(self, original: Callable[..., None], **change: Any) -> None:
        original(**change)
        values = change.get("data") or {change.get("key"): change.get("val")}
        values = {k: v for k, v in values.items() if isinstance(k, str) and k != "_wandb"}
        self._script_names.update(values)
        if values:
            self._live_run.submit(kinds.ScriptConfig(plain_config(values, None)))


@functools.cache
def _answer_step_locally() -> None:
    """Make a hooked run's `step` follow the script's calls, which wandb-core gets only later."""
    ask_core = vars(wandb.Run)["step"].fget

    def step(run: wandb.Run) -> int:
        counter = _counters.get(run)
        return counter.step if counter else int(ask_core(run))

    setattr(wandb.Run, "step", property(step, doc=ask_core.__doc__))  # noqa: B010
    os.register_at_fork(after_in_child=_counters.clear)


def _unless_core_is_dead(send_telemetry: Callable[[], None]) -> None:
    """Ignore a dead wandb-core. Telemetry is all that a hooked `run.log` sends to it."""
    with contextlib.suppress(ConnectionError):
        send_telemetry()


def plain_values(
    data: Any, run: wandb.Run | None = None, step: int = 0, reporter: Reporter | None = None
) -> LogCall:
    """Return a copy of logged values that JSON can hold. The caller may change the originals.

    As in wandb, the files of media go to the run during the call. Without a run, media are left
    out. Raises TypeError where wandb would for the whole call.
    """
    if not isinstance(data, Mapping) or not all(issubclass(t, str) for t in set(map(type, data))):
        raise TypeError("wandb.log takes a mapping whose keys are strings")
    if _PLAIN_TYPES.issuperset(map(type, data.values())):
        return LogCall(dict(data))
    plain = LogCall({}, unencoded=[], media={})
    for name, value in data.items():
        try:
            values = _as_json(name, value, run, step)
        except Exception as error:
            plain.unencoded.append(name)
            if reporter:
                reporter.failure(f"{name!r} is left out of W&B", error)
            continue
        plain.values.update(values)
        if run and _has_files(values):
            plain.media.update(dict.fromkeys(values, run.id))
    return plain


def _as_json(name: str, value: Any, run: wandb.Run | None, step: int) -> dict[str, Any]:
    is_tensor = hasattr(value, "detach") and hasattr(value, "numel")
    if isinstance(value, np.generic) or (is_tensor and value.numel() == 1):
        value = value.item()
    if type(value) in _PLAIN_TYPES:
        return {name: value}
    if isinstance(value, wandb.Histogram):  # it needs no run
        value = value.to_json()
    with contextlib.suppress(AssertionError):  # wandb raises this if the value needs a run
        return compat.as_json(run, name, _copy_dicts(value), step)
    raise ValueError("media need a working wandb.Run; use the writer's add_* methods")


def _copy_dicts(value: Any) -> Any:
    """Copy nested dicts: wandb replaces media in place, and the script may log a dict again."""
    if isinstance(value, Mapping):
        return {name: _copy_dicts(item) for name, item in value.items()}
    return value


def _has_files(value: Any) -> bool:
    if isinstance(value, dict):
        is_media = "_type" in value and not {"path", "filenames", "artifact_path"}.isdisjoint(value)
        return is_media or _has_files(list(value.values()))
    return isinstance(value, list) and any(map(_has_files, value))
