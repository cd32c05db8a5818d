"""Makes a killed job's images and audio again from its event files, if wandb's copies are gone.

A row can reach W&B before its files do. Their copies are in a cache that may be on the lost node.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tbshim._base.records import Media
from tbshim._upload.protocols import PAGE_ROWS
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.stream import Reading
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.rows.stamps import STAMP_KEY, Stamp
from tbshim._upload.state.history import History, read_rows
from tbshim._upload.state.notes import Checkpoint
from tbshim._upload.state.run_record import RunRecord

# wandb ends a file's name with the start of its SHA-256.
_FILE_IN_JSON = re.compile(r'"media/(?:[^"\\]|\\.)*_[0-9a-f]{20}\.(?:png|jpg|gif|wav)"')
_HASH_CHARACTERS = 20


def is_folder_missing(record: RunRecord, folder: Path) -> bool:
    """Return whether the last start of a run has not ended cleanly, and its files are not here."""
    path = record.media_path(folder)
    return path is not None and not path.exists()


def find(history: History, rows: Checkpoint) -> dict[str, Stamp]:
    """Return the files that W&B lacks for about the last thousand rows, with each one's stamp."""
    width = rows.next_step * PAGE_ROWS // max(1, rows.rows)
    steps = range(max(0, rows.next_step - width), rows.next_step)
    stamps: dict[str, Stamp] = {}
    for row in read_rows(history.server, history.run, steps, PAGE_ROWS):
        if stamp := Stamp.from_text(row.get(STAMP_KEY)):
            stamps |= {json.loads(name): stamp for name in _FILE_IN_JSON.findall(json.dumps(row))}
    lacking = history.server.lacking_files(history.run, list(reversed(stamps)))
    return {name: stamps[name] for name in lacking}


def make_again(
    streams: RunStreams, history: History, rows: Checkpoint
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each of those files. Raises RunUnreadable."""
    lacking = find(history, rows)
    spans = [span for stamp in lacking.values() for span in stamp.spans]
    names = {span.stream for span in spans}
    skipped = SentRanges()
    for name in names:
        skipped.add_range(name, 0, min(span.start for span in spans if span.stream == name), 0)
    for stream in streams.all() if lacking else ():
        cursor = streams.cursor(stream, skipped, Reading.WHOLE)
        for batch in cursor.new_batches() if cursor.names() & names else ():
            media = (value for value in batch.values if type(value) is Media)
            for content in (part for value in media for part in value.parts if type(part) is bytes):
                ending = hashlib.sha256(content).hexdigest()[:_HASH_CHARACTERS]
                yield from ((name, content) for name in lacking if f"_{ending}." in name)
