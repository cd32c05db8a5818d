"""The rule of docs/runs.md, as a table. No file is read."""

import pytest

from tbshim._folder.journal.series import SeriesCounter, SeriesSteps
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.verdict import Decision, Moment, judge


def job(
    config=None, has_settings=True, exit_code=0, name=None, role=None, launch=None, rank=0, **tags
):
    counter = SeriesCounter()
    for tag, steps in tags.items():
        counter.add([tag] * len(steps), list(steps))
    read_settings = (lambda: config or {}) if has_settings else None
    key = str(id(job.kept.append(counter) or counter))
    return StreamFacts(
        key, key, counter.all_series(), read_settings, name, "logs", role, launch, rank, exit_code
    )


job.kept = []
FIRST = job(
    {"lr": 1, "f": "<function f at 0x7f01>"}, name="a", loss=range(10, 110, 10), val=[0, 50]
)
CONTINUES, STARTS_OVER, DIFFERS, IN_DOUBT = Decision
EARLY, LATE, AT_START = Moment


@pytest.mark.parametrize(
    ("second", "moment", "decision"),
    [
        (job({"lr": 1}, name="a", loss=[10, 20]), EARLY, CONTINUES),
        (job({"lr": 1, "new": 1, "f": "<function f at 0x7f99>"}, loss=[10]), EARLY, CONTINUES),
        (job({"lr": 2}, loss=[10]), EARLY, STARTS_OVER),
        (job(name="b", loss=[0]), EARLY, STARTS_OVER),
        (job(name="b", loss=[100, 200]), EARLY, STARTS_OVER),
        (job(name="b", loss=[60, 70]), EARLY, CONTINUES),
        (job(name="b", loss=[60]), EARLY, IN_DOUBT),
        (job(name="b", loss=[60]), LATE, CONTINUES),
        (job(name="b", val=[0, 1]), EARLY, IN_DOUBT),
        (job(name="b", val=[0, 1]), LATE, CONTINUES),
        (job(name="b", role="evaluator", loss=[0, 1]), EARLY, CONTINUES),
        (job({"lr": 2}), EARLY, IN_DOUBT),
        (job({"lr": 2}), AT_START, DIFFERS),
        (job({"lr": 1}, name="a"), AT_START, CONTINUES),
        (job({"lr": 2}, loss=[60]), AT_START, CONTINUES),
    ],
)
def test_which_run(second, moment, decision):
    assert judge(second, [RunJobs([FIRST])], moment, resumes=False).decision is decision
    assert judge(second, [RunJobs([FIRST])], moment, resumes=True).decision is CONTINUES


def test_the_run_that_differs_least_and_of_equals_the_latest():
    runs = [RunJobs([job({"lr": lr, "b": 1}, loss=range(9))]) for lr in (1, 2, 3)]
    nearest = [judge(job({"lr": lr}, loss=[9]), runs, LATE, False).run for lr in (1, 2, 4)]
    assert nearest == [0, 1, 2]


def test_any_job_differs_from_files_that_have_no_settings():
    runs = [RunJobs([job(has_settings=False, loss=range(9))])]
    outcomes = [judge(job(loss=steps), runs, LATE, False).decision for steps in ([0], [9, 10])]
    assert outcomes == [STARTS_OVER, CONTINUES]


TRAINING = {"loss": range(10), "name": "a"}


@pytest.mark.parametrize(
    ("jobs", "trainers", "exit_code"),
    [
        ([job(**TRAINING, exit_code=3), job(name="e", score=[9])], [0], 3),
        ([job(**TRAINING), job(name="e", score=[9], exit_code=3)], [0], 0),
        ([job(name="e", score=[0]), job(**TRAINING, exit_code=None)], [1], None),
        ([job(**TRAINING, exit_code=None), job(name="a", loss=[10])], [0, 1], 0),
        ([job(**TRAINING), job(name="a", exit_code=2)], [0, 1], 2),
        ([job(**TRAINING), job(name="e", exit_code=2)], [0], 0),
        ([job(**TRAINING, exit_code=1), job(name="a")], [0], 1),
        ([job(**TRAINING), job(epoch=range(50), score=[9], exit_code=1)], [0], 0),
        ([job(**TRAINING), *(job(score=[5, 6, 7], exit_code=1) for _ in range(9))], [0], 0),
        ([job(**TRAINING), job(score=[9] * 30, exit_code=1)], [0], 0),
        ([job(**TRAINING), job(role="evaluator", loss=range(99), exit_code=1)], [0], 0),
        ([job(role="trainer", loss=[1], exit_code=1), job(score=range(99))], [0], 1),
        ([job(exit_code=4)], [0], 4),
    ],
)
def test_whose_run(jobs, trainers, exit_code):
    run = RunJobs(jobs)
    assert ([run.jobs.index(j) for j in run.trainers()], run.exit_code()) == (trainers, exit_code)


def test_a_launch_has_each_rank_once():
    ranks = [(0, 3), (1, 0), (1, 0), (0, 0)]
    streams = [job(**TRAINING, launch="l", rank=rank, exit_code=code) for rank, code in ranks]
    assert [RunJobs(streams[:count]).exit_code() for count in (2, 3, 4)] == [3, 0, 0]
    assert len(RunJobs(streams).jobs) == 2


def test_steps_are_counted_alike_in_any_batches():
    steps = [3, 3, 5, 5, 5, 9, 4, 6]
    for size in (1, 2, 3, 8):
        counter = SeriesCounter()
        for start in range(0, len(steps), size):
            counter.add(["a"] * len(steps[start : start + size]), steps[start : start + size])
        series = counter.all_series()["a"]
        assert (series.first, series.second, series.steps, counter.went_back_to) == (3, 5, 5, 4)


@pytest.mark.parametrize(("earlier", "exit_code"), [(1, 0), (3, None)])
def test_a_start_that_died_early_fails_the_run_only_if_it_came_last(earlier, exit_code):
    trained = StreamFacts("a", "a", {"loss": SeriesSteps(0, 1, 9, 8)}, name="n", earlier=2)
    died = StreamFacts("b", "b", name="n", earlier=earlier, exit_code=None)
    assert RunJobs([trained, died]).exit_code() == exit_code
