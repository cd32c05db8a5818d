"""Rows carry their source ranges, so a folder without its upload state repeats no point."""

import shutil

import pytest
from jobs import Job, losses, rebuild, scalar_event, status, sync, write_plain_file

from tbshim._folder import record_kinds as kinds
from tbshim._rows.source_ranges import SOURCES_KEY, RecordId, RowSources, SourceRange
from tbshim._runs.protocols import RunPath
from tbshim._runs.upload_state import STEP_LIMIT, read_rows


def keep_only_streams(logs):
    for path in logs.glob("tbshim*"):
        if path.suffix != ".journal":
            path.unlink()


def sent(wandb):
    return sorted(wandb.run.points(wandb.run.received))


@pytest.mark.parametrize(
    ("sources", "text"),
    [
        (RowSources([SourceRange("a1b2c3d4", 120, 150, 30)]), "a1b2c3d4:120-150"),
        (
            RowSources([SourceRange("a-2", 0, 5, 2), SourceRange("@ff", 88, 130, 1)]),
            "a-2:0-5/2,@ff:88-130/1",
        ),
        (
            RowSources([SourceRange("a", 0, 1, 1)], backfill=2, repeats=1),
            'a:0-1 {"in_pass":2,"repeats":1}',
        ),
        (RowSources(axes={"x {,:": "y"}), ' {"axes":{"x {,:":"y"}}'),
        (RowSources(overwritten={"x": RecordId("a", 3)}), ' {"overwritten":{"x":["a",3]}}'),
        (RowSources(), " {}"),
    ],
)
def test_the_text_of_source_ranges(sources, text):
    assert (sources.to_text(), RowSources.from_text(text)) == (text, sources)


@pytest.mark.parametrize(
    "text", [None, 5, "", "hello", "a:1", "a:x-y", 'a:0-1 {"axes":5}', "a:0-1 {"]
)
def test_anything_else_under_the_key_is_rejected(text):
    assert RowSources.from_text(text) is None


def test_a_tag_cannot_take_the_place_of_the_source_ranges(logs, wandb):
    job = Job(logs, wandb)
    job.scalar(SOURCES_KEY, 1.0, 1), job.close()
    assert wandb.run.points() == [(f"tb/{SOURCES_KEY}", 1, 1.0)]


@pytest.mark.parametrize("then", ["restart", "sync"])
@pytest.mark.parametrize("ending", ["close", "kill"])
def test_all_is_deleted_but_event_files_and_journals(ending, then, logs, wandb):
    first = Job(logs, wandb, axes={"m": "micro"}, name="n")
    first.journal(kinds.SummaryChange(values={"loss": 9, "best": 1}, by_script=True))
    first.journal(kinds.AlertCall(title="t", text="", level="WARN"))
    first.scalar("m", 1.0, 7), first.train(range(5)).close()
    second = Job(logs, wandb).train(range(5, 10)).drain()
    second.client.upload(3), getattr(second, ending)()
    keep_only_streams(logs)
    Job(logs, wandb).close() if then == "restart" else sync(logs, wandb)
    assert sent(wandb) == [*losses(range(10)), ("m", 7, 1)]
    assert (wandb.run.axes, len(wandb.run.alerts)) == ({"m": "micro", "loss": "global_step"}, 1)
    assert (wandb.run.summary["loss"], wandb.run.summary["best"]) == (9 / 4, 1)
    assert [run[1:] for run in status(logs)] == [(11, 0)]


@pytest.mark.parametrize("lost", ["tbshim.json", "tbshim.state", "both"])
def test_each_of_a_folders_runs_is_found_again(lost, logs, wandb):
    Job(logs, wandb).train([1]).close(), Job(logs, wandb).train([2]).close()
    Job(logs, wandb, resume="never").train([3]).close(), Job(logs, wandb).train([4]).close()
    keep_only_streams(logs) if lost == "both" else (logs / lost).unlink()
    Job(logs, wandb).train([5]).close(), sync(logs, wandb)
    held = [run.points(run.received) for run in wandb.runs.values()]
    assert held == [losses([1, 2]), losses([3, 4, 5])]


