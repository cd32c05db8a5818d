"""A server whose rows are counted as they are read back, for the progress of `--verify`."""

from collections.abc import Sequence
from typing import Any

from tbshim._cli.progress import Progress
from tbshim._upload.protocols import RunPath, Server


class CountedServer:
    """See `Server`. A run is taken to be read whole once it has been counted."""

    def __init__(self, server: Server) -> None:
        self.progress = Progress("verifying", "rows")
        self.max_lag = server.max_lag
        self._server = server
        self._rows_read: dict[RunPath, dict[int, int]] = {}  # by the start of their page

    def count_rows(self, run: RunPath) -> int | None:
        count = self._server.count_rows(run)
        if run not in self._rows_read:
            self.progress.expect(run, count or 0)
        return count

    def read_state(self, run: RunPath) -> str:
        return self._server.read_state(run)

    def url_of(self, run: RunPath) -> str:
        return self._server.url_of(run)

    def add_tag(self, run: RunPath, tag: str) -> None:
        self._server.add_tag(run, tag)

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        page = self._server.read_page(run, start, stop)
        pages = self._rows_read.setdefault(run, {})
        # A page that may be a sample is read again from the same start, and then counts once.
        self.progress.advance(run, len(page) - pages.get(start, 0))
        pages[start] = len(page)
        self.progress.count(run, sum(pages.values()))
        return page

    def lacking_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        return self._server.lacking_files(run, names)
