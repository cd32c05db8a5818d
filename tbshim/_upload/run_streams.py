"""Finds the streams that belong to one run."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._folder import formats
from tbshim._folder.encoder import stream_of_file
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.bare_files import BareFiles
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.run_record import RunRecord
from tbshim._upload.stream import Stream
from tbshim._upload.stream_cache import StreamCache
from tbshim._upload.tag_mapping import TagMapping


class RunStreams:
    """The streams that a run's record lists, as far as `find` and `add_live` have found them.

    Damage in a file is named to `on_problem`. `current_pass` is explained in `SentRanges`. With
    `may_grow`, other processes may still be writing the streams. `state_folder` is the
    registry's, if that is not the log folder.
    """

    def __init__(
        self,
        folder: LogFolder,
        record: RunRecord,
        reporter: Reporter,
        on_problem: Callable[[str], None],
        current_pass: int = 0,
        may_grow: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        self.folder = folder
        self.record = record
        self.current_pass = current_pass
        self._reporter = reporter
        self._on_problem = on_problem
        self._may_grow = may_grow
        self._state_folder = state_folder
        self._journals: dict[str, JournalStream] = {}  # by the name that the record lists
        self._bare_files: BareFiles | None = None  # those of writers that keep no journal
        self._past_journal: dict[str, BareFiles] = {}  # by the torn journal that they continue

    def add_live(self, name: str, cache: StreamCache) -> None:
        """Add a stream that is being written now, and is handed over in memory."""
        self._journals[name] = JournalStream(
            self.folder, name, self._on_problem, cache, state_folder=self._state_folder
        )

    def remove(self, name: str) -> None:
        self._journals.pop(name, None)

    def find(self, event_files: list[str]) -> None:
        """Look in the folder for the record's streams, and for what they have gained."""
        listed = self.record.streams.active
        for name in listed:
            if name not in self._journals and formats.journal_path(self.folder.path, name).exists():
                self._journals[name] = JournalStream(
                    self.folder,
                    name,
                    self._on_problem,
                    may_grow=self._may_grow,
                    state_folder=self._state_folder,
                )
        files_by_stream: dict[str, list[str]] = {}
        for file in event_files:
            files_by_stream.setdefault(stream_of_file(file), []).append(file)
        for name, files in files_by_stream.items():
            if name in listed and name not in self._journals:
                self._add_bare_files(files)
        for name, stream in self._journals.items():
            stream.refresh()
            is_elsewhere = "/" in name
            if not (self._may_grow or is_elsewhere or stream.is_live() or stream.spec.end):
                self._find_events_past_journal(stream, files_by_stream.get(name, []))

    def all(self) -> list[Stream]:
        """Return the streams, oldest first."""
        streams: list[Stream] = []
        if self._bare_files:
            streams.append(self._bare_files)
        for name, stream in self.journals().items():
            streams.append(stream)
            if name in self._past_journal:
                streams.append(self._past_journal[name])
        return streams

    def journals(self) -> dict[str, JournalStream]:
        """Return the streams that have a journal, oldest first, by the name in the record."""
        listed = self.record.streams.active
        return {name: self._journals[name] for name in listed if name in self._journals}

    def caches(self) -> dict[str, StreamCache]:
        """Return the caches of the streams that are handed over in memory, by stream."""
        return {s.name: s.cache for s in list(self._journals.values()) if s.cache}

    def may_grow(self, stream: Stream) -> bool:
        return self._may_grow or stream.cache is not None

    def torn_journal_ends(self) -> dict[str, int]:
        """Return the end position of each journal whose event files go on without it."""
        return {name: self._journals[name].end for name in self._past_journal}

    def tag_mapping(self, stream: Stream, in_pass: int) -> TagMapping:
        """Return a stream's own mapping, with what `tbshim sync` was told to add to it."""
        flags = self.record.sync_flags
        settings = dict(stream.spec.settings)
        if in_pass > 0:
            settings["axes"] = settings.get("axes", {}) | flags.added_axes[in_pass - 1]
        if stream.cache is None:  # a live writer goes by its own settings alone
            settings["exclude"] = [*settings.get("exclude", ()), *flags.given.get("exclude", ())]
            settings["rename"] = settings.get("rename", {}) | flags.given.get("rename", {})
        return TagMapping(settings, self._reporter)

    def is_live(self) -> bool:
        """Return whether any of the streams is still being written."""
        return any(stream.is_live() for stream in self._journals.values())

    def exit_code(self) -> int | None:
        """Return the status of the last writing process: 0 while it lives, None if killed."""
        journals = list(self.journals().values())
        if not journals:
            return self.record.without_journal.exit_code
        last_process = journals[-1].spec.settings.get("process")
        ends: list[dict[str, Any]] = []
        for stream in journals:
            if stream.spec.settings.get("process") != last_process or stream.is_live():
                continue
            if not stream.spec.end:
                return None
            ends.append(stream.spec.end)
        if not ends:
            return 0
        return int(max(ends, key=lambda end: end["time"])["exit_code"])

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the streams have something new for the run."""
        journals = [(s.name, s.end, s.spec.version) for s in self._journals.values()]
        bare = [stream for stream in self.all() if isinstance(stream, BareFiles)]
        paths = [self.folder.path / file for files in bare for file in files.starts]
        sizes = [path.stat().st_size for path in paths if path.exists()]
        flags = self.record.sync_flags.given
        state = [sorted(journals), sorted(sizes), self.exit_code(), flags, self.current_pass]
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:16]

    def _add_bare_files(self, files: list[str]) -> None:
        if self._bare_files is None:
            settings = self.record.without_journal.tag_settings()
            self._bare_files = BareFiles(self.folder.path, settings, self._on_problem)
        self._bare_files.starts.update(dict.fromkeys(files, 0))

    def _find_events_past_journal(self, stream: JournalStream, files: list[str]) -> None:
        """A crash of the machine can leave a journal shorter than its event files."""
        paths = {file: self.folder.path / file for file in (*files, *stream.index.described_bytes)}
        sizes = {file: path.stat().st_size for file, path in paths.items() if path.exists()}
        stream.refresh()  # after the sizes, in case the writer lives where its lease is not seen
        for file, size in sizes.items():
            start = stream.index.described_bytes.get(file, 0)
            if start >= size:
                continue
            if stream.name not in self._past_journal:
                past = BareFiles(self.folder.path, stream.spec.settings, self._on_problem)
                self._past_journal[stream.name] = past
            self._past_journal[stream.name].starts[file] = start
