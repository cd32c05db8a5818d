"""Reads a run's streams once, to find where training has gone back."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import SessionLog

from tbshim._folder.events.file_identity import MAX_HEADER_EVENTS
from tbshim._folder.events.file_names import writer_of_file
from tbshim._folder.events.framing import events_in
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.journal_file import lines_of
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import LiveJournals
from tbshim._folder.storage.formats import writer_of_stream
from tbshim._runs.jobs import RunJobs
from tbshim._upload.read.bare_files import BareFiles
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.stream import Reading, Stream
from tbshim._upload.read.stream_facts import first_files
from tbshim._upload.rows.branches import Attempt, Branches
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.rows.tag_mapping import TagMapping


def find_branches(
    streams: RunStreams,
    ends: Mapping[str, int] | None = None,
    on_batch: Callable[[Batch], None] = lambda batch: None,
) -> Branches:
    """Return the cuts of all streams; with `ends`, of what they held at an earlier rebuild."""
    chosen = [stream for stream in streams.all() if ends is None or streams.is_rebuilt(stream)]
    branches = branches_for(streams, ends)
    for batch, mapping in whole_batches(streams, chosen):
        on_batch(batch)
        end = batch.end if ends is None else ends.get(batch.stream, 0)
        if batch.end <= end:
            branches.note(batch, mapping)
        elif batch.start < end:  # a bare file has grown since
            branches.note(batch.with_only([e <= end for e in batch.ends]), mapping)
    return branches


def whole_batches(streams: RunStreams, chosen: list[Stream]) -> Iterator[tuple[Batch, TagMapping]]:
    """Yield all that some of a run's streams hold, one after the other, and not thinned."""
    for stream in chosen:
        mapping = streams.tag_mapping(stream, streams.current_pass)
        cursor = streams.cursor(stream, SentRanges(streams.current_pass), Reading.WHOLE)
        for batch in heapq.merge(*cursor.new_batches_apart(), key=attrgetter("time")):
            yield batch, mapping


def branches_for(streams: RunStreams, ends: Mapping[str, int] | None = None) -> Branches:
    """Return a `Branches` that knows the run's attempts, and has yet to see their points."""
    journals = streams.journals()
    names = _names_in_stamps(streams)
    facts = [stream for job in streams.jobs().jobs for stream in job.streams if stream.key in names]
    jobs = RunJobs(s for s in facts if ends is None or not ends.keys().isdisjoint(names[s.key]))
    trainers = set(jobs.trainers())
    purges = {
        file: _purge_in(path)
        for file, path in (streams.event_paths() | _files_of_other_folders(journals)).items()
        if "/" not in file or writer_of_file(file)
    }
    by_writer = {writer_of_file(f) or f: step for f, step in purges.items() if step is not None}
    by_name = {stream.name: stream for stream in journals.values()}
    attempts = []
    for job in jobs.jobs:
        attempt = Attempt(job in trainers)
        for stream in job.streams:
            attempt.streams |= dict.fromkeys(names[stream.key], stream.owner)
        first = job.streams[0].key
        writer = writer_of_stream(first) if first in journals else writer_of_file(first) or first
        attempt.purge_step = by_writer.get(writer)
        if first in journals:
            attempt.live_at_start = _live_at_start(journals[first], by_name)
        attempts.append(attempt)
    return Branches(attempts, None if jobs.main_restarts() else jobs.main_series)


def _files_of_other_folders(journals: Mapping[str, JournalStream]) -> dict[str, Path]:
    streams = (stream for key, stream in journals.items() if "/" in key)
    return {name: s.event_path(name) for s in streams for name in s.index.described_bytes}


def _names_in_stamps(streams: RunStreams) -> dict[str, list[str]]:
    """Return, by the key of a stream's facts, all the streams that count as it."""
    names = {key: [stream.name] for key, stream in streams.journals().items()}
    for bare in (stream for stream in streams.all() if isinstance(stream, BareFiles)):
        firsts = first_files(bare.names)
        for file, name in bare.names.items():
            writer = writer_of_file(file)
            key = writer if writer and writer in names else firsts[file]
            names.setdefault(key, []).append(name)
    return names


def _live_at_start(stream: JournalStream, others: Mapping[str, JournalStream]) -> dict[str, int]:
    """Return how far the streams had got that were being written when this one began."""
    first_records = (line.record for line in itertools.islice(lines_of(stream.path), 2))
    sizes = next((r.values for r in first_records if isinstance(r, LiveJournals)), {})
    positions = {}
    for name, size in sizes.items():
        if (other := others.get(name)) and size < other.index.place.offset:
            positions[name] = _position_at(other.path, size)
    return positions


def _position_at(journal: Path, size: int) -> int:
    reader = JournalIndex().reader(journal, lambda problem: None)
    earlier = itertools.takewhile(lambda line: reader.place.offset < size, reader.new_lines())
    return max((line.end for line in earlier), default=0)


def _purge_in(path: Path) -> int | None:
    """The writers of torch and tensorboardX put `purge_step` at the start of their file."""
    for event in itertools.islice(events_in(path), MAX_HEADER_EVENTS):
        if event.session_log.status == SessionLog.START:
            return int(event.step)
        if event.HasField("summary"):
            break
    return None
