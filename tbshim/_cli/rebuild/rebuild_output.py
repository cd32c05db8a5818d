"""What `tbshim rebuild` prints."""

from collections import Counter
from typing import NamedTuple

from tbshim._cli import output
from tbshim._cli.sync.run_upload import Outcome
from tbshim._upload.state.run_record import RunRecord

_ONLY_IN_OLD_RUN = (
    "Only the old run has: system metrics, wandb's console logs, saved files and artifacts; media"
    " that the script gave to wandb.log, and what it logged before the writer's first point; and"
    " edits made in W&B."
)


class Counts(NamedTuple):
    """A rebuild's points, by name."""

    kept: dict[str, int]
    left_out: dict[str, int]  # excluded, or without an x-axis
    dropped: Counter[str]


class Result(NamedTuple):
    """The new run, and those that it replaces."""

    new: RunRecord
    old: list[RunRecord]
    dropped: Counter[str]  # empty if an interrupted rebuild was continued


def print_counts(counts: Counts) -> None:
    """Print the result of a dry run."""
    dropped = counts.dropped
    rows: list[tuple[object, ...]] = [("series", "kept", "dropped", "")]
    for name in sorted({*counts.kept, *dropped, *counts.left_out}):
        remark = "left out of W&B" if name in counts.left_out else ""
        rows.append((name, counts.kept.get(name, 0), dropped[name], remark))
    rows.append(("in all", sum(counts.kept.values()), dropped.total(), ""))
    output.print_table(rows)


def print_result(result: Result, outcome: Outcome) -> None:
    """Print the addresses of the runs and, unless the upload failed, what the new one has."""
    print(output.printable(f"New run: {result.new.address.url or result.new.id}"))
    for run in result.old:
        print(output.printable(f"Old run: {run.address.url}"))
    if outcome.has_failed:
        return
    print(f"Uploaded {outcome.sent:,} points. Restarts and syncs of this folder go to the new run.")
    if dropped := result.dropped.total():
        print(
            f"Points that training went back on, and that the new run does not have: {dropped:,}."
        )
    if result.old:
        print(f"Nothing was deleted. {_ONLY_IN_OLD_RUN}")