def test_the_run_is_found_if_the_clocks_differ(logs, wandb):
    for step in range(12):
        Job(logs, wandb, machine=wandb.machine(skew=-100 * step)).train([step]).close()
    keep_only_streams(logs), sync(logs, wandb)
    assert sent(wandb) == losses(range(12))


def test_the_run_is_found_if_the_second_writer_began_it(logs, wandb):
    slow = Job(logs).train([1]).flush()
    next(logs.glob("*.journal")).rename(unseen := logs / "unseen")
    Job(logs, wandb).train([2]).close()
    unseen.rename(logs / f"tbshim-{slow.stream.name}.journal"), slow.kill()
    keep_only_streams(logs), sync(logs, wandb)
    assert sent(wandb) == losses([1, 2])


def test_the_run_that_replaced_a_deleted_one_is_found_again(logs, wandb):
    wandb.deleted.add(first := Job(logs, wandb).train([1]).close().run_id)
    del wandb.runs[first]
    sync(logs, wandb), keep_only_streams(logs), sync(logs, wandb)
    assert sent(wandb) == losses([1])


@pytest.mark.parametrize("then", ["sync", "a job"])
def test_other_writers_files_find_their_run(then, logs, wandb):
    write_plain_file(logs, range(5)), write_plain_file(logs, [scalar_event("b", 1, 0)], "b")
    sync(logs, wandb), keep_only_streams(logs)
    write_plain_file(logs, [5])
    sync(logs, wandb) if then == "sync" else Job(logs, wandb).close()
    assert sent(wandb) == [("b", 0, 1), *losses(range(6))]


def test_folders_that_only_begin_alike_have_their_own_runs(logs, tmp_path, wandb):
    write_plain_file(logs, range(3)), shutil.copytree(logs, tmp_path / "copy")
    Job(logs, wandb).train([10]).close(), Job(tmp_path / "copy", wandb).train([20]).close()
    held = [run.points() for run in wandb.runs.values()]
    assert held == [losses([0, 1, 2, 10]), losses([0, 1, 2, 20])]


def test_jobs_in_a_folder_and_in_its_copy_get_separate_runs_even_without_wandb(
    logs, tmp_path, wandb
):
    Job(logs).train([1]).close(), (copy := shutil.copytree(logs, tmp_path / "copy"))
    Job(logs).train([2]).close(), Job(copy).train([3]).close()
    for _ in range(2):
        sync(tmp_path, wandb), keep_only_streams(logs), keep_only_streams(copy)
        held = sorted(run.points(run.received) for run in wandb.runs.values())
        assert held == [losses([1, 2]), losses([1, 3])]


def log(kind, logs, steps):
    write_plain_file(logs, steps) if kind == "another writer" else Job(logs).train(steps).close()


@pytest.mark.parametrize("kind", ["tbshim", "another writer"])
def test_a_copy_is_replaced_by_a_newer_one(kind, logs, tmp_path, wandb):
    for steps in (range(5), range(5, 10)):
        log(kind, logs, steps)
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)  # as `rsync --delete` does
        sync(shutil.copytree(logs, tmp_path / "copy"), wandb)
    assert sent(wandb) == losses(range(10))


@pytest.mark.parametrize("is_online", [False, True])
def test_event_files_are_copied_and_synced_before_all_else(is_online, logs, tmp_path, wandb):
    job = Job(logs, wandb if is_online else None).train(range(10))
    job.scalar("pair", 1.0, 3, subfolder="pair_a"), job.close()
    copy = shutil.copytree(logs, tmp_path / "copy", ignore=shutil.ignore_patterns("tbshim*"))
    if is_online:
        wandb.runs.clear()  # it was another server
    sync(copy, wandb)
    sync(shutil.copytree(logs, copy, dirs_exist_ok=True), wandb)
    assert sent(wandb) == [*losses(range(10)), ("pair/a", 3, 1)]


