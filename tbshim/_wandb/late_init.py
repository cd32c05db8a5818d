"""Reads a `wandb.init` call that comes after the writer's first point."""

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
        self._make: Callable[[], wandb.Run] = lambda: init(*args, **kwargs)
        arguments = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        arguments = arguments.pop("kwargs", {}) | arguments  # another patch may be in between
        self._given = _settings_in(arguments.get("settings") or {})
        for name, value in arguments.items():
            if value is not None:
                self._given[{"id": "run_id"}.get(name, name)] = value
        self.wants_separate_run = self._given.get("reinit") == "create_new"

    def make(self) -> wandb.Run:
        """Let wandb have the call, and return its run."""
        compat.reread_variables()
        return self._make()

    def names_run(self, run_id: str | None) -> bool:
        named = self._given.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return named is not None and named == run_id

    def means_other_run(self, ours: Mapping[str, Any], old_environment: Mapping[str, str]) -> bool:
        """Return whether the call, or a variable set since our run was chosen, contradicts it."""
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
        config = compat.config_values(
            self._given.get("config") or {},
            include=self._given.get("config_include_keys"),
            exclude=self._given.get("config_exclude_keys"),
        )
        run.config.update(config, allow_val_change=True)


def _settings_in(settings: wandb.Settings | Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are set, with `run_name` also as `name`, and so on."""
    if isinstance(settings, wandb.Settings):
        settings = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {name.removeprefix("run_"): value for name, value in settings.items()} | dict(settings)
