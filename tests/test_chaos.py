"""Kills, outages, restarts and syncs in a seeded order. `make chaos` runs it."""

import contextlib
import random
from collections import Counter

import psutil
import pytest
from conftest import is_standby
from readback import points, scalars, status_here, sync_here, wait_until
from test_standby import is_gone

pytestmark = pytest.mark.chaos

TRAINER = """
    writer = SummaryWriter("logs", config=WandBConfig(uploader=sys.argv[1], mode=sys.argv[2]))
    value = int(sys.argv[3])
    for step in range(int(sys.argv[4]), 10**6):
        for tag in ("a", "b"):
            writer.add_scalar(tag, float(value := value + 1), step)
        if step % 20 == 19:
            writer.flush()
            print("paused", flush=True)
            if sys.stdin.readline() != "\\n":
                break
"""
ACTIONS = ["train"] * 4 + ["outage", "stray 401", "check", "sync", "killed sync", "end"]
ACTIONS += ["kill trainer", "kill trainer", "kill standby", "kill core", "kill all"]


class Cluster:
    def __init__(self, seed, program, sync, server):
        self.rng, self._program, self._sync, self.server = (
            random.Random(seed),
            program,
            sync,
            server,
        )
        self.job, self.starts, self.standbys = None, 0, []

    def act(self, action):
        if action == "outage":
            self.server.set_fault(None if self.server.fault else self.rng.choice([429, 500]))
        elif action == "stray 401":
            self.server.uploads_to_refuse = 1
        elif action in ("sync", "killed sync"):
            self.sync(is_killed=action == "killed sync")
        elif action == "check":
            self.check()
        elif self.job is None:
            self.start()
        elif action == "train":
            self.job.resume().wait_paused()
        elif action in ("kill standby", "kill core"):
            self.kill_helper(action)
        else:
            self.end(action)

    def start(self):
        self.starts += 1
        how = self.rng.choice(["thread", "process"]), self.rng.choice(["online"] * 3 + ["offline"])
        checkpoint = 20 * self.rng.randrange(self.starts)
        self.job = self._program(TRAINER, *how, 10_000 * self.starts, checkpoint).wait_paused()

    def kill_helper(self, action):
        for child in psutil.Process(self.job.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if is_standby(child) if action == "kill standby" else child.name() == "wandb-core":
                    child.kill()

    def end(self, action):
        job, self.job = self.job, None
        self.standbys += filter(is_standby, psutil.Process(job.process.pid).children())
        if action == "end":
            self.server.set_fault(None)
            job.ends()
        else:
            job.kill() if action == "kill all" else job.process.kill()
            job.process.wait()

    def sync(self, is_killed):
        if self.starts and not self.job:
            self.server.set_fault(None)
            requests, command = len(self.server.bodies), self._sync("logs")
            if is_killed:
                target = requests + self.rng.randrange(1, 8)
                wait_until(
                    lambda: len(self.server.bodies) > target or command.process.poll() is not None
                )
                command.kill()
            else:
                command.ends()

    def check(self):
        """Rows may arrive meanwhile, so the answer lies between two looks at the server."""
        if self.starts:
            self.server.set_fault(None)
            written, before = len(scalars("logs")), len(self.held())
            ((_, total, missing),) = status_here("logs", "--verify")
            assert total == written
            assert before <= total - missing <= len(self.held())
            assert set(Counter(self.held()).values()) <= {1}

    def held(self):
        return [point for run in list(self.server.runs.values()) for point in points(run.rows)]


@pytest.mark.parametrize("seed", range(8))
def test_every_point_arrives_once(seed, program, sync, server):
    cluster = Cluster(seed, program, sync, server)
    for action in cluster.rng.choices(ACTIONS, k=30):
        print(action)
        cluster.act(action)
    cluster.act("kill trainer") if cluster.job else None
    server.set_fault(None)
    wait_until(lambda: all(map(is_gone, cluster.standbys)))
    cluster.check()
    assert sync_here("logs") == 0
    assert sorted(points(server.run.rows)) == sorted(scalars("logs"))
    assert [run[2] for run in status_here("logs") + status_here("logs", "--verify")] == [0, 0]
