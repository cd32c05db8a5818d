"""The recipes of docs/clusters.md, under a real one-node Slurm. `make test-slurm` runs it."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from manual import blocks
from readback import REPOSITORY, losses, points, scalars, status_here, sync_here, wait_until

pytestmark = pytest.mark.slurm

TRAIN = """
import os, pathlib, time
from torch.utils.tensorboard import SummaryWriter
attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
writer = SummaryWriter("runs/train")
for step in range(100 * attempt, 100 * attempt + 100):
    writer.add_scalar("loss", step / 4, step)
writer.flush()
pathlib.Path(f"trained{attempt}").touch()
while not os.path.exists("end"):
    time.sleep(0.1)
"""
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1
PartitionName=all Nodes=ALL Default=YES
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        os.chmod(home, 0o755)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (config := Path(home, "slurm.conf")).write_text(CONFIG.format(**locals()))
        patch.setenv("SLURM_CONF", str(config))
        run("mungekey", "--keyfile", f"{home}/munge.key")
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons = [subprocess.Popen(["munged", "-F", f"--socket={home}/munge.socket", *files])]
        try:
            wait_until(Path(home, "munge.socket").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_until(lambda: run("sinfo", "-ho%T") == "idle")
            yield config
        finally:
            run("scancel", "--signal=KILL", "--full", "--partition=all")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def submit(slurm, server, monkeypatch):
    def start(name):
        page = (REPOSITORY / "docs" / "clusters.md").read_text()
        (script,) = (s for s in blocks(page, "bash") if f"={name}" in s)
        Path("job.sh").write_text(script)
        job = run("sbatch", "--parsable", "job.sh")
        wait_until(Path("trained0").exists)
        return job

    monkeypatch.setenv("SLURM_CONF", str(slurm))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    Path("train.py").write_text(TRAIN)
    return start


def wait_until_over(job):
    wait_until(lambda: not run("squeue", "-h", "-j", job))


@pytest.mark.parametrize("standby", ["on", "off"])
def test_a_cancelled_job(standby, submit, server, monkeypatch):
    monkeypatch.setenv("TBSHIM_STANDBY", standby)  # off: as if the cgroup had taken it along
    run("scancel", job := submit("online"))
    wait_until_over(job)
    assert (points(server.run.rows), server.run.project) == (losses(range(100)), "example")
    assert (server.run.exit_code, server.run.was_preempted) == (1, False)
    assert status_here("runs") == [("killed", 100, 0)]


def test_a_requeued_job(submit, server):
    run("scontrol", "requeue", job := submit("online"))
    wait_until(lambda: server.runs and server.run.exit_code is not None)
    assert (points(server.run.rows), server.run.was_preempted) == (losses(range(100)), True)
    Path("end").touch()
    wait_until_over(job)
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(200)), 0)
    starts = [{"job_id": job, "attempt": n, "host": socket.gethostname()} for n in (1, 2)]
    assert server.run.config["slurm_starts"] == starts


def test_a_job_without_internet(submit, server):
    job = submit("offline")
    Path("end").touch()
    wait_until_over(job)
    assert (server.bodies, status_here("runs")) == ([], [("never sent", 100, 100)])
    assert sync_here("runs") == 0
    assert points(server.run.rows) == scalars("runs/train") == losses(range(100))
    assert (server.run.project, server.run.exit_code) == ("example", 0)
