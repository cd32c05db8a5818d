"""A full queue waits while the disk makes progress, and drops points only when it is stuck."""

import threading
import time

import pytest
from readback import losses, scalars

from tbshim import SummaryWriter, WandBConfig
from tbshim._folder.machine import Machine
from tbshim._writer.dispatch import SLOTS, call_queue

LIMIT = 100


@pytest.fixture
def writer(logs, monkeypatch):
    monkeypatch.setattr("tbshim._base.records.MAX_QUEUED_POINTS", LIMIT)
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        yield writer


def delay_writes(monkeypatch, delay):
    append = Machine.append
    monkeypatch.setattr(Machine, "append", lambda *arguments: (delay(), append(*arguments)))


def test_a_burst_waits_for_a_slow_disk_in_bounded_memory(writer, logs, monkeypatch, warned):
    delay_writes(monkeypatch, lambda: time.sleep(0.01))
    counts = writer._tbshim_session.appender.counts
    for step in range(30 * LIMIT):
        writer.add_scalar("loss", step / 4, step)
        assert len(call_queue) <= LIMIT * SLOTS
        assert step - counts.published <= 4 * LIMIT
    writer.close()
    assert (scalars(logs), warned()) == (losses(range(30 * LIMIT)), [])


@pytest.mark.parametrize("stuck", ["disk", "dispatcher"])
def test_a_burst_gets_past_what_is_stuck_and_counts_its_losses(
    stuck, time_flies, writer, logs, monkeypatch, warned
):
    """If each call waited, they would take ten minutes."""
    back = threading.Event()
    if stuck == "disk":
        delay_writes(monkeypatch, back.wait)
    else:
        writer._tbshim_session.queue.put_task(back.wait)
    with time_flies():
        for step in range(30 * LIMIT):
            writer.add_scalar("loss", step / 4, step)
    back.set()
    writer.close()
    dropped = writer.stats()["tensorboard"]["dropped"]
    assert dropped == 30 * LIMIT - len(scalars(logs)) > 20 * LIMIT
    assert warned("points are dropped")
