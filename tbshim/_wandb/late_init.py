"""Reads a `wandb.init` that comes after the writer's first point."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import wandb
from wandb.sdk.wandb_helper import parse_config

from tbshim._base.config import LABELS
from tbshim._wandb.link import WandbLink

_TARGET = ("project", "entity", "run_id", "mode", "base_url", "resume_from", "fork_from")


class Request:
    def __init__(self, init: Callable[..., wandb.Run], args: Any, kwargs: Any) -> None:
        self._call: Callable[[], wandb.Run] = lambda: init(*args, **kwargs)
        given = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        given = given.pop("kwargs", {}) | given  # someone else's patch may be in between
        settings = given.get("settings") or {}
        if isinstance(settings, wandb.Settings):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        given = {"run_id" if k == "id" else k: v for k, v in given.items() if v is not None}
        self._given = {k.removeprefix("run_"): v for k, v in settings.items()} | settings | given
        self.makes_new = self._given.get("reinit") == "create_new"

    def run(self) -> wandb.Run:
        session = wandb.setup()
        if session.did_environment_change():  # it began with our run, not with this
            session.settings.update_from_env_vars(dict(os.environ))
        return self._call()

    def takes_id_of(self, link: WandbLink) -> bool:
        run_id = self._given.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return run_id is not None and run_id == link.target().get("run_id")

    def names_other_than(self, link: WandbLink, environment_before: Mapping[str, str]) -> bool:
        ours = link.target()
        for name in _TARGET:
            variable = f"WANDB_{name.upper()}"
            is_changed = os.environ.get(variable) != environment_before.get(variable)
            theirs = self._given.get(name) or (os.environ.get(variable) if is_changed else None)
            if theirs and str(theirs).lower() != str(ours.get(name)).lower():
                return True
        return False

    def apply_to(self, run: wandb.Run) -> None:
        given = self._given
        for name in given.keys() & LABELS:
            value = tuple(given[name]) if name == "tags" else given[name]
            setattr(run._settings, f"run_{name}", value)
        run.name = run.name or ""  # its setter sends all of them
        keys = {part: given.get(f"config_{part}_keys") for part in ("include", "exclude")}
        run.config.update(parse_config(given.get("config") or {}, **keys), allow_val_change=True)
