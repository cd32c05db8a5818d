"""`every=N` thins what W&B gets, and gives the same however the points get there."""

import json
import math
import random
import time

import pytest
from in_memory import MemoryWandb
from jobs import Job, command, losses, rebuild, statuses, sync, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from tbshim._base.records import CallKind, Calls
from tbshim._folder import batches
from tbshim._folder.journal_file import JournalIndex
from tbshim._runs.run_record import SyncOverrides
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import with_defaults
from tbshim._settings.variables import MEGATRON_AXES


def log_at_once(job, tag, steps, walltimes=None):
    steps = list(steps)
    values, walltimes = [step / 4 for step in steps], walltimes or [time.time()] * len(steps)
    calls = Calls(CallKind.SCALAR, "", [tag] * len(steps), values, steps, walltimes)
    job._recorder.record(calls, to_wandb=True, media_bytes=0)
    return job


def comparable(run):
    return sorted((name, step, repr(value)) for name, step, value in run.points())


def test_a_series_keeps_its_first_point_in_each_window_and_its_last(logs, wandb):
    job = Job(logs, wandb, every=100).train(range(1, 251)).close()
    assert wandb.run.points() == losses([1, 100, 200, 250])
    assert job.counts.stats("closed", 0, 0, False) == {
        "state": "closed",
        "delivered": 4,
        "pending": 0,
        "dropped": 0,
    }
    for (status,) in (statuses(logs), statuses(logs, wandb)):
        assert (status.points, status.missing, status.thinned) == (4, 0, 246)
    assert not job.reporter.lines


