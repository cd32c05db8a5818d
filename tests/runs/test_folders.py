"""Folders and files as clusters leave them; and what `tbshim status` shows for them."""

import json
import os
import shlex
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from jobs import records
from readback import losses, offline_run, points, scalars, status_here, sync_here, wait_until
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig
from tbshim._uploader_process import proxy

KILLED = """
    writer = SummaryWriter("logs")
    train(writer, range(25))
    writer.flush_all()
    pause()
    train(writer, range(25, 50))
    writer.flush_all(), writer.flush()
    while writer.stats()["wandb"]["pending"]:
        time.sleep(0.01)
    pause()
"""


def train(folder, steps, exit_code=0, **settings):
    writer = SummaryWriter(folder, config=WandBConfig(**settings))
    for step in steps:
        writer.add_scalar("loss", step / 4, step)
    writer.finish(exit_code)
    return writer.url and writer.url.rpartition("/")[2]


def killed_online(program, server):
    """Kill a job when the server has 25 of its 50 rows, and the others are in flight."""
    job = program(KILLED).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 25)
    server.set_fault(500)
    job.resume().wait_paused().kill()
    server.set_fault(None)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_a_copy_of_a_live_folder_leaves_the_run_to_the_job(program, server, logs, tmp_path):
    job = program(KILLED).wait_paused().resume().wait_paused()
    job.process.send_signal(signal.SIGSTOP)  # or a temporary file may be gone before it is copied
    copy = shutil.copytree(logs, tmp_path / "copy", symlinks=True)
    job.process.send_signal(signal.SIGCONT)
    assert (sync_here(copy), sync_here(logs)) == (1, 1)
    job.resume().ends()
    assert (sync_here(copy), points(server.run.rows)) == (0, losses(range(50)))
    assert (len(server.run.received), server.run.exit_code) == (50, 0)


def lease_of_another_node(logs, run_id):
    lease = logs / f"tbshim-{run_id}.run.lease"
    lease.touch()
    record = {"host": "another", "process": [1, 0], "trainer": [], "holder": "LIVE", "beat": 0.2}
    lease.write_text(json.dumps(record | {"inode": lease.stat().st_ino}))
    return lease


def test_a_live_writer_on_a_node_whose_locks_are_not_seen(logs, server):
    lease, stop = lease_of_another_node(logs, first := train(logs, range(3))), threading.Event()

    def beat():
        while not stop.wait(0.05):
            lease.touch()

    threading.Thread(target=beat, daemon=True).start()
    assert sync_here(logs) == 1
    assert train(logs, range(3, 6)) == first  # it leaves its points to that writer
    assert points(server.runs[first].rows) == losses(range(3))
    stop.set()
    wait_until(lambda: status_here(logs) == [("finished", 6, 3)])
    assert (sync_here(logs), points(server.run.rows)) == (0, losses(range(6)))


def test_a_dead_nodes_lock_that_is_released_late(logs, server, spawn):
    lease = lease_of_another_node(logs, first := train(logs, range(3)))
    script = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), 2); input('paused\\n')"
    spawn("-uc", script, lease, fresh=True).wait_paused()
    assert train(logs, range(3, 6)) == first
    assert points(server.run.rows) == losses(range(6))


def test_a_frozen_uploader_that_was_taken_for_dead_takes_the_run_back(program, server, logs):
    job = program(KILLED).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 25)
    (uploader := job.uploader_process()).suspend()
    (lease,) = records(logs, "*.run.lease")
    theirs = json.loads(lease.read_bytes()) | {"host": "another", "beat": 0.1}
    lease.write_bytes(json.dumps(theirs).encode())
    with SummaryWriter(logs) as evaluator:
        evaluator.add_scalar("eval", 1.0, 1)
        evaluator.finish()
    uploader.resume()
    job.resume().wait_paused().resume().ends()
    assert sorted(points(server.run.rows)) == [("eval", 1, 1.0), *losses(range(50))]
    assert (job.warned(), status_here(logs)) == ([], [("finished", 51, 0)])


def test_the_hole_before_an_offline_part_that_wandb_synced(program, server, spawn, logs):
    killed_online(program, server)
    train(logs, range(50, 100), mode="offline")
    spawn("-m", "wandb", "sync", *logs.glob("wandb/offline-run-*")).ends()
    assert points(server.run.rows) == losses([*range(25), *range(50, 100)])
    assert status_here(logs, "--verify") == [("finished", 100, 25)]
    server.graphql_errors["HistoryPage"] = 3  # as many as are tried
    sync_here(logs)
    assert len(server.run.rows) == 75
    assert status_here(logs) != [("finished", 100, 0)]
    assert sync_here(logs) == 0
    assert sorted(points(server.run.rows)) == losses(range(100))
    assert status_here(logs) == status_here(logs, "--verify") == [("finished", 100, 0)]


