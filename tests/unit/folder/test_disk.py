"""The queues for disk work, and writing a file atomically."""

import errno
import threading
from pathlib import Path

import pytest
from jobs import RecordingReporter, wait_until

from tbshim._base import reporter
from tbshim._base.threads import Flag
from tbshim._folder import leases
from tbshim._folder.machine import DiskQueue, atomic_write
from tbshim._uploader_process.main import StallWatch


def queue(errors=None):
    return DiskQueue("a file", lambda what, error: errors.append(error))


def test_tasks_run_in_order_and_an_error_costs_only_its_task():
    done, errors = [], []
    jobs = queue(errors)
    for number in range(100):
        last = jobs.put(lambda number=number: done.append(number // (number != 50)))
    assert last.wait(30)
    assert (done, len(errors)) == ([*range(50), *range(51, 100)], 1)


def test_hung_queues_block_neither_tasks_nor_timers_of_another():
    release, rang = Flag(), Flag()
    healthy, hung = queue(), [queue() for _ in range(5)]
    healthy.put_later(0.01, rang.set)
    behind = [(jobs.put(release.wait), jobs.put())[1] for jobs in hung]
    assert healthy.put().wait(30)
    assert rang.wait(30)
    assert not any(flag.is_set for flag in behind)
    release.set()
    assert all(flag.wait(30) for flag in behind)


def test_many_queues_share_a_few_threads():
    threads = set()
    before = threading.active_count()
    for _ in range(200):
        assert queue().put(lambda: threads.add(threading.get_ident())).wait(30)
    assert len(threads) < before + 10


def test_a_failed_replacement_leaves_the_old_file_and_no_temporary_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as file:
        file.write(b"ne")
        raise OSError("full")
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, b"old")]


def test_a_lease_that_cannot_be_read_is_not_free(logs, monkeypatch):
    def stale(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    (lease := logs.with_suffix(".lease")).touch()
    monkeypatch.setattr(Path, "open", stale)
    assert leases.state_of(lease) is leases.LeaseState.UNDECIDED


def test_an_error_in_the_stall_watch_is_logged(monkeypatch):
    monkeypatch.setattr(reporter, "_process_reporter", lines := RecordingReporter())
    quotients = iter([0])
    StallWatch(lambda: [1 / n for n in quotients], print).start()
    wait_until(lambda: lines.warned("stall watch failed: ZeroDivisionError"))
