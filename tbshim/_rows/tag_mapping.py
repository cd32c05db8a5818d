"""Decides each tag's name and x-axis in W&B, or that it stays in TensorBoard."""

import shlex
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._base.reporter import Reporter, join_limited
from tbshim._folder.record_kinds import StreamSettings
from tbshim._rows.source_ranges import SOURCES_KEY
from tbshim._settings.variables import MEGATRON_AXES

STEP_AXIS = "global_step"
# Replaces that axis once the script logs its own `global_step` that differs from the step.
SPARE_STEP_AXIS = "tensorboard_step"
MAX_NAMES = 100_000  # W&B's limit on keys in a run
_RESERVED_NAMES = ("", "_step", "_timestamp", "_runtime", "_wandb", SOURCES_KEY, SPARE_STEP_AXIS)
_MAX_TAGS_NAMED = 10  # in a warning


class Series(NamedTuple):
    """A tag's name and x-axis in W&B."""

    name: str
    axis: str


class TagMapping(dict[str, Series | None]):
    """Maps a tag to its series, or to None if it is left out of W&B.

    Every point is looked up here, so for speed this is a dict that fills itself on a miss.
    """

    def __init__(self, settings: StreamSettings, reporter: Reporter) -> None:
        self.axes = settings.axes  # by glob
        self._exclude = settings.exclude
        self._rename = settings.rename
        self.prefix = settings.prefix
        self._reserved_names = {*_RESERVED_NAMES, STEP_AXIS, *self.axes.values()}
        self._tags_without_axis: list[str] = []
        self._counts_iterations: dict[str, bool] = {}
        self._reporter = reporter

    def __missing__(self, tag: str) -> Series | None:
        if len(self) >= MAX_NAMES:
            message = f"{tag!r} and all further new tags are left out of W&B"
            limit = f"a run takes {MAX_NAMES:,} names. Log fewer distinct tags"
            self._reporter.warn_once("names", f"{message}: {limit}")
            return None
        self[tag] = self._series_of(tag)
        return self[tag]

    def name_of(self, tag: str) -> str:
        return redact.scrub_name(self.prefix + self._rename.get(tag, tag))

    def key_of(self, key: str) -> str | None:
        """Return the name for a key of the script's `wandb.log`, or None if it is left out."""
        if self._exclude and self.excludes(key):
            return None
        return self._rename.get(key, key)

    def count_kept(self, keys: Collection[str]) -> int:
        """Return how many of the script's keys are not left out."""
        return len(keys) - (sum(map(self.excludes, keys)) if self._exclude else 0)

    def excludes(self, tag: str) -> bool:
        return any(matches(tag, pattern) for pattern in self._exclude)

    def counts_iterations(self, tag: str) -> bool:
        """Return whether a tag's steps are iterations, and not samples, tokens or the like."""
        if len(self._counts_iterations) >= MAX_NAMES:
            self._counts_iterations.clear()
        if tag not in self._counts_iterations:
            self._counts_iterations[tag] = self._axis_of(tag) == STEP_AXIS
        return self._counts_iterations[tag]

    def report_tags_without_axis(self) -> None:
        """Warn once about the tags that are left out because they have no x-axis."""
        tags = self._tags_without_axis
        self._tags_without_axis = []
        if not tags:
            return
        listed = join_limited(list(map(repr, tags)), _MAX_TAGS_NAMED)
        self._reporter.warn_once(
            "tags without an axis",
            f'" vs " series go to TensorBoard only: {listed}. To send them, {self._advice(tags)}',
        )

    def _advice(self, tags: list[str]) -> str:
        """Return the setting that gives these tags an x-axis."""
        others = [tag for tag in tags if not any(matches(tag, glob) for glob in MEGATRON_AXES)]
        hints_use_flags = self._reporter.hints_use_flags
        advice = []
        if len(others) < len(tags):
            advice.append("use --axes megatron" if hints_use_flags else "set TBSHIM_AXES=megatron")
        if others and hints_use_flags:
            advice.append(f"name their x-axis: --axes {shlex.quote(f'{others[0]}={STEP_AXIS}')}")
        elif others:
            advice.append(f"name their x-axis: axes={ {others[0]: STEP_AXIS} }")
        return ", and for the others ".join(advice)

    def _axis_of(self, tag: str) -> str | None:
        """Return the name of a tag's x-axis, or None if the user has to name one."""
        for pattern, axis in self.axes.items():
            if matches(tag, pattern):
                return axis
        if " vs " in tag or tag in MEGATRON_AXES:
            return None
        return STEP_AXIS

    def _series_of(self, tag: str) -> Series | None:
        if self.excludes(tag):
            return None
        axis = self._axis_of(tag)
        if axis is None:
            self._tags_without_axis.append(tag)
            return None
        name = self.name_of(tag)
        if axis != STEP_AXIS:
            name = name.replace("*", "_")  # wandb cannot give such a name an axis of its own
        if name in self._reserved_names:
            name = f"tb/{name}"
        return Series(name, axis)


def matches(tag: str, pattern: str) -> bool:
    """Return whether a tag matches a glob or equals it, since a tag may contain [brackets]."""
    return tag == pattern or fnmatchcase(tag, pattern)


def step_of(row: Mapping[str, Any]) -> Any:
    """Return the training step of a row that was read back from W&B, or None if it has none."""
    return row.get(SPARE_STEP_AXIS, row.get(STEP_AXIS))
