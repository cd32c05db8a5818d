"""What `tbshim rebuild` prints."""

from collections import Counter
from typing import NamedTuple

from tbshim._commands import output
from tbshim._commands.run_upload import Outcome
from tbshim._upload.branches import Tally
from tbshim._upload.run_record import RunRecord

_ONLY_IN_OLD_RUN = (
    "Only the old run has: system metrics, console logs, saved files and artifacts; media that the"
    " program gave to wandb.log, and what it logged before the writer's first point; and edits"
    " made in W&B."
)
_MAX_SERIES_NAMED = 3


class Counts(NamedTuple):
    """A rebuild's points, by name."""

    kept: dict[str, int]
    left_out: dict[str, int]  # excluded, or without an x-axis
    tally: Tally


class Result(NamedTuple):
    """The new run, and those that it replaces."""

    new: RunRecord
    old: list[RunRecord]
    tally: Tally  # empty if an interrupted rebuild was continued


def print_counts(counts: Counts) -> None:
    """Print the result of a dry run."""
    dropped = counts.tally.dropped
    rows: list[tuple[object, ...]] = [("series", "kept", "dropped", "")]
    for name in sorted({*counts.kept, *dropped, *counts.left_out}):
        remark = ""
        if name in counts.left_out:
            remark = "left out of W&B"
        rows.append((name, counts.kept.get(name, 0), dropped[name], remark))
    rows.append(("in all", sum(counts.kept.values()), dropped.total(), ""))
    output.print_table(rows)
    _print_surprises(counts.tally)


def print_result(result: Result, outcome: Outcome) -> None:
    """Print the addresses of the runs and, unless the upload failed, what the new one has."""
    print(output.printable(f"New run: {result.new.address.url or result.new.id}"))
    for run in result.old:
        print(output.printable(f"Old run: {run.address.url}"))
    if outcome.has_failed:
        return
    print(f"Uploaded {outcome.sent:,} points. Restarts and syncs of this folder go to the new run.")
    if dropped := result.tally.dropped.total():
        print(f"Points that later ones replaced, and that the new run does not have: {dropped:,}.")
    _print_surprises(result.tally)
    if result.old:
        print(f"Nothing was deleted. {_ONLY_IN_OLD_RUN}")


def _print_surprises(tally: Tally) -> None:
    if tally.left_over:
        print(
            f"Kept from an old branch, as in TensorBoard: {_listed(tally.left_over)}. No later"
            " point of the same series has replaced them. To drop them, restart from that"
            " checkpoint with SummaryWriter(..., purge_step=FIRST_STEP), and then rebuild."
        )
    if tally.out_of_order:
        print(
            "Dropped although training did not go back, as in TensorBoard:"
            f" {_listed(tally.out_of_order)}. A later point had a lower step, as when checkpoints"
            " are evaluated out of order. --all-branches keeps every point."
        )


def _listed(points: Counter[str]) -> str:
    named = [f"{count:,} of {name!r}" for name, count in points.most_common(_MAX_SERIES_NAMED)]
    if len(points) > _MAX_SERIES_NAMED:
        named.append(f"and points of {len(points) - _MAX_SERIES_NAMED} more series")
    return ", ".join(named)
