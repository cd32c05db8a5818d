"""A job that hangs or diverges gets one alert, and `status` says so. No other job gets any."""

import json
import math
import os
import shutil
import socket
import subprocess
import types
from datetime import timedelta
from pathlib import Path

import pytest
from jobs import Job, command, scalar_event, sync, write_plain_file

from tbshim._base.reporter import Reporter
from tbshim._folder import record_kinds as kinds
from tbshim._settings.config import WandBConfig
from tbshim._uploader_process.main import StallWatch, write_to_output_of

MINUTE = 60


class Watched:
    """The stall watch of one process, with its jobs' uploaders."""

    def __init__(self, wandb, *jobs):
        self.warnings, self._jobs, self._clock = [], jobs, wandb.clock
        self._watch = StallWatch(
            lambda: [j.own for j in jobs], self.warnings.append, jobs[0].machine
        )

    def wait(self, minutes):
        for seconds in (0, minutes * MINUTE, 3):
            self._clock.advance(seconds)
            for job in self._jobs:
                job.flush()
            self._watch.poll()
        for job in self._jobs:
            if job.uploader and not job.stream.spec.end:
                job.sync_once()
        return self


def titles(wandb):
    return [title for run in wandb.runs.values() for title, _, _ in run.alerts]


def log(job, steps, **series):
    for step in steps:
        for tag, value in series.items():
            job.scalar(tag, value, step)
    return job.flush()


def test_a_stall_and_its_end_get_one_alert_and_one_warning_each(logs, wandb):
    job = Job(logs, wandb).train(range(8))
    watched = Watched(wandb, job).wait(29)
    assert not (watched.warnings or titles(wandb))
    watched.wait(2).wait(30)
    job.train([8]), watched.wait(1), job.close()
    assert titles(wandb) == ["The trainer has stalled", "The trainer logs again"]
    assert watched.warnings == [text for _, text, _ in wandb.run.alerts]
    assert (
        "31 min, since step 7" in watched.warnings[0]
        and socket.gethostname() in watched.warnings[0]
    )


def test_the_limit_is_three_times_the_longest_pause_of_any_attempt(logs, wandb):
    first = Job(logs, wandb).train(range(3)).flush()
    first.machine.skew += 20 * MINUTE
    first.train([3]).close()
    watched = Watched(wandb, Job(logs, wandb).train(range(4, 7)).sync_once()).wait(58)
    assert not watched.warnings
    assert len(watched.wait(3).warnings) == 1


def test_max_idle_sets_the_time(logs, wandb):
    watched = Watched(wandb, Job(logs, wandb, max_idle=120.0).train(range(3))).wait(1)
    assert (len(watched.warnings), len(watched.wait(1).warnings)) == (0, 1)


@pytest.mark.parametrize(
    "case",
    ["no point yet", "first step", "evaluator", "by role", "notebook", "closed", "paused", "off"],
)
def test_no_false_stall(case, logs, wandb):
    settings = {
        "by role": {"role": "evaluator"},
        "notebook": {"is_interactive": True},
        "off": {"is_without_alerts": True},
    }
    if case == "evaluator":
        Job(logs, wandb).train(range(20)).close()
    job = Job(logs, wandb, max_idle=60.0, **settings.get(case, {}))
    steps = {"no point yet": [], "first step": [0]}.get(case, [0, 10])
    log(job, steps, **{"accuracy" if case == "evaluator" else "loss": 1.0})
    if case == "evaluator":
        job.sync_once(), wandb.clock.advance(61), job.sync_once()
    if case == "closed":
        job.close()
    elif case == "paused":
        job.journal(kinds.Closed())
    assert not (Watched(wandb, job).wait(35).warnings or titles(wandb))


def test_a_process_has_not_stalled_while_any_of_its_writers_logs(tmp_path, wandb):
    busy, idle = (Job(tmp_path / name, wandb).train(range(3)) for name in ("train", "val"))
    watched = Watched(wandb, idle, busy)
    for step in range(3, 9):
        busy.train([step]), watched.wait(9)
    assert not watched.warnings
    assert (len(watched.wait(60).warnings), len(titles(wandb))) == (1, 1)


def test_the_leader_sends_a_followers_alert(logs, wandb):
    leader = log(Job(logs, wandb, role="evaluator"), [0], accuracy=1.0).sync_once()
    follower = Job(logs, wandb).train(range(5))
    assert len(Watched(wandb, follower).wait(31).warnings) == 1
    leader._leader._scan_now(), leader.drain()
    assert (follower.uploader, titles(wandb)) == (None, ["The trainer has stalled"])


