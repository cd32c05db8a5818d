"""The id of a run that the user has not named. It follows from the run's first stream.

So a folder that has lost `tbshim.json` finds its run again, and so does a copy of the folder.
"""

import hashlib
import os

from tbshim._folder.events.file_names import origin_of_file, writer_of_file
from tbshim._folder.journal.stream_settings import StreamSettings


def id_for_journal(stream: str, settings: StreamSettings) -> str:
    """A writer's id has only 32 bits, so its host and process go with it."""
    return derived_id(os.path.basename(stream), settings.origin)


def id_for_file(name: str, mark: str | None) -> str:
    """For an event file without a journal. A tbshim writer's gives the id that its journal will."""
    if writer := writer_of_file(name):
        return id_for_journal(writer, StreamSettings(origin=origin_of_file(name)))
    return derived_id(os.path.basename(name), mark or "")


def derived_id(origin: str, reason: str) -> str:
    """Return the id of a run that comes from a stream or from another run, for some reason."""
    return hashlib.sha256(os.fsencode(f"{origin} {reason}")).hexdigest()[:12]


def order_of_file(name: str) -> tuple[bool, bool, str]:
    """Return the key by which event files are sorted to find the first. Names start with a time."""
    return "/" in name, not writer_of_file(name), os.path.basename(name)
