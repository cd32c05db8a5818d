"""The commands report what W&B does not get, or gets only through wandb's own files."""

import pytest
from in_memory import MemoryRun
from jobs import Job, SyncCommand, losses, rebuild, statuses, sync

from tbshim._rows.source_ranges import SentRanges
from tbshim._runs.protocols import UploadStopped
from tbshim._runs.run_lease import save_offline_part


def left_out(logs, wandb):
    *_, status = statuses(logs, wandb)
    assert status.missing == 0
    reasons = status.not_for_wandb.items()
    return [f"{why}: {', '.join(map(repr, series))}" if series else why for why, series in reasons]


def test_each_series_is_named_with_its_reason(logs, wandb):
    job = Job(logs, wandb, exclude=["noise"]).train(range(3))
    job.scalar("noise", 1.0, 1), job.scalar("loss vs samples", 1.0, 8)
    job.text("essay", "x" * 2_000_000, 2)
    job.close()
    assert sorted(left_out(logs, wandb)) == [
        "as excluded: 'noise'",
        "at least in part, as past W&B's limits: 'essay'",
        "for lack of an x-axis (see tbshim sync --axes): 'loss vs samples'",
    ]
    sync(logs, wandb, axes={"* vs samples": "samples"})
    assert len(left_out(logs, wandb)) == 2


def test_the_hole_that_an_earlier_exclude_has_left(logs, wandb):
    job = Job(logs).train(range(3))
    job.scalar("noise", 1.0, 2)
    job.train([3]).close()
    sync(logs, wandb, exclude=["n*"])
    Job(logs).train([4]).close()
    sync(logs, wandb, exclude=["other"])
    assert wandb.run.points() == losses(range(5))
    assert left_out(logs, wandb) == ["at least in part, by an earlier sync's --exclude: 'noise'"]


def test_what_a_rebuild_has_dropped(logs, wandb):
    Job(logs, wandb).train([0, 1, 2, 1]).close()
    assert left_out(logs, wandb) == []
    rebuild(logs, wandb)
    (message,) = left_out(logs, wandb)
    assert message.endswith("later ones replaced: 'loss'")


class MemoryWandbSync:
    """`wandb sync`, for the parts of the W&B in memory. It fails after `rows` rows."""

    can_resume = True

    def __init__(self, wandb, rows=None):
        self._wandb, self._rows = wandb, rows

    def has_sent(self, part, run):
        return False

    def send(self, part, run):
        (_, offline), *_ = self._wandb.offline_parts
        offline.rows = offline.rows[: self._rows]
        self._wandb.sync_offline_parts()
        if self._rows is not None:
            raise UploadStopped("wandb sync has failed")
        return True


@pytest.fixture
def part(logs, wandb):
    path = logs.parent / "wandb" / "offline-run-1"
    path.mkdir(parents=True)
    wandb.mode = "offline"
    job = Job(logs, wandb, mode="offline")
    save_offline_part(job.uploader._lease, path, [job.own.name], SentRanges())
    job.train(range(5)).close()
    wandb.mode = "online"
    return path


def sync_with(sender, logs, wandb, **settings):
    command = SyncCommand(logs, wandb, **settings)
    command._plan.part_sender = sender
    return command()


@pytest.mark.parametrize("reason", ["is not there", "arrive twice", "--exclude", "0.31"])
def test_a_part_that_cannot_be_sent_is_named_once(reason, part, logs, wandb):
    sender, flags = MemoryWandbSync(wandb), {}
    if reason == "is not there":
        part.rmdir()
    elif reason == "arrive twice":
        assert sync_with(MemoryWandbSync(wandb, rows=2), logs, wandb).has_failed
    elif reason == "--exclude":
        flags = {"exclude": ["private"]}
    else:
        sender.can_resume = False
        run_id = wandb.offline_parts[0][0]
        wandb.store(wandb.runs.setdefault(run_id, MemoryRun(None)), 0, [{"_step": 0}])
        wandb.clock.advance(60)
    command = sync_with(sender, logs, wandb, **flags)
    (message,) = command.reporter.lines
    assert (command.has_failed, str(part) in message, reason in message) == (True, True, True)
    assert not sync_with(sender, logs, wandb).has_failed
    assert wandb.run.points(wandb.run.received) == losses(range(5))
    (status,) = statuses(logs, wandb)
    assert (status.unsent_parts, len(status.part_problems)) == ([], 1)
