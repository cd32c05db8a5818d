"""Any calls, cut and restarted anywhere, give each point once."""

import os
import random
from collections import Counter

import pytest
from jobs import Job, status, sync

from tbshim._folder import record_kinds as kinds

SETTINGS = {"axes": {"* vs samples": "samples"}, "exclude": ["noise"], "rename": {"c": "renamed"}}
FAULTS = [("log", ConnectionError()), ("check", ConnectionError()), ("connect", RuntimeError())]


class Training:
    """Makes random calls. No two log the same value, so a repeat in the run is a fault."""

    def __init__(self, rng):
        self.rng, self.step, self.expected, self.summary = rng, 0, [], {}

    def call(self, job):
        rng, value = self.rng, float(len(self.expected) + 1)
        step = self.step = max(0, self.step + rng.choices([0, 1, 10, -4], [8, 4, 1, 1])[0])
        kind = rng.choice(["scalar"] * 6 + ["axis", "group", "integer", "log", "skipped", "other"])
        if kind == "scalar":
            job.scalar(tag := rng.choice("abc"), value, step)
            self._expect(SETTINGS["rename"].get(tag, tag), step, value)
        elif kind == "axis":
            job.scalar("a vs samples", value, 8 * step)
            self._expect("a vs samples", 8 * step, value)
        elif kind == "group":
            job.scalar("group", value, step, subfolder="group_u")
            self._expect("group/u", step, value)
        elif kind == "integer":
            job.scalar("count", 2**40 + int(value), step)
            self._expect("count", step, 2**40 + int(value))
        elif kind == "log":
            job.wandb_log({"theirs": value, "also theirs": -value}, step)
            self._expect("theirs", step, value), self._expect("also theirs", step, -value)
        elif kind == "skipped":
            job.scalar(rng.choice(["noise", "d vs e"]), value, step)
        elif rng.random() < 0.5:
            job.journal(kinds.Send())
        else:
            job.journal(kinds.SummaryChange(values={"best": value}))
            self.summary["best"] = value

    def _expect(self, name, x, value):
        self.expected.append((name, x, value))
        self.summary[name] = value


def run_one_job(training, logs, wandb):
    rng = training.rng
    job = Job(logs, rng.choice([wandb, wandb, wandb, None]), resume="allow", **SETTINGS)
    for _ in range(rng.randrange(1, 40)):
        training.call(job)
        if job.uploader and rng.random() < 0.2:
            wandb.faults = rng.sample(FAULTS, rng.choice([0, 0, 1, 2]))
            rng.choice([job.sync_once, job.drain])()
            job.client.upload(rng.randrange(len(job.client.in_flight) + 1))
            if rng.random() < 0.5:
                job.confirm()
    wandb.faults = []
    rng.choice([job.kill, job.kill, job.close])()
    for cache in sorted([*logs.glob("*.checkpoint"), *logs.glob("*.index")]):
        if rng.random() < 0.2:
            os.truncate(cache, cache.stat().st_size // 2)


@pytest.mark.parametrize("seed", range(24))
def test_any_calls_cut_and_restarted_anywhere(seed, logs, wandb, monkeypatch):
    training = Training(rng := random.Random(seed))
    for _ in range(rng.randrange(1, 5)):
        run_one_job(training, logs, wandb)
        if rng.random() < 0.25:
            sync(logs, wandb)
        for run in wandb.runs.values():
            assert not Counter(run.points()) - Counter(training.expected)
    sync(logs, wandb)
    if not training.expected:
        return
    assert Counter(wandb.run.points()) == Counter(training.expected)
    assert wandb.run.summary.get("best") == training.summary.get("best")
    for server in (None, wandb):
        assert [run[1:] for run in status(logs, server)] == [(len(training.expected), 0)]
    starts = wandb.run.starts
    sync(logs, wandb)
    assert wandb.run.starts == starts
