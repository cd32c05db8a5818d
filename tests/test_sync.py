"""`tbshim sync`: event files create or repair a run."""

import json
import os
import pty
import signal
import struct
import subprocess
import sys

import pytest
from readback import REPOSITORY, losses, offline_run, points, scalars, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig

PUBLIC_EVENTS = REPOSITORY.parent / "shared" / "events"


def write(folder, steps, writer=TorchWriter, **options):
    with writer(folder, **options) as opened:
        for step in steps:
            opened.add_scalar("loss", step / 4, step)
    return next(folder.glob(f"*tfevents*{options.get('filename_suffix', '')}"))


def by_name(server):
    return {run.fields["displayName"]: run for run in server.runs.values()}


def table(done):
    return [line.split() for line in done.stdout.splitlines()]


@pytest.mark.skipif(not PUBLIC_EVENTS.is_dir(), reason="the public event files are not here")
def test_five_public_runs_arrive_whole_and_once(sync, server):
    sync(PUBLIC_EVENTS).ends()
    runs = by_name(server)
    assert len(runs) == 5
    for name, run in runs.items():
        reader = EventAccumulator(str(PUBLIC_EVENTS / name), {"scalars": 0, "tensors": 0}).Reload()
        tags = [tag for tag in reader.Tags()["scalars"] if " vs " not in tag]
        expected = {(tag, e.step, e.value) for tag in tags for e in reader.Scalars(tag)}
        for tag in reader.Tags()["tensors"]:
            if reader.SummaryMetadata(tag).plugin_data.plugin_name == "scalars":
                events = reader.Tensors(tag)
                expected |= {(tag, e.step, make_ndarray(e.tensor_proto).item()) for e in events}
        assert expected
        assert {point for point in points(run.rows) if not isinstance(point[2], dict)} == expected
    media = [value for _, _, value in points(runs["keras-tf2"].rows) if isinstance(value, dict)]
    assert [value["_type"] for value in media] == ["histogram"] * 80
    assert len(runs["megatron-llama3-1b"].config) == 704

    before = {name: run.rows for name, run in runs.items()}
    assert [row[1] for row in table(sync(PUBLIC_EVENTS).ends())[1:]] == ["0"] * 5
    assert {name: run.rows for name, run in by_name(server).items()} == before


def test_each_run_folder_is_one_run_with_its_sub_folders_and_wall_times(logs, sync, server):
    with TorchWriter(logs / "expérience 1") as writer:
        for step in range(3):
            writer.add_scalar("old", step, step, walltime=1000.0 + step)
            writer.add_scalar("new", step, step, 1000.0 + step, new_style=True)
            writer.add_scalar("x vs samples", step, 8 * step, 1000.0 + step)
            writer.add_scalars("a/b", {"c": 1, "d/e": 2}, step, 1000.0 + step)
        writer.add_hparams({"batch": 8}, {"acc": 0.5})
    write(logs / "expérience 1" / "eval", range(2))
    done = sync(logs, "--project", "p", "--entity", "us").ends()

    runs = by_name(server)
    assert runs.keys() == {"expérience 1", "expérience 1/eval"}
    run = runs["expérience 1"]
    held = [
        [row[name] for name in ("_timestamp", "old", "new", "a/b/c", "a/b/d/e")] for row in run.rows
    ]
    assert held == [[1000 + step, step, step, 1, 2] for step in range(3)]
    assert (run.config, run.summary["acc"], run.exit_code) == ({"batch": 8}, 0.5, 0)
    assert (run.project, run.fields["entity"]) == ("p", "us")
    assert table(done)[1][2:4] == ["12", "3"]


def test_several_files_purges_empty_files_and_a_half_written_record(logs, sync, server):
    write(logs, range(10))
    last = write(logs, range(5, 12), purge_step=5, filename_suffix=".z")
    (logs / "events.out.tfevents.0.empty").touch()
    whole = last.read_bytes()
    last.write_bytes(whole[:-7])
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(10)) + losses(range(5, 11))
    last.write_bytes(whole)
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(10)) + losses(range(5, 12))


