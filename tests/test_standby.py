"""The trainer dies, and its standby makes the run whole."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
import wandb
from conftest import is_standby
from readback import (
    KEY,
    counts,
    losses,
    offline_run,
    points,
    scalars,
    status_here,
    sync_here,
    wait_until,
)

from tbshim import SummaryWriter, WandBConfig

DEATHS = {
    "SIGKILL": "os.kill(os.getpid(), 9)",
    "SIGTERM": "os.kill(os.getpid(), 15)",
    "segfault": "import ctypes; ctypes.string_at(0)",
    "os._exit": "os._exit(0)",
}
DYING = """
    writer = SummaryWriter("logs", config=WandBConfig({settings}))
    train(writer, range(100))
    {before}
    writer.flush()
    pause()
    train(writer, range(100, 200))
    writer.flush()
    {death}
"""


def dying(program, death="SIGKILL", settings="", before=""):
    job = program(DYING.format(settings=settings, before=before, death=DEATHS[death]))
    return job.wait_paused()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def outlived(job, standby):
    job.resume().process.wait()
    wait_until(lambda: is_gone(standby))


def standbys():
    return [child for child in psutil.Process().children() if is_standby(child)]


@pytest.mark.parametrize(
    ("death", "settings", "before"),
    [
        ("SIGKILL", "", "assert writer.run"),
        ("SIGTERM", "", ""),
        ("segfault", "mode='offline'", "assert writer.run"),
        ("os._exit", "mode='offline'", ""),
        ("SIGKILL", "uploader='process'", "assert writer.url"),
    ],
)
def test_each_kind_of_death(death, settings, before, program, server, logs):
    job = dying(program, death, settings, before)
    outlived(job, job.standby())
    if "offline" in settings:  # what wandb had yet to write to its file is left to a sync
        exported = points(offline_run(logs).rows)
        assert (exported[-1:], len(set(exported))) == (losses([199]), len(exported))
        assert (offline_run(logs).exit_code, status_here(logs)) == (1, [("never sent", 200, 200)])
        assert sync_here(logs) == 0
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(200)), 1)
    assert status_here(logs) == [("killed", 200, 0)]


def test_a_rank_aborts_under_torchrun(spawn, server, logs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text("""
import os, time, torch
from tbshim import SummaryWriter, WandBConfig
torch.distributed.init_process_group("gloo")
writer = SummaryWriter("logs", config=WandBConfig(rank="last"))
for step in range(202):
    writer.add_scalar("loss", step / 4, step)