def test_rare_series_epochs_and_other_axes(logs, wandb):
    job = Job(logs, wandb, every=100, axes=MEGATRON_AXES)
    for step in range(1, 451):
        job.train([step]).scalar("loss vs samples", 1.0, 512 * step)
        if step % 150 == 0:
            job.scalar("accuracy", 0.5, step), job.scalar("by epoch", 0.5, step // 150)
    job.close()
    steps = {
        name: [r["global_step"] for r in wandb.run.rows if name in r]
        for name in ("loss", "loss vs samples", "accuracy", "by epoch")
    }
    assert steps["loss"] == steps["loss vs samples"] == [1, 100, 200, 300, 400, 450]
    assert (steps["accuracy"], steps["by epoch"]) == ([150, 300, 450], [1, 2, 3])
    assert sum(row["global_step"] == 450 for row in wandb.run.rows) == 1


def test_the_point_at_which_a_series_stops_being_finite_is_kept(logs, wandb):
    job = Job(logs, wandb, every=100, is_without_alerts=True)
    for step in range(60):
        job.scalar("loss", math.nan if step >= 42 else 1.0, step)
    job.close()
    assert [step for _, step, _ in wandb.run.points()] == [0, 42, 59]


def test_each_writer_keeps_its_last_point_though_it_was_killed(logs, wandb):
    Job(logs, wandb, every=100).train(range(130)).deliver().kill()
    assert [(s.missing, s.thinned) for s in statuses(logs)] == [(1, 127)]
    Job(logs, wandb, every=100).train(range(130, 160)).close()
    assert wandb.run.points() == losses([0, 100, 129, 130, 159])


@pytest.mark.parametrize("seed", range(4))
def test_a_sync_gives_what_a_live_job_has_whatever_happened_to_that(seed, tmp_path, wandb):
    chance = random.Random(seed)
    live, later = Job(tmp_path / "a", wandb, every=10), Job(tmp_path / "b", every=10)
    logged = 0
    for step in range(150):
        for tag, share in (("a", 1), ("b", 0.5), ("rare", 0.05), ("early", step < 33)):
            if chance.random() < share:
                value = chance.choice([step, step, step, math.inf])
                live.scalar(tag, value, step), later.scalar(tag, value, step)
                logged += 1
        if chance.random() < 0.1:
            chance.choice([live.sync_once, live.drain, live.deliver])()
        if chance.random() < 0.02:
            live.uploader._disconnect()  # as after a fault
    live.kill() if seed % 2 else live.close()
    later.close()
    if seed % 4 == 1:
        for path in (tmp_path / "a").glob("*.checkpoint"):
            path.unlink()
    sync(tmp_path / "a", wandb), sync(tmp_path / "a", wandb, verifies=True)
    other = MemoryWandb()
    sync(tmp_path / "b", other)
    assert comparable(wandb.run) == comparable(other.run)
    (status,) = statuses(tmp_path / "a", wandb)
    assert (status.missing, status.points + status.thinned) == (0, logged)


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(batches, "_POINTS_BETWEEN_SNAPSHOTS", 10_000)


def test_a_restart_continues_from_a_snapshot(logs, wandb, frequent_snapshots):
    job = Job(logs, wandb, every=1000)
    job.scalar("warm-up", 1.0, 0), job.scalar("warm-up", 2.0, 1)
    for start in range(0, 13_500, 2700):
        log_at_once(job, "loss", range(start, start + 2700)).deliver()
    job.kill()
    (journal,) = logs.glob("*.journal")
    index = JournalIndex.load(journal.with_suffix(".index"), journal)
    assert index.thinning.end == index.end > 10_000
    (events,) = logs.glob("*tfevents*")
    with events.open("r+b") as file:  # what is before the snapshot is not read again
        file.seek(1000), file.write(b"damaged")
    sync(logs, wandb)
    expected = [
        *losses([*range(0, 13_001, 1000), 13_499]),
        ("warm-up", 0, 1.0),
        ("warm-up", 1, 2.0),
    ]
    assert sorted(wandb.run.points()) == expected


def test_sync_thins_other_writers_files_and_rebuild_brings_the_rest_back(logs, wandb, capsys):
    write_plain_file(logs, range(250))
    sync(logs, wandb, every=100), sync(logs, wandb), sync(logs, wandb, every=7)
    assert wandb.run.points() == losses([0, 100, 200, 249])
    code, printed = command(capsys, "status", logs, "--json")
    (run,) = json.loads(printed)["runs"]
    assert (code, run["missing"], run["thinned"]) == (0, 0, 246)
    assert "246 more points are left out" in command(capsys, "status", logs)[1]
    ((reason, series),) = statuses(logs, wandb)[0].not_for_wandb.items()
    assert series == ["loss"] and "thinned" in reason
    assert rebuild(logs, wandb, overrides=SyncOverrides(rebuilt_every=1)).points() == losses(
        range(250)
    )


def test_what_was_sent_whole_is_not_thinned_afterwards(logs, wandb):
    Job(logs, wandb).train(range(20)).deliver().train(range(20, 30)).kill()
    sync(logs, wandb, every=100)
    assert wandb.run.points() == losses(range(30))


@pytest.mark.parametrize("stop_after", [None, 2])
def test_a_rebuild_thins_the_branch_that_it_keeps(stop_after, logs, wandb):
    Job(logs, wandb, every=10).train(range(35)).close()
    Job(logs, wandb, every=10).train(range(25, 44)).close()
    if stop_after:
        rebuild(logs, wandb, stop_after=stop_after)
    run = rebuild(logs, wandb)
    sync(logs, wandb)
    assert run.points() == losses([0, 10, 20, 24, 25, 30, 40, 43])
    assert [status.missing for status in statuses(logs)] == [0]
    assert rebuild(logs, wandb, overrides=SyncOverrides(rebuilt_every=1)).points() == losses(
        range(44)
    )


@pytest.mark.parametrize(
    ("per_minute", "minutes", "every", "advice"),
    [(3000, 7, 1, "every=5 "), (900, 7, 1, None), (3000, 4, 1, None), (3000, 7, 5, None)],
)
def test_a_job_that_stays_too_fast_gets_one_warning(
    per_minute, minutes, every, advice, logs, wandb
):
    job = Job(logs, wandb, every=every)
    steps = range(per_minute * minutes)
    log_at_once(job, "loss", steps, [6000 + 60 * step / per_minute for step in steps]).close()
    assert [advice in line for line in job.reporter.lines] == ([True] if advice else [])


@pytest.mark.parametrize("text", ["1000", " 1,000 ", "1_000", "1e3", "'1000'"])
def test_every_as_people_type_it(text, monkeypatch):
    monkeypatch.setenv("TBSHIM_EVERY", text)
    assert with_defaults(WandBConfig()).every == 1000


@pytest.mark.parametrize("value", [0, -5, 2.5, "often", True, "1,5"])
def test_a_wrong_every_is_refused(value):
    with pytest.raises(ValueError, match="every is"):
        WandBConfig(every=value)


def test_a_writer_without_a_step_axis_and_one_that_goes_back(tmp_path, wandb):
    Job(tmp_path / "a", wandb, every=10, axes={"loss": "frames"}).train(range(35)).close()
    Job(tmp_path / "b", wandb, every=10).train([*range(25), *range(15)]).close()
    steps = [[step for _, step, _ in run.points()] for run in wandb.runs.values()]
    assert steps == [[0, 10, 20, 30, 34], [0, 10, 20, 0, 10, 14]]


def test_the_last_of_some_media_arrives_though_no_snapshot_holds_it(
    logs, wandb, frequent_snapshots
):
    job = Job(logs, wandb, every=1000)
    for step in range(2):
        image = Summary.Image(encoded_image_string=b"picture %d" % step)
        event = Event(summary=Summary(value=[Summary.Value(tag="image", image=image)]))
        job._record(CallKind.EVENT, "image", event, step)
    log_at_once(job, "loss", range(10_000)), log_at_once(job, "loss", range(10_000, 10_300))
    job.deliver().kill()
    (journal,) = logs.glob("*.journal")
    job_index = JournalIndex.load(journal.with_suffix(".index"), journal)
    assert job_index.thinning.latest["image"].value is None
    sync(logs, wandb)
    images = [value.parts[0] for name, _, value in wandb.run.points() if name == "image"]
    assert images == [b"picture 0", b"picture 1"]


def test_a_wall_time_that_is_no_number_stops_nothing(logs, wandb):
    log_at_once(Job(logs, wandb), "loss", range(3), [1.0, math.nan, math.inf]).close()
    assert wandb.run.points() == losses(range(3))