@pytest.mark.parametrize("damage", ["data", "length", "plausible length"])
def test_a_corrupt_record_is_named_and_the_rest_arrives(damage, logs, sync, server):
    file = write(logs, range(1, 6))
    content = bytearray(file.read_bytes())
    record = len(Event(wall_time=1, step=1).SerializeToString()) + 15 + 16
    fourth = len(content) - 2 * record
    if damage == "plausible length":  # with the right checksum
        length = struct.pack("<Q", 2**60)
        content[fourth : fourth + 12] = length + struct.pack("<I", masked_crc32c(length))
    else:
        content[fourth + (7 if damage == "length" else 20)] ^= 0x7F
    file.write_bytes(content)
    done = sync(logs).ends(1)
    assert points(server.run.rows) == losses([1, 2, 3, 5] if damage == "data" else [1, 2, 3])
    assert len(done.said(f"{file}: corrupt record")) == 1


def test_linked_folders_are_followed_once(logs, tmp_path, sync):
    write(tmp_path / "elsewhere", range(3))
    logs.mkdir()
    for name, target in (("a", "elsewhere"), ("b", "elsewhere"), ("loop", "logs")):
        (logs / name).symlink_to(tmp_path / target)
    assert table(sync(logs, "--dry-run").ends()) == [["a", "points"], ["loss", "3"]]


def test_a_folder_without_event_files_is_named(logs, sync):
    assert f"{logs} is not a folder" in sync(logs).ends(2).stderr
    logs.mkdir()
    assert sync(logs).ends(1).said(f"no event files under {logs}")


@pytest.mark.parametrize("writer", [TorchWriter, SummaryWriter])
def test_a_read_only_folder(writer, logs, sync, server):
    write(logs, range(5), writer)
    logs.chmod(0o555)
    before = {path: path.read_bytes() for path in logs.iterdir() if path.is_file()}
    sync(logs).ends()
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(5))
    assert {path: path.read_bytes() for path in logs.iterdir() if path.is_file()} == before


def test_a_dry_run_lists_tags_and_writes_nothing(logs, sync):
    with TorchWriter(logs / "a") as writer:
        for step in range(3):
            writer.add_scalar("loss", 1, step)
            writer.add_scalar("x vs y", 1, step)
        writer.add_scalar("\x1b[2J", 1, 0)
    before = set(logs.parent.rglob("*"))
    listed = table(sync(logs, "--dry-run").ends())
    assert listed[0] == ["a", "points"]
    assert listed[1][-2:] == ["\\x1b[2J'", "1"]
    assert listed[2:] == [["loss", "3"], ["x", "vs", "y", "3", "skipped"]]
    assert {path.name for path in set(logs.parent.rglob("*")) - before} == {"stderr0.txt"}


def test_a_writers_folder_keeps_its_run_axes_and_names(logs, sync, server, said):
    names = {"axes": MEGATRON_AXES, "exclude": ["noise"], "rename": {"loss": "train/loss"}}
    with SummaryWriter(logs, config=WandBConfig(mode="offline", name="n", **names)) as writer:
        for tag, step in (("loss", 1), ("loss vs samples", 512), ("noise", 1)):
            writer.add_scalar(tag, 0.5, step)
        writer.add_scalars("g", {"a": 1}, 1)
    sync(logs).ends()
    assert (list(server.runs), list(by_name(server))) == ([writer.run.id], ["n"])
    assert set(points(server.run.rows)) == set(points(offline_run(logs).rows))
    assert server.run.rows[0]["samples"] == 512


def test_a_whole_run_is_left_as_it_is(logs, sync, server):
    with SummaryWriter(logs) as writer:
        writer.add_text("lr", "0.1")
        writer.add_scalar("loss", 0.1, 1)
        writer.add_scalar("loss", 0.1, 1)
        writer.tb_writer.add_scalar("alone", 1, 1)
        writer.add_hparams({"on": True}, {"acc": 0.9})
        writer.finish(2)
    before = server.run.rows, server.run.config, 0.9, 2
    sync(logs).ends()
    run = server.run
    assert (run.rows, run.config, run.summary["acc"], run.exit_code) == before


