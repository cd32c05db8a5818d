"""Finds the streams that belong to one run."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from tbshim._base.reporter import Reporter, SilentReporter
from tbshim._folder import formats
from tbshim._folder.event_files import (
    fingerprint_of,
    identify_files,
    is_plain_stream,
    stream_of_file,
    writer_of_file,
)
from tbshim._folder.journal_file import JournalIndex, journal_of
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import OpenFolders
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading import journal_stream
from tbshim._reading.journal_cursor import JournalCursor
from tbshim._reading.journal_stream import (
    Cursor,
    FinishedStream,
    JournalStream,
    LiveStream,
    ReadMode,
    Stream,
)
from tbshim._reading.plain_files import PlainFiles, first_tags
from tbshim._rows.branches import Branches
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.run_record import (
    RunRecord,
    SyncOverrides,
    id_for_file,
    id_for_journal,
    order_of_file,
)
from tbshim._runs.upload_state import RunEnding, ServerState, UploadProgress, UploadState


class RunStreams:
    """The streams that a run's record lists, as far as `find` and `add_live` have found them.

    Damage in a file is named to `on_problem`. `current_backfill` is explained in `SentRanges`. If
    the host `follows` the folder, it calls `find` again and again, and plain files may still grow.
    `state_folder` is the registry's, if that is not the log folder.
    """

    def __init__(
        self,
        folder: LogFolder,
        record: RunRecord,
        reporter: Reporter,
        on_problem: Callable[[str], None],
        current_backfill: int = 0,
        follows: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        self.folder = folder
        self.record = record
        self.current_backfill = current_backfill
        self.branches: Branches | None = None  # of a rebuilt run, once they have been needed
        self.poll_count = 0  # how often `find` has been called
        self._reporter = reporter
        self.on_problem = on_problem
        self._follows = follows
        self._state_folder = state_folder or folder.path
        self._open_folders = OpenFolders()  # those that the trainer writes in
        self._finished: dict[str, JournalIndex] | None = None  # as stored; read at the first look
        self._journals: dict[str, JournalStream] = {}  # by the name that the record lists
        self._plain_files: PlainFiles | None = None  # those of writers that keep no journal
        self._plain_streams: set[str] = set()  # their names in the record
        self._past_journal: dict[str, PlainFiles] = {}  # by the torn journal that they continue
        self._event_files: list[str] = []
        self._listed: list[str] = []
        self._jobs: tuple[object, RunJobs] | None = None  # and what they were worked out from
        self._sampled: dict[str, tuple[int, StreamFacts]] = {}  # by plain file, with its size

    def add_live(self, name: str, live: LiveStream) -> None:
        """Add a stream of the trainer that this uploader works for."""
        if name not in self._journals:  # else it was found in the folder first
            self._journals[name] = JournalStream(
                self.folder, name, self.on_problem, self._state_folder, folders=self._open_folders
            )
        self._journals[name].own = live
        self._open_folders.fallback_folders[live.stream.written_in].add(live.stream.private_folder)
        self.refresh_own()

    def refresh_own(self) -> None:
        """Look at what the trainer's own streams have gained."""
        own = [stream for stream in self._journals.values() if stream.own]
        for folder in {stream.path.parent for stream in own}:
            self._open_folders.keep_open(folder)
        for stream in own:
            stream.poll()
            stream.may_grow = stream.has_writer

    def close(self) -> None:
        """Let go of the folders that `refresh_own` has opened."""
        self._open_folders.close()

    def cursor(self, stream: Stream, sent: SentRanges, read_mode: ReadMode) -> Cursor:
        """Return a cursor that will yield at least all that `sent` does not cover."""
        is_rebuilt = self.is_rebuilt(stream) and not self.record.keeps_all_branches
        is_whole = read_mode is ReadMode.WHOLE or (read_mode is ReadMode.AS_LOGGED and is_rebuilt)

        def every_for(name: str) -> int:
            return 1 if is_whole else sent.every_for(name, self._wanted_every(stream))

        if isinstance(stream, JournalStream):
            key = next(key for key, other in self._journals.items() if other is stream)
            is_held = functools.partial(self._awaits_decision, key)
            return JournalCursor(stream, sent, every_for(stream.name), read_mode, is_held)
        return cast(PlainFiles, stream).cursor(sent, every_for)

    def find(self, event_files: list[str]) -> None:
        """Look in the folder for the record's streams, and for what they have gained."""
        listed = self.record.streams.active
        growing = [s for s in self._journals.values() if s.may_grow and not s.own]
        growing += self._open_journals(listed)
        had_writers = [stream for stream in growing if stream.has_writer]
        for stream in growing:
            stream.poll()
            # Without `follows`, a stream that has ended by now is read just once.
            may_lag = self._follows and (self.poll_count > 0 or not stream.spec.end)
            stream.may_grow = stream.has_writer or (may_lag and stream.has_just_changed())
        self.poll_count += 1
        has_settled = any(not stream.may_grow for stream in growing)
        has_settled |= any(not stream.has_writer for stream in had_writers)
        if has_settled or event_files != self._event_files or listed != self._listed:
            self._event_files = event_files
            self._listed = list(listed)
            self._find_files(event_files)

    def has_streams_of_others(self) -> bool:
        """Return whether anything may grow besides the trainer's own streams."""
        may_grow = any(stream.may_grow and not stream.own for stream in self._journals.values())
        return may_grow or self._plain_files is not None

    def others_live(self) -> list[JournalStream]:
        """Return the streams that other processes were writing at the last look."""
        return [s for s in self.journals().values() if s.is_live and not s.own]

    def all(self) -> list[Stream]:
        """Return the streams, oldest first."""
        streams: list[Stream] = []
        if self._plain_files:
            streams.append(self._plain_files)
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
        """Return the streams of the trainer that this uploader works for, by name."""
        return {s.name: s.own for s in list(self._journals.values()) if s.own}

    def may_grow(self, stream: Stream) -> bool:
        if isinstance(stream, JournalStream):
            return stream.may_grow
        return self._follows and stream is self._plain_files

    def may_have_writer(self, stream: Stream) -> bool:
        return stream.has_writer if isinstance(stream, JournalStream) else self.may_grow(stream)

    def tag_mapping(self, stream: Stream, backfill: int) -> TagMapping:
        """Return a stream's own mapping, with what `tbshim sync` was told to add to it."""
        own = stream.spec.settings
        axes, exclude, rename = own.axes, own.exclude, own.rename
        if backfill > 0:
            axes = axes | self.record.added_axes[backfill - 1]
        if self.record.overrides.exclude_only_these and self.is_rebuilt(stream):
            exclude = []
        if stream.own is None:  # a live writer goes by its own settings alone
            exclude = [*exclude, *(self.record.overrides.exclude or ())]
            rename = rename | (self.record.overrides.rename or {})
        settings = StreamSettings(axes=axes, exclude=exclude, rename=rename, prefix=own.prefix)
        return TagMapping(settings, self._reporter)

    def is_rebuilt(self, stream: Stream) -> bool:
        """Return whether a stream was in the folder when the run was rebuilt."""
        ends = self.record.streams.rebuilt_to
        if isinstance(stream, JournalStream):
            return stream.name in ends
        return isinstance(stream, PlainFiles) and not ends.keys().isdisjoint(stream.names.values())

    def event_paths(self) -> dict[str, Path]:
        """Return where each of the folder's event files is, by its name."""
        paths = {file: self.folder.path / file for file in self._event_files}
        if self._plain_files:
            paths |= self._plain_files.paths
        return paths

    def is_live(self) -> bool:
        """Return whether any of the streams was still being written at the last look."""
        return any(s.is_live for s in self._journals.values())

    def jobs(self) -> RunJobs:
        """Return the run's jobs, as of the last look."""
        journals = self.journals()
        files = self._facts_of_plain_files()
        versions = [(name, s.spec.version, s.has_writer) for name, s in journals.items()]
        listed = self.record.streams
        basis = versions, files, listed.elsewhere, listed.undecided
        if self._jobs is None or self._jobs[0] != basis:
            self._jobs = basis, journal_stream.jobs_of(listed, journals, files)
        return self._jobs[1]

    def trainer_streams(self) -> set[Stream]:
        """Return the streams that have a say in the run's name and config."""
        if not (self.journals() or self.record.streams.elsewhere):  # there is nobody else
            return set(self.all())
        keys = {stream.key for stream in self.jobs().trainer_streams()}
        streams: set[Stream] = {s for name, s in self.journals().items() if name in keys}
        streams.update(self._past_journal[s] for s in keys & self._past_journal.keys())
        if self._plain_files and not keys.isdisjoint(self._plain_files.paths):
            streams.add(self._plain_files)
        return streams

    def exit_code(self) -> int | None:
        """Return the run's status: its trainer's exit code, or None if that was killed."""
        if not (self.journals() or self.record.streams.elsewhere):
            return self.record.exit_code
        return self.jobs().exit_code()

    def ending(self) -> RunEnding:
        """Return with what the run would be ended now."""
        over = [s for s in self.journals().values() if not s.is_live]
        return RunEnding(self.exit_code(), len(over) + len(self._plain_streams))

    def sent_ranges_for(self, rows: UploadProgress, upload_state: UploadState) -> SentRanges:
        """Return all that need not be sent if the run has these rows."""
        state = upload_state.server_state or ServerState()
        return state.sent_ranges_with(rows, self.record.streams.refused, self.current_backfill)

    def points_in(self, sent: SentRanges) -> int:
        """Return how many of a run's points are this folder's. Others may name the same run."""
        listed = self.record.streams
        own = listed.source_names([*listed.active, *listed.retired])
        if not self.record.part_of:  # what follows a torn journal has no mark in the record
            own.update(filter(is_plain_stream, sent.calls))
        return sent.points_of(own)

    def first_ids(self) -> Iterator[str]:
        """Yield the id that each stream would give a run that starts with it, oldest first."""
        if self._plain_files:
            first = min(self._plain_files.paths, key=order_of_file)
            yield id_for_file(first, self.record.streams.fingerprints[first])
        for name, stream in self.journals().items():
            yield id_for_journal(name, stream.spec.settings)

    def finished_indexes(self) -> bytes | None:
        """Return the content for the file of finished streams, or None if it has them all."""
        over = {n: s for n, s in self.journals().items() if not (s.has_writer or s.own)}
        if all(stream.index.is_over for stream in over.values()):
            return None
        of_trainer = self.trainer_streams()
        return journal_stream.encode_finished_indexes(
            {
                name: FinishedStream(
                    s.index, s in of_trainer, self.tag_mapping(s, backfill=0).excludes
                )
                for name, s in over.items()
            }
        )

    def _wanted_every(self, stream: Stream) -> int:
        given = self.record.overrides if stream.own is None else SyncOverrides()
        rebuilt = given.rebuilt_every if self.is_rebuilt(stream) else None
        return rebuilt or given.every or stream.spec.settings.every

    def _awaits_decision(self, key: str) -> bool:
        """Return whether an undecided stream has logged the main series, and may leave."""
        listed = self.record.streams
        if key in listed.undecided:
            return self.jobs().main_series in self._journals[key].spec.series
        return key not in listed.active  # it has left

    def _facts_of_plain_files(self) -> list[StreamFacts]:
        """A file is sampled again whenever it has doubled."""
        paths = self._plain_files.paths if self._plain_files else {}
        settings = self.record.plain_file_settings()
        for name in (name for name in paths if "/" not in name):
            with contextlib.suppress(OSError):
                size = paths[name].stat().st_size
                if name not in self._sampled or size > 2 * self._sampled[name][0]:
                    self._sampled[name] = (
                        size,
                        journal_stream.facts_of_file(name, paths[name], settings),
                    )
        return [facts for _, facts in self._sampled.values()]

    def _open_journals(self, listed: list[str]) -> list[JournalStream]:
        """Return the streams that are new. A second copy of a journal, elsewhere, is not one."""
        if self._finished is None:
            path = journal_stream.finished_indexes_path(self._state_folder, self.record.id)
            self._finished = journal_stream.load_finished_indexes(path, self.folder.path, listed)
        opened = []
        names = {stream.name for stream in self._journals.values()} | self._plain_streams
        for name in listed:
            is_new = os.path.basename(name) not in names
            if is_new and journal_of(self.folder.path, name).exists():
                index = self._finished.get(name)
                stream = JournalStream(
                    self.folder,
                    name,
                    self.on_problem,
                    self._state_folder,
                    index,
                    self._open_folders,
                )
                stream.was_sent_plain = self._is_sent_without_journal
                self._journals[name] = stream
                names.add(stream.name)
                opened.append(stream)
        return opened

    def _is_sent_without_journal(self, tag: str) -> bool:
        settings = self.record.plain_file_settings()
        return TagMapping(settings, SilentReporter())[tag] is not None

    def _find_files(self, event_files: list[str]) -> None:
        streams = self.record.streams
        read_here = {n: s for n, s in self.journals().items() if not (s.own or "/" in n)}
        known: dict[str, str | None] = dict.fromkeys(streams.active)
        for stream in read_here.values():
            known |= dict.fromkeys(stream.index.described_bytes)
        without_journal = set(streams.active) - self._journals.keys()
        writers = {None, *map(formats.writer_of_stream, (*read_here, *without_journal))}
        files = [file for file in event_files if writer_of_file(file) in writers]
        found = identify_files(self.folder.path, files, known | streams.fingerprints)
        by_stream: dict[str, dict[str, Path]] = defaultdict(dict)
        for name, file in found.items():
            by_stream[stream_of_file(name)][name] = self.folder.path / file.path
        for name in without_journal:
            self._add_plain_files(name, by_stream[name])
        for name, stream in read_here.items():
            stream.event_paths = by_stream[formats.writer_of_stream(name)]
            if not (stream.has_writer or stream.spec.end):
                self._find_events_past_journal(stream, by_stream[name])

    def _add_plain_files(self, stream: str, paths: dict[str, Path]) -> None:
        fingerprints = self.record.streams.fingerprints
        fingerprints = fingerprints | {
            n: m for n in paths.keys() - fingerprints.keys() if (m := fingerprint_of(paths[n]))
        }
        paths = {
            name: path for name, path in paths.items() if name in fingerprints
        }  # else it is empty
        awaits_journal = stream not in self._plain_streams and self._awaits_journal(stream, paths)
        if awaits_journal or not paths:
            return
        if self._plain_files is None:
            settings = self.record.plain_file_settings()
            self._plain_files = PlainFiles(self.folder.path, settings, self.on_problem)
        self.record.streams.fingerprints = fingerprints
        self._plain_streams.add(stream)
        for name, path in paths.items():
            self._plain_files.add(name, path, fingerprints[name])

    def _awaits_journal(self, stream: str, paths: dict[str, Path]) -> bool:
        """Return whether these files are of a writer whose journal is just about to be seen."""
        has_summaries = any(map(first_tags, paths.values()))
        return not has_summaries or journal_of(self.folder.path, stream).exists()

    def _find_events_past_journal(self, stream: JournalStream, paths: dict[str, Path]) -> None:
        """A crash of the machine, or a copy, can leave a journal shorter than its event files."""
        paths = {name: stream.event_path(name) for name in stream.index.described_bytes} | paths
        sizes = {name: path.stat().st_size for name, path in paths.items() if path.exists()}
        stream.refresh()  # after the sizes, in case the writer lives where its lease is not seen
        for name, size in sizes.items():
            start = stream.index.described_bytes.get(name, 0)
            fingerprint = fingerprint_of(paths[name]) if start < size else None
            if fingerprint is None:
                continue
            if stream.name not in self._past_journal:
                past = PlainFiles(
                    self.folder.path, stream.spec.settings, self.on_problem, stream.end
                )
                self._past_journal[stream.name] = past
            self._past_journal[stream.name].add(name, paths[name], fingerprint, start)
