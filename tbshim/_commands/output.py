"""What the commands print."""

import itertools
import json
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tbshim._commands.job import Job
    from tbshim._commands.status import Standing

_MAX_RUNS_LISTED = 10


def complain(problem: str) -> None:
    print(f"tbshim: {problem}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Numbers are aligned right."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_number = [any(type(cell) is int for cell in column) for column in zip(*rows, strict=True)]
    for row in cells:
        columns = zip(row, widths, is_number, strict=True)
        print("  ".join(itertools.starmap(_padded, columns)).rstrip())


def print_outcomes(jobs: Sequence["Job"]) -> None:
    """Of many runs, only the first failures are listed, and then the total."""
    rows = [(job.folder.name, *job.outcome()) for job in jobs]
    if len(rows) > _MAX_RUNS_LISTED:
        failed = [row for row, job in zip(rows, jobs, strict=True) if job.failed]
        projects = sorted({row[3].partition("/runs/")[0] for row in rows if "/runs/" in row[3]})
        result = f"{len(failed):,} FAILED" if failed else " ".join(projects[:3]) or "offline"
        total = f"all {len(rows):,} runs", sum(r[1] for r in rows), sum(r[2] for r in rows), result
        rows = [*failed[:_MAX_RUNS_LISTED], total]
    if rows:
        print_table([("run", "sent", "skipped", "result"), *rows])


def print_standings(runs: Sequence["Standing"], root: str, as_json: bool) -> None:
    if as_json:
        names = ("folder", "id", "url", "state", "points", "missing")
        print(json.dumps({"runs": [{name: getattr(run, name) for name in names} for run in runs]}))
    elif runs:
        rows = [(r.folder, r.state, r.points, r.missing, r.url or r.id or "") for r in runs]
        print_table([("folder", "state", "points", "missing", "run"), *rows])
        if lacking := [run for run in runs if run.missing]:
            command = ["tbshim", "sync", *["--verify"] * any(r.needs_audit for r in lacking), root]
            is_live = all(run.state == "live" for run in lacking)
            when = "If any are missing once the job has ended" if is_live else "To send them"
            print(f"{when}, run: {_cell(shlex.join(command))}")


def _cell(cell: object) -> str:
    text = f"{cell:,}" if type(cell) is int else str(cell)
    return text if text.isprintable() else ascii(text)  # no control characters for the terminal


def _padded(text: str, width: int, is_number: bool) -> str:
    return text.rjust(width) if is_number else text.ljust(width)
