"""Turns the program's calls of `wandb.log` into journal records, with wandb's meaning of steps."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import wandb

from tbshim._base.reporter import Reporter
from tbshim._folder.journal.record_kinds import LogCall
from tbshim._wandb import compat

_PLAIN_TYPES = frozenset((int, float, bool, str, type(None)))


class PlainValues(NamedTuple):
    """Logged values, as JSON can hold them."""

    values: dict[str, Any]
    lacks: list[str]  # the names of those that cannot be
    media: dict[str, str]  # by name: the id of the run that has been given that value's files


class StepCounter:
    """Counts a run's step as wandb would, had only the program logged to it.

    `start` is the step so far. After a resume, the program may go back to an earlier checkpoint.
    """

    def __init__(self, start: int = 0) -> None:
        self.step = start
        self._has_given_step = False

    def record(self, plain: PlainValues, step: int | None, commit: bool | None) -> LogCall:
        """Return the record for a call, and count it.

        Until the program has given a step, its calls have none, and join the writer's rows.
        """
        commits = step is None if commit is None else commit
        is_step_given = step is not None
        if step is not None:
            self.step = max(self.step, step) if self._has_given_step else step
            self._has_given_step = True
        elif self._has_given_step:
            step = self.step
        if commits and step in (None, self.step):
            self.step += 1
        return LogCall(plain.values, step, commits, plain.lacks, plain.media, is_step_given)


def plain_values(
    data: Mapping[str, Any], run: wandb.Run | None, step: int, reporter: Reporter | None
) -> PlainValues:
    """Return a copy of logged values, so that the caller may change the originals.

    As in wandb, the files of media go to the run during the call. Without a run, media are left
    out. Raises TypeError where wandb would for the whole call.
    """
    if not isinstance(data, Mapping) or not _are_texts(data):
        raise TypeError("wandb.log takes a mapping whose keys are strings")
    if _PLAIN_TYPES.issuperset(map(type, data.values())):
        return PlainValues(dict(data), [], {})
    plain = PlainValues({}, [], {})
    for name, value in data.items():
        try:
            values = _as_json(name, value, run, step)
        except Exception as error:
            plain.lacks.append(name)
            if reporter:
                reporter.failure(f"{name!r} is left out of W&B", error)
            continue
        plain.values.update(values)
        if run and _has_files(values):
            plain.media.update(dict.fromkeys(values, run.id))
    return plain


def _are_texts(keys: Mapping[Any, Any]) -> bool:
    return all(issubclass(kind, str) for kind in set(map(type, keys)))


def _as_json(name: str, value: Any, run: wandb.Run | None, step: int) -> dict[str, Any]:
    is_tensor = hasattr(value, "detach") and hasattr(value, "numel")
    if isinstance(value, np.generic) or (is_tensor and value.numel() == 1):
        value = value.item()
    if type(value) in _PLAIN_TYPES:
        return {name: value}
    if isinstance(value, wandb.Histogram):  # it needs no run
        value = value.to_json()
    with contextlib.suppress(AssertionError):  # how wandb says that it needs one
        return compat.as_json(run, name, _with_own_dicts(value), step)
    raise ValueError("it needs a Run, and there is none that works")


def _with_own_dicts(value: Any) -> Any:
    """wandb replaces media in place, and the program may log the same dict again."""
    if isinstance(value, Mapping):
        return {name: _with_own_dicts(item) for name, item in value.items()}
    return value


def _has_files(value: Any) -> bool:
    if isinstance(value, dict):
        is_media = "_type" in value and not {"path", "filenames", "artifact_path"}.isdisjoint(value)
        return is_media or _has_files(list(value.values()))
    return isinstance(value, list) and any(map(_has_files, value))