writer.flush()
torch.distributed.barrier()
os.abort() if torch.distributed.get_rank() == 0 else time.sleep(600)
""")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    spawn(*torchrun, "--nproc-per-node=2", "train.py").ends(1)
    wait_until(lambda: server.runs and server.run.exit_code == 1 and not any(logs.glob("*.lease")))
    assert points(server.run.rows) == scalars(logs) == losses(range(202))


def test_one_small_standby_that_holds_nothing_of_the_jobs(program, server, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY")
    source = """
        import wandb
        os.set_inheritable(os.open("held", os.O_CREAT), True)
        config = WandBConfig(api_key=sys.stdin.readline().strip())
        writers = [SummaryWriter(name, config=config) for name in ("a", "b")]
        config = WandBConfig(api_key=config.api_key, with_tensorboard=False)
        alone = SummaryWriter("c", config=config)
        for writer in (*writers, alone):
            train(writer, range(5))
            writer.flush()
        assert alone.run
        import ctypes
        if ctypes.PyDLL(None).fork() == 0:  # a worker that keeps every descriptor
            ctypes.PyDLL(None).sleep(600)
        pause()
    """
    job = program(source)
    job.process.stdin.write(KEY)
    standby = job.resume().wait_paused().standby()
    wait_until(lambda: standby.status() == psutil.STATUS_SLEEPING)
    descriptors = [os.readlink(path) for path in Path(f"/proc/{standby.pid}/fd").iterdir()]
    assert sorted(name.split(":")[0] for name in descriptors) == ["/dev/null"] * 3 + ["socket"]
    assert os.getsid(standby.pid) == standby.pid
    assert standby.memory_info().rss < 80e6
    assert not any("torch" in area.path for area in standby.memory_maps())
    assert KEY not in str((standby.cmdline(), standby.environ()))

    for process in (standby, job.core(), job.process):  # as Slurm does
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: is_gone(standby))
    runs = {run.fields["displayName"]: run for run in server.runs.values()}
    assert [run.exit_code for run in runs.values()] == [1, 1, 1]
    assert points(runs["a"].rows) == points(runs["b"].rows) == losses(range(5))
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_the_programs_own_run_is_rescued_with_its_second_folder(program, server):
    source = """
        import wandb
        wandb.init(name="theirs")
        writers = [SummaryWriter(f"logs/{name}") for name in ("train", "val")]
        for writer in writers:
            train(writer, range(5))
        wandb.log({"reward": 1}, step=4)
        [writer.flush() for writer in writers]
        os._exit(1)
    """
    program(source).ends(1)
    wait_until(lambda: server.run.exit_code == 1)
    second = [("val/loss", step, step / 4) for step in range(5)]
    assert sorted(points(server.run.rows)) == [*losses(range(5)), ("reward", 4, 1), *second]


def test_it_outlives_the_trainer_by_close_timeout_at_most(program, server, logs):
    server.set_fault("hang")
    job = dying(program, settings="close_timeout=2")
    outlived(job, job.standby())
    server.set_fault(None)
    assert sync_here(logs) == 0
    assert points(server.run.rows) == losses(range(200))


@pytest.mark.parametrize("successor", ["restart", "sync"])
def test_a_successor_waits_for_the_standby(successor, program, server, sync, logs):
    job = dying(program, before="assert writer.run")
    standby = job.standby()
    server.set_fault(429)
    job.resume().process.wait()
    wait_until(lambda: "FINISHING" in "".join(map(Path.read_text, logs.glob("*.run.lease"))))
    if successor == "sync":
        command = sync(logs)
        wait_until(lambda: psutil.Process(command.process.pid).children())
        server.set_fault(None)
        command.ends()
    else:
        with SummaryWriter(logs) as writer:
            writer.add_scalar("loss", 50.0, 200)
            writer.flush()
            server.set_fault(None)
    assert points(server.run.rows) == losses(range(201 if successor == "restart" else 200))
    wait_until(lambda: is_gone(standby))
    assert server.run.exit_code == int(successor == "sync")


@pytest.mark.parametrize("uploader", ["thread", "process"])
def test_one_that_dies_is_replaced_and_after_a_clean_end_it_is_gone(uploader, logs, server, said):
    with SummaryWriter(logs, config=WandBConfig(uploader=uploader)) as writer:
        for step in range(30):
            writer.add_scalar("loss", step / 4, step)
            if step == 15:
                assert writer.url
                wait_until(standbys)
                (first,) = standbys()
                first.kill()
                wait_until(lambda gone=first: standbys() not in ([], [gone]))
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(30)), 0)
    assert (standbys(), said()) == ([], [])
    assert counts(writer) == ["closed", 30, 0, 0]


@pytest.mark.parametrize("uploader", ["thread", "process"])
def test_one_that_cannot_start_costs_a_line(uploader, logs, server, said, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/absent")
        with SummaryWriter(logs, config=WandBConfig(uploader=uploader)) as writer:
            writer.add_scalar("loss", 0.0, 0)
    assert len(said("there is no standby process")) == 1
    assert len(said("tbshim sync")) == (uploader == "process")
    assert (sync_here(logs), points(server.run.rows)) == (0, losses([0]))


@pytest.mark.parametrize("settings", [{"standby": False}, {"mode": "disabled"}])
def test_when_there_is_none(settings, logs, server):
    with SummaryWriter(logs, config=WandBConfig(**settings)) as writer:
        writer.add_scalar("loss", 0.0, 0)
        writer.flush()
        assert standbys() == []


def test_there_is_none_for_a_run_that_another_process_leads(logs, server):
    wandb.init(id="shared", settings=wandb.Settings(mode="shared", x_primary=False))
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.0, 0)
        writer.flush()
        assert standbys() == []


@pytest.mark.parametrize("with_tensorboard", [True, False])
def test_the_uploader_process(with_tensorboard, program, server):
    source = f"""
        import numpy
        config = WandBConfig(uploader="process", name="n", config={{"a": 1}},
                             with_tensorboard={with_tensorboard})
        writer, second = SummaryWriter("logs", config=config), SummaryWriter("logs", config=config)
        train(writer, range(50))
        writer.add_scalar("tokens", 2**40 + 1, 49), writer.add_scalar("a vs b", 1, 1)
        second.add_image("image", numpy.zeros((3, 4, 4)), 49)
        writer.update_summary({{"best": 3}}), writer.alert("title", "text")
        print(writer.run, writer.url)
        second.close(), writer.finish(4)
        print(*list(writer.stats()["wandb"].values())[:4], "wandb" in sys.modules)
        import wandb
        wandb.init(id="theirs")
        train(writer, [50]), wandb.log({{"own": 1}})
        wandb.finish()
    """
    done = program(source, fresh=True).ends()
    theirs, (run_id,) = server.runs.pop("theirs"), server.runs
    url = f"{server.url}/team/uncategorized/runs/{run_id}"
    assert done.stdout == f"None {url}\nclosed 51 0 0 False\n"
    run, held = server.run, points(server.run.rows)
    assert sorted(p for p in held if p[0] != "image") == [
        *losses(range(51)),
        ("tokens", 49, 2**40 + 1),
    ]
    assert (len(held), run.config, run.summary["best"], len(run.alerts)) == (53, {"a": 1}, 3, 1)
    assert points(theirs.rows) == [("own", None, 1)]
    assert len(done.said()) == len(done.said("a vs b")) == 1


def test_its_log_says_what_it_decided_and_stays_bounded(
    program, server, logs, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    logs.mkdir()
    for name in ("tbshim-standby.log", "tbshim-standby.log.1"):
        (logs / name).write_text("x" * 256 * 1024)
    job = dying(program, before="assert writer.run")
    outlived(job, job.standby())
    text = (logs / "tbshim-standby.log").read_text()
    for decision in ("the trainer has died", "resumes at _step", "exit_code=1", "has finished"):
        assert decision in text
    assert (len(list(logs.glob("*.log*"))), "xx" in text) == (2, False)
    assert not list(temporary.glob("tbshim-*"))


@pytest.mark.parametrize("failure", ["refused", "crash"])
def test_one_that_fails_leaves_a_trace(failure, program, server, logs):
    if failure == "crash":
        Path("broken").mkdir()
        Path("broken/wandb.py").write_text(f"raise RuntimeError('no wandb for {KEY}')")
    job = dying(program, before="sys.path.insert(0, 'broken')")
    if failure == "crash":  # its successor has the changed search path
        (first := job.standby()).kill()
        wait_until(lambda: is_gone(first))
    standby = job.standby()
    wait_until(lambda: standby.status() == psutil.STATUS_SLEEPING)
    server.set_fault(401)
    outlived(job, standby)
    text = (logs / "tbshim-standby.log").read_text()
    expected = {"refused": "refused the API key", "crash": "RuntimeError: no wandb for [redacted]"}
    assert expected[failure] in text
