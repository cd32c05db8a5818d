"""`tbshim sync`: event files create or repair a run."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from readback import REPOSITORY, counts, losses, offline_run, points, scalars, wait_until
from syncing import by_name, table, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig

PUBLIC_EVENTS = REPOSITORY.parent / "shared" / "events"


@pytest.mark.skipif(not PUBLIC_EVENTS.is_dir(), reason="the public event files are not here")
def test_five_public_runs_arrive_complete_and_once(sync, server):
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
    again = sync(PUBLIC_EVENTS).ends()
    assert [row[1] for row in table(again)[1:-1]] == ["0"] * 5
    assert again.stdout.endswith("There were no new points to send.\n")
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


def test_a_folder_without_event_files_is_named(logs, sync, server):
    assert f"{logs} is not a folder" in sync(logs).ends(2).stderr
    logs.mkdir()
    assert sync(logs).ends(1).warned(f"no event files under {logs}")


def test_a_writers_folder_keeps_its_run_axes_and_names(logs, sync, server, warned):
    names = {"axes": MEGATRON_AXES, "exclude": ["noise"], "rename": {"loss": "train/loss"}}
    with SummaryWriter(logs, config=WandBConfig(mode="offline", name="n", **names)) as writer:
        for tag, step in (("loss", 1), ("loss vs samples", 512), ("noise", 1)):
            writer.add_scalar(tag, 0.5, step)
        writer.add_scalars("g", {"a": 1}, 1)
    sync(logs).ends()
    assert (set(server.runs), list(by_name(server))) == (set(offline_run(logs).ids), ["n"])
    assert set(points(server.run.rows)) == set(points(offline_run(logs).rows))
    assert server.run.rows[0]["samples"] == 512


def test_a_complete_run_is_left_as_it_is(logs, sync, server):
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


def test_a_live_writers_run_is_refused(logs, sync, server):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.0, 0)
        assert writer.run
        assert sync(logs).ends(1).warned("a live writer is already uploading")
    assert len(server.run.rows) == 1


def test_a_refused_key_fails_the_sync(logs, sync, server):
    write(logs, range(3))
    server.set_fault(401)
    assert sync(logs).ends(1).warned("refused the API key")
    server.set_fault(None)
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(3))


SLOW_SYNC = """
    import tbshim.__main__
    from tbshim._upload.uploader import Uploader

    def send_and_pause(uploader, sender, send=Uploader._send):
        Uploader._send = send
        send(uploader, sender)
        pause()
        assert uploader._signals.interrupted.wait(60)
        pause()

    sys.modules[Uploader.__module__]._BURST_POINTS = 10
    Uploader._send = send_and_pause
    tbshim.__main__.main()
"""


@pytest.mark.parametrize("how", ["Ctrl-C", "Ctrl-C twice", "SIGKILL"])
def test_an_interrupted_sync_picks_up_where_it_stopped(how, logs, program, sync, server):
    write(logs, range(5000), max_queue=5000)
    first = program(SLOW_SYNC, "sync", logs).wait_paused()
    wait_until(lambda: server.run.rows)
    if how == "SIGKILL":
        first.kill()
    elif how == "Ctrl-C twice":
        first.process.send_signal(signal.SIGINT)
        first.resume().wait_paused().process.send_signal(signal.SIGINT)
        wait_until(first.process.poll)
        first.ends(-signal.SIGINT)
    else:
        first.process.send_signal(signal.SIGINT)
        assert first.resume().wait_paused().resume().ends(130).warned("interrupted")
    assert 0 < len(server.run.rows) < 5000
    sync(logs).ends()
    assert points(server.run.rows, "_step") == losses(range(5000))
    assert not list((Path.home() / ".cache/tbshim").iterdir())


QUICK_POLLS = """
    import tbshim.__main__
    from tbshim._cli import run_upload, sync

    sync._FOLLOW_SECONDS, run_upload._IDLE_SECONDS = 0.1, 0.3
    tbshim.__main__.main()
"""


def test_follow_tails_growing_files_and_new_runs(logs, program, server):
    logs.mkdir()
    command = program(QUICK_POLLS, "sync", logs, "--follow")
    with TorchWriter(logs / "a") as writer:
        for step in range(4):
            writer.add_scalar("loss", step / 4, step)
            if step % 2:
                writer.flush()
                wait_until(lambda step=step: server.runs and len(server.run.rows) >= step)
    write(logs / "b", range(3))
    wait_until(lambda: "b" in by_name(server) and len(by_name(server)["b"].rows) == 3)
    command.process.send_signal(signal.SIGINT)
    command.ends()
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


@pytest.mark.parametrize(
    ("mode", "repair"),
    [("online", "restart"), ("offline, then online", "sync"), ("offline, then online", "restart")],
)
def test_a_killed_job_ends_with_a_complete_run(
    mode, repair, program, sync, server, logs, monkeypatch
):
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
            writer.finish()
        assert counts(writer) == ["closed", lacking + 1, 0, 0]
    whole = rows()
    sync(logs).ends()
    assert rows() == whole
    held = [(row["_step"], row["global_step"], row["loss"], row["pair/a"]) for row in whole[:600]]
    assert held == [(step, step, step / 4, step) for step in range(600)]
    assert points(whole[600:]) == (losses([600]) if repair == "restart" else [])
    assert len(json.loads((logs / "tbshim.json").read_text())["runs"]) == 1


@pytest.mark.parametrize("has_media", [False, True])
def test_a_failed_sync_keeps_its_media_for_the_next(has_media, logs, sync, server):
    with TorchWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        writer.add_image("image", np.zeros((3, 2, 2)), 1) if has_media else None
    server.loses_files = True
    assert sync(logs, "--close-timeout=2").ends(1).warned("did not finish in time")
    cache = Path.home() / ".cache/tbshim"
    assert len(list(cache.rglob("*.png"))) == has_media
    server.loses_files = False
    sync(logs).ends()
    (row,) = server.run.rows
    assert not has_media or row["image"]["path"] in server.run.files
    assert not list(cache.iterdir())


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_status_ends_and_leaves_no_temporary_folder(
    number, exit_code, logs, server, program, tmp_path_factory, monkeypatch
):
    source = """
        import atexit, threading, tbshim.__main__
        atexit.register(threading.Event().wait)  # as wandb's may, after an interrupted call
        tbshim.__main__.output._EXIT_SECONDS = 1
        tbshim.__main__.main()
    """
    write(logs, range(3))
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    server.set_fault("hang")
    command = program(source, "status", "--verify", logs)
    wait_until(lambda: server.faults_served)
    assert list(temporary.glob("tbshim-*"))
    command.process.send_signal(number)
    server.set_fault(None)
    assert "Traceback" not in command.ends(exit_code).stderr
    assert not list(temporary.glob("tbshim-*"))
