"""Works out how each run of a folder stands, for `tbshim status`."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tbshim._base.counts import Health
from tbshim._base.reporter import SilentReporter
from tbshim._commands.survey import RunFolder
from tbshim._folder import leases
from tbshim._folder.journal_index import JournalIndex
from tbshim._folder.leases import LeaseState
from tbshim._upload import run_lease
from tbshim._upload.checkpoint import Checkpoints
from tbshim._upload.client import RunUnreadable, Server
from tbshim._upload.comparison import compare, within_journals
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.ledger import LedgerReader, reading_ledger
from tbshim._upload.registry import Registry, registry_for
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.value_match import find_unsent, match_points

# A journal is written just before its events, so a kill can come between the two. What a writer
# recorded in its last moments may thus be absent from an event file that nobody has damaged.
_LAST_WRITE_SECONDS = 2


@dataclass
class RunStatus:
    """One line of the output. docs/commands.md describes the fields."""

    folder: str
    id: str | None  # None until a writer or a sync has made the run
    url: str | None
    points: int
    missing: int
    refused: int
    lag: float  # the age in seconds of the oldest missing point
    health: Health
    is_on_server: bool
    state: str = ""
    needs_verify: bool = False  # the ledger says that points were sent which the server lacks


def statuses_in(
    run_folder: RunFolder, server: Server | None, on_problem: Callable[[str], None]
) -> Iterator[RunStatus]:
    """Yield the status of each run in a folder. With a server, each is checked against it."""
    folder = run_folder.folder
    while LeaseState.UNDECIDED in leases.states_in(folder).values():
        time.sleep(folder.poll_seconds)
        folder.download()
    registry = registry_for(folder, read_only=True)
    runs = registry.read()
    stored_ids = {run.id for run in runs}
    for record in run_folder.runs_to_sync(registry, runs):
        streams = RunStreams(
            folder,
            record,
            SilentReporter(),
            on_problem,
            current_pass=len(record.sync_flags.added_axes),
            state_folder=registry.folder.path,
        )
        streams.find(run_folder.event_files)
        for stream in streams.journals().values():
            _report_short_event_files(stream, on_problem)
        with reading_ledger(registry.ledger_path(record.id)) as ledger:
            status = _status_by_ledger(streams, registry, ledger)
            if server:
                _correct_by_server(status, streams, registry, ledger, server)
        status.state = _state(streams, registry, status.is_on_server)
        if record.id not in stored_ids:
            status.id = None
        yield status


def _status_by_ledger(streams: RunStreams, registry: Registry, ledger: LedgerReader) -> RunStatus:
    record = streams.record
    known = record.upload.confirmed
    checkpoints = Checkpoints(registry.folder.path, record.id, ledger)
    confirmed = checkpoints.below(known.next_step).sent.copy(streams.current_pass)
    sent = checkpoints.below(math.inf).sent.copy(streams.current_pass)
    points = sent.total_points + find_unsent(streams, sent).points
    held = confirmed.total_points - confirmed.refused_points
    missing = points - held - sent.refused_points
    lag = 0.0
    if missing and (oldest := find_unsent(streams, confirmed, only_oldest=True).oldest):
        lag = max(0, time.time() - oldest)
    return RunStatus(
        folder=str(streams.folder),
        id=record.wandb_id,
        url=record.address.url,
        points=points,
        missing=missing,
        refused=sent.refused_points,
        lag=lag,
        health=Health(known.last_step, known.time, record.upload.last_error),
        is_on_server=record.address.url is not None,
    )


def _correct_by_server(
    status: RunStatus, streams: RunStreams, registry: Registry, ledger: LedgerReader, server: Server
) -> None:
    """Read the whole run back, and compare each of the ledger's rows with it."""
    record = streams.record
    server_rows = server.count_rows(record.path)
    status.is_on_server = server_rows is not None
    if server_rows is None:
        status.url = None
        status.missing = status.points - status.refused
        return
    ends = streams.torn_journal_ends()
    comparison = compare(
        within_journals(ledger.entries(), ends), server.read_rows(record.path, 0), 0
    )
    if comparison.rows_read < server_rows:
        raise RunUnreadable("W&B does not show all of the run's rows yet; try again in a minute")
    held = SentRanges(streams.current_pass)
    for entry in filter(comparison.keeps, within_journals(ledger.entries(), ends)):
        entry.add_to(held)
    for entry in match_points(
        streams, held, comparison.unknown, lambda start: server.read_rows(record.path, start)
    ):
        entry.add_to(held)
    missing = find_unsent(streams, held).points
    status.points = held.total_points + missing
    status.refused = held.refused_points
    media = record.unconfirmed_media(registry.folder.path)
    missing += len(server.lacking_files(record.path, list(media)))
    status.needs_verify = missing > status.missing
    status.missing = missing


def _state(streams: RunStreams, registry: Registry, is_on_server: bool) -> str:
    if streams.is_live() or run_lease.state_of_run(registry, streams.record.id) is LeaseState.LIVE:
        return "live"
    if not is_on_server:
        return "never sent"
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed"
    if exit_code:
        return "failed"
    return "finished"


def _report_short_event_files(stream: JournalStream, on_problem: Callable[[str], None]) -> None:
    """Name each event file that is shorter than its journal says."""
    if stream.is_live():
        return
    for name, described in stream.index.described_bytes.items():
        path = stream.event_path(name)
        size = 0
        if path.exists():
            size = path.stat().st_size
        if size < described and (stream.spec.end or _lacks_earlier_events(stream, name, size)):
            on_problem(
                f"{path} is damaged: {described:,} bytes were written to it,"
                f" and it has only {size:,}"
            )


def _lacks_earlier_events(stream: JournalStream, name: str, size: int) -> bool:
    """Return whether a killed writer's file lacks more than what it was about to write."""
    first_lost = math.inf
    last_line = 0.0
    for line in JournalIndex().reader(stream.path, lambda problem: None).new_lines():
        topic, data = line.record
        last_line = line.time
        if topic == "events" and data["file"] == name and data["end"] > size:
            first_lost = min(first_lost, line.time)
    return last_line - first_lost > _LAST_WRITE_SECONDS