def test_the_hint_of_a_keyless_job_works_after_sigterm(program, server, spawn, monkeypatch):
    with monkeypatch.context() as keyless:
        keyless.delenv("WANDB_API_KEY")
        job = program(KILLED).wait_paused().resume().wait_paused()
        job.uploader_process().kill()
        job.process.terminate()
        job.ends(-signal.SIGTERM)
    (warning,) = job.warned("wandb login && ")
    spawn("-m", *shlex.split(warning.partition("&& ")[2])).ends()
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(50)), 1)


def test_images_that_were_still_uploading(program, server, logs):
    source = """
        import numpy
        writer = SummaryWriter("logs")
        for step in range(7):
            writer.add_image("image", numpy.full((3, 4, 4), step / 7), step)
            if step in (3, 6):
                writer.flush_all(), writer.flush()
                pause()
    """

    def uploaded():
        return [row for row in server.run.rows if row["image"]["path"] in server.run.files]

    job = program(source).wait_paused()
    wait_until(lambda: server.runs and len(uploaded()) == 4)
    server.loses_files = True
    job.resume().wait_paused()
    wait_until(lambda: len(server.run.rows) == 7)
    job.kill()
    server.loses_files = False
    assert status_here(logs, "--verify") == [("killed", 7, 3)]
    assert sync_here(logs) == 0
    assert len(uploaded()) == len(server.run.rows) == 7


def blank_the_end(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * (1 - share))].ljust(len(content) + 40_000, b"\0"))


@pytest.mark.parametrize(
    ("damaged", "mode"),
    [
        ("tbshim.state", "online"),
        *((damaged, "offline") for damaged in ("*tfevents*", "*.journal", "wandb/*-*/*.wandb")),
    ],
)
def test_a_file_that_ends_in_zeros_loses_no_point(damaged, mode, logs, server, warned):
    config = WandBConfig(mode=mode, axes=MEGATRON_AXES)
    with SummaryWriter(logs, config=config) as writer:
        for step in range(200):
            writer.add_scalar("loss", step / 4, step)
            writer.add_scalar("rate vs samples", 0.1, 8 * step)
            writer.flush() if step % 10 == 0 else None
        writer.finish()
    blank_the_end(next(logs.glob(damaged)), 0 if damaged == "*tfevents*" else 0.3)
    train(logs, [200], mode=mode)
    if mode == "offline" and ".wandb" not in damaged:
        assert [p for p in points(offline_run(logs).rows) if p[0] == "loss"] == losses(range(201))
    assert sync_here(logs) == sync_here(logs) == 0
    assert [p for p in points(server.run.rows) if p[0] == "loss"] == losses(range(201))
    assert [row["samples"] for row in server.run.rows[:200]] == list(range(0, 1600, 8))
    assert (len(server.run.rows), warned()) == (201, [])


@pytest.mark.parametrize("deleted", ["*tfevents*", "*"])
def test_a_live_file_is_deleted(deleted, logs, server, warned):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled", name="n")) as writer:
        for step in range(20):
            writer.add_scalar("loss", step / 4, step)
            if step == 9:
                writer.flush()
                [path.unlink() for path in list(logs.glob(deleted))]
    assert sync_here(logs) == 0
    assert points(server.run.rows) == scalars(logs) == losses(range(10, 20))
    assert (server.run.fields["displayName"], server.run.exit_code) == ("n", 0)
    assert len(warned()) == len(warned("was deleted")) == 1


@pytest.mark.parametrize("operation", ["RunResumeStatus", "UpsertBucket"])
def test_a_transient_graphql_error_at_a_restart(operation, logs, server):
    first = train(logs, range(3))
    server.graphql_errors[operation] = 1
    assert train(logs, range(3, 6)) == first
    assert (points(server.run.rows), server.graphql_errors[operation]) == (losses(range(6)), 0)


