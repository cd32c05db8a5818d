"""Reads a `wandb.init` call that comes after a writer has been built."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import wandb

from tbshim._base.config import LABELS
from tbshim._wandb import compat

# The settings that decide which run a call means.
_TARGET_SETTINGS = ("project", "entity", "run_id", "mode", "base_url", "resume_from", "fork_from")


class InitCall:
    """One call of `wandb.init` by the program, which has not been made yet."""

    def __init__(self, init: Callable[..., wandb.Run], args: Any, kwargs: Any) -> None:
        self._make: Callable[..., wandb.Run] = lambda **changes: init(*args, **kwargs | changes)
        self.can_be_changed = not args
        arguments = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        arguments = arguments.pop("kwargs", {}) | arguments  # another patch may be in between
        self._given = _settings_in(arguments.get("settings") or {})
        for name, value in arguments.items():
            if value is not None:
                self._given[{"id": "run_id"}.get(name, name)] = value
        self.wants_separate_run = self._given.get("reinit") == "create_new"

    def make(self, **changes: Any) -> wandb.Run:
        """Let wandb have the call, with these arguments changed, and return its run."""
        compat.reread_variables()
        return self._make(**changes)

    def setting(self, name: str) -> Any:
        """Return a setting as the call gives it, or else as its WANDB_* variable does."""
        return self._given.get(name, os.environ.get(f"WANDB_{name.upper()}") or None)

    def names_run(self, run_id: str | None) -> bool:
        named = self._given.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return named is not None and named == run_id

    def means_other_run(self, ours: Mapping[str, Any], old_environment: Mapping[str, str]) -> bool:
        """Return whether the call, or a variable set since our run was chosen, contradicts it."""
        if self._given.get("resume") == "never" and ours.get("is_continued"):
            return True
        for name in _TARGET_SETTINGS:
            variable = f"WANDB_{name.upper()}"
            theirs = self._given.get(name)
            if not theirs and os.environ.get(variable) != old_environment.get(variable):
                theirs = os.environ.get(variable)
            if theirs and str(theirs).lower() != str(ours.get(name)).lower():
                return True
        return False

    def apply_to(self, run: wandb.Run) -> None:
        """Give a started run the call's labels and config."""
        labels = {name: self._given[name] for name in self._given.keys() & LABELS}
        if "tags" in labels:
            labels["tags"] = tuple(labels["tags"])
        compat.set_labels(run, labels)
        run.config.update(self._config(), allow_val_change=True)

    def add_config_to(self, run: wandb.Run) -> None:
        """For another process's run: the program reads its config, but W&B gets only new names."""
        config = self._config()
        held = dict(run.config)
        run.config.update({name: config[name] for name in config.keys() - held.keys()})
        compat.set_config_locally(run, config)

    def _config(self) -> dict[str, Any]:
        return compat.config_values(
            self._given.get("config") or {},
            include=self._given.get("config_include_keys"),
            exclude=self._given.get("config_exclude_keys"),
        )


def _settings_in(settings: wandb.Settings | Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are set, with `run_name` also as `name`, and so on."""
    if isinstance(settings, wandb.Settings):
        settings = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {name.removeprefix("run_"): value for name, value in settings.items()} | dict(settings)
