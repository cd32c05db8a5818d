"""Writes rows, x-axes, config and summary to a started `wandb.Run`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.records import Media
from tbshim._base.reporter import Reporter
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import SOURCES_KEY
from tbshim._rows.tag_mapping import STEP_AXIS
from tbshim._runs.protocols import (
    LogResult,
    RejectedValue,
    RunInfo,
    RunPath,
    RunUnreadable,
    Server,
    ServerUnreachable,
)
from tbshim._wandb import compat, sdk
from tbshim._wandb.compat import WANDB_RELEASE

# Tells a run the x-axis of each series.

# In wandb's core, definitions cost time by the square of their number: 500 take 0.14 s, and with
# 20,000 no row arrives. Past the first figure, one glob stands for all series on the step axis.
_MAX_ON_STEP_AXIS = 500
_MAX_DEFINITIONS = 3000
# Before 0.32, a glob costs as much as one definition for each name that it matches.
_GLOBS_ARE_CHEAP = WANDB_RELEASE >= (0, 32)


class AxisDefiner:
    """Calls `define_metric` for our series and, after a restart, for the script's.

    With `as_globs`, each name is defined as a glob, which an exact definition overrides.
    """

    def __init__(self, run: wandb.Run, as_globs: bool, reporter: Reporter) -> None:
        self._run = run
        self._as_globs = as_globs
        self._reporter = reporter
        self._ours: dict[str, str | None] = {}  # axes, by defined name
        self._script_definitions: dict[str, Any] = {}  # arguments, by defined name
        self._step_axis = STEP_AXIS
        self._on_step_axis: list[str] = []  # the series so far
        self._define(STEP_AXIS, None)

    def repeat_script_definitions(self, definitions: Mapping[str, Any]) -> None:
        for name, arguments in definitions.items():
            if self._script_definitions.get(name) != arguments:
                self._run.define_metric(name, **arguments)
                self._script_definitions[name] = arguments

    def define(self, axes: Mapping[str, str]) -> None:
        """Give series their axes, by name, unless the script has given them one.

        An axis for `global_step` itself is the key that takes its place.
        """
        if axes.get(STEP_AXIS, self._step_axis) != self._step_axis:
            self._step_axis = axes[STEP_AXIS]
            self._define(self._step_axis, None)
            if STEP_AXIS not in self._script_definitions:
                self._define(STEP_AXIS, STEP_AXIS)
            # By their exact names too, since a glob applies only to a series' first point.
            globs = [name for name, axis in self._ours.items() if axis == STEP_AXIS]
            exact = map(_escaped, self._without_script_axes(self._on_step_axis))
            for name in self._without_script_axes(dict.fromkeys([*globs, *exact])):
                self._define(name, STEP_AXIS, again=True)
        axes = {name: axes[name] for name in self._without_script_axes(axes)}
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

    def _without_script_axes(self, names: Iterable[str]) -> list[str]:
        """Return the names to which the script has not given an axis."""
        theirs = {
            STEP_AXIS,
            *(n for n, given in self._script_definitions.items() if given.get("step_metric")),
        }
        prefixes = tuple(name.removesuffix("*") for name in theirs if name.endswith("*"))
        return [name for name in names if name not in theirs and not name.startswith(prefixes)]

    def _define(self, name: str, axis: str | None, again: bool = False) -> None:
        if len(self._ours) >= _MAX_DEFINITIONS and name != "*" and name not in self._ours:
            limit = f"wandb takes {_MAX_DEFINITIONS:,} series with an x-axis of their own"
            self._reporter.warn_once(
                "axes", f"{limit}; for {name!r} and later ones, choose it in W&B"
            )
        elif (again or self._ours.get(name, "") != axis) and "*" not in name[:-1]:
            key = self._step_axis if axis == STEP_AXIS else axis and _escaped(axis)
            # `step_sync` would put a stale x in the rows that have none.
            self._run.define_metric(name, step_metric=key, step_sync=False)
            self._ours[name] = axis


def _escaped(name: str) -> str:
    return name.replace(".", "\\.")  # a bare dot means a nested key


# Writes rows, axes, config and summary to a started `wandb.Run`.

# If the server cannot say which files it lacks, the newest are sent again. This is a few minutes
# of a job that logs images fast.
_MEDIA_IN_DOUBT = 500
# Enough to hide the cost of passing them to wandb's thread.
_ROWS_AT_ONCE = 100


class WandbConnection:
    """See `Connection`. With `define_as_globs`, our axes yield to those that the script has."""

    def __init__(
        self,
        run: wandb.Run,
        info: RunInfo,
        define_as_globs: bool,
        reporter: Reporter,
    ) -> None:
        self.info = info
        self._run = run
        self._path = RunPath(run.entity, run.project, run.id)
        self._log = compat.DebugLog(run.settings.log_internal)
        self._reporter = reporter
        self._config_names_sent: set[str] = set()
        self._axes = AxisDefiner(run, define_as_globs, reporter)

    def take_error(self) -> str | None:
        return self._log.take_error()

    def define_axes(self, axes: Mapping[str, str]) -> None:
        with self._reporting_errors("a definition"):
            self._axes.define(axes)

    def define_metrics(self, definitions: Mapping[str, Any]) -> None:
        with self._reporting_errors("a definition"):
            self._axes.repeat_script_definitions(definitions)

    def log(self, rows: list[Row]) -> LogResult:
        logged = LogResult([], [])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            # If the run itself is at fault, this block raises, and no value is blamed.
            with compat.rows_sent_together(self._run):
                for row in rows[start : start + _ROWS_AT_ONCE]:
                    self._log_row(row, logged)
        return logged

    def update_labels(self, labels: Mapping[str, Any]) -> None:
        with self._reporting_errors("a change of the run's name"):
            compat.set_labels(self._run, labels)

    def restore_script_config(self, values: Mapping[str, Any]) -> None:
        held = dict(self._run.config)
        raced = self._config_names_sent.intersection(values)
        self.send_config({name: values[name] for name in raced if held[name] != values[name]})
        compat.set_config_locally(self._run, values)

    def send_config(self, values: Mapping[str, Any]) -> None:
        if values:
            with self._reporting_errors("a change of the config"):
                self._run.config.update(dict(values), allow_val_change=True)
                self._config_names_sent.update(values.keys() & self._run.config.keys())

    def update_config(self, values: Mapping[str, Any], overwrite: bool) -> None:
        held = dict(self._run.config)
        self.send_config(
            {
                name: value
                for name, value in values.items()
                if name not in held or (overwrite and held[name] != value)
            }
        )

    def write_output(self, text: str) -> None:
        self._run.write_logs(text)

    def update_summary(self, values: Mapping[str, Any], overwrite: bool) -> None:
        if not values:
            return
        with self._reporting_errors("a change of the summary"):
            if not overwrite:
                held = self._run.summary.keys()
                values = {name: value for name, value in values.items() if name not in held}
            self._run.summary.update({name: _to_wandb(value) for name, value in values.items()})

    def alert(self, title: str, text: str, level: str) -> None:
        self._run.alert(title, text, level)

    def upload_lost_media(self, media: Mapping[str, Path], server: Server) -> None:
        """Upload those of these files that the server lacks. A row can arrive before its image."""
        try:
            lacking = server.missing_files(self._path, list(media))
        except RunUnreadable:
            lacking = list(media)[:_MEDIA_IN_DOUBT]
        for name in lacking:
            self.upload_file(name, media[name].read_bytes())

    def upload_file(self, name: str, content: bytes) -> None:
        path = Path(os.path.normpath(Path(self._run.dir, name)))
        if path.is_relative_to(self._run.dir):  # the name may be from a row that is not ours
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.write_bytes(content)
            compat.upload_file(self._run, name)

    def _log_row(self, row: Row, logged: LogResult) -> None:
        """Log a row, and add to `logged` what wandb does not take of it."""
        if logged.postponed and any(map(_is_table, row.values.values())):  # each would wait as long
            logged.postponed.append(row)
            return
        step = None if self.info.is_shared else row.number
        try:
            values = row.values
            if Media in map(type, values.values()):
                values = {name: _built(name, value) for name, value in values.items()}
            self._run.log(values | _place_of(row), step=step, commit=True)
            return
        except Exception as error:
            if sdk.is_server_error(error):
                logged.postponed.append(row)
                return
        # One bad value fails a whole row, so each is tried alone.
        for name, value in row.values.items():
            try:
                self._run.log({name: _built(name, value)}, step=step, commit=False)
            except Exception as error:
                logged.left_out.append(RejectedValue(row, name, error))
                row.sources.left_out += 1
        self._run.log(_place_of(row), step=step, commit=True)

    @contextlib.contextmanager
    def _reporting_errors(self, what: str) -> Iterator[None]:
        """An error in the block costs only `what`, unless the run itself is at fault."""
        try:
            yield
        except Exception as error:
            if not sdk.is_alive(self._run):
                raise
            if sdk.is_server_error(error):  # as for a table in the summary
                raise ServerUnreachable(str(error)) from error
            self._reporter.failure(f"{what} is left out of W&B", error)


def _place_of(row: Row) -> dict[str, Any]:
    place = {"_timestamp": row.walltime, SOURCES_KEY: row.sources.to_text()}
    return dict.fromkeys(row.step_names, row.step) | place


def _built(name: str, value: Any) -> Any:
    return compat.with_short_file_names(_to_wandb(value), name)


def _to_wandb(value: Any) -> Any:
    if type(value) is not Media:
        return value
    from tbshim._wandb import media  # it brings numpy, which a run of scalars can do without

    return media.build(value)


def _is_table(value: Any) -> bool:
    """Return whether a value may become an artifact, for which wandb asks the server first."""
    return type(value) is Media and value.kind in ("tensor", "table", "trials")
