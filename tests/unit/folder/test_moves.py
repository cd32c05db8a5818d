"""Files and folders that are moved, copied in part, or on a disk that misbehaves."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from jobs import Job, losses, status, sync, write_plain_file
from simulated import Clock, SimulatedMachine

from tbshim._folder import formats, leases, state_file
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.log_folder import LogFolder

EVENT_FILES, OUR_FILES = ["*tfevents*"], ["tbshim*"]


def move_aside(logs, patterns, to):
    (logs / to).mkdir()
    for path in [path for pattern in patterns for path in logs.glob(pattern)]:
        path.rename(logs / to / path.name)


@pytest.mark.parametrize("moved", [EVENT_FILES, OUR_FILES, EVENT_FILES + OUR_FILES])
@pytest.mark.parametrize("is_online", [True, False])
def test_files_that_are_moved_aside_at_each_restart(is_online, moved, logs, wandb):
    for attempt in range(3):
        if attempt:
            move_aside(logs, moved, f"run_{attempt - 1}")
        steps = range(10 * attempt, 10 * attempt + 10)
        Job(logs, wandb if is_online else None).train(steps).kill()
    sync(logs, wandb), sync(logs, wandb)
    assert (wandb.run.points(), status(logs)) == (losses(range(30)), [("killed", 30, 0)])


def test_no_file_is_moved_and_a_folder_from_elsewhere_stays_its_own(logs, tmp_path, wandb):
    Job(tmp_path / "old").train([7]).close(), Job(logs).train([1]).close()
    move_aside(logs, ["tbshim*", "*tfevents*"], "run_1")
    (tmp_path / "old").rename(logs / "run_0")
    before = set(logs.glob("run_1/*"))
    Job(logs, wandb).train([2]).close(), sync(logs, wandb)
    assert sorted(run.points() for run in wandb.runs.values()) == [losses([1, 2]), losses([7])]
    assert set(logs.glob("run_1/*")) == before


def test_a_run_0_that_is_a_run_of_its_own_stays_one(logs, wandb):
    Job(logs / "run_0", wandb).train([1]).close(), Job(logs / "run_1").train([2]).close()
    Job(logs, wandb).train([3]).close(), sync(logs, wandb)
    assert sorted(run.points() for run in wandb.runs.values()) == [losses([n]) for n in (1, 2, 3)]


@pytest.mark.parametrize("new_name", ["run_0/{}", "{}.bak", "renamed.tfevents.1", ".{}.a1B2c3"])
@pytest.mark.parametrize("how", [shutil.move, shutil.copy])
@pytest.mark.parametrize("is_ours", [False, True])
def test_an_event_file_is_known_under_another_name(is_ours, how, new_name, logs, wandb):
    Job(logs).train(range(10)).kill() if is_ours else write_plain_file(logs, range(10))
    sync(logs, wandb)
    (path,) = logs.glob("*tfevents*")
    (logs / "run_0").mkdir()
    if is_ours and "{}" not in new_name:
        new_name += path.name
    how(path, logs / new_name.format(path.name))
    write_plain_file(logs, [10], "z"), sync(logs, wandb)
    assert wandb.run.points() == losses(range(11))
    assert [run[1:] for run in status(logs)] == [(11, 0)]


def test_half_a_file_under_rsyncs_temporary_name(logs, tmp_path, wandb):
    complete = write_plain_file(tmp_path / "source", range(20))
    logs.mkdir()
    temporary = logs / f".{complete.name}.Xy12Ab"
    temporary.write_bytes(complete.read_bytes()[: complete.stat().st_size // 2])
    sync(logs, wandb)
    assert 0 < len(wandb.run.rows) < 20
    temporary.unlink(), shutil.copy(complete, logs), sync(logs, wandb)
    assert wandb.run.points() == losses(range(20))


@pytest.mark.parametrize("state", ["no journal", "short journal", "short events", "no events"])
def test_a_folder_that_is_synced_while_half_copied(state, logs, tmp_path, wandb):
    job = Job(source := tmp_path / "source", axes={"* vs samples": "samples"})
    for step in range(100):
        job.train([step]).scalar("rate vs samples", 0.5, 8 * step)
        job.flush() if step % 20 == 0 else None
    job.close()
    shutil.copytree(source, logs)
    (path,) = logs.glob("*.journal" if "journal" in state else "*tfevents*")
    path.unlink() if "no" in state else os.truncate(path, path.stat().st_size - 1400)
    sync(logs, wandb, fails=False) if state != "no events" else None
    shutil.copytree(source, logs, dirs_exist_ok=True)
    sync(logs, wandb), sync(logs, wandb)
    rates = [("rate vs samples", 8 * step, 0.5) for step in range(100)]
    assert sorted(wandb.run.points()) == losses(range(100)) + rates
    assert (status(logs), wandb.run.exit_code) == ([("finished", 200, 0)], 0)


@pytest.mark.parametrize("exit_code", [0, 3])
def test_a_folder_that_is_renamed_under_a_live_writer(exit_code, logs, tmp_path, wandb):
    job = Job(logs, wandb).train(range(10)).sync_once()
    old = logs.rename(tmp_path / "old")
    assert status(old)[0][0] == "live"
    job.train(range(10, 20)).sync_once().close(exit_code)
    for folder in (old, logs, old):
        sync(folder, wandb)
    Job(logs, wandb).train([20]).close(exit_code)
    assert (wandb.run.points(), wandb.run.exit_code) == (losses(range(21)), exit_code)
    assert [run[2] for run in status(old) + status(logs)] == [0, 0]


@pytest.mark.parametrize("later_steps", [0, 10])
@pytest.mark.parametrize("read_steps", [0, 5])
def test_points_that_are_unread_when_their_folder_is_renamed_reach_the_run(
    read_steps, later_steps, logs, tmp_path, wandb
):
    job = Job(logs, wandb).train(range(read_steps)).sync_once()
    job.train(range(read_steps, 10)).flush()
    old = logs.rename(tmp_path / "old")
    job.train(range(10, 10 + later_steps)).close()
    assert wandb.run.points() == losses(range(10 + later_steps))
    sync(old, wandb), sync(logs, wandb)
    assert wandb.run.points() == losses(range(10 + later_steps))


def test_thinning_goes_on_across_a_rename(logs, tmp_path, wandb):
    job = Job(logs, wandb, every=4).train(range(10)).flush()
    logs.rename(tmp_path / "old")
    job.train(range(10, 20)).close()
    assert wandb.run.points() == losses([0, 4, 8, 12, 16, 19])


def test_rows_that_were_lost_are_read_again_from_a_folder_that_was_renamed_twice(
    logs, tmp_path, wandb
):
    job = Job(logs, wandb)
    for part in range(3):
        if part:
            logs.rename(tmp_path / f"old{part}")
        job.train(range(10 * part, 10 * part + 10)).sync_once()
    assert not wandb.run.rows
    wandb.faults.append(("check", ConnectionError("wandb-core died")))
    job.close()
    assert wandb.run.points() == losses(range(30))


def test_a_job_leaves_no_folder_open(logs, wandb):
    def open_folders():
        return [path for path in Path("/proc/self/fd").iterdir() if path.resolve() == logs]

    job = Job(logs, wandb).train([1]).sync_once().sync_once()
    assert open_folders()
    job.close()
    assert not open_folders()


def test_a_read_only_folder_keeps_its_run_when_it_is_moved(logs, tmp_path, wandb):
    write_plain_file(logs, range(5))
    logs.chmod(0o555), sync(logs, wandb)
    copy = shutil.copytree(logs, tmp_path / "copy")
    assert status(copy) == [("never sent", 5, 5)]
    moved = logs.rename(tmp_path / "moved")
    assert status(moved) == [("finished", 5, 0)]
    sync(moved, wandb)
    assert wandb.run.points() == losses(range(5))


@pytest.mark.parametrize("how", ["copy", "another project"])
def test_what_a_rewind_cut_off_stays_out_of_a_copy(how, logs, tmp_path, wandb):
    Job(logs, wandb, run_id="a", project="p").train(range(10)).close()
    Job(logs, wandb, run_id="a", resume_from="a?_step=4").train([5, 6]).close()
    if how == "copy":
        Job(shutil.copytree(logs, tmp_path / "copy"), wandb).close()
    else:
        sync(logs, wandb, project="another")
    assert [run.points() for run in wandb.runs.values()] == [losses(range(7))] * 2


@pytest.mark.parametrize("start", ["fresh", "named", "restart"])
def test_a_full_disk_at_the_start_makes_no_second_run(start, logs, wandb, monkeypatch):
    def write_in_place(machine, path, *how, **options):
        if failures:
            failures.pop()
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(machine, path, *how, **options)

    earlier = losses([0]) if start == "restart" and Job(logs, wandb).train([0]).close() else []
    failures = [1] * 3
    original = SimulatedMachine.write_in_place
    monkeypatch.setattr(SimulatedMachine, "write_in_place", write_in_place)
    job = Job(logs, wandb, **{"run_id": "abc"} if start == "named" else {}).train([1]).deliver()
    assert not failures
    job.train([2]).close()
    Job(logs, wandb).train([3]).close(), sync(logs, wandb)
    assert wandb.run.points() == earlier + losses([1, 2, 3])
    assert (list(wandb.runs) == ["abc"], len(job.reporter.warned())) == (start == "named", 1)


def test_fields_of_a_later_release_are_kept(logs, wandb):
    Job(logs, wandb).train([1]).close()
    stored = json.loads((path := logs / "tbshim.json").read_text())
    stored["news"] = stored["runs"][0]["news"] = {"a": 1}
    path.write_text(json.dumps(stored))
    Job(logs, wandb).train([2]).close()
    stored = json.loads(path.read_text())
    assert stored["news"] == stored["runs"][0]["news"] == {"a": 1}
    assert wandb.run.points() == losses([1, 2])


def test_inodes_that_change_at_each_stat(logs, wandb, monkeypatch):
    def with_new_inode(stat):
        def changed(*arguments, **options):
            real = stat(*arguments, **options)
            times = {name: getattr(real, name) for name in ("st_mtime", "st_mtime_ns")}
            return os.stat_result((real.st_mode, next(inodes), *real[2:]), times)

        return changed

    inodes = iter(range(10**6))
    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, with_new_inode(getattr(os, name)))
    job = Job(logs, wandb).train(range(3)).flush()
    monkeypatch.setattr(leases, "_held_here", {})  # look at it as another process would
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert (status(logs)[0][0], sync(logs, wandb, fails=True).outcomes[0].sent) == ("live", 0)
    monkeypatch.undo()
    job.close()
    assert set(leases.states_in(job.folder).values()) <= {LeaseState.FREE}


def test_a_leader_notices_that_its_lease_was_taken(tmp_path):
    folder = LogFolder(tmp_path, SimulatedMachine(clock := Clock()))
    state_file.create_files(tmp_path), (own_file := tmp_path / "tbshim-w.lease").touch()
    first = Lease(folder, path := tmp_path / "tbshim-a.run.lease", own_file)
    second = Lease(folder, path, own_file, LeaseState.FINISHING)
    assert not first.is_lost()
    clock.advance(folder.heartbeat_seconds)
    assert first.is_lost()
    first.release()
    assert (bool(state_file.read(path)), second.is_lost()) == (True, False)
    second.release()
    assert state_file.read(path) is None


@pytest.mark.parametrize("is_beating", [True, False])
def test_the_lock_of_another_host_is_broken_only_once_that_is_silent(
    is_beating, tmp_path, monkeypatch
):
    def sleep(seconds):
        """Let time pass. The holder releases the lock after a minute."""
        clock.advance(seconds)
        if is_beating:
            holder._write(state_file._HEARTBEAT, str(clock.now).encode())
        if clock.now >= 60:
            holder._write(state_file._HOLDER, b"")

    (path := tmp_path / formats.LOCK).touch()
    holder, clock = state_file._FileLock(path), Clock()
    holder._write(state_file._HOLDER, json.dumps(["another host", 1, 1.0, "token"]).encode())
    monkeypatch.setattr(
        state_file, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now)
    )
    with state_file.locked(tmp_path):
        assert clock.now >= 60 if is_beating else 5 < clock.now < 7


def test_files_that_are_moved_aside_between_renamings_keep_their_run(logs, wandb):
    for attempt in range(6):
        Job(logs, wandb).train([attempt]).close()
        if attempt % 2:
            files = [path for path in logs.iterdir() if path.is_file()]
            (aside := logs / f"run_{attempt // 2}").mkdir()
            for path in files:
                path.rename(aside / path.name)
        else:
            logs = logs.rename(f"{logs}+")
    Job(logs, wandb).train([6]).close(), sync(logs, wandb)
    assert wandb.run.points() == losses(range(7))
