"""A cluster in simulated time, whose processes crash at any write. All of it follows from a seed.

The server counts what it was sent, since nobody knows whether the real one overwrites.
"""

import contextlib
import random
import shutil
from collections import Counter

from in_memory import MemoryWandb
from jobs import Job, ScriptJob, SyncCommand, remove_records, status, statuses, sync
from simulated import Crash

from tbshim._folder.event_files import read_events
from tbshim._runs.protocols import FolderGone, UploadPolicy, UploadStopped

ROLES = {"trainer": ("loss", "rate"), "evaluator": ("score",), "second evaluator": ("bleu",)}
JOB_ACTIONS = ["log"] * 8 + ["close", "kill", "crash soon", "crash soon", "lose the core"]
JOB_ACTIONS += ["crash the uploader"]
CLUSTER_ACTIONS = ["pause"] * 4 + ["outage", "sync", "crashing sync", "lose upload state", "check"]
CLUSTER_ACTIONS += ["second experiment"]
USER_ACTIONS = ["delete", "move", "delete soon", "move soon"]
MAX_REMOVALS = 7  # during one job: a writer records its end in its last eight folders only
WITHOUT_FAULTS = ["log"] * 12 + ["close", "close", "close", "pause", "pause", "sync"]


class Simulation:
    actions = 2 * JOB_ACTIONS + CLUSTER_ACTIONS

    def __init__(self, seed, logs):
        self.rng, self.logs = random.Random(seed), logs
        self.wandb = MemoryWandb()
        self.wandb.uploads_by_itself = True
        self.longest_lag = self.rng.choice([0, 3, 20, 20, 40, 60])
        self.wandb.lag = self.longest_lag * self.rng.choice([1, self.rng.random()])
        self.experiment = "first"
        self.has_names = self.rng.random() < 0.5
        self.batch_break_rate = self.rng.choice([0, 0.3, 1])  # between batches, after each call
        self.script_rate = self.rng.choice([0, 0.5, 1])  # trainers that call `wandb.init`
        self.names = {}  # by value: the experiment that has logged it
        self.jobs, self.steps, self.value, self.trace = {}, Counter(), 0, []

    def run(self, actions):
        roles = list(ROLES)[: self.rng.randint(1, len(ROLES))]
        for action in self.rng.choices(self.actions, k=actions):
            role = self.rng.choice(roles)
            self.trace.append((round(self.wandb.now), action, role))
            with contextlib.suppress(Crash):
                self.act(action, role)
            self.jobs = {role: job for role, job in self.jobs.items() if not job.machine.is_dead}
            if self.is_on_time:
                self.check_no_repeats()
        self.finish()

    def check_no_repeats(self):
        assert set(self.sent().values()) <= {1}, self.trace

    @property
    def is_on_time(self):
        return self.wandb.lag <= self.wandb.max_lag

    def act(self, action, role):
        job = self.jobs.get(role)
        if action == "pause":
            self.wandb.clock.advance(self.rng.choice([1, 14, 16, 45]))
        elif action == "outage":
            self.wandb.down_until = self.wandb.now + self.rng.choice([5, 30, 200])
        elif action in ("sync", "crashing sync"):
            self.sync(crashes=action != "sync")
        elif action == "lose upload state":
            self.lose_upload_state()
        elif action == "second experiment":
            self.change_experiment()
        elif action == "check":
            self.check()
        elif job is None:
            self.start(role, crashes=action == "crash soon")
        elif action == "close":
            self.close(role)
        elif action == "kill":
            job.machine.kill()
        elif action == "lose the core":
            self.wandb.faults = [(self.rng.choice(["log", "check", "finish"]), ConnectionError())]
        else:
            if action == "crash the uploader" and getattr(job, "uploader_process", None):
                job.uploader_process.steps_left = self.rng.randrange(12)
            if action == "crash soon":
                job.machine.steps_left = self.rng.randrange(25)
            self.log(role)

    def machine(self, crashes=False):
        host = self.rng.choice(["a", "bb", "ccc"])
        machine = self.wandb.machine(host=host, skew={"a": 0, "bb": -120, "ccc": 900}[host])
        if crashes:
            machine.steps_left = self.rng.randrange(25)
        return machine

    def change_experiment(self):
        """Begin a second experiment, once the first has logged its loss at two steps."""
        steps = {step for tag, step, _ in self.written() if tag == "loss"}
        if self.experiment == "first" and len(steps) > 1:
            for job in self.jobs.values():
                job.machine.kill()
            self.experiment, self.steps = "second", Counter()

    def start(self, role, crashes):
        self.steps[role] = max(0, self.steps[role] - self.rng.choice([0, 0, 20]))
        has_logged = self.experiment in {self.names[value] for _, _, value in self.written()}
        settings = {"role": "evaluator"} if role != "trainer" else {}
        if role == "trainer":
            settings["scheduler_job"] = self.experiment
            self.steps[role] *= has_logged  # or it has no checkpoint either
            if has_logged:
                settings["is_restart"] = self.steps[role] < 10 or self.rng.random() < 0.5
        policy = UploadPolicy(idle_seconds=30)
        name = (self.experiment if self.has_names else "trainer") if role == "trainer" else role
        kind = ScriptJob if role == "trainer" and self.rng.random() < self.script_rate else Job
        self.jobs[role] = self.build(kind, policy, self.machine(crashes), name=name, **settings)
        self.log(role)

    def build(self, kind, policy, machine, **settings):
        return kind(self.logs, self.wandb, policy, machine=machine, **settings)

    def log(self, role):
        """Log a few steps. No two points have the same value, so any duplicate is a bug."""
        job, batches = self.jobs[role], [[]]
        for _ in range(self.rng.randint(1, 6)):
            self.steps[role] += self.rng.choice([1, 1, 10]) if self.steps[role] else 1
            for tag in ROLES[role]:
                self.value += 1
                self.names[self.value] = self.experiment if role == "trainer" else None
                batches[-1].append((tag, float(self.value), self.steps[role]))
                batches += [[]] * (self.rng.random() < self.batch_break_rate)
        for batch in filter(None, batches):
            self.write(job, batch)
            if self.rng.random() < 0.3:
                self.take_over_if_free(job)
        if isinstance(job, ScriptJob):
            self.value += 1
            self.names[self.value] = self.experiment
            self.write(job, [("both ways", float(self.value), self.steps[role])])
            job.wandb_log({"both ways": float(self.value)}, self.steps[role]), job.flush()
        self.take_over_if_free(job)
        if job.uploader:
            job._leader.sync_once()

    def write(self, job, points):
        job.scalars(points), job.flush()

    def take_over_if_free(self, job):
        if getattr(job, "uploader_process", None) and job.uploader_process.is_dead:
            job.uploader = None
        if job.uploader is None:
            job.try_to_lead(takes_over=True)

    def close(self, role):
        job = self.jobs.pop(role)
        try:
            self.take_over_if_free(job)
            job.close()
        except UploadStopped:
            pass
        finally:
            job.machine.kill()

    def sync(self, crashes):
        if self.logs.exists():
            command = SyncCommand(self.logs, self.wandb, machine=self.machine(crashes))
            try:
                command()
            finally:
                command.machine.kill()

    def lose_upload_state(self):
        if not self.jobs:
            pattern = self.rng.choice(["*.checkpoint", "*.index", "*.finished", "everything"])
            remove_records(self.logs, pattern)
            for path in self.logs.glob("tbshim*") if pattern == "everything" else ():
                if path.suffix != ".journal":
                    path.unlink()

    def check(self):
        """Check that status counts every point that the server lacks as missing."""
        if self.is_on_time and not self.jobs and self.logs.exists():
            lacking = len(self.written() - self.on_server())
            assert sum(run.missing for run in statuses(self.logs)) >= lacking, self.trace

    def finish(self):
        for job in self.jobs.values():
            job.machine.kill()
        self.wandb.faults = []
        self.wandb.clock.advance(max(0, self.wandb.down_until - self.wandb.now))
        if not self.written():
            return
        sync(self.logs, self.wandb)
        if not self.is_on_time:
            self.wandb.clock.advance(self.wandb.lag)
            sync(self.logs, self.wandb, verifies=True)
            self.wandb.clock.advance(self.wandb.lag)
        assert not self.written() - self.on_server(), self.trace
        if self.is_on_time:
            with_points = [
                run for run in self.wandb.runs.values() if any("loss" in row for row in run.rows)
            ]
            assert len(with_points) <= 1 + (self.experiment == "second"), self.trace
            for run in self.wandb.runs.values():
                trainers = {self.names[value] for _, _, value in run.points()} - {None}
                assert len(trainers) <= 1, self.trace
                assert self.script_rate or not self.has_names or trainers <= {run.labels["name"]}, (
                    self.trace
                )
            assert self.sent() == self.on_server(), self.trace
            assert set(self.sent().values()) == {1}, self.trace
            for server in (None, self.wandb):
                assert {run.missing for run in statuses(self.logs, server)} == {0}, self.trace

    def written(self, folder=None):
        return Counter(
            (value.tag, stored.event.step, value.simple_value)
            for path in (folder or self.logs).glob("*tfevents*")
            for stored in read_events(path, 0, path.stat().st_size, print)
            for value in stored.event.summary.value
        )

    def on_server(self):
        return Counter(point for run in self.wandb.runs.values() for point in run.points())

    def sent(self):
        runs = self.wandb.runs.values()
        return Counter(point for run in runs for point in run.points(run.received))