def test_event_files_alone_add_nothing_to_the_run_that_their_job_made(logs, tmp_path, wandb):
    job = Job(logs, wandb).train(range(10)).drain()
    job.client.upload(6), job.kill()
    copy = shutil.copytree(logs, tmp_path / "copy", ignore=shutil.ignore_patterns("tbshim*"))
    sync(copy, wandb)
    sync(shutil.copytree(logs, copy, dirs_exist_ok=True), wandb)
    assert sent(wandb) == losses(range(10))


@pytest.mark.parametrize("kind", ["tbshim", "another writer"])
def test_an_unchanged_backup_sends_nothing_and_starts_no_run(kind, logs, tmp_path, wandb):
    log(kind, logs, range(5)), sync(logs, wandb)
    assert sync(shutil.copytree(logs, tmp_path / "backup"), wandb).outcomes[0].sent == 0
    assert (sent(wandb), wandb.run.starts) == (losses(range(5)), 1)


def test_an_older_backup_does_not_fail_the_run(logs, tmp_path, wandb):
    job = Job(logs, wandb).train(range(5)).drain()
    backup = shutil.copytree(logs, tmp_path / "backup")
    job.train(range(5, 10)).close(), sync(backup, wandb)
    assert (sent(wandb), wandb.run.exit_code, wandb.run.starts) == (losses(range(10)), 0, 1)
    assert [run[2] for run in status(backup)] == [0]


def test_a_backup_that_was_synced_still_gets_its_own_run_when_a_job_logs_in_it(
    logs, tmp_path, wandb
):
    Job(logs, wandb).train([1]).close()
    sync(backup := shutil.copytree(logs, tmp_path / "backup"), wandb)
    Job(backup, wandb).train([2]).close()
    assert [run.points() for run in wandb.runs.values()] == [losses([1]), losses([1, 2])]


@pytest.mark.parametrize("fault", ["is_readable", "keeps_sources"])
@pytest.mark.parametrize("steps", [range(10), range(0, 100, 10)])
def test_a_run_that_cannot_be_read_gets_no_row_twice(steps, fault, logs, wandb):
    job = Job(logs, wandb).train(steps).drain()
    job.client.upload(7), job.kill()
    setattr(wandb, fault, False)
    restart = Job(logs, wandb).train([100]).close()
    assert len(restart.reporter.warned("cannot tell which rows W&B has")) == 1
    assert sync(logs, wandb, fails=True, verifies=True)
    assert (sent(wandb), status(logs)[0][2] > 0) == (losses([*steps[:7], 100]), True)
    setattr(wandb, fault, True)
    sync(logs, wandb)
    assert sent(wandb) == losses([*steps, 100])


def test_a_value_that_is_logged_both_ways_has_one_count(logs, wandb, capsys):
    job = Job(logs)
    for step in range(10):
        job.scalar("loss", 0.1, step), job.wandb_log({"loss": 0.1}, step)
    job.close()
    assert status(logs) == [("never sent", 10, 10)]
    assert sync(logs, wandb).outcomes[0].sent == 10
    assert status(logs) == status(logs, wandb) == [("finished", 10, 0)]
    assert len(rebuild(logs, wandb).points()) == 10
    assert "uploading: 100%, 10 points" in capsys.readouterr().err


@pytest.mark.parametrize("knows_the_end", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        range(2500),
        range(0, 25_000, 10),
        range(10**9, 10**9 + 2500 * 10**6, 10**6),
        [*range(3), *range(10**12, 10**12 + 2497)],
    ],
    ids=["dense", "sparse", "far apart", "a leap"],
)
def test_each_request_is_sized_from_the_steps_and_at_most_one_follows_the_last_row(
    steps, knows_the_end, logs, wandb
):
    run = RunPath(None, None, Job(logs, wandb).train([0]).close().run_id)
    wandb.run.rows[:] = [{"_step": step} for step in steps]
    stop = steps[-1] + 1 if knows_the_end else 0
    rows = read_rows(wandb, run, range(stop), len(steps), STEP_LIMIT)
    assert [row["_step"] for row in rows] == list(steps)
    assert len(wandb.pages) <= 40
    assert steps[-1] in wandb.pages[-1 if knows_the_end else -2]  # the count is only a hint
    assert max(page.stop for page in wandb.pages) <= (stop or 300 * steps[-1])
