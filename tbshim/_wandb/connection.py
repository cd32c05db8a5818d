"""Writes rows, x-axes, config and summary to a started `wandb.Run`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb
from wandb.errors import CommError

from tbshim._base.records import Media
from tbshim._base.reporter import Reporter
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import SOURCES_KEY
from tbshim._rows.tag_mapping import STEP_AXIS
from tbshim._runs.protocols import LogResult, RejectedValue, RunInfo, ServerUnreachable
from tbshim._wandb import compat, sdk

# In wandb-core, definitions cost time by the square of their number: 500 take 0.14 s, and with
# 20,000 no row arrives. Past the first limit, one glob covers all series on the step axis.
_MAX_ON_STEP_AXIS = 500
_MAX_DEFINITIONS = 3000
# Before 0.32, a glob costs as much as one definition for each name that it matches.
_GLOBS_ARE_CHEAP = compat.WANDB_RELEASE >= (0, 32)
# Enough to hide the cost of passing rows to wandb's thread.
_ROWS_PER_BATCH = 100


class WandbConnection:
    """The `Connection` that writes to a `wandb.Run`. The methods are documented there.

    With `define_as_globs`, series are defined as globs, so that the script's exact definitions win.
    """

    def __init__(
        self, run: wandb.Run, info: RunInfo, define_as_globs: bool, reporter: Reporter
    ) -> None:
        self.info = info
        self._run = run
        self._debug_log = compat.DebugLog(run.settings.log_internal)
        self._reporter = reporter
        self._config_names_sent: set[str] = set()
        self._define_as_globs = define_as_globs
        self._our_axes: dict[str, str | None] = {}  # by defined name
        self._script_definitions: dict[str, Any] = {}  # arguments, by defined name
        self._step_key = STEP_AXIS  # the key that holds the step in a row
        self._series_on_step_axis: list[str] = []
        self._define(STEP_AXIS, None)

    def pop_error(self) -> str | None:
        return self._debug_log.pop_error()

    def log(self, rows: list[Row]) -> LogResult:
        result = LogResult([], [])
        for start in range(0, len(rows), _ROWS_PER_BATCH):
            # If the run itself is broken, this block raises, and no value is reported as rejected.
            with compat.rows_sent_together(self._run):
                for row in rows[start : start + _ROWS_PER_BATCH]:
                    self._log_row(row, result)
        return result

    def define_metrics(self, definitions: Mapping[str, Any]) -> None:
        with self._reporting_errors("a definition"):
            for name, arguments in definitions.items():
                if self._script_definitions.get(name) != arguments:
                    self._run.define_metric(name, **arguments)
                    self._script_definitions[name] = arguments

    def define_axes(self, axes: Mapping[str, str]) -> None:
        with self._reporting_errors("a definition"):
            if axes.get(STEP_AXIS, self._step_key) != self._step_key:
                self._change_step_key(axes[STEP_AXIS])
            names = self._without_script_axes(axes)
            self._series_on_step_axis += [name for name in names if axes[name] == STEP_AXIS]
            has_many = "*" in self._our_axes or len(self._our_axes) + len(names) > _MAX_ON_STEP_AXIS
            for name in names:
                self._define_series(name, axes[name], has_many)

    def update_labels(self, labels: Mapping[str, Any]) -> None:
        with self._reporting_errors("a change of the run's name, group or tags"):
            compat.set_labels(self._run, labels)

    def send_config(self, values: Mapping[str, Any]) -> None:
        if values:
            with self._reporting_errors("a change of the config"):
                self._run.config.update(dict(values), allow_val_change=True)
                self._config_names_sent.update(values.keys() & self._run.config.keys())

    def update_config(self, values: Mapping[str, Any], overwrite: bool) -> None:
        current = dict(self._run.config)
        names = [n for n in values if n not in current or (overwrite and current[n] != values[n])]
        self.send_config({name: values[name] for name in names})

    def restore_script_config(self, values: Mapping[str, Any]) -> None:
        replaced = self._config_names_sent.intersection(values)
        self.update_config({name: values[name] for name in replaced}, overwrite=True)
        compat.set_config_locally(self._run, values)

    def update_summary(self, values: Mapping[str, Any], overwrite: bool) -> None:
        if not values:
            return
        with self._reporting_errors("a change of the summary"):
            if not overwrite:
                current = self._run.summary.keys()
                values = {name: value for name, value in values.items() if name not in current}
            self._run.summary.update({k: _to_wandb(k, v) for k, v in values.items()})

    def write_output(self, text: str) -> None:
        self._run.write_logs(text)

    def alert(self, title: str, text: str, level: str) -> None:
        self._run.alert(title, text, level)

    def upload_file(self, name: str, content: bytes) -> None:
        path = Path(os.path.normpath(Path(self._run.dir, name)))
        if path.is_relative_to(self._run.dir):  # the name may come from a row that is not ours
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.write_bytes(content)
            compat.upload_file(self._run, name)

    def _log_row(self, row: Row, result: LogResult) -> None:
        """Log a row, and add to `result` whatever wandb does not accept of it."""
        # After one table has timed out, each further table would wait just as long.
        if result.postponed and any(map(_may_be_table, row.values.values())):
            result.postponed.append(row)
            return
        step = None if self.info.is_shared else row.number
        try:
            values = row.values
            if Media in map(type, values.values()):
                values = {name: _to_wandb(name, value) for name, value in values.items()}
            self._run.log(values | _row_metadata(row), step=step, commit=True)
            return
        except CommError:
            result.postponed.append(row)
            return
        except Exception:
            pass  # one bad value fails the whole row, so each value is tried alone below
        for name, value in row.values.items():
            try:
                self._run.log({name: _to_wandb(name, value)}, step=step, commit=False)
            except Exception as error:
                result.left_out.append(RejectedValue(row, name, error))
                row.sources.left_out += 1
        self._run.log(_row_metadata(row), step=step, commit=True)

    def _change_step_key(self, key: str) -> None:
        """Plot the series of the step axis against `key`, because the script uses `global_step`."""
        self._step_key = key
        self._define(key, None)
        if STEP_AXIS not in self._script_definitions:
            self._define(STEP_AXIS, STEP_AXIS)
        defined = [name for name, axis in self._our_axes.items() if axis == STEP_AXIS]
        # A glob applies only at a series' first point, so exact names are needed too.
        exact = map(_escaped, self._without_script_axes(self._series_on_step_axis))
        for name in self._without_script_axes(dict.fromkeys([*defined, *exact])):
            self._define(name, STEP_AXIS, again=True)

    def _define_series(self, name: str, axis: str, has_many_series: bool) -> None:
        """Give one series its axis, by its exact name or by a glob."""
        if axis != STEP_AXIS:
            self._define(_escaped(axis), STEP_AXIS)
        if axis != STEP_AXIS or name.startswith("_"):  # no glob matches such a name
            self._define(_escaped(name), axis)
        elif has_many_series and _GLOBS_ARE_CHEAP:
            self._define("*", axis)
        elif self._define_as_globs or "*" in name or "\\" in name:
            self._define(name.partition("*")[0] + "*", axis)
        else:
            self._define(_escaped(name), axis)

    def _without_script_axes(self, names: Iterable[str]) -> list[str]:
        """Return the names to which the script has not given an axis."""
        taken = {n for n, given in self._script_definitions.items() if given.get("step_metric")}
        taken.add(STEP_AXIS)
        prefixes = tuple(name.removesuffix("*") for name in taken if name.endswith("*"))
        return [name for name in names if name not in taken and not name.startswith(prefixes)]

    def _define(self, name: str, axis: str | None, again: bool = False) -> None:
        """Call `define_metric`, unless the name has that axis already or is one too many."""
        if len(self._our_axes) >= _MAX_DEFINITIONS and name != "*" and name not in self._our_axes:
            limit = f"wandb takes {_MAX_DEFINITIONS:,} series with an x-axis of their own"
            advice = f"for {name!r} and later ones, choose it in W&B"
            self._reporter.warn_once("axes", f"{limit}; {advice}")
        elif (again or self._our_axes.get(name, "") != axis) and "*" not in name[:-1]:
            key = self._step_key if axis == STEP_AXIS else axis and _escaped(axis)
            # `step_sync` would put a stale x value in the rows that have none.
            self._run.define_metric(name, step_metric=key, step_sync=False)
            self._our_axes[name] = axis

    @contextlib.contextmanager
    def _reporting_errors(self, what: str) -> Iterator[None]:
        """Turn an error in the block into a warning, unless the run or the server has failed."""
        try:
            yield
        except Exception as error:
            if not sdk.is_alive(self._run):
                raise
            if isinstance(error, CommError):  # a table in the summary needs the server
                raise ServerUnreachable(str(error)) from error
            self._reporter.failure(f"{what} is left out of W&B", error)


def _escaped(name: str) -> str:
    return name.replace(".", "\\.")  # to wandb, an unescaped dot means a nested key


def _row_metadata(row: Row) -> dict[str, Any]:
    """Return a row's step, time and source ranges, under their keys in W&B."""
    metadata = {"_timestamp": row.walltime, SOURCES_KEY: row.sources.to_text()}
    return dict.fromkeys(row.step_names, row.step) | metadata


def _to_wandb(name: str, value: Any) -> Any:
    """Return a value as wandb takes it."""
    if type(value) is not Media:
        return value
    from tbshim._wandb import media  # it imports numpy, which a run of scalars does not need

    return compat.with_short_file_names(media.build(value), name)


def _may_be_table(value: Any) -> bool:
    """Return whether a value may become an artifact, for which wandb asks the server first."""
    return type(value) is Media and value.kind in ("tensor", "table", "trials")
