"""Saves what is queued for a disk that has not come back by the end, in a temporary log folder."""

import itertools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.appender import Appender, Write
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import JournalRecord, Settings
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._upload.orders import OwnStream
from tbshim._writer.queue.recorder import Recorder


class Spill(NamedTuple):
    """A log folder whose streams continue those of the real one, under the same names.

    So if that disk comes back after all, and both are synced, no point is sent twice.
    """

    folder: Path
    streams: list[OwnStream]
    written: Flag


def spill(
    stuck: Appender, recorder: Recorder, run_names: dict[str, Any], reporter: Reporter
) -> Spill:
    """Begin to write the folder. Raises OSError if the temporary directory is no better."""
    folder = Path(tempfile.mkdtemp(prefix="tbshim-"))
    writes = [write for write in stuck.unwritten() if write.batch.stream in recorder.streams]
    names = list(dict.fromkeys(write.batch.stream for write in writes))
    writer_id = formats.writer_of_stream(next(iter(recorder.streams), ""))
    appender = Appender(LogFolder(folder), writer_id, "", 0, reporter)
    for name, of_stream in itertools.groupby(writes, key=lambda write: write.batch.stream):
        spec = recorder.streams[name].spec
        delivery = recorder.counts.deliveries.get(name)
        handed = delivery.position if delivery else 0
        appender.put(
            [
                *(_setting(name, r) for r in spec.as_records() if r is not spec.end),
                naming(name, run_names, stuck.folder),
                *(write for write in of_stream if _is_left(write, handed)),
                *([_setting(name, spec.end)] if spec.end else []),
            ]
        )
    written = Flag()
    appender.when_written(written)
    return Spill(
        folder, [OwnStream(name, folder, appender.private_folder) for name in names], written
    )


def naming(stream: str, run_names: dict[str, Any], log_folder: LogFolder) -> Write:
    """Return the record with which a stream that is kept elsewhere names its log folder's run."""
    settings = run_names | {"resume": "allow", "stands_in_for": str(log_folder)}
    return _setting(stream, Settings(settings))


def _is_left(write: Write, handed: int) -> bool:
    """Return False for what W&B has been sent from the real folder, and for the stream's spec."""
    if write.batch.end > write.batch.start:
        return write.batch.end > handed
    return write.calls is not None


def _setting(stream: str, record: JournalRecord) -> Write:
    return Write(Batch(stream, 0, 0, time=0), None, record)
