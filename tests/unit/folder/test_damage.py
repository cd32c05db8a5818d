"""Journals that are damaged, and the file systems of clusters."""

import errno
import fcntl
import math
import multiprocessing
import os
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from in_memory import MemoryWandb
from jobs import Job, SyncCommand, losses, status, sync

from tbshim._cli import run_status
from tbshim._cli.survey import Selection, survey_all
from tbshim._folder import formats, journal_file, leases, machine, record_kinds, state_file
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._runs import run_lease
from tbshim._runs.registry import Registry


def train_with_flushes(job, steps):
    """Each step has its own line in the journal."""
    for step in steps:
        job.train([step]).flush()
    return job


def missing(logs, server=None):
    """By `tbshim status`, which may also warn of the damage."""
    root = open_folder(logs, server.machine() if server else THIS_MACHINE)
    (folder,) = survey_all([root], Selection())
    (run,) = run_status.statuses_in(folder, server, on_problem=print)
    return run.missing + run.in_flight


@pytest.mark.parametrize("value", [0.1, math.nan, -math.inf, 2**70, "é", "\udc80", None])
def test_a_journal_line_keeps_values_that_strict_json_lacks(value, tmp_path):
    log = record_kinds.Log(1, False, False, {"x": value}, 1.5)
    line = journal_file.JournalLine(log, 3, 2.5)
    (path := tmp_path / "journal").write_bytes(journal_file.HEADER + line.to_bytes())
    assert repr(list(journal_file.lines_of(path))) == repr([line])


@pytest.mark.parametrize(("sent", "where"), [(0, 0.3), (100, 0.3), (100, 0.8)])
def test_zeros_in_the_middle_of_a_journal(sent, where, logs, wandb):
    job = train_with_flushes(Job(logs, wandb), range(sent)).deliver()
    train_with_flushes(job, range(sent, 610)).kill()
    (journal,) = logs.glob("*.journal")
    with journal.open("r+b") as file:
        file.seek(int(where * journal.stat().st_size))
        file.write(bytes(4096))
    assert missing(logs) == missing(logs, wandb) == 610 - sent
    SyncCommand(logs, wandb)(), SyncCommand(logs, wandb, verifies=True)()
    assert sorted(wandb.run.points(wandb.run.received)) == losses(range(610))
    assert missing(logs) == missing(logs, wandb) == 0


