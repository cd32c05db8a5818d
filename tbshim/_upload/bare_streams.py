"""Finds the event files that have no journal and no run yet."""

from pathlib import Path

from tbshim._folder import formats
from tbshim._folder.file_identity import identify, mark_of
from tbshim._folder.file_names import stream_of_file
from tbshim._upload.discovery import first_tags
from tbshim._upload.run_ids import id_for_file, order_of_file
from tbshim._upload.run_record import RunRecord, assigned_streams


def new_bare_streams(folder: Path, runs: list[RunRecord], event_files: list[str]) -> list[str]:
    """Return the streams without a journal that have no run yet, unless they hold no summary."""
    assigned = assigned_streams(runs)
    known: dict[str, str | None] = dict.fromkeys(assigned)
    for run in runs:
        known |= run.streams.marks
    with_journal = set(formats.streams_in(folder))
    files = [file for file in event_files if stream_of_file(file) not in with_journal]
    streams = []
    for name, found in identify(folder, files, known).items():
        stream = stream_of_file(name)
        # In this order: a live writer's journal comes before its first summary.
        is_new = stream not in assigned and first_tags(folder / found.path)
        if is_new and not formats.journal_path(folder, stream).exists():
            streams.append(stream)
    return streams


def id_for_bare_streams(folder: Path, streams: list[str], event_files: list[str]) -> str:
    """Return the id of a run that starts with these streams, which have no journals."""
    found = identify(folder, event_files, {})
    first = min((name for name in found if stream_of_file(name) in streams), key=order_of_file)
    return id_for_file(first, mark_of(folder / found[first].path))