TEAMMATE = """
import os, sys
import tbshim.__main__, tbshim._cli.sync, tbshim._wandb.client, wandb
# The interpreter may lie where no other user can read, so this one keeps the right to read alone.
import ctypes
libc = ctypes.CDLL(None)
libc.prctl(8, 1)
os.setgroups([]), os.setgid(4242), os.setuid(4243)
libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(4, 4, 4))
libc.prctl(47, 2, 2, 0, 0)
"""
THEIR_JOB = """
with tbshim.SummaryWriter("logs") as writer:
    writer.add_scalar("loss", 2.5, 10), writer.add_scalars("pair", {"a": 1.0}, 10)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
@pytest.mark.parametrize("umask", [0o002, 0o022])
def test_a_teammate_syncs_and_continues_a_group_writable_folder(
    umask, logs, server, spawn, tmp_path, monkeypatch
):
    for folder in (logs, tmp_path / "home"):
        folder.mkdir(exist_ok=True)
        os.chown(folder, 0, 4242)
        folder.chmod(0o2775)
    for process in proxy._processes:  # an uploader from an earlier test has the old umask
        process._kill()
    wait_until(lambda: not any(process.is_running for process in proxy._processes))
    before = os.umask(umask)
    try:
        train(logs, range(5))
        train(logs, range(5, 10), mode="disabled")
    finally:
        os.umask(before)
    appended = [*logs.glob("*tfevents*"), *logs.glob("*.journal")]
    assert {path.stat().st_mode & 0o777 for path in appended} == {0o666 & ~umask}
    with monkeypatch.context() as theirs:
        theirs.delenv("WANDB_SERVICE", raising=False)
        spawn("-c", TEAMMATE + "tbshim.__main__.main()", "sync", logs).ends()
        assert not spawn("-c", TEAMMATE + THEIR_JOB).ends().warned()
    train(logs, [11])
    assert sorted(points(server.run.rows)) == [*losses(range(12)), ("pair/a", 10, 1.0)]
    assert (logs / "pair_a").stat().st_mode & 0o020


def test_status_names_each_state_and_writes_nothing(program, server, logs, spawn, monkeypatch):
    killed_online(program, server)
    root = Path("all")
    root.mkdir()
    logs.rename(root / "killed")
    train(root / "finished", range(3)), train(root / "failed", range(4), exit_code=2)
    train(root / "never offline", range(5), mode="offline")
    train(root / "never disabled", range(6), mode="disabled")
    with TorchWriter(root / "torch") as theirs:
        theirs.add_scalar("loss", 1, 1)
    with SummaryWriter(root / "live") as writer:
        writer.add_scalar("loss", 1, 1)
        assert writer.run
        writer.flush()
        never = [("never sent", n, n) for n in (6, 5, 1)]
        expected = [("failed", 4, 0), ("finished", 3, 0), ("killed", 50, 50), ("live", 1, 1)]
        assert status_here(root) == expected + never
        writer.finish()
    before, requests = contents(root), len(server.bodies)
    shown = spawn("-m", "tbshim", "status", root).ends(1).stdout.splitlines()
    assert (len(shown), shown[-1]) == (11, "To send them, run: tbshim sync all")
    (run,) = json.loads(spawn("-m", "tbshim", "status", "--json", root / "failed").ends().stdout)[
        "runs"
    ]
    assert run == {
        "folder": str(root.resolve() / "failed"), "id": run["id"], "state": "failed", "points": 4,
        "url": f"{server.url}/team/uncategorized/runs/{run['id']}", "missing": 0, "refused": 0,
        "lag": 0, "confirmed_step": 3, "confirmed_age": run["confirmed_age"], "last_error": None,
        "name": "failed", "step": 3, "idle": run["idle"], "health": "ok", "thinned": 0,
        "in_flight": 0, "reason": "exit code 2",
    }  # fmt: skip
    assert len(server.bodies) == requests
    assert [run[2] for run in status_here(root, "--verify")] == [0, 0, 25, 0, 6, 5, 1]
    assert contents(root) == before
    assert sync_here(root) == 0
    assert {run[2] for run in status_here(root) + status_here(root, "--verify")} == {0}


def test_verify_finds_and_fills_a_hole_that_the_upload_state_does_not_show(logs, server, spawn):
    with SummaryWriter(logs, config=WandBConfig(axes=MEGATRON_AXES)) as writer:
        for step in range(0, 2500 * 10**6, 10**6):  # more than a page, and far apart
            writer.log({"loss": 0.1, "odd": float("nan"), "count": 2**40 + step}, step)
            writer.add_scalar("rate vs samples", 0.1, 8 * step)
        writer.add_text("text", "é", 5), writer.add_histogram("histogram", np.arange(3), 5)
        writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]), 5)
        writer.finish()
    whole = server.run.rows
    assert status_here(logs) == status_here(logs, "--verify") == [("finished", 10_003, 0)]
    del server.run.streams["wandb-history.jsonl"][10:20]
    done = spawn("-m", "tbshim", "status", "--verify", logs).ends(1)
    assert done.stderr.splitlines()[-1].startswith("verifying: 100%, 2,491 rows")
    last = done.stdout.splitlines()[-1]
    assert last == f"To send them, run: tbshim sync --verify {logs}"
    assert "has every point" not in done.stdout
    assert sync_here(logs, "--verify") == sync_here(logs) == 0
    assert "W&B has every point" in spawn("-m", "tbshim", "status", "--verify", logs).ends().stdout
    places = [
        sorted((row["global_step"], row.get("samples", 0)) for row in rows)
        for rows in (whole, server.run.rows)
    ]
    assert places[0] == places[1]
    assert status_here(logs) == status_here(logs, "--verify") == [("finished", 10_003, 0)]


def test_status_fails_if_it_could_not_verify(logs, server, spawn):
    train(logs, range(3))
    server.set_fault(401)
    assert spawn("-m", "tbshim", "status", "--verify", logs).ends(1).warned("did not say")


def test_each_slurm_start_is_in_the_config(logs, server, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    train(logs, range(2), mode="disabled")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(logs, range(2, 4))
    starts = [{"job_id": "77", "attempt": n, "host": os.uname().nodename} for n in (1, 2)]
    assert server.run.config == {"slurm_starts": starts}