@pytest.mark.parametrize(("sent", "tear"), [(0, "cut"), (20, "zeros"), (80, "cut"), (80, "zeros")])
def test_a_requeued_job_that_ends_at_once_after_a_torn_journal(sent, tear, logs, wandb):
    job = train_with_flushes(Job(logs, wandb, scheduler_job="1"), range(sent)).deliver()
    train_with_flushes(job, range(sent, 100)).kill()
    (journal,) = logs.glob("*.journal")
    size = journal.stat().st_size
    os.truncate(journal, size // 2)
    if tear == "zeros":
        os.truncate(journal, size)
    Job(logs, wandb, scheduler_job="1", is_restart=True).train(range(100, 110)).close()
    assert missing(logs) == missing(logs, wandb) == 110 - len(wandb.run.points())
    SyncCommand(logs, wandb)()
    assert sorted(wandb.run.points(wandb.run.received)) == losses(range(110))
    assert missing(logs) == 0


def on_three_hosts(flock, work):
    """Call `work(rank, barrier)` in three processes at once, and return what each returns."""

    def refuse(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def run(rank):
        socket.gethostname = lambda: f"host{rank}"
        machine.this_host.cache_clear()
        # Each host has one process, which a lock within the host never blocks.
        fcntl.flock = refuse if flock == "ENOSYS" else lambda file, operation: None
        barrier.wait()
        results.put(work(rank, barrier))

    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(3, timeout=30), context.SimpleQueue()
    ranks = [context.Process(target=run, args=[rank], daemon=True) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    return [results.get() for _ in ranks]


@pytest.mark.parametrize("flock", ["ENOSYS", "within a host"])
def test_the_folders_lock_needs_no_posix_lock(flock, tmp_path):
    def count(rank, barrier):
        for _ in range(10):
            with state_file.locked(tmp_path):
                before = int(counter.read_text())
                time.sleep(0.001)  # another host that held the lock too would now get its turn
                counter.write_text(str(before + 1))

    lock, counter = tmp_path / formats.LOCK, tmp_path / "counter"
    lock.touch(), counter.write_text("0")
    on_three_hosts(flock, count)
    assert counter.read_text() == "30"


@pytest.mark.parametrize("flock", ["ENOSYS", "within a host"])
def test_three_ranks_on_three_hosts_start_at_once(flock, logs, monkeypatch):
    def start(rank, barrier):
        job = Job(logs, wandb := MemoryWandb(is_real_time=True), launch="l", rank=rank)
        job.train(range(3)).sync_once()
        barrier.wait()  # so that none is taken for dead
        return job._claim.home.record.id, bool(wandb.runs)

    def write_slowly(registry, runs):
        time.sleep(0.05)  # without a lock, all would have read the registry before any writes it
        write(registry, runs)

    write = Registry._write
    monkeypatch.setattr(Registry, "_write", write_slowly)
    run_ids, has_started = zip(*on_three_hosts(flock, start), strict=True)
    assert (len(set(run_ids)), sum(has_started)) == (1, 1)


@pytest.fixture
def second_host(wandb, monkeypatch):
    """Call it to look at the folder from another host, where a file's times are 60 s late.

    Leases are then watched in simulated time. It returns a machine for a process on that host.
    """

    def late(stat):
        def late_stat(*arguments, **options):
            real = stat(*arguments, **options)
            times = {"st_mtime": cached_at, "st_mtime_ns": int(cached_at * 1e9)}
            return os.stat_result(real, times)

        return late_stat

    def lease_of_its_own_host(folder, *arguments):
        with mock.patch.object(leases, "this_host", folder.machine.host):
            return new_content(folder, *arguments)

    def move_there():
        leases._held_here.clear(), run_lease._ids_in_use.clear()
        monkeypatch.setattr(leases, "this_host", lambda: "second")
        for name in ("stat", "fstat"):
            monkeypatch.setattr(os, name, late(getattr(os, name)))
        return wandb.machine(host="second")

    cached_at, new_content = time.time() - 60, leases._new_content
    simulated = SimpleNamespace(monotonic=lambda: wandb.now, sleep=wandb.clock.advance)
    simulated.time = time.time
    for module in (leases, run_status):
        monkeypatch.setattr(module, "time", simulated)
    monkeypatch.setattr(leases, "_new_content", lease_of_its_own_host)
    return move_there


def test_status_on_a_host_that_sees_file_times_late(logs, wandb, second_host):
    Job(logs, wandb).train(range(10)).deliver()
    second_host()
    for _ in range(4):
        assert status(logs) == [("live", 10, 0)]
        wandb.clock.advance(15)


def test_an_evaluator_on_a_host_that_sees_file_times_late(logs, wandb, second_host):
    trainer = Job(logs, wandb).train(range(10)).deliver()
    evaluator = Job(logs, wandb, machine=second_host(), role="evaluator")
    for step in range(4):
        evaluator.scalar("score", step / 4, step), evaluator.flush()
        wandb.clock.advance(15)
        evaluator.try_to_lead(takes_over=True)
        assert evaluator.uploader is None
    evaluator.close()
    assert (wandb.run.starts, wandb.run.exit_code) == (1, None)
    trainer.close()
    assert sorted(wandb.run.points()) == losses(range(10)) + losses(range(4), "score")
    assert (wandb.run.starts, wandb.run.exit_code) == (1, 0)


@pytest.mark.parametrize("lag", [0, 3])
@pytest.mark.parametrize("arrived", [0, 5, 10])
def test_a_sync_after_a_lost_node_ends_within_slurms_killwait(
    arrived, lag, logs, wandb, second_host
):
    wandb.lag = lag
    job = Job(logs, wandb).train(range(10)).deliver().train(range(10, 20)).drain()
    job.client.upload(arrived)
    job.train(range(20, 30)).kill()
    lost_at = wandb.now
    sync(logs, wandb, machine=second_host())
    assert wandb.now - lost_at <= 28
    assert wandb.run.points(wandb.run.received) == losses(range(30))
