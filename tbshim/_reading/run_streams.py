"""Finds the streams that belong to one run, and keeps track of them as the folder changes."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tbshim._base.reporter import Reporter, SilentReporter
from tbshim._folder import event_files
from tbshim._folder.event_files import fingerprint_of, stream_of_file, writer_of_file
from tbshim._folder.formats import file_size, writer_of_stream
from tbshim._folder.journal_file import JournalIndex, journal_of
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import OpenFolders
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading import journal_stream
from tbshim._reading.journal_cursor import JournalCursor
from tbshim._reading.journal_stream import JournalStream, LiveStream, ReadMode, facts_of_file
from tbshim._reading.plain_files import PlainCursor, PlainFiles, has_summary
from tbshim._rows.branches import Branches
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.run_record import RunRecord, id_for_file, id_for_journal, order_of_file
from tbshim._runs.upload_state import RunEnding, UploadProgress, UploadState, UploadStateWriter

Stream = JournalStream | PlainFiles
Cursor = JournalCursor | PlainCursor


@dataclass(eq=False)
class RunStreams:
    """The streams that a run's record lists, as of the last call of `find` or `add_live`."""

    folder: LogFolder
    record: RunRecord
    reporter: Reporter
    on_problem: Callable[[str], None]  # gets a message for each damaged file
    current_backfill: int = 0  # see `SentRanges`
    follows: bool = False  # `find` is called repeatedly, and plain event files may grow
    state_folder: Path | None = None  # where the registry is, if that is not the log folder

    def __post_init__(self) -> None:
        self.branches: Branches | None = None  # of a rebuilt run, once they have been needed
        self.poll_count = 0  # how often `find` has been called
        self._open_folders = OpenFolders()  # those that the trainer writes in
        self._journals: dict[str, JournalStream] = {}  # by the name that the record lists
        self._plain_files: PlainFiles | None = None  # of all writers that have no journal
        self._plain_streams: set[str] = set()  # those writers' names in the record
        self._past_journal: dict[str, PlainFiles] = {}  # by stream: events that its journal lacks
        self._event_files: list[str] = []  # this and the next are as of the last `find`
        self._listed: list[str] = []
        self._jobs: tuple[object, RunJobs] | None = None  # a cache, after its key
        self._sampled: dict[str, tuple[int, StreamFacts]] = {}  # by plain file, after its size

    def add_live(self, name: str, live: LiveStream) -> None:
        """Add a stream of the process that this uploader works for."""
        stream = self._journals.get(name) or self._open_journal(name, index=None)
        stream.own = live
        self._open_folders.fallback_folders[live.stream.written_in].add(live.stream.private_folder)
        self.refresh_own()

    def refresh_own(self) -> None:
        """Read what has been added to the journals of this uploader's trainer."""
        streams = [stream for stream in self._journals.values() if stream.own]
        for folder in {stream.path.parent for stream in streams}:
            self._open_folders.keep_open(folder)
        for stream in streams:
            stream.poll()
            stream.may_grow = stream.has_writer

    def close(self) -> None:
        """Close the folders that `refresh_own` has opened."""
        self._open_folders.close()

    def find(self, files: list[str]) -> None:
        """Open the new streams, and poll those that may grow. `files` are all event files."""
        listed = self.record.streams.active
        growing = [s for s in self._journals.values() if s.may_grow and not s.own]
        growing += self._open_new_journals()
        has_stopped = False
        for stream in growing:
            had_writer = stream.has_writer
            stream.poll()
            # A stream that had ended before the first call is read just once.
            may_lag = self.follows and (self.poll_count > 0 or not stream.spec.end)
            stream.may_grow = stream.has_writer or (may_lag and stream.has_just_changed())
            has_stopped |= not stream.may_grow or (had_writer and not stream.has_writer)
        self.poll_count += 1
        if has_stopped or files != self._event_files or listed != self._listed:
            self._event_files = files
            self._listed = list(listed)
            self._match_event_files()

    def all(self) -> list[Stream]:
        """Return the streams, oldest first."""
        streams: list[Stream] = [self._plain_files] if self._plain_files else []
        for name, stream in self.journals().items():
            streams.append(stream)
            if name in self._past_journal:
                streams.append(self._past_journal[name])
        return streams

    def journals(self) -> dict[str, JournalStream]:
        """Return the streams that have a journal, oldest first, by the name in the record."""
        listed = self.record.streams.active
        return {name: self._journals[name] for name in listed if name in self._journals}

    def own(self) -> dict[str, LiveStream]:
        """Return the streams of the process that this uploader works for, by name."""
        return {s.name: s.own for s in list(self._journals.values()) if s.own}

    def others_live(self) -> list[JournalStream]:
        """Return the streams that other processes are writing."""
        return [s for s in self.journals().values() if s.is_live and not s.own]

    def has_streams_of_others(self) -> bool:
        """Return whether anything may grow besides the streams of this uploader's trainer."""
        may_grow = any(stream.may_grow and not stream.own for stream in self._journals.values())
        return may_grow or self._plain_files is not None

    def is_live(self) -> bool:
        return any(stream.is_live for stream in self._journals.values())

    def is_rebuilt(self, stream: Stream) -> bool:
        """Return whether a stream was in the folder when the run was rebuilt."""
        names = [stream.name] if isinstance(stream, JournalStream) else stream.names.values()
        return not self.record.streams.rebuilt_to.keys().isdisjoint(names)

    def event_paths(self) -> dict[str, Path]:
        """Return where each of the folder's event files is, by its name."""
        paths = {file: self.folder.path / file for file in self._event_files}
        return paths | (self._plain_files.paths if self._plain_files else {})

    def cursor(self, stream: Stream, sent: SentRanges, read_mode: ReadMode) -> Cursor:
        """Return a cursor that yields at least everything that `sent` does not cover."""
        drops_branches = self.is_rebuilt(stream) and not self.record.keeps_all_branches

        def every_for(name: str) -> int:
            if read_mode is ReadMode.ALL or (read_mode is ReadMode.AS_LOGGED and drops_branches):
                return 1
            overrides = self.record.overrides
            rebuilt_every = overrides.rebuilt_every if self.is_rebuilt(stream) else None
            override = None if stream.own else rebuilt_every or overrides.every
            return sent.every_for(name, override or stream.spec.settings.every)

        if isinstance(stream, PlainFiles):
            return PlainCursor(stream, sent, every_for)
        key = next(key for key, other in self._journals.items() if other is stream)
        is_paused = functools.partial(self._may_be_in_other_run, key)
        plain = TagMapping(self.record.plain_file_settings(), SilentReporter())
        return JournalCursor(stream, sent, every_for(stream.name), read_mode, is_paused, plain)

    def tag_mapping(self, stream: Stream, backfill: int) -> TagMapping:
        """Return a stream's tag mapping, including the flags that `tbshim sync` was given."""
        logged, overrides = stream.spec.settings, self.record.overrides
        axes, exclude, rename = logged.axes, logged.exclude, logged.rename
        if backfill > 0:
            axes = axes | self.record.added_axes[backfill - 1]
        if overrides.exclude_only_these and self.is_rebuilt(stream):
            exclude = []
        if stream.own is None:  # a live writer uses only its own settings
            exclude = [*exclude, *(overrides.exclude or ())]
            rename = rename | (overrides.rename or {})
        settings = StreamSettings(axes=axes, exclude=exclude, rename=rename, prefix=logged.prefix)
        return TagMapping(settings, self.reporter)

    def jobs(self) -> RunJobs:
        """Return the run's jobs."""
        journals = self.journals()
        files = self._facts_of_plain_files()
        versions = [(name, s.spec.version, s.has_writer) for name, s in journals.items()]
        listed = self.record.streams
        cache_key = versions, files, listed.elsewhere, listed.undecided
        if self._jobs is None or self._jobs[0] != cache_key:
            self._jobs = cache_key, journal_stream.jobs_of(listed, journals, files)
        return self._jobs[1]

    def trainer_streams(self) -> Collection[Stream]:
        """Return the streams that set the run's name and config, oldest first."""
        if not (self.journals() or self.record.streams.elsewhere):  # only plain event files
            return self.all()
        keys = {stream.key for stream in self.jobs().trainer_streams()}
        found: set[Stream] = {s for name, s in self.journals().items() if name in keys}
        found.update(self._past_journal[name] for name in keys & self._past_journal.keys())
        if self._plain_files and not keys.isdisjoint(self._plain_files.paths):
            found.add(self._plain_files)
        return dict.fromkeys(stream for stream in self.all() if stream in found)

    def exit_code(self) -> int | None:
        """Return the run's status: its trainer's exit code, or None if the trainer was killed."""
        if not (self.journals() or self.record.streams.elsewhere):
            return self.record.exit_code
        return self.jobs().exit_code()

    def exit_code_for_wandb(self) -> int:
        """Return the exit code with which the run would end now: 1 if its trainer was killed."""
        exit_code = self.exit_code()
        return 1 if exit_code is None else exit_code

    def ending(self) -> RunEnding:
        """Return the run's exit code, and how many of its streams have ended."""
        ended = [stream for stream in self.journals().values() if not stream.is_live]
        return RunEnding(self.exit_code(), len(ended) + len(self._plain_streams))

    def sent_ranges_for(self, rows: UploadProgress, upload_state: UploadState) -> SentRanges:
        """Return the positions that need not be sent if the run has these rows."""
        state = upload_state.known
        return state.sent_ranges_with(rows, self.record.streams.refused, self.current_backfill)

    def points_in(self, sent: SentRanges) -> int:
        """Return how many of the sent points are from this folder; others may feed the run too."""
        listed = self.record.streams
        names = listed.source_names([*listed.active, *listed.retired])
        if not self.record.part_of:  # the record does not list the events that a journal lacks
            names.update(filter(event_files.is_plain_stream, sent.calls))
        return sent.points_of(names)

    def first_ids(self) -> Iterator[str]:
        """Yield the id that each stream would give a run that starts with it, oldest first."""
        if self._plain_files:
            first = min(self._plain_files.paths, key=order_of_file)
            yield id_for_file(first, self.record.streams.fingerprints[first])
        for name, stream in self.journals().items():
            yield id_for_journal(name, stream.spec.settings)

    def store_finished_indexes(self, writer: UploadStateWriter) -> None:
        """Store the indexes of all finished journals in one record, which is faster to load."""
        finished = {n: s for n, s in self.journals().items() if not (s.has_writer or s.own)}
        if all(stream.index.is_over for stream in finished.values()):
            return
        trainers = self.trainer_streams()
        mappings = {n: self.tag_mapping(s, 0) for n, s in finished.items() if s in trainers}
        path = journal_stream.finished_indexes_path(writer.files.folder.path, self.record.id)
        content = journal_stream.encode_finished_indexes(finished, mappings)
        writer.put(path, content, is_durable=True)

    def _may_be_in_other_run(self, key: str) -> bool:
        """Return whether a stream has left the run, or may be about to.

        The run of an undecided stream is chosen once the stream has logged the main series.
        """
        listed = self.record.streams
        if key in listed.undecided:
            return self.jobs().main_series in self._journals[key].spec.series
        return key not in listed.active

    def _facts_of_plain_files(self) -> list[StreamFacts]:
        """Return the facts of the plain event files. Each is sampled again when it has doubled."""
        settings = self.record.plain_file_settings()
        for name, path in self._plain_files.paths.items() if self._plain_files else ():
            if "/" in name:
                continue
            with contextlib.suppress(OSError):
                size = path.stat().st_size
                if name not in self._sampled or size > 2 * self._sampled[name][0]:
                    self._sampled[name] = size, facts_of_file(name, path, settings)
        return [facts for _, facts in self._sampled.values()]

    @functools.cached_property
    def _finished(self) -> dict[str, JournalIndex]:
        state_folder = self.state_folder or self.folder.path
        return journal_stream.load_finished_indexes(state_folder, self.folder.path, self.record)

    def _open_new_journals(self) -> list[JournalStream]:
        """Open the listed journals that are not open yet. A copy of an open one is ignored."""
        opened = []
        known = {stream.name for stream in self._journals.values()} | self._plain_streams
        for name in self.record.streams.active:
            if os.path.basename(name) not in known and journal_of(self.folder.path, name).exists():
                opened.append(self._open_journal(name, self._finished.get(name)))
                known.add(opened[-1].name)
        return opened

    def _open_journal(self, name: str, index: JournalIndex | None) -> JournalStream:
        self._journals[name] = JournalStream(
            self.folder, name, self.on_problem, self.state_folder, index, self._open_folders
        )
        return self._journals[name]

    def _match_event_files(self) -> None:
        """Give each stream its event files, even if they have been moved or copied."""
        listed = self.record.streams
        journals = {n: s for n, s in self.journals().items() if not (s.own or "/" in n)}
        known: dict[str, str | None] = dict.fromkeys(listed.active)
        for stream in journals.values():
            known |= dict.fromkeys(stream.index.described_bytes)
        without_journal = set(listed.active) - self._journals.keys()
        writers = {None, *map(writer_of_stream, (*journals, *without_journal))}
        files = [file for file in self._event_files if writer_of_file(file) in writers]
        found = event_files.identify_files(self.folder.path, files, known | listed.fingerprints)
        by_stream: dict[str, dict[str, Path]] = defaultdict(dict)
        for name, file in found.items():
            by_stream[stream_of_file(name)][name] = self.folder.path / file.path
        for name in without_journal:
            self._add_plain_files(name, by_stream[name])
        for name, stream in journals.items():
            stream.event_paths = by_stream[writer_of_stream(name)]
            if not (stream.has_writer or stream.spec.end):
                self._add_events_past_journal(stream, by_stream[name])

    def _add_plain_files(self, stream: str, paths: dict[str, Path]) -> None:
        """Add the event files of a stream that has no journal, except for empty ones."""
        fingerprints = dict(self.record.streams.fingerprints)
        for name in paths.keys() - fingerprints.keys():
            if fingerprint := fingerprint_of(paths[name]):
                fingerprints[name] = fingerprint
        paths = {name: path for name, path in paths.items() if name in fingerprints}
        if not paths:
            return
        # In this order, since a live writer creates its journal before its first summary.
        if stream not in self._plain_streams and (
            not any(map(has_summary, paths.values()))
            or journal_of(self.folder.path, stream).exists()
        ):
            return
        if self._plain_files is None:
            settings = self.record.plain_file_settings()
            self._plain_files = PlainFiles(self.folder.path, settings, self.on_problem)
            self._plain_files.may_grow = self._plain_files.has_writer = self.follows
        self.record.streams.fingerprints = fingerprints
        self._plain_streams.add(stream)
        for name, path in paths.items():
            self._plain_files.add(name, path, fingerprints[name])

    def _add_events_past_journal(self, stream: JournalStream, paths: dict[str, Path]) -> None:
        """Add the events that a journal lacks, after a crash of the machine or a partial copy."""
        paths = {name: stream.event_path(name) for name in stream.index.described_bytes} | paths
        sizes = {name: file_size(path) for name, path in paths.items()}
        stream.refresh()  # after the sizes, in case the writer is alive and its lease is not seen
        settings = stream.spec.settings
        for name, size in sizes.items():
            start = stream.index.described_bytes.get(name, 0)
            if start < size and (fingerprint := fingerprint_of(paths[name])):
                new = PlainFiles(self.folder.path, settings, self.on_problem, stream.end)
                files = self._past_journal.setdefault(stream.name, new)
                files.add(name, paths[name], fingerprint, start)
