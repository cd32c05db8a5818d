"""Learns from the server what other folders have sent to a run that several name by its id."""

import itertools

from tbshim._folder.events.file_identity import is_in_bytes
from tbshim._upload.protocols import PAGE_ROWS, RunLiveElsewhere, RunUnreadable, ServerUnreachable
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.sampling import series_in_rows
from tbshim._upload.rows.stamps import STAMP_KEY, Stamp
from tbshim._upload.state.history import STEP_LIMIT, History, read_rows
from tbshim._upload.state.notes import Notes
from tbshim._upload.state.run_record import Elsewhere

_FAILED_STATES = ("failed", "crashed", "killed")


def look_at_other_folders(streams: RunStreams, history: History, notes: Notes) -> None:
    """Note their series in the record, so that an evaluator here does not pass for the trainer.

    Raises ServerUnreachable, and RunLiveElsewhere if that trainer is uploading now.
    """
    listed = streams.record.streams
    if not any(stream.spec.settings.run_id for stream in streams.all()):
        return
    try:
        count = history.count()
        if not count or (count == notes.furthest.rows and listed.elsewhere is None):
            return
        own = listed.names_in_stamps([*listed.active, *listed.retired])
        first_rows = read_rows(history.server, history.run, range(0), count, STEP_LIMIT)
        rows = [
            r
            for r in itertools.islice(first_rows, min(count, PAGE_ROWS))
            if _is_foreign(r.get(STAMP_KEY), own)
        ]
        if not rows:
            return
        state = history.server.read_state(history.run)
    except ServerUnreachable:
        raise
    except RunUnreadable:
        return  # resuming says so
    # If this folder has left the run open, it is this folder's doing that it is running.
    is_left_open = notes.state is not None and notes.state.ending is None
    exit_code = int(state in _FAILED_STATES)
    if is_left_open and listed.elsewhere and count == notes.furthest.rows:
        exit_code = listed.elsewhere.exit_code
    series = series_in_rows(rows)
    listed.elsewhere = Elsewhere(series.starts, exit_code, series.main)
    is_running_elsewhere = state == "running" and not (
        is_left_open and count <= notes.furthest.rows
    )
    if is_running_elsewhere and not streams.of_trainer():
        raise RunLiveElsewhere("its run is live in a folder that cannot be reached from here")


def _is_foreign(text: object, own: set[str]) -> bool:
    stamp = Stamp.from_text(text)
    names = {span.stream for span in stamp.spans} if stamp else set()
    return bool(names) and names.isdisjoint(own) and not any(map(is_in_bytes, names))
