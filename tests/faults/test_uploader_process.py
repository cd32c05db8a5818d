"""The trainer only writes files. Its uploader process uploads them, also once it has died."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from conftest import uploader_processes
from launcher import preload_only_torch
from readback import (
    KEY,
    is_gone,
    leases_held,
    losses,
    offline_run,
    points,
    scalars,
    status_here,
    sync_here,
    wait_until,
)

from tbshim import SummaryWriter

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


def let_die(job, uploader):
    """Let the trainer go on to its death, and wait for its uploader process to end."""
    job.resume().process.wait()
    wait_until(lambda: is_gone(uploader))


@pytest.mark.parametrize(
    ("death", "settings", "before"),
    [
        ("SIGKILL", "", "assert writer.url"),
        ("SIGKILL", "", "assert writer.run"),
        ("SIGTERM", "", ""),
        ("segfault", "mode='offline'", "assert writer.run"),
        ("os._exit", "mode='offline'", ""),
        ("SIGKILL", "with_tensorboard=False", "assert writer.url"),
    ],
)
def test_each_kind_of_death(death, settings, before, program, server, logs):
    job = dying(program, death, settings, before)
    let_die(job, job.uploader_process())
    if "offline" in settings:  # what wandb had yet to write to its file is left to a sync
        exported = points(offline_run(logs).rows)
        assert (exported[-1:], len(set(exported))) == (losses([199]), len(exported))
        assert (offline_run(logs).exit_code, status_here(logs)) == (1, [("never sent", 200, 200)])
        assert sync_here(logs) == 0
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(200)), 1)
    assert "with_tensorboard" in settings or status_here(logs) == [("killed", 200, 0)]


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
    wait_until(lambda: server.runs and server.run.exit_code == 1 and not leases_held(logs))
    assert points(server.run.rows) == scalars(logs) == losses(range(202))


def test_one_uploader_process_inherits_no_file_key_or_torch(program, server, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY")
    source = """
        os.set_inheritable(os.open("held", os.O_CREAT), True)
        config = WandBConfig(api_key=sys.stdin.readline().strip())
        writers = [SummaryWriter(name, config=config) for name in ("a", "b")]
        config = WandBConfig(api_key=config.api_key, with_tensorboard=False)
        alone = SummaryWriter("c", config=config)
        for writer in (*writers, alone):
            train(writer, range(5))
            writer.flush()
        assert alone.url
        import ctypes
        if ctypes.PyDLL(None).fork() == 0:  # a worker that keeps every descriptor
            ctypes.PyDLL(None).sleep(600)
        pause()
    """
    job = program(source)
    job.process.stdin.write(KEY)
    uploader = job.resume().wait_paused().uploader_process()
    held = {os.readlink(f"/proc/{uploader.pid}/fd/{number}") for number in range(2)}
    assert held == {"/dev/null"} and not any("held" in file.path for file in uploader.open_files())
    assert os.getsid(uploader.pid) != os.getsid(job.process.pid)
    assert uploader.memory_info().rss < 150e6
    assert not any("torch" in area.path for area in uploader.memory_maps())
    assert KEY not in str((uploader.cmdline(), uploader.environ()))

    for process in (uploader, job.process):  # as Slurm does
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: is_gone(uploader))
    runs = {run.fields["displayName"]: run for run in server.runs.values()}
    assert [run.exit_code for run in runs.values()] == [1, 1, 1]
    assert [points(run.rows) for run in runs.values()] == [losses(range(5))] * 3
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_the_scripts_own_run_is_rescued_with_its_second_folder(program, server):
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
    let_die(job, job.uploader_process())
    server.set_fault(None)
    assert sync_here(logs) == 0
    assert points(server.run.rows) == losses(range(200))


@pytest.mark.parametrize("successor", ["restart", "sync"])
def test_a_successor_waits_for_the_uploader_process(successor, program, server, sync, logs):
    job = dying(program, before="assert writer.url")
    uploader = job.uploader_process()
    server.set_fault(429)
    job.resume().process.wait()
    wait_until(lambda: "FINISHING" in leases_held(logs).values())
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
    wait_until(lambda: is_gone(uploader))
    assert server.run.exit_code == int(successor == "sync")


@pytest.mark.parametrize("setting", [None, "thread"])
def test_an_uploader_that_dies_is_replaced_and_after_a_clean_end_it_is_gone(
    setting, program, server
):
    source = f"""
        writer = SummaryWriter("logs", config=WandBConfig(uploader={setting!r}))
        train(writer, range(15)), writer.url, pause()
        train(writer, range(15, 30)), writer.close()
        print(*list(writer.stats()["wandb"].values())[:4])
    """
    job = program(source).wait_paused()
    (first := job.uploader_process()).kill()
    wait_until(lambda: uploader_processes(job.process.pid) not in ([], [first]))
    second = job.uploader_process()
    assert (job.resume().ends().stdout, job.warned()) == ("closed 30 0 0\n", [])
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(30)), 0)
    wait_until(lambda: is_gone(second))


@pytest.mark.parametrize(
    "how", ["executable = '/absent'", "executable = '/bin/false'", "frozen = 1"]
)
def test_if_none_can_start_a_sync_sends_the_folder(how, program, server, logs):
    source = f"""
        from tbshim._uploader_process import proxy
        proxy._RESTART_SECONDS = 0.05
        sys.{how}
        train(SummaryWriter("logs"), range(3))
    """
    job = program(source).ends()
    assert len(job.warned()) == len(job.warned("run tbshim sync")) == 1
    assert not server.runs
    assert sync_here(logs) == 0
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(3)), 0)


def test_a_frozen_script_is_not_launched_again_and_keeps_its_own_run(program, server, logs):
    Path("app").write_text("#!/bin/sh\ntouch launched\n"), Path("app").chmod(0o755)
    source = """
        import wandb
        sys.frozen, sys.executable = True, os.path.abspath("app")
        wandb.init()
        train(SummaryWriter("logs"), [0])
        wandb.log({"theirs": 1})
    """
    assert len(program(source).ends().warned()) == 1
    assert (points(server.run.rows), Path("launched").exists()) == ([("theirs", None, 1)], False)
    assert (sync_here(logs), points(server.run.rows)[1:]) == (0, losses([0]))


@pytest.mark.parametrize("why", ["standby=False", "another process leads"])
def test_without_standby_it_is_a_child_that_ends_with_the_trainer(why, program, server):
    source = f"""
        import wandb
        if "leads" in {why!r}:
            wandb.init(id="shared", settings=wandb.Settings(mode="shared", x_primary=False))
        writer = SummaryWriter("logs", config=WandBConfig({why if "=" in why else ""}))
        train(writer, range(2)), writer.flush_all(), pause()
    """
    job = program(source).wait_paused()
    wait_until(lambda: server.runs and points(server.run.rows) == losses(range(2)))
    uploader = job.uploader_process()
    assert (uploader.ppid(), os.getpgid(uploader.pid)) == (
        job.process.pid,
        os.getpgid(job.process.pid),
    )
    family = [uploader, *uploader.children()]
    job.process.kill()
    wait_until(lambda: all(map(is_gone, family)))
    assert server.run.exit_code is None


def test_a_disabled_writer_has_none(program):
    source = """
        train(writer := SummaryWriter("logs", config=WandBConfig(mode="disabled")), [0])
        writer.flush(), pause()
    """
    assert uploader_processes(program(source).wait_paused().process.pid) == []


def test_the_trainer_imports_no_wandb_has_no_child_and_lists_no_folder(
    program, server, monkeypatch
):
    preload_only_torch(monkeypatch)
    source = """
        import psutil
        writer, listed = SummaryWriter("logs"), []
        writer.update_summary({"opens": "its files"}), writer.flush()
        is_listing = {"os.scandir", "os.listdir", "glob.glob"}.__contains__
        sys.addaudithook(lambda e, a: is_listing(e) and "logs" in str(a[0]) and listed.append(a))
        for step in range(3):
            writer.add_scalar("third", step / 3, step), writer.flush_all()
        print(writer.url, psutil.Process().children()), pause()
        writer.close()
        print("wandb" in sys.modules, listed)
    """
    job = program(source).wait_paused()
    wait_until(lambda: len(server.run.rows) == 3)
    url = f"{server.url}/team/uncategorized/runs/{next(iter(server.runs))}"
    assert job.resume().ends().stdout == f"{url} []\nFalse []\n"
    assert job.stderr == f"tbshim logs to {url}\n"
    assert points(server.run.rows) == [("third", step, step / 3) for step in range(3)]


def test_the_run_describes_the_trainer(program, server, monkeypatch):
    monkeypatch.delenv("WANDB_X_DISABLE_STATS")
    monkeypatch.delenv("WANDB_X_SAVE_REQUIREMENTS")
    monkeypatch.setenv("WANDB_X_STATS_SAMPLING_INTERVAL", "0.5")
    Path("own/made_up-1.2.dist-info").mkdir(parents=True)
    Path("own/made_up-1.2.dist-info/METADATA").write_text("Name: made-up\nVersion: 1.2\n")
    git = "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty"
    commit = subprocess.check_output(f"{git} && git rev-parse HEAD", shell=True, text=True).strip()
    source = """
        sys.path.append("own")
        ballast = b"x" * 500_000_000
        writer = SummaryWriter("logs")
        train(writer, [0]), writer.url, pause()
    """
    job = program(source, "--lr", "0.1").wait_paused()
    wait_until(lambda: server.run.streams["wandb-events.jsonl"])
    job.resume().ends()
    metadata = json.loads(server.run.files["wandb-metadata.json"])
    described = Path(metadata["program"]).name, metadata["args"], metadata["git"]["commit"]
    assert described == ("program0.py", ["--lr", "0.1"], commit)
    assert b"made-up==1.2" in server.run.files["requirements.txt"]
    assert json.loads(server.run.streams["wandb-events.jsonl"][0])["system.proc.memory.rssMB"] > 500


@pytest.mark.parametrize("arguments", ["project='team'", "mode='disabled'"])
def test_with_no_project_a_new_run_waits_for_the_second_step(arguments, program, server):
    source = f"""
        writer = SummaryWriter("logs", config=WandBConfig(config={{"a": 1}}))
        train(writer, [0]), writer.flush_all(), writer.flush()
        named = SummaryWriter("other", config=WandBConfig(project="named", uploader="process"))
        train(named, [0]), pause()
        import wandb
        wandb.init({arguments})
    """
    job = program(source).wait_paused()
    wait_until(lambda: server.runs)  # it was later, and has had its delay
    job.resume().ends()
    held = {run.project: points(run.rows) for run in server.runs.values()}
    assert held == dict.fromkeys(["named", "team"][: 1 + ("team" in arguments)], losses([0]))


def test_a_bare_log_works_if_wandb_is_imported_later(program, server, monkeypatch):
    preload_only_torch(monkeypatch)
    source = """
        writer = SummaryWriter("logs")
        import wandb
        wandb.log({"first": 1}, step=0), train(writer, [0]), writer.url
        assert wandb.run is None and type(wandb.__spec__.loader).__module__.startswith("_frozen")
        wandb.log({"page": wandb.Html("<p>late</p>")}, step=1)
    """
    assert not program(source).ends().warned()
    first, second = server.run.rows
    assert (first["first"], first["loss"], server.run.exit_code) == (1, 0, 0)
    assert b"late" in server.run.files[second["page"]["path"]]


@pytest.mark.parametrize("starter", ["wandb.init()", "writer.run"])
def test_when_a_run_object_breaks_the_uploader_process_takes_over(starter, program, server):
    source = f"""
        import wandb
        writer = SummaryWriter("logs")
        run = {starter}
        train(writer, range(5)), writer.flush_all(), pause()
        train(writer, range(5, 10)), run.log({{"theirs": 1}}, step=9), writer.flush_all(), pause()
        assert writer.run is run
        wandb.finish()
    """
    job = program(source).wait_paused()
    wait_until(lambda: len(server.run.rows) == 5)
    job.core().kill()
    job.resume().wait_paused()
    wait_until(lambda: len(server.run.rows) == 10)
    assert job.core().ppid() == job.uploader_process().pid
    job.resume().ends()
    assert sorted(points(server.run.rows)) == [*losses(range(10)), ("theirs", 9, 1)]
    assert (server.run.exit_code, job.warned()) == (0, [])


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_private_folder_goes_once_wandb_has_it_all(
    is_delivered, program, server, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    source = """
        for start, timeout in ((0, 60), (5, float(sys.argv[1]))):
            config = WandBConfig(with_tensorboard=False, close_timeout=timeout)
            with SummaryWriter("logs", config=config) as writer:
                writer.url, start and pause(), train(writer, range(start, start + 5))
    """
    job = program(source, 60 if is_delivered else 3).wait_paused()
    (folder,) = temporary.glob("*/*.journal")
    assert (folder.parent.stat().st_mode & 0o777, list(Path().glob("logs/*tfevents*"))) == (
        0o700,
        [],
    )
    server.upload_fault = None if is_delivered else 500
    job.resume().ends()
    wait_until(lambda: not uploader_processes(job.process.pid))
    server.upload_fault = None
    if not is_delivered:
        assert sync_here(job.warned("tbshim sync")[0].split()[-1]) == 0
    assert (points(server.run.rows), folder.exists()) == (losses(range(10)), not is_delivered)


@pytest.mark.parametrize("with_tensorboard", [True, False])
def test_with_uploader_process_no_run_is_shared(with_tensorboard, program, server, monkeypatch):
    preload_only_torch(monkeypatch)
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
    done = program(source).ends()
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
    assert len(done.warned()) == len(done.warned("a vs b")) == 1


def test_its_log_says_what_it_decided_and_stays_bounded(
    program, server, logs, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    logs.mkdir()
    (logs / "tbshim-standby.log").write_text("an old line\n" * 30_000)
    job = dying(program, before="assert writer.run")
    let_die(job, job.uploader_process())
    text = (logs / "tbshim-standby.log").read_text()
    for decision in ("the trainer has died", "resumes at _step", "exit_code=1", "has finished"):
        assert decision in text
    assert len(text) < 256 * 1024
    assert not list(temporary.glob("tbshim-*"))


@pytest.mark.parametrize("failure", ["refused", "crash"])
def test_an_uploader_that_fails_leaves_a_trace(failure, program, server, logs, monkeypatch):
    if failure == "crash":
        preload_only_torch(monkeypatch)
        Path("broken").mkdir()
        Path("broken/wandb.py").write_text(f"raise RuntimeError('no wandb for {KEY}')")
    job = dying(program, before="writer.run, sys.path.insert(0, 'broken')")
    if failure == "crash":  # its successor has the changed search path
        (first := job.uploader_process()).kill()
        wait_until(lambda: is_gone(first))
    uploader = job.uploader_process()
    wait_until(lambda: uploader.status() == psutil.STATUS_SLEEPING)
    server.set_fault(401)
    let_die(job, uploader)
    text = (logs / "tbshim-standby.log").read_text()
    expected = {"refused": "refused the API key", "crash": "RuntimeError: no wandb for [redacted]"}
    # The script prints it instead, if the uploader has failed before the script's death.
    assert expected[failure] in text + job.stderr
