"""An uploader in a trainer leaves the GIL to training, unless the program is waiting for it."""

import itertools
import threading

import pytest
from readback import losses, offline_run, points, wait_until

from tbshim import SummaryWriter, WandBConfig
from tbshim._base.threads import pace


@pytest.fixture
def rests(monkeypatch):
    """The thread of each rest. Every item takes a second, and a rest no time."""
    threads = []
    monkeypatch.setattr(pace, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(pace, "sleep", lambda _: threads.append(threading.current_thread().name))
    return threads


def write_without_wandb(logs, new_style=False):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        for name, step, value in losses(range(500)):
            writer.add_scalar(name, value, step, new_style=new_style)


@pytest.mark.parametrize("new_style", [True, False])
def test_healing_rests_as_it_goes(new_style, logs, rests):
    write_without_wandb(logs, new_style)
    with SummaryWriter(logs, config=WandBConfig(mode="offline", standby=False)) as writer:
        writer.add_scalar("loss", 124.75, 499), writer.add_scalar("loss", 125.0, 500), writer.url
        wait_until(lambda: rests.count("tbshim W&B") >= 500)
    assert set(rests) <= {"tbshim W&B", "tbshim disk"}  # the monitor may have begun to confirm
    assert set(points(offline_run(logs).rows)) == set(losses(range(501)))


def test_healing_does_not_rest_once_close_is_waiting(logs, rests):
    """Without a project, one step does not start the upload."""
    write_without_wandb(logs)
    with SummaryWriter(logs, config=WandBConfig(mode="offline", standby=False)) as writer:
        writer.add_scalar("loss", 125.0, 500)
    assert (rests, points(offline_run(logs).rows)) == ([], losses(range(501)))