class JobWithUser(Job):
    def try_to_lead(self, takes_over=False):
        with contextlib.suppress(FolderGone):  # the upload loop takes it for a quiet end
            super().try_to_lead(takes_over)


class SimulationWithUser(Simulation):
    """The folder's user also deletes it, or moves it away: between actions, or before any write.

    In half of the simulations nothing else goes wrong, and so every run must end as finished.
    """

    def __init__(self, seed, logs):
        super().__init__(seed, logs)
        self.wandb.lag = min(self.wandb.lag, self.wandb.max_lag)
        self.has_faults = seed % 2
        self.actions = (self.actions if self.has_faults else WITHOUT_FAULTS) + USER_ACTIONS
        self.archives = []
        self.removals = 0
        self.in_new_folders = set()  # the points of jobs whose first folder has been removed
        self.must_stay_away = False  # the folder has gone, and nothing has been logged since
        self.planned, self.steps_until_then = None, 0
        self.wandb.clock.on_step = self.count_step

    def act(self, action, role):
        try:
            if action in ("delete", "move"):
                self.remove_folder_between_actions(action)
            elif action in USER_ACTIONS:
                self.planned, self.steps_until_then = action.split()[0], self.rng.randrange(40)
            else:
                super().act(action, role)
        finally:
            assert not (self.must_stay_away and self.logs.exists()), self.trace

    def count_step(self):
        self.steps_until_then -= 1
        if self.planned and self.steps_until_then < 0:
            how, self.planned = self.planned, None
            self.trace.append(f"{how} now")
            self.remove_folder(how)

    def remove_folder(self, how):
        first = min((job.removals for job in self.jobs.values()), default=self.removals)
        if self.logs.exists() and self.removals - first < MAX_REMOVALS:
            self.removals += 1
            if how == "delete":
                shutil.rmtree(self.logs)
            else:
                self.archives.append(self.logs.rename(f"{self.logs}{len(self.archives)}"))
            self.must_stay_away = True

    def remove_folder_between_actions(self, how):
        # Simulated processes share a pid, so a live one's lease is known only by its first path.
        has_status = how == "move" and self.logs.exists() and not self.jobs
        before = status(self.logs) if has_status else None
        self.remove_folder(how)
        if has_status:
            assert status(self.archives[-1]) == before, self.trace

    @contextlib.contextmanager
    def may_create_folder(self):
        try:
            yield
        finally:
            self.must_stay_away = not self.logs.exists()

    def build(self, kind, policy, machine, **settings):
        removals = self.removals
        with self.may_create_folder():
            job = super().build(JobWithUser, policy, machine, **settings)
        job.removals = removals  # before it began
        return job

    def write(self, job, points):
        with self.may_create_folder():
            try:
                super().write(job, points)
            finally:
                if self.removals > job.removals:
                    self.in_new_folders.update((tag, step, value) for tag, value, step in points)

    def sync(self, crashes):
        with self.may_create_folder():
            super().sync(crashes)

    def check_no_repeats(self):
        """A folder that a live job has made again may not name its run, and so get another."""
        for run in self.wandb.runs.values():
            assert set(Counter(run.points(run.received)).values()) <= {1}, self.trace
        in_two_runs = {point for point, times in self.sent().items() if times > 1}
        assert in_two_runs <= self.in_new_folders, self.trace

    def finish(self):
        self.planned = None
        for role, job in list(self.jobs.items()):
            job.machine.kill() if self.has_faults else self.act("close", role)
        self.wandb.faults = []
        self.wandb.clock.advance(max(60, self.wandb.down_until - self.wandb.now))
        assert not (self.must_stay_away and self.logs.exists()), self.trace
        folders = [folder for folder in (*self.archives, self.logs) if self.written(folder)]
        for folder in folders:
            sync(folder, self.wandb)
        self.wandb.clock.advance(self.wandb.lag)
        self.check_no_repeats()
        for folder in folders:
            assert not self.written(folder) - self.on_server(), self.trace
        if not self.has_faults:
            assert {run.exit_code for run in self.wandb.runs.values()} <= {0}, self.trace