def test_series_that_diverge_together_share_one_alert(logs, wandb):
    job = log(Job(logs, wandb), range(10), loss=1.0, aux_loss=1.0, lr=0.1, val_loss=1.0)
    log(job, [10], loss=math.nan, aux_loss=1.0, lr=0.1)
    log(job, range(11, 14), loss=math.nan, aux_loss=math.inf, lr=0.1).sync_once()
    assert not titles(wandb)
    for step in range(14, 80):
        log(job, [step], loss=math.nan, aux_loss=math.inf, lr=0.1)
        log(job, [step] * (step % 10 == 0), val_loss=math.nan).sync_once()
    job.close()
    ((title, text, level),) = wandb.run.alerts
    assert (title, level) == ("Training has diverged at step 10", "ERROR")
    assert text.endswith("in 'loss', 'aux_loss'") and job.reporter.lines == [text]


def test_a_later_divergence_has_its_own_alert_and_a_repeated_one_has_none(logs, wandb):
    job = Job(logs, wandb)
    for start, ratio, loss in [
        (0, 1, 1),
        (10, math.nan, 1),
        (20, 1, 1),
        (30, math.nan, 1),
        (40, math.nan, math.nan),
    ]:
        log(job, range(start, start + 10), aux_loss=ratio, loss=loss).sync_once()
    assert titles(wandb) == [f"Training has diverged at step {step}" for step in (10, 40)]


def test_a_job_that_ends_at_once_has_its_alert_and_a_restart_that_is_no_better_too(logs, wandb):
    log(log(Job(logs, wandb), range(3), loss=1.0), range(3, 8), loss=math.nan).close(1)
    log(Job(logs, wandb), range(8, 13), loss=math.nan).close()
    log(Job(logs, wandb), range(13, 20), loss=1.0).close()
    assert titles(wandb) == [f"Training has diverged at step {step}" for step in (3, 8)]


@pytest.mark.parametrize("case", ["overflows", "evaluator", "notebook", "off", "sync", "old"])
def test_no_false_divergence(case, logs, wandb):
    settings = {"notebook": {"is_interactive": True}, "off": {"is_without_alerts": True}}
    if case == "evaluator":
        Job(logs, wandb).train(range(100)).close()
    job = Job(logs, None if case in ("sync", "old") else wandb, **settings.get(case, {}))
    for step in range(30):
        is_finite = {"overflows": step % 5 == 0}.get(case, step < 5)
        log(job, [step], norm=1.0 if is_finite else math.inf)
    job.close()
    log(Job(logs, wandb), [31], norm=1.0).close() if case == "old" else sync(logs, wandb)
    assert wandb.run.rows and not (titles(wandb) or job.reporter.warned("diverged"))


def runs_in(capsys, *arguments):
    code, printed = command(capsys, "status", "--json", *arguments)
    return code, json.loads(printed)["runs"]


@pytest.fixture
def lab(tmp_path, wandb):
    Job(tmp_path / "a-done", wandb, name="n" * 120).train(range(5)).close()
    Job(tmp_path / "failed", wandb).train(range(5)).close(1)
    Job(tmp_path / "killed", wandb).train(range(5)).deliver().kill()
    Job(
        tmp_path / ("hung" + "-x" * 60), wandb, machine=wandb.machine(skew=-3600), name="hung"
    ).train(range(7)).deliver()
    log(Job(tmp_path / "nan", wandb).train([0]), range(1, 9), loss=math.nan).close()
    Job(tmp_path / "busy", wandb).train(range(123_456_789, 123_456_792)).drain()
    return tmp_path


def test_status_shows_a_lab_with_its_problems_first(lab, capsys):
    _, runs = runs_in(capsys, lab)
    assert [(run["name"][:6], run["state"], run["health"], run["step"]) for run in runs] == [
        ("hung", "live", "stalled", 6),
        ("nan", "finished", "diverged", 8),
        ("failed", "failed", "ok", 4),
        ("killed", "killed", "ok", 4),
        ("busy", "live", "ok", 123_456_791),
        ("nnnnnn", "finished", "ok", 4),
    ]
    assert runs[0]["idle"] > 3000 > 600 > runs[4]["idle"]
    table = command(capsys, "status", lab)[1].splitlines()[:7]
    assert max(map(len, table)) <= 100
    assert table[0].split() == [
        "folder",
        "name",
        "state",
        "health",
        "step",
        "idle",
        "points",
        "missing",
    ]
    assert table[1].split()[1:5] == ["hung", "live", "stalled", "6"]
    _, runs = runs_in(capsys, lab, "--state", " Live, FAILED")
    assert [run["name"] for run in runs] == ["hung", "failed", "busy"]
    code, printed = command(capsys, "status", lab, "--state", "running")
    assert (code, "use live, finished" in printed) == (2, True)


