"""The commands' paths and filters as people give them, and `--id`."""

import os
from pathlib import Path

import pytest
from jobs import Job, SyncCommand, command, losses, scalar_event, status, sync, write_plain_file

from tbshim._cli.survey import roots_of
from tbshim._folder.log_folder import open_folder

FILE = "events.out.tfevents.a"


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("runs/lr1", "runs/lr2", "runs/private/seed1", "scratch/123"):
        write_plain_file(tmp_path / folder, range(3))
    write_plain_file(tmp_path / "runs/lr1/pair_a", [scalar_event("pair", 1, 0)], "b")
    Path("runs/notes.txt").touch()
    Path("runs/linked").symlink_to("../scratch/123")
    Path("alias").symlink_to("runs")


def names(capsys, *arguments):
    exit_code, text = command(capsys, "sync", "--dry-run", *arguments)
    assert exit_code == 0, text
    return [line.split()[0] for line in text.splitlines() if not line.startswith(" ")]


@pytest.mark.parametrize(
    ("paths", "taken"),
    [
        ("runs/lr1 runs/lr2/", ["lr1", "lr2"]),
        ("runs/lr1 alias/lr1/ ~/runs/lr1/pair_a", ["runs/lr1"]),
        ("runs/linked runs/lr2 runs/notes.txt", ["linked", "lr2"]),
        ("runs/*", ["linked", "lr1", "lr2", "private/seed1"]),
        (f"runs/lr2/{FILE}", ["lr2"]),
        ("runs/lr1/pair_a", ["lr1"]),
        ("runs/private runs/private/seed1", ["seed1"]),
    ],
)
def test_paths(paths, taken, capsys):
    assert names(capsys, *paths.split()) == taken


@pytest.mark.parametrize(
    ("root", "private"),
    [
        *((root, "private") for root in ("runs", "alias/", "runs/*", "~/runs")),
        ("alias/", "runs/private"),
        ("runs/*", "./alias/private/"),
        ("runs", "~/runs/priv*"),
        ("~/runs", f"runs/private/seed1/{FILE}"),
    ],
)
def test_a_filter_takes_any_way_to_a_folder(root, private, capsys):
    assert names(capsys, root, "--exclude-runs", private) == ["linked", "lr1", "lr2"]
    assert names(capsys, root, "--include", private) == ["private/seed1"]


def test_a_filter_by_the_target_of_a_link(capsys):
    assert names(capsys, "runs", "--include", os.path.abspath("scratch")) == ["linked"]


@pytest.mark.parametrize("flag", ["--include", "--exclude-runs"])
@pytest.mark.parametrize("text", ["privat", "runs/privat", "seed", "*debug*", "scratch"])
def test_a_filter_that_matches_no_folder_is_refused(flag, text, capsys):
    exit_code, printed = command(capsys, "sync", "runs/lr1", "runs/private", flag, f"lr1,{text}")
    assert (exit_code, f"{flag} {text!r} matches no folder" in printed) == (1, True)
    assert not list(Path().rglob("tbshim*"))


@pytest.mark.parametrize("path", ["runs/lr3", "runs/notes.txt"])
def test_a_path_without_logs_is_named(path, capsys):
    exit_code, printed = command(capsys, "status", path)
    assert (exit_code, f"{path} is not a folder" in printed) == (2, True)


def test_status_advises_a_sync_of_no_more_than_it_has_shown(capsys):
    _, printed = command(capsys, "status", "runs/lr1", "runs/private", "--exclude-runs", "private")
    assert printed.endswith("tbshim sync runs/lr1 runs/private --exclude-runs=private\n")


def test_a_url_stays_one_if_the_state_folder_is_a_link(tmp_path):
    (tmp_path / "state").symlink_to("scratch")
    (root,) = roots_of([open_folder("s3://bucket/run")])
    assert str(open_folder(root)) == "s3://bucket/run"


def join(logs, wandb):
    joining = SyncCommand(logs, wandb)
    joining.selection.run_id = "x"
    assert not joining().has_failed, joining.reporter.lines


def resume_in(folder, steps):
    write_plain_file(folder, [scalar_event("loss", step / 4, step, 1000 + step) for step in steps])


def test_id_joins_folders_oldest_first(logs, wandb):
    resume_in(logs / "Nov30", range(3)), resume_in(logs / "Dec01", range(3, 5))
    join(logs, wandb)
    Job(logs / "Dec02").train(range(5, 9)).close()
    join(logs, wandb), join(logs, wandb)
    resume_in(logs / "Dec01", [9])
    sync(logs, wandb)  # each folder remembers its run
    assert (list(wandb.runs), wandb.run.labels) == (["x"], {"name": "x"})
    assert wandb.run.points(wandb.run.received) == losses(range(10))
    assert [missing for _, _, missing in status(logs, wandb)] == [0, 0, 0]


def test_folders_that_were_synced_apart_keep_their_runs_too(logs, wandb):
    resume_in(logs / "a", range(3)), resume_in(logs / "b", range(3, 5))
    sync(logs, wandb, project="p")
    join(logs, wandb), join(logs, wandb)
    joined = wandb.runs["x"]
    assert (joined.project, joined.points(joined.received)) == ("p", losses(range(5)))
    resume_in(logs / "b", [5])
    sync(logs, wandb)
    assert sorted(len(run.rows) for run in wandb.runs.values()) == [3, 3, 5]


def test_a_left_over_run_id_gets_a_warning(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "old")
    assert "pass --id old" in command(capsys, "sync", "--dry-run", "runs")[1]
    assert "WANDB_RUN_ID" not in command(capsys, "sync", "--dry-run", "runs", "--id=x")[1]
    assert "argument --id" in command(capsys, "sync", "runs", "--id=a/b")[1]
