"""Reads a `wandb.init` call that comes after a writer has been built."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import wandb

from tbshim._wandb import compat


class InitCall:
    """One call of `wandb.init` by the program, which has not been made yet."""

    def __init__(self, init: Callable[..., wandb.Run], args: Any, kwargs: Any) -> None:
        self._make: Callable[..., wandb.Run] = lambda **changes: init(*args, **kwargs | changes)
        self.can_be_changed = not args
        arguments = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        arguments = arguments.pop("kwargs", {}) | arguments  # another patch may be in between
        self._settings = _set_fields(arguments.get("settings") or {})
        self._given = {name.removeprefix("run_"): value for name, value in self._settings.items()}
        self._given |= self._settings
        for name, value in arguments.items():
            if value is not None:
                self._given[{"id": "run_id"}.get(name, name)] = value
        self.wants_separate_run = self._given.get("reinit") == "create_new"

    def make(self, **changes: Any) -> wandb.Run:
        """Let wandb have the call, with these arguments changed, and return its run."""
        compat.reread_variables()
        if "settings" in changes:
            changes["settings"] = wandb.Settings(**changes["settings"] | self._settings)
        return self._make(**changes)

    def setting(self, name: str) -> Any:
        """Return a setting as the call gives it, or else as its WANDB_* variable does."""
        variable = "WANDB_RUN_GROUP" if name == "group" else f"WANDB_{name.upper()}"
        return self._given.get(name, os.environ.get(variable) or None)

    def names_run(self, run_id: str | None) -> bool:
        named = self._given.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return named is not None and named == run_id

    def add_config_to(self, run: wandb.Run) -> None:
        """For another job's run: the program reads its config, but W&B gets only new names."""
        config = self.config()
        held = dict(run.config)
        run.config.update({name: config[name] for name in config.keys() - held.keys()})
        compat.set_config_locally(run, config)

    def config(self) -> dict[str, Any]:
        return compat.config_values(
            self._given.get("config") or {},
            include=self._given.get("config_include_keys"),
            exclude=self._given.get("config_exclude_keys"),
        )


def _set_fields(settings: wandb.Settings | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(settings, wandb.Settings):
        return {name: getattr(settings, name) for name in settings.model_fields_set}
    return dict(settings)
