"""Kills, outages, restarts, evaluators, moves and syncs in a seeded order. `make chaos` runs it."""

import contextlib
import random
from collections import Counter
from pathlib import Path

import psutil
import pytest
from conftest import family_of, uploader_processes
from readback import event_files, is_gone, points, scalars, status_here, sync_here, wait_until

pytestmark = pytest.mark.chaos

WRITER = """
    folder, tags, uploader, mode, value, first_step = sys.argv[1:]
    has_init = uploader == "wandb.init"
    config = WandBConfig(uploader="" if has_init else uploader, mode=mode)
    writer = SummaryWriter(folder, config=config)
    if has_init:
        import wandb
        wandb.init()
    value = int(value)
    for step in range(int(first_step), 10**6):
        for tag in tags:
            writer.add_scalar(tag, float(value := value + 1), step)
        if has_init:  # the same point again, so that the event files still say what to expect
            wandb.log({tag: float(value)}, step=step)
        if step % 20 == 19:
            writer.flush()
            print("paused", flush=True)
            if (command := sys.stdin.readline()) == "run\\n":
                writer.run
            elif command != "\\n":
                break
"""
TAGS = {"trainer": "ab", "evaluator": "e", "second evaluator": "f"}
JOB_ACTIONS = ["log"] * 5 + [
    "need run",
    "end",
    "kill",
    "kill",
    "kill uploader process",
    "kill core",
    "kill all",
]
CLUSTER_ACTIONS = ["outage", "stray 401", "check", "sync", "killed sync", "move files", "rename"]


class Cluster:
    def __init__(self, seed, program, sync, server):
        self.rng, self.server = random.Random(seed), server
        self._script, self._sync = program, sync
        self.folder, self.jobs, self.starts, self.uploader_processes = Path("logs"), {}, 0, []
        self._has_run_object = None

    def act(self, action, who):
        job = self.jobs.get(who)
        if action == "outage":
            self.server.set_fault(None if self.server.fault else self.rng.choice([429, 500]))
        elif action == "stray 401":
            self.server.uploads_to_refuse = 1
        elif action in ("sync", "killed sync"):
            self.sync(is_killed=action == "killed sync")
        elif action in ("move files", "rename"):
            self.move(action)
        elif action == "check":
            self.check()
        elif job is None:
            self.start(who)
        elif action == "log":
            job.resume().wait_paused()
        elif action == "need run":
            self.request_leadership(job)
        elif action in ("kill uploader process", "kill core"):
            self.kill_helper(action, job)
        else:
            self.end(action, who)

    def start(self, who):
        self.starts += 1
        how = (
            self.rng.choice(["", "", "thread", "process"]),
            self.rng.choice(["online"] * 3 + ["offline"]),
        )
        if not self.jobs and not self.server.fault and self.rng.random() < 0.4:
            how, self.server.uploads_to_refuse = ("wandb.init", "online"), 0
        numbers = 10_000 * self.starts, 20 * self.rng.randrange(self.starts)
        self.jobs[who] = self._script(WRITER, self.folder, TAGS[who], *how, *numbers).wait_paused()
        if how[0] == "wandb.init":
            self._has_run_object = self.jobs[who]
        if len(self.jobs) == 1:
            wait_until((self.folder / "tbshim.json").exists)

    def request_leadership(self, job):
        """Read `writer.run`. In an outage, or in a second job, that would start a separate run."""
        self.server.set_fault(None)
        if self._has_run_object not in self.jobs.values():
            self._has_run_object = job
            job.process.stdin.write("run")
            job.resume().wait_paused()

    def kill_helper(self, action, job):
        for child in family_of(job.process.pid):
            with contextlib.suppress(psutil.Error):
                if (child.name() == "wandb-core") == (action == "kill core"):
                    child.kill()

    def end(self, action, who):
        job = self.jobs.pop(who)
        self.uploader_processes += uploader_processes(job.process.pid)
        if action == "end":
            self.server.set_fault(None)
            job.ends()
        else:
            job.kill() if action == "kill all" else job.process.kill()
            job.process.wait()

    def stop_all(self):
        for who in list(self.jobs):
            self.end(self.rng.choice(["end", "kill", "kill all"]), who)
        self.server.set_fault(None)
        wait_until(lambda: all(map(is_gone, self.uploader_processes)))

    def move(self, action):
        """Move the files or the folder between two attempts, as NeMo or a user would."""
        if not self.starts:
            return
        self.stop_all()
        if action == "rename":
            self.folder = self.folder.rename(f"{self.folder}+")
            self.start("trainer")  # files that no job has written here would be another run's
            return
        aside = self.folder / f"run_{len(list(self.folder.glob('run_*')))}"
        aside.mkdir()
        moves_all = self.rng.random() < 0.5
        for path in list(self.folder.glob("*" if moves_all else "*tfevents*")):
            path.rename(aside / path.name) if path.is_file() else None
        self.start("trainer")

    def sync(self, is_killed):
        if self.starts:
            self.stop_all()
            requests, command = len(self.server.bodies), self._sync(self.folder)
            if is_killed:
                target = requests + self.rng.randrange(1, 8)
                wait_until(
                    lambda: len(self.server.bodies) > target or command.process.poll() is not None
                )
                command.kill()
            else:
                # A sync fails exactly if it cannot send one of wandb's offline parts. A part
                # that a kill has cut short is sent, and gets a similar warning, but is no failure.
                exit_code = command.process.wait()
                warnings = command.ends(exit_code).warned("W&B may lack")
                assert exit_code == any("ends early" not in warning for warning in warnings)

    def check(self):
        """Compare status with the server. Rows may arrive meanwhile, so it is read twice."""
        if self.starts:
            self.server.set_fault(None)
            written, before = len(self.written()), len(self.on_server())
            ((_, total, missing),) = status_here(self.folder, "--verify")
            assert total == written
            assert before <= total - missing <= len(self.on_server())
            assert set(Counter(self.on_server()).values()) <= {1}

    def written(self):
        return [point for part in event_files(self.folder) for point in scalars(self.folder, part)]

    def on_server(self):
        return [point for run in list(self.server.runs.values()) for point in points(run.rows)]


@pytest.mark.parametrize("seed", range(12))
def test_every_point_arrives_once(seed, program, sync, server, monkeypatch):
    monkeypatch.setenv("WANDB_RESUME", "allow")  # the jobs begin at any step, and are one run
    cluster = Cluster(seed, program, sync, server)
    roles = list(TAGS)[: 1 + seed % 3]
    for action in cluster.rng.choices(2 * JOB_ACTIONS + CLUSTER_ACTIONS, k=36):
        print(action, who := cluster.rng.choice(roles))
        cluster.act(action, who)
    cluster.stop_all()
    cluster.check()
    folder = cluster.folder
    cluster.sync(is_killed=False)
    assert sync_here(folder) == 0
    assert sorted(points(server.run.rows)) == sorted(cluster.written())
    assert [run[2] for run in status_here(folder) + status_here(folder, "--verify")] == [0, 0]
