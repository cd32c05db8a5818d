"""The indexes of a run's finished streams, in one file, so that nobody opens their journals again.

Every attempt of a job repeats most of its config, so a value that a later stream replaces is left
out. The file is only a cache.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tbshim._folder import state
from tbshim._folder.journal.finding import journal_of
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.storage import formats, stored


@dataclasses.dataclass(frozen=True)
class FinishedStream:
    """A stream whose writer has gone."""

    index: JournalIndex
    is_trainers: bool  # else it only adds names to the config
    excludes: Callable[[str], bool]  # whether it leaves an argument out of W&B


def path_of(folder: Path, run_id: str) -> Path:
    return formats.run_file(folder, run_id, "finished")


def load(path: Path, logs: Path, listed: Collection[str]) -> dict[str, JournalIndex]:
    """Return the indexes, by the names in the run's record.

    There are none if any stream has left the run or lost lines, since the others may lack values
    that it had replaced.
    """
    with contextlib.suppress(OSError, *stored.DAMAGED):
        indexes = stored.decode(state.read(path) or b"", dict[str, JournalIndex])
        if indexes.keys() <= set(listed) and all(
            journal_of(logs, name).stat().st_size >= index.place.offset
            for name, index in indexes.items()
        ):
            return indexes
    return {}


def encode(streams: Mapping[str, FinishedStream]) -> bytes:
    """Return the file's content for these streams, which come oldest first."""
    indexes = {
        name: dataclasses.replace(stream.index, spec=stream.index.spec.copy(), is_over=True)
        for name, stream in streams.items()
    }
    config: set[str] = set()
    definitions: set[str] = set()
    has_later_command = False
    for name, stream in reversed(list(streams.items())):
        spec = indexes[name].spec
        if has_later_command:
            spec.settings = spec.settings.updated({"command": []})
        has_later_command |= stream.is_trainers
        spec.arguments = _without(spec.arguments, config)
        spec.config = _without(spec.config, config)
        spec.programs_config = {}  # only its own job's uploader needs that
        spec.hparams = _without(spec.hparams, config)
        spec.define = _without(spec.define, definitions)
        definitions.update(spec.define)
        if stream.is_trainers:
            config.update(spec.config, spec.hparams)
            config.update(argument for argument in spec.arguments if not stream.excludes(argument))
    _keep_last_summary_values(indexes)
    return stored.encode(indexes)


def _keep_last_summary_values(indexes: Mapping[str, JournalIndex]) -> None:
    def series(name: str, index: JournalIndex) -> tuple[str, str]:
        return index.spec.settings.prefix, name

    last: dict[tuple[str, str], float] = {}
    for index in indexes.values():
        for name, line in index.summary.items():
            last[series(name, index)] = max(line.time, last.get(series(name, index), 0))
    for index in indexes.values():
        lines = index.summary.items()
        index.summary = {
            name: line for name, line in lines if line.time >= last[series(name, index)]
        }


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
