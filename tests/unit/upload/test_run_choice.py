"""Which run a stream gets, and how the folder remembers it."""

import json
import shutil

import pytest
from jobs import Job, losses, records, status, sync

from tbshim._folder import formats
from tbshim._runs.protocols import RunDeleted
from tbshim._runs.run_record import RunRecord


def train(logs, wandb, steps, **settings):
    return Job(logs, wandb, **settings).train(steps).close().run_id


@pytest.mark.parametrize("change", [{"run_id": "mine"}, {"resume": "never"}, {"project": "other"}])
def test_what_starts_a_new_run_which_later_restarts_continue(change, logs, wandb):
    first = train(logs, wandb, range(3), project="p")
    second = train(logs, wandb, range(3, 6), **{"project": "p", **change})
    assert train(logs, wandb, range(6, 9)) == second == change.get("run_id", second)
    assert wandb.runs[first].points() == losses(range(3))
    assert wandb.runs[second].points() == losses(range(3, 9))


def test_a_project_in_other_letters_is_the_same(logs, wandb):
    assert train(logs, wandb, [1], project="gpt") == train(logs, wandb, [2], project="GPT")


def test_a_deleted_run_is_replaced_unless_the_user_named_it(logs, wandb):
    wandb.deleted.add(first := train(logs, wandb, range(3)))
    with pytest.raises(RunDeleted):
        train(logs, wandb, [], run_id=first)
    second = train(logs, wandb, range(3, 6))
    assert train(logs, wandb, range(6, 9)) == second != first
    assert wandb.runs[second].points() == losses(range(3, 9))


def test_a_copy_gets_its_own_run_and_a_moved_folder_keeps_its(logs, tmp_path, wandb):
    first = train(logs, wandb, range(5))
    copy = shutil.copytree(logs, tmp_path / "copy")
    assert status(copy) == [("finished", 5, 0)]
    job = Job(copy, wandb).train(range(100, 105)).close()
    assert len(job.reporter.warned("is a copy")) == 1
    moved = logs.rename(tmp_path / "moved")
    assert train(moved, wandb, range(5, 10)) == first
    assert train(copy, wandb, [105]) == job.run_id != first
    sync(tmp_path, wandb)
    assert wandb.runs.pop(first).points() == losses(range(10))
    assert wandb.run.points() == losses([*range(5), *range(100, 106)])


@pytest.mark.parametrize("content", ['{"version": 1, "ru', "[]", '{"runs": [{}]}'])
def test_an_unreadable_registry_is_named_and_kept(content, logs, wandb):
    logs.mkdir()
    (logs / "tbshim.json").write_text(content)
    job = Job(logs, wandb).train(range(3)).close()
    assert train(logs, wandb, range(3, 6)) == job.run_id
    assert len(job.reporter.warned(f"cannot read {logs / 'tbshim.json'}")) == 1
    assert records(logs, "*.unreadable")[0].read_bytes() == content.encode()


def test_every_stored_field_is_read_and_written_under_its_name():
    stored = json.loads("""{
        "id": "i", "seat": "rank3", "project": "p", "entity": "e", "name": "n", "url": "u",
        "labels": {"name": "l"}, "given": {"group": "g"}, "added_axes": [{"x": "y"}],
        "axes": {"m": "s"}, "exclude": ["q"], "rename": {"o": "w"}, "exit_code": 7,
        "is_offline": true, "unconfirmed_files": "d", "is_shared": true, "part_of": "z",
        "copied_from": ["c"], "written_in": "/w", "rebuilt_at": 2.5, "all_branches": true,
        "is_rebuilt": true}""")
    record = formats.from_plain(stored, RunRecord)
    assert formats.to_plain(record) == stored | {"streams": formats.to_plain(record.streams)}
    assert (record.key, record.wandb_id, record.media_folder) == ("rank3", "z", "d")


def test_the_run_that_replaces_a_deleted_one_is_no_longer_part_of_it(logs, wandb):
    Job(logs, run_id="abc").train(range(3)).close(), sync(logs, wandb)
    registry = json.loads((logs / "tbshim.json").read_text())
    registry["runs"][0] |= {"id": "abc-2", "part_of": "abc"}
    (logs / "tbshim.json").write_text(json.dumps(registry))
    del wandb.runs["abc"]
    wandb.deleted.add("abc")
    sync(logs, wandb), sync(logs, wandb)
    assert wandb.run.points() == losses(range(3))