def test_another_project_gets_a_whole_copy_and_the_folder_keeps_its_run(logs, sync, server):
    write(logs, range(3), SummaryWriter, config=WandBConfig(project="first"))
    sync(logs, "--project=second").ends()
    write(logs, range(3, 5), SummaryWriter)
    sync(logs, "--project=second").ends()
    held = sorted((run.project, points(run.rows)) for run in server.runs.values())
    assert held == [("first", losses(range(5))), ("second", losses(range(5)))]


def test_a_live_writers_run_is_refused(logs, sync, server):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.0, 0)
        assert writer.run
        assert sync(logs).ends(1).said("a live writer is feeding")
    assert len(server.run.rows) == 1


def test_a_refused_key_fails_the_sync(logs, sync, server):
    write(logs, range(3))
    server.set_fault(401)
    assert sync(logs).ends(1).said("refused the API key")
    server.set_fault(None)
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(3))


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_an_interrupted_sync_picks_up_where_it_stopped(how, logs, sync, server):
    write(logs, range(40_000), SummaryWriter, config=WandBConfig(mode="disabled"))
    first = sync(logs)
    wait_until(lambda: server.runs and server.run.streams["wandb-history.jsonl"])
    if how == "SIGINT":
        first.process.send_signal(signal.SIGINT)
        first.ends(130)
    first.kill()
    assert 0 < len(server.run.rows) < 40_000
    sync(logs).ends()
    assert points(server.run.rows, "_step") == losses(range(40_000))


def test_follow_tails_growing_files_and_new_runs(logs, sync, server):
    logs.mkdir()
    follower = sync(logs, "--follow")
    with TorchWriter(logs / "a") as writer:
        for step in range(4):
            writer.add_scalar("loss", step / 4, step)
            if step % 2:
                writer.flush()
                wait_until(lambda step=step: server.runs and len(server.run.rows) >= step)
    write(logs / "b", range(3))
    wait_until(lambda: "b" in by_name(server) and len(by_name(server)["b"].rows) == 3)
    follower.process.send_signal(signal.SIGINT)
    follower.ends()
    assert points(by_name(server)["a"].rows) == losses(range(4))


def test_a_terminal_gets_a_progress_bar(logs):
    write(logs, range(3))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tbshim", "sync", logs, "--mode=offline"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"100%" in os.read(ours, 10**5)


KILLED_JOB = """
    writer = SummaryWriter("logs")
    for step in range(600):
        writer.add_scalars("pair", {"a": step}, step)
        train(writer, [step])
        writer.add_scalar("loss vs samples", 1.0, 8 * step)
        if step == 399:
            pause()
    writer.flush()
    pause()
"""


@pytest.mark.parametrize("repair", ["sync", "restart"])
@pytest.mark.parametrize("mode", ["online", "offline", "offline, then online"])
def test_a_killed_job_ends_with_a_whole_run(mode, repair, program, sync, server, logs, monkeypatch):
    def rows():
        if os.environ["WANDB_MODE"] == "offline":
            return offline_run(logs).rows
        return server.run.rows if server.runs else []

    monkeypatch.setenv("WANDB_MODE", mode.split(",")[0])
    job = program(KILLED_JOB).wait_paused()
    wait_until(rows)
    server.set_fault(500)
    job.resume().wait_paused().kill()
    server.set_fault(None)
    assert len(scalars(logs)) == 1200
    assert 0 < len(rows()) < 600

    monkeypatch.setenv("WANDB_MODE", mode.split()[-1])
    if repair == "sync":
        sync(logs).ends()
    else:
        lacking = 2 * (600 - len(rows()))
        with SummaryWriter(logs) as writer:
            writer.add_scalar("loss", 150.0, 600)
        assert list(writer.stats()["wandb"].values()) == ["closed", lacking + 1, 0, 0]
    whole = rows()
    sync(logs).ends()
    assert rows() == whole
    held = [(row["_step"], row["global_step"], row["loss"], row["pair/a"]) for row in whole[:600]]
    assert held == [(step, step, step / 4, step) for step in range(600)]
    assert points(whole[600:]) == (losses([600]) if repair == "restart" else [])
    assert len(json.loads((logs / "tbshim.json").read_text())["runs"]) == 1
