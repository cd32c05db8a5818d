"""Tells a run the x-axis of each series."""

from collections.abc import Iterable, Mapping
from typing import Any

import wandb

from tbshim._base.reporter import Reporter
from tbshim._upload.rows.tag_mapping import STEP_AXIS
from tbshim._wandb.compat import WANDB_RELEASE

# In wandb's core, definitions cost time by the square of their number: 500 take 0.14 s, and with
# 20,000 no row arrives. Past the first figure, one glob stands for all series on the step axis.
_MAX_ON_STEP_AXIS = 500
_MAX_DEFINITIONS = 3000
# Before 0.32, a glob costs as much as one definition for each name that it matches.
_GLOBS_ARE_CHEAP = WANDB_RELEASE >= (0, 32)


class AxisDefiner:
    """Calls `define_metric` for our series and, after a restart, for the program's.

    With `as_globs`, each name is defined as a glob, which an exact definition overrides.
    """

    def __init__(self, run: wandb.Run, as_globs: bool, reporter: Reporter) -> None:
        self._run = run
        self._as_globs = as_globs
        self._reporter = reporter
        self._ours: dict[str, str | None] = {}  # axes, by defined name
        self._programs: dict[str, Any] = {}  # arguments, by defined name
        self._step_axis = STEP_AXIS
        self._on_step_axis: list[str] = []  # the series so far
        self._define(STEP_AXIS, None)

    def repeat_programs_definitions(self, definitions: Mapping[str, Any]) -> None:
        for name, arguments in definitions.items():
            if self._programs.get(name) != arguments:
                self._run.define_metric(name, **arguments)
                self._programs[name] = arguments

    def define(self, axes: Mapping[str, str]) -> None:
        """Give series their axes, by name, unless the program has given them one.

        An axis for `global_step` itself is the key that takes its place.
        """
        if axes.get(STEP_AXIS, self._step_axis) != self._step_axis:
            self._step_axis = axes[STEP_AXIS]
            self._define(self._step_axis, None)
            if STEP_AXIS not in self._programs:
                self._define(STEP_AXIS, STEP_AXIS)
            # By their exact names too, since a glob applies only to a series' first point.
            globs = [name for name, axis in self._ours.items() if axis == STEP_AXIS]
            exact = map(_escaped, self._without_programs(self._on_step_axis))
            for name in self._without_programs(dict.fromkeys([*globs, *exact])):
                self._define(name, STEP_AXIS, again=True)
        axes = {name: axes[name] for name in self._without_programs(axes)}
        self._on_step_axis += [name for name, axis in axes.items() if axis == STEP_AXIS]
        is_crowded = "*" in self._ours or len(self._ours) + len(axes) > _MAX_ON_STEP_AXIS
        for name, axis in axes.items():
            if axis != STEP_AXIS:
                self._define(_escaped(axis), STEP_AXIS)
                self._define(_escaped(name), axis)
            elif name.startswith("_"):  # no glob matches such a name
                self._define(_escaped(name), axis)
            elif is_crowded and _GLOBS_ARE_CHEAP:
                self._define("*", axis)
            elif self._as_globs or "*" in name or "\\" in name:
                self._define(name.partition("*")[0] + "*", axis)
            else:
                self._define(_escaped(name), axis)

    def _without_programs(self, names: Iterable[str]) -> list[str]:
        """Return the names to which the program has not given an axis."""
        theirs = {
            STEP_AXIS,
            *(n for n, given in self._programs.items() if given.get("step_metric")),
        }
        prefixes = tuple(name.removesuffix("*") for name in theirs if name.endswith("*"))
        return [name for name in names if name not in theirs and not name.startswith(prefixes)]

    def _define(self, name: str, axis: str | None, again: bool = False) -> None:
        if len(self._ours) >= _MAX_DEFINITIONS and name != "*" and name not in self._ours:
            limit = f"wandb takes {_MAX_DEFINITIONS:,} series with an x-axis of their own"
            self._reporter.once("axes", f"{limit}; for {name!r} and later ones, choose it in W&B")
        elif (again or self._ours.get(name, "") != axis) and "*" not in name[:-1]:
            key = self._step_axis if axis == STEP_AXIS else axis and _escaped(axis)
            # `step_sync` would put a stale x in the rows that have none.
            self._run.define_metric(name, step_metric=key, step_sync=False)
            self._ours[name] = axis


def _escaped(name: str) -> str:
    return name.replace(".", "\\.")  # a bare dot means a nested key
