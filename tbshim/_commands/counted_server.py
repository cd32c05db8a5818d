"""A server whose rows are counted as they are read back, for the progress of `--verify`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tbshim._commands.progress import Progress
from tbshim._upload.client import RunPath, Server


class CountedServer:
    """See `Server`. Only the reading of a whole run counts as progress."""

    def __init__(self, server: Server) -> None:
        self.progress = Progress("verifying", "rows")
        self._server = server

    def count_rows(self, run: RunPath) -> int | None:
        return self._server.count_rows(run)

    def read_rows(self, run: RunPath, start: int) -> Iterator[Mapping[str, Any]]:
        if start > 0:
            yield from self._server.read_rows(run, start)
            return
        self.progress.expect(run, self._server.count_rows(run) or 0)
        for row in self._server.read_rows(run, start):
            self.progress.advance(run, 1, count=1)
            yield row

    def lacking_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        return self._server.lacking_files(run, names)