def test_max_idle_gives_cron_its_exit_code(lab, capsys):
    folders = [folder for folder in lab.iterdir() if folder.name != "state"]
    codes = {f.name[:6]: runs_in(capsys, f, "--max-idle", "15m")[0] for f in folders}
    assert codes == {"a-done": 0, "busy": 0, "failed": 1, "killed": 1, "hung-x": 1, "nan": 1}
    assert runs_in(capsys, lab, "--state", "live", "--max-idle", "2h")[0] == 0
    assert runs_in(capsys, lab, "--max-lag", "1h")[0] == 0


def test_since_skips_an_earlier_experiment_in_a_folder_that_is_in_use(logs, wandb, capsys):
    Job(logs, wandb, config={"lr": 1}).train(range(3)).close(1)
    for path in logs.glob("*tfevents*"):
        os.utime(path, (1.5e9, 1.5e9))
    Job(logs, wandb, config={"lr": 2}).train(range(3)).deliver()
    code, runs = runs_in(capsys, logs, "--max-idle", "15m")
    assert (code, [run["state"] for run in runs]) == (1, ["failed", "live"])
    code, runs = runs_in(capsys, logs, "--max-idle", "15m", "--since", "1d")
    assert (code, [run["state"] for run in runs]) == (0, ["live"])


def test_since_raises_no_alarm_in_a_quiet_time_and_hides_no_hung_job(tmp_path, wandb, capsys):
    def check():
        for path in tmp_path.glob("runs/*/*tfevents*"):
            os.utime(path, (1.5e9, 1.5e9))
        code, runs = runs_in(capsys, tmp_path / "runs", "--max-idle", "15m", "--since", "1d")
        return code, [(run["state"], run["health"]) for run in runs]

    Job(tmp_path / "runs/done", wandb).train(range(3)).close()
    assert check() == (0, [])
    Job(tmp_path / "runs/killed", wandb).train(range(3)).deliver().kill()
    assert check() == (0, [])
    Job(tmp_path / "runs/hung", wandb, machine=wandb.machine(skew=-2e5)).train(range(3)).deliver()
    assert check() == (1, [("live", "stalled")])


def test_a_job_that_fails_the_check_by_its_lag_alone_is_named(logs, wandb, capsys):
    job = Job(logs, wandb, machine=wandb.machine(skew=-3600)).train(range(3)).flush()
    job.machine.skew = 0
    job.train([3]).drain()
    code, printed = command(capsys, "status", logs, "--max-idle", "15m")
    assert (code, f"W&B is 60 min behind {logs}" in printed) == (1, True)
    assert "healthy" not in printed
    code, printed = command(capsys, "status", logs, "--max-idle", "15m", "--max-lag", "2h")
    assert (code, "behind" in printed) == (0, False)


def test_status_says_how_far_a_live_jobs_upload_is_behind(logs, wandb, capsys):
    job = Job(logs, wandb, machine=wandb.machine(skew=-3600)).train(range(3)).flush()
    job.machine.skew = 0
    job.train([3]).drain()
    exit_code, text = command(capsys, "status", logs)
    assert (exit_code, "W&B is 60 min behind" in text) == (1, True)
    job.kill()
    assert "behind" not in command(capsys, "status", logs)[1]


def test_a_hung_job_is_not_called_healthy(logs, wandb, capsys):
    Job(logs, wandb, machine=wandb.machine(skew=-3600)).train(range(3)).flush()
    printed = command(capsys, "status", logs)[1]
    assert f"The trainer of {logs} is alive, but has stopped logging." in printed
    assert "healthy" not in printed


def test_experiments_of_one_name_are_told_apart_by_their_ids(logs, wandb, capsys, monkeypatch):
    monkeypatch.chdir(logs.parent)
    ids = [Job(logs, wandb, config={"lr": lr}).train(range(3)).close().run_id for lr in (1, 2)]
    printed = command(capsys, "status", logs)[1]
    assert [printed.count(f"logs ({run_id})") for run_id in set(ids)] == [1, 1]


def test_a_live_evaluator_is_not_idle_and_does_not_hide_a_failure(logs, wandb, capsys):
    Job(logs, wandb, machine=wandb.machine(skew=-3600)).train(range(9)).close(1)
    evaluator = Job(logs, wandb, machine=wandb.machine(skew=-3600), role="evaluator")
    log(evaluator, [5], accuracy=1.0).deliver()
    code, (run,) = runs_in(capsys, logs, "--max-idle", "15m")
    assert (code, run["state"], run["health"], run["step"]) == (1, "live", "ok", 8)


