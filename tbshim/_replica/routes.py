"""Decides each tag's name and x-axis in W&B, or that it stays in TensorBoard."""

import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tbshim._base.guard import Reporter
from tbshim._base.variables import MEGATRON_AXES

STEP_AXIS = "global_step"
MAX_NAMES = 100_000  # W&B's limit on keys in a run
_WANDB_OWN_NAMES = ("", "_step", "_timestamp", "_runtime", "_wandb")


class Route(NamedTuple):
    name: str
    axis: str


class Routes(dict[str, Route | None]):
    """Maps a tag to its route, or to None. Each tag is worked out on first sight."""

    def __init__(self, settings: Mapping[str, Any], reporter: Reporter) -> None:
        self.axes: dict[str, str] = settings.get("axes", {})
        self._exclude: list[str] = settings.get("exclude", [])
        self._rename: dict[str, str] = settings.get("rename", {})
        self._prefix: str = settings.get("prefix", "")
        self._reserved = {*_WANDB_OWN_NAMES, STEP_AXIS, *self.axes.values()}
        self._held_back: list[str] = []
        self._reporter = reporter

    def __missing__(self, tag: str) -> Route | None:
        if len(self) >= MAX_NAMES:
            message = f"{tag!r} and all further new tags are left out of W&B"
            self._reporter.once("names", f"{message}: a run takes {MAX_NAMES:,} names")
            return None
        route = self[tag] = self._route(tag)
        return route

    def name_of(self, tag: str) -> str:
        return self._prefix + self._rename.get(tag, tag)

    def excludes(self, tag: str) -> bool:
        return any(matches(tag, pattern) for pattern in self._exclude)

    def counts_iterations(self, tag: str) -> bool:
        return self._axis(tag) == STEP_AXIS

    def report_held_back(self) -> None:
        held, self._held_back = self._held_back, []
        if held:
            more = f" and {len(held) - 10} more" if len(held) > 10 else ""
            known, own = "WandBConfig(axes=tbshim.MEGATRON_AXES)", f"axes={ {held[0]: STEP_AXIS} }"
            if self._reporter.speaks_flags:
                known, own = "--megatron-axes", f"--axes {shlex.quote(f'{held[0]}={STEP_AXIS}')}"
            self._reporter.once(
                "held back",
                f'" vs " series go to TensorBoard only: {", ".join(map(repr, held[:10]))}{more}.'
                f" To send them, use {known}, or name their x-axis: {own}",
            )

    def _axis(self, tag: str) -> str | None:
        for pattern, axis in self.axes.items():
            if matches(tag, pattern):
                return axis
        return None if " vs " in tag or tag in MEGATRON_AXES else STEP_AXIS

    def _route(self, tag: str) -> Route | None:
        if self.excludes(tag):
            return None
        axis = self._axis(tag)
        if axis is None:
            self._held_back.append(tag)
            return None
        name = self.name_of(tag)
        if axis != STEP_AXIS:
            name = name.replace("*", "_")  # wandb cannot give such a name an axis of its own
        if name in self._reserved:
            name = f"tb/{name}"
        return Route(name, axis)


def matches(tag: str, pattern: str) -> bool:
    return tag == pattern or fnmatchcase(tag, pattern)  # a tag may hold [brackets]
