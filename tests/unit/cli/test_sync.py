"""`tbshim sync` and `tbshim status`, on folders as writers and crashes leave them."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
from jobs import Job, SyncCommand, command, losses, scalar_event, status, sync, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.util.tensor_util import make_tensor_proto

from tbshim import MEGATRON_AXES
from tbshim.__main__ import main
from tbshim._cli.sync import print_outcomes
from tbshim._runs.protocols import UploadStopped


def test_several_files_purges_empty_files_and_a_half_written_record(logs, wandb):
    write_plain_file(logs, range(10))
    purge = Event(step=5, session_log=SessionLog(status=SessionLog.START))
    last = write_plain_file(logs, [purge, *range(5, 12)], "z")
    (logs / "events.out.tfevents.0.empty").touch()
    whole = last.read_bytes()
    last.write_bytes(whole[:-7])
    sync(logs, wandb)
    assert wandb.run.points() == losses(range(10)) + losses(range(5, 11))
    last.write_bytes(whole)
    sync(logs, wandb)
    assert wandb.run.points() == losses(range(10)) + losses(range(5, 12))


@pytest.mark.parametrize("damage", ["data", "length", "plausible length"])
def test_a_corrupt_record_is_named_and_the_rest_arrives(damage, logs, wandb):
    fourth = write_plain_file(logs, [1, 2, 3]).stat().st_size
    content = bytearray((file := write_plain_file(logs, [4, 5])).read_bytes())
    if damage == "plausible length":  # with the right checksum
        length = struct.pack("<Q", 2**60)
        content[fourth : fourth + 12] = length + struct.pack("<I", masked_crc32c(length))
    else:
        content[fourth + (7 if damage == "length" else 20)] ^= 0x7F
    file.write_bytes(content)
    done = sync(logs, wandb, fails=True)
    assert wandb.run.points() == losses([1, 2, 3, 5] if damage == "data" else [1, 2, 3])
    assert len(done.reporter.warned(f"{file}: corrupt record")) == 1


@pytest.mark.parametrize(
    ("first", "values"),
    [(True, np.int64([1, 2])), (False, np.float32([1, 2])), (True, np.int32([])), (False, 1j)],
)
def test_a_scalar_that_is_not_one_number_is_named_and_skipped(first, values, logs, wandb):
    odd = Event(summary=scalar_pb("odd", 0), step=1)
    odd.summary.value[0].tensor.CopyFrom(make_tensor_proto(values))
    write_plain_file(logs, [odd, 0, 1, 2] if first else [0, 1, odd, 2])
    (warning,) = sync(logs, wandb, fails=True).reporter.warned()
    assert warning.startswith(
        f"{logs}: the value of 'odd' at step 1 cannot be read, and is skipped"
    )
    assert wandb.run.points() == losses(range(3))


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("batches", [1, 2, 5, 8])
def test_an_interruption_at_any_batch_loses_nothing(batches, follows, logs, wandb):
    expected = []
    for index, tag in enumerate("abc"):  # three files whose events alternate
        events = [scalar_event(tag, step, step, 1000 + step + index / 4) for step in range(10)]
        write_plain_file(logs, events, tag)
        expected += [(tag, step, step) for step in range(10)]
    command, seen = SyncCommand(logs, wandb, follows=follows), []

    def count(file_bytes):
        seen.append(file_bytes)
        if len(seen) == 3 * batches:
            command.stop()

    assert command(count).was_interrupted()
    assert not list(logs.glob("*.lease"))
    sync(logs, wandb)
    assert sorted(wandb.run.points()) == expected
    assert len(wandb.run.rows) == 10


def blank_the_end(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * (1 - share))].ljust(len(content) + 40_000, b"\0"))


@pytest.mark.parametrize("damaged", ["*tfevents*", "tbshim.state", "tbshim.json", "*.journal"])
def test_a_torn_tail_repeats_no_point(damaged, logs, wandb):
    job = Job(logs, wandb, axes=dict(MEGATRON_AXES))
    for step in range(100):
        job.train([step]).scalar("rate vs samples", 0.5, 8 * step)
    job.close()
    blank_the_end(next(logs.glob(damaged)), 0.3)
    assert Job(logs, wandb).train([100]).close().reporter.warned() == []
    sync(logs, wandb), sync(logs, wandb)
    rates = [("rate vs samples", 8 * step, 0.5) for step in range(100)]
    assert sorted(wandb.run.points()) == losses(range(101)) + rates


@pytest.mark.parametrize("left", [0.5, 0.9])
def test_events_past_the_end_of_a_torn_journal_arrive(left, logs, wandb):
    Job(logs).train(range(20)).close()
    (journal,) = logs.glob("*.journal")
    os.truncate(journal, int(left * journal.stat().st_size))
    sync(logs, wandb), sync(logs, wandb)
    assert wandb.run.points() == losses(range(20))


@pytest.mark.parametrize("arrived", [30, 70, 100])
def test_a_lost_node_has_torn_the_journal_and_not_the_event_file(arrived, logs, wandb):
    job = Job(logs, wandb).train(range(100)).drain()
    job.client.upload(arrived)
    blank_the_end(next(job.kill().folder.path.glob("*.journal")), 0.5)
    sync(logs, wandb), sync(logs, wandb, verifies=True)
    assert wandb.run.points(wandb.run.received) == losses(range(100))


@pytest.mark.parametrize("has_journal", [False, True])
def test_a_read_only_folder(has_journal, logs, wandb):
    Job(logs).train(range(5)).close() if has_journal else write_plain_file(logs, range(5))
    logs.chmod(0o555)
    before = {path: path.read_bytes() for path in logs.iterdir()}
    sync(logs, wandb), sync(logs, wandb)
    assert (wandb.run.points(), status(logs)) == (losses(range(5)), [("finished", 5, 0)])
    assert {path: path.read_bytes() for path in logs.iterdir()} == before


def test_another_project_gets_a_whole_copy_and_the_folder_keeps_its_run(logs, wandb):
    Job(logs, wandb, project="first").train(range(3)).close()
    sync(logs, wandb, project="second")
    Job(logs, wandb).train(range(3, 5)).close()
    sync(logs, wandb, project="second")
    held = sorted((run.project, run.points()) for run in wandb.runs.values())
    assert held == [("first", losses(range(5))), ("second", losses(range(5)))]


@pytest.mark.parametrize("first", ["logged", "synced"])
def test_added_axes_send_the_skipped_series_once(first, logs, wandb):
    def train(steps):
        job = Job(logs, wandb if first == "logged" else None)
        for step in steps:
            job.train([step]).scalar("loss vs samples", step / 4, 8 * step)
        job.close()

    train(range(10)), sync(logs, wandb)
    assert wandb.run.points() == losses(range(10))
    sync(logs, wandb, axes=MEGATRON_AXES)
    del wandb.run.rows[15:]
    train(range(10, 15))
    sync(logs, wandb, axes=MEGATRON_AXES), sync(logs, wandb)
    added = [("loss vs samples", 8 * step, step / 4) for step in range(15)]
    assert sorted(wandb.run.points()) == losses(range(15)) + added


def test_a_copy_of_a_folder_adds_rows_that_the_original_has_not_sent(logs, tmp_path, wandb):
    Job(logs, wandb).train([0]).close()
    job = Job(logs)
    job.wandb_log({"late": 1.0}, commit=True)  # a complete row, so that none is open after it
    job.flush().train([1])
    job.close()
    sync(shutil.copytree(logs, tmp_path / "copy"), wandb)
    assert sorted(name for name, _, _ in wandb.run.points()) == ["late", "loss", "loss"]


def test_a_sync_leaves_alone_a_name_that_was_changed_in_wandb(logs, wandb):
    Job(logs, name="ours").train([1]).close(), sync(logs, wandb)
    wandb.run.labels["name"] = "edited"
    Job(logs, name="ours").train([2]).close(), sync(logs, wandb, group="g")
    assert wandb.run.labels == {"name": "edited", "group": "g"}


def test_a_run_that_fails_does_not_stop_the_others(logs, wandb):
    write_plain_file(logs / "a", range(3)), write_plain_file(logs / "b", range(3))
    wandb.faults = [("connect", UploadStopped("refused"))]
    done = sync(logs, wandb, fails=True)
    assert sorted(outcome.sent for outcome in done.outcomes) == [0, 3]
    assert not list(logs.rglob("*.lease"))


def dry_run(capsys, logs, *flags):
    with pytest.raises(SystemExit) as ending:
        main(["sync", "--dry-run", str(logs), *flags])
    assert ending.value.code == 0
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_dry_run_lists_tags_and_writes_nothing(logs, capsys):
    events = [scalar_event(tag, 1, step) for step in range(3) for tag in ("loss", "x vs y")]
    write_plain_file(logs / "a", [*events, scalar_event("\x1b[2J", 1, 0)])
    before = set(logs.parent.rglob("*"))
    listed = dry_run(capsys, logs)
    assert listed[0] == ["a", "points"]
    assert listed[1][-2:] == ["\\x1b[2J'", "1"]
    assert listed[2:] == [["loss", "3"], ["x", "vs", "y", "3", "skipped"]]
    assert set(logs.parent.rglob("*")) == before


def test_linked_folders_are_followed_once(logs, tmp_path, capsys):
    write_plain_file(tmp_path / "elsewhere", range(3))
    logs.mkdir()
    for name, target in (("a", "elsewhere"), ("b", "elsewhere"), ("loop", "logs")):
        (logs / name).symlink_to(tmp_path / target)
    assert dry_run(capsys, logs) == [["a", "points"], ["loss", "3"]]


@pytest.mark.parametrize(
    ("flags", "taken"),
    [
        (["--include", "gpt/", "--exclude-runs", "*debug"], ["gpt/seed1", "gpt/seed2"]),
        (["--include", "*/seed1, alone"], ["alone", "gpt/seed1", "t5/seed1"]),
        (["--since", "2021-01-01", "--exclude-runs=gpt"], ["alone"]),
        (["--since", "7D", "--exclude-runs=gpt"], ["alone"]),
    ],
)
def test_choosing_runs(flags, taken, logs, capsys):
    for folder in ("gpt/seed1/tensorboard", "gpt/seed2", "gpt/debug", "t5/seed1", "alone"):
        os.utime(write_plain_file(logs / folder, [1]), (1.5e9, 1.5e9) if "t5" in folder else None)
    assert [row[0] for row in dry_run(capsys, logs, *flags)[::2]] == taken


def test_two_experiments_in_one_folder_are_listed_by_name(logs, wandb, capsys):
    for name in ("first", "second"):
        Job(logs, name=name).train(range(3)).close()
    print_outcomes(sync(logs, wandb).outcomes)
    listed = [line.split()[1:3] for line in capsys.readouterr().out.splitlines()[1:]]
    assert sorted(listed) == [["(first)", "3"], ["(second)", "3"]]


def test_a_sync_that_has_nothing_to_send_says_so(logs, wandb, capsys):
    Job(logs).train(range(3)).close()
    for is_repeated in (False, True):
        print_outcomes(sync(logs, wandb).outcomes)
        assert ("no new points" in capsys.readouterr().out) == is_repeated


@pytest.mark.parametrize("value", [5, "x", None, [5], {"a": []}, [[]]])
def test_a_damaged_registry_is_named_and_hides_no_other_folder(value, logs, wandb, capsys):
    Job(logs / "damaged", wandb).train([1]).close(), Job(logs / "sound", wandb).train([1]).close()
    whole = json.loads((path := logs / "damaged" / "tbshim.json").read_text())
    damaged = [whole | {name: value} for name in whole]
    damaged += [whole | {"runs": [whole["runs"][0] | {name: value}]} for name in whole["runs"][0]]
    for content in [*map(json.dumps, [*damaged, value]), "[" * 10**5]:
        path.write_text(content)
        _, text = command(capsys, "status", logs)
        assert "/sound " in text
    assert f"cannot read {path}" in text


def test_names_from_paths(logs, wandb):
    deep = logs / ("d" * 100)
    for folder in (deep / ("a" * 100), deep.with_name("e" * 100) / ("a" * 100)):
        write_plain_file(folder / "seed", [1])
    write_plain_file(logs / "doom/.summary/0", [1]), write_plain_file(logs / "doom/.summary/1", [1])
    sync(logs, wandb)
    labels = sorted((run.labels for run in wandb.runs.values()), key=lambda run: len(run["name"]))
    assert [run["name"] for run in labels[:2]] == ["doom", "doom-1"]
    for kind in ("name", "group"):
        first, second = (run[kind] for run in labels[2:])
        assert (len(first), len(second), first != second) == (128, 128, True)
    assert labels[2]["name"].endswith("a/seed")


def test_a_mistyped_variable_is_named_with_the_nearest(logs, capsys, caplog, monkeypatch):
    write_plain_file(logs, [1])
    nearest = {"TBSHIM_EXLUDE": "TBSHIM_EXCLUDE", "tbshim_rank": "TBSHIM_RANK"}
    nearest["TBSHIM_PROJECT"] = "WANDB_PROJECT"
    for name in (*nearest, "TBSHIM_AXES"):
        monkeypatch.setenv(name, "megatron")
    command(capsys, "status", logs), command(capsys, "status", logs)
    assert caplog.messages == [
        f"tbshim: {wrong} is not a variable of tbshim's; did you mean {right}?"
        for wrong, right in nearest.items()
    ]