@pytest.mark.parametrize(
    ("finite_until", "health"), [(0, "diverged"), (900, "diverged"), (997, "ok")]
)
def test_the_health_of_another_writers_files(finite_until, health, logs, capsys):
    values = [1.0 if step < finite_until else math.nan for step in range(1000)]
    write_plain_file(logs, [scalar_event("loss", value, step) for step, value in enumerate(values)])
    _, (run,) = runs_in(capsys, logs)
    assert (run["health"], run["step"], run["name"] is not None) == (health, 999, True)


def test_the_public_event_files_are_healthy(tmp_path, capsys):
    events = Path(__file__).parents[4] / "shared" / "events"
    if not events.is_dir():
        pytest.skip("the public event files are not beside the checkout")
    _, runs = runs_in(capsys, shutil.copytree(events, tmp_path / "events"))
    assert {run["health"] for run in runs} == {"ok"}


@pytest.mark.parametrize("value", [900, "15m", " 15 Min", timedelta(minutes=15)])
def test_max_idle_as_people_give_it(value):
    assert WandBConfig(max_idle=value).max_idle == 900


@pytest.mark.parametrize("value", [0, -1, "soon"])
def test_a_wrong_max_idle_is_refused(value):
    with pytest.raises(ValueError, match="max_idle is"):
        WandBConfig(max_idle=value)


@pytest.mark.parametrize("first", ["ours", "torch's"])
def test_a_series_that_was_finite_in_no_attempt(first, logs, wandb):
    if first == "ours":
        log(Job(logs, wandb), range(3), auc=math.nan).close()
    else:
        write_plain_file(logs, [scalar_event("auc", math.nan, step) for step in range(3)])
    log(Job(logs, wandb), range(3, 12), auc=math.nan).close()
    assert (len(wandb.run.rows), titles(wandb)) == (12, [])


def test_a_quiet_rank_has_not_stalled_while_another_logs(logs, wandb):
    busy, quiet = (Job(logs, wandb, launch="a", rank=rank).train(range(3)) for rank in range(2))
    busy.flush()
    watched = Watched(wandb, quiet)
    assert not watched.wait(31).warnings
    quiet.machine.skew += 31 * MINUTE
    assert len(watched.wait(2).warnings) == 1


@pytest.mark.parametrize(("mode", "stays"), [("a", True), ("w", False)])
def test_the_trainer_repeats_a_warning_that_it_would_overwrite(mode, stays, tmp_path):
    with (tmp_path / "log").open(mode) as output:
        trainer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=output)
    with trainer:
        assert write_to_output_of(trainer.pid, "line\n") == stays
    assert (tmp_path / "log").read_text() == "line\n"


def test_a_warning_and_its_newline_are_one_write(monkeypatch):
    writes = []
    monkeypatch.setattr("sys.stderr", types.SimpleNamespace(write=writes.append, flush=list))
    Reporter().print("tbshim logs to a run")
    assert writes[0] == "tbshim logs to a run\n"


def test_only_a_loss_diverges(logs, wandb):
    for start in (0, 100):
        job = Job(logs, wandb)
        for step in range(start, start + 100):
            reward = 1.0 if step % 8 == 0 else math.nan
            norm = math.inf if step < start + 12 else 1.0
            log(job, [step], loss=1.0, reward=reward, grad_norm=norm, loss_scale=norm)
        job.close()
    assert (len(wandb.run.rows), titles(wandb)) == (200, [])


@pytest.mark.parametrize(("points", "alerts"), [(19, 0), (20, 1), (300, 1)])
def test_a_loss_that_is_never_finite(points, alerts, logs, wandb, capsys):
    log(Job(logs, wandb), range(points), Train_Loss=math.nan).close()
    assert titles(wandb) == ["Training has diverged at step 0"] * alerts
    assert runs_in(capsys, logs, "--max-idle", "15m")[0] == alerts


def test_without_a_loss_the_main_series_is_watched(logs, wandb):
    job = log(Job(logs, wandb), range(3), reward=1.0, other=1.0)
    log(job, range(3, 9), reward=1.0, other=math.nan).sync_once()
    log(job, range(9, 14), reward=math.nan).close()
    assert titles(wandb) == ["Training has diverged at step 9"]


def test_a_thread_that_logs_memory_hides_no_hang(logs, wandb):
    job = log(Job(logs, wandb, max_idle=120.0), range(5), memory=1.0, loss=1.0)
    watched = Watched(wandb, job)
    for minute in range(3):
        log(job, [100 + minute], memory=1.0), watched.wait(1)
    assert titles(wandb) == ["The trainer has stalled"]
    assert watched.warnings[0].endswith("since step 4")
