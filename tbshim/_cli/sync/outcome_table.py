"""The table with which `tbshim sync` ends."""

from collections import Counter

from tbshim._cli import output
from tbshim._cli.sync.run_upload import Outcome

# It is to fit on a screen.
_MAX_RUNS_LISTED = 10
_MAX_PROJECTS_LISTED = 3


def print_outcomes(outcomes: list[Outcome]) -> None:
    """Of many runs, only the first failures are listed, and then the total."""
    if not outcomes:
        return
    is_long = len(outcomes) > _MAX_RUNS_LISTED
    listed = outcomes
    if is_long:
        listed = [outcome for outcome in outcomes if outcome.has_failed][:_MAX_RUNS_LISTED]
    rows: list[tuple[object, ...]] = [("run", "sent", "skipped", "result")]
    runs_in = Counter(outcome.folder.folder.path for outcome in outcomes)
    for outcome in listed:
        name = outcome.folder.name
        if runs_in[outcome.folder.folder.path] > 1 and outcome.run_name not in (None, name):
            name += f" ({outcome.run_name})"
        result = "FAILED" if outcome.has_failed else outcome.where
        rows.append((name, outcome.sent, outcome.skipped, result))
    if is_long:
        sent = sum(outcome.sent for outcome in outcomes)
        skipped = sum(outcome.skipped for outcome in outcomes)
        rows.append((f"all {len(outcomes):,} runs", sent, skipped, _overall_result(outcomes)))
    output.print_table(rows)


def say_if_nothing_was_new(outcomes: list[Outcome]) -> None:
    """For a sync that was not interrupted."""
    if outcomes and not any(o.sent or o.has_offline_parts or o.has_failed for o in outcomes):
        print("There were no new points to send.")


def _overall_result(outcomes: list[Outcome]) -> str:
    if failures := sum(outcome.has_failed for outcome in outcomes):
        return f"{failures:,} FAILED"
    urls = [outcome.where for outcome in outcomes if "/runs/" in outcome.where]
    projects = sorted({url.partition("/runs/")[0] for url in urls})
    return " ".join(projects[:_MAX_PROJECTS_LISTED]) or "offline"
