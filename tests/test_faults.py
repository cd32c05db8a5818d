"""The server, wandb's core process and the disk fail; training goes on.

A test program that reaches `pause()` during a fault shows that no call waited for it. One that
ends while the fault lasts shows that closing is bounded.
"""

import os
import signal

import numpy as np
import pytest
from readback import losses, offline_run, points, scalars, wait_until

from tbshim import SummaryWriter

TWO_HALVES = """
    writer = SummaryWriter("logs", config=WandBConfig(close_timeout=float(sys.argv[1])))
    train(writer, range(10))
    writer.flush_all()
    pause()
    train(writer, range(10, int(sys.argv[2])))
    writer.flush_all(), writer.flush()
    pause()
    {ending}
"""
WITH_CLOSE = TWO_HALVES.format(ending="writer.close(); print(writer.stats()['wandb'])")
WITHOUT_CLOSE = TWO_HALVES.format(ending="")


def break_server(server, fault):
    server.stop() if fault == "down" else server.set_fault(fault)


def mend_server(server, fault):
    server.start() if fault == "down" else server.set_fault(None)


def first_half(program, server, source, close_timeout=60, steps=20):
    job = program(source, close_timeout, steps).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 10)
    return job


@pytest.mark.parametrize("fault", ["down", "hang", 500])
def test_unreachable_at_the_start_the_backlog_arrives_later(fault, program, server):
    break_server(server, fault)
    job = program(WITH_CLOSE, 60, 20).wait_paused().resume().wait_paused()
    assert scalars("logs") == losses(range(20))
    wait_until(lambda: job.said("retrying in the background"))
    mend_server(server, fault)
    job.resume().ends()
    assert points(server.run.rows, "_step") == losses(range(20))
    assert len(job.said()) == 1


@pytest.mark.parametrize("fault", ["down", 429])
def test_an_outage_in_the_middle_loses_nothing(fault, program, server):
    job = first_half(program, server, WITH_CLOSE)
    break_server(server, fault)
    job.resume().wait_paused()
    wait_until(lambda: fault == "down" or server.faults_served > 2)
    mend_server(server, fault)
    job.resume().ends()
    assert points(server.run.rows) == losses(range(20))


@pytest.mark.parametrize("source", [WITH_CLOSE, WITHOUT_CLOSE], ids=["close", "exit"])
@pytest.mark.parametrize("fault", ["hung start", 429, "hang", "frozen core"])
def test_the_end_is_bounded_and_counts_what_is_left(fault, source, program, server, sync, logs):
    if fault == "hung start":
        server.set_fault("hang")
        job = program(source, 2, 3000).wait_paused()
    else:
        job = first_half(program, server, source, close_timeout=2, steps=3000)
        job.core().send_signal(signal.SIGSTOP) if fault == "frozen core" else server.set_fault(
            fault
        )
    job.resume().wait_paused().resume().ends()

    assert scalars(logs) == losses(range(3000))
    assert job.said()[-1].endswith(
        f"3,000 points were not delivered to W&B; to send them, run: tbshim sync {logs}"
    )
    assert "Traceback" not in job.stderr
    server.set_fault(None)
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(3000))


@pytest.mark.parametrize("uploading", [True, False])
def test_a_killed_core_is_replaced_and_the_run_resumed(uploading, program, server):
    job = first_half(program, server, WITH_CLOSE)
    if uploading:
        job.core().kill()
        job.resume().wait_paused()
    else:  # the core takes rows with it that the server never got
        server.set_fault(500)
        job.resume().wait_paused()
        wait_until(lambda: any(b'global_step\\":10' in body for body in server.bodies))
        job.core().kill()
        server.set_fault(None)
    job.resume().ends()
    assert points(server.run.rows, "_step") == losses(range(20))
    assert "'delivered': 20, 'pending': 0, 'dropped': 0" in job.stdout
    assert server.run.exit_code == 0


def test_a_killed_core_of_an_offline_run(program, logs):
    job = program(WITH_CLOSE, 60, 20).wait_paused()
    wait_until(lambda: any(ledger.stat().st_size for ledger in logs.glob("*.ledger")))
    job.core().kill()
    job.resume().wait_paused().resume().ends()
    run = offline_run(logs)
    assert (points(run.rows, "_step"), len(run.ids)) == (losses(range(20)), 1)


@pytest.mark.parametrize("when", ["start", "middle"])
def test_a_refused_key_is_reported_once(when, program, server):
    job = first_half(program, server, WITH_CLOSE) if when == "middle" else None
    server.set_fault(401)
    job = job or program(WITH_CLOSE, 60, 20).wait_paused()
    job.resume().wait_paused().resume().ends()
    assert len(job.said("W&B refused the API key")) == 1
    assert "20 points were not delivered" in job.said()[-1]
    assert "'state': 'failed'" in job.stdout
    assert scalars("logs") == losses(range(20))


def test_one_stray_401_does_not_end_the_uploads(program, server):
    job = first_half(program, server, WITH_CLOSE)
    server.uploads_to_refuse = 1
    job.resume().wait_paused().resume().ends()
    assert server.uploads_to_refuse == 0
    assert points(server.run.rows) == losses(range(20))


def test_when_init_fails_training_goes_on_with_event_files(program, server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "absent")
    monkeypatch.setenv("WANDB_RESUME", "must")
    job = program(WITH_CLOSE, 60, 20).wait_paused().resume().wait_paused().resume().ends()
    assert scalars("logs") == losses(range(20))
    assert len(job.said("W&B refused the run")) == 1
    assert "'dropped': 20" in job.stdout
    assert not server.runs


def test_a_stop_request_does_not_interrupt_training(program, server):
    server.stop_requested = True
    job = program(WITH_CLOSE, 60, 20).wait_paused()
    wait_until(lambda: job.said("asked the run to stop"))
    job.resume().wait_paused().resume().ends()
    assert points(server.run.rows) == losses(range(20))


def test_a_full_disk_delays_events_and_loses_none(program, logs):
    source = """
        import resource
        writer = SummaryWriter("logs", config=WandBConfig(mode="disabled"))
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2001, unlimited[1]))  # in mid-record
        for start in range(0, 300, 100):
            train(writer, range(start, start + 100))
            writer.flush()
        print(writer.stats()["tensorboard"])
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        train(writer, range(300, 400))
    """
    job = program(source).ends()
    assert "'state': 'retrying', 'delivered': 0, 'pending': 300" in job.stdout
    assert len(job.said()) == len(job.said("cannot write events")) == 1
    assert scalars(logs) == losses(range(400))


def test_a_hung_disk_stalls_neither_training_nor_wandb(program, server, logs):
    source = """
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=3))
        pause()
        train(writer, range(10))
        writer.flush_all()
        for _ in range(20):  # only the first of them waits
            writer.flush()
    """
    job = program(source).wait_paused()
    (file,) = logs.glob("*tfevents*")
    file.unlink()
    os.mkfifo(file)  # opening it waits for a reader, and none comes
    job.resume().ends()
    assert points(server.run.rows) == losses(range(10))
    assert "10 points are not in the event files" in job.said()[-1]


def test_a_stuck_wandb_drops_past_its_bound_and_costs_the_event_files_nothing(program, server):
    source = """
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=0))
        for start in range(0, 1_200_000, 100_000):
            train(writer, range(start, start + 100_000))
            writer.flush()
        for output in writer.stats().values():
            print(*output.values())
    """
    server.set_fault("hang")
    job = program(source).ends()
    files, (state, delivered, pending, dropped) = map(str.split, job.stdout.splitlines())
    assert files == ["running", "1200000", "0", "0"]
    assert (state, delivered, int(pending) + int(dropped)) == ("connecting", "0", 1_200_000)
    assert 1_000_000 <= int(pending) < 1_100_000
    assert len(job.said("is full")) == 1


def test_media_are_bounded_in_bytes_and_do_not_crowd_out_scalars(logs, server, monkeypatch):
    monkeypatch.setattr("tbshim._base.worker.MAX_QUEUED_BYTES", 100_000)
    server.set_fault("hang")
    noise = np.random.default_rng(0).random((3, 100, 100))  # 30 kB as a PNG
    with SummaryWriter(logs) as writer:
        writer.add_scalar("first", 1.0, 0)
        wait_until(lambda: server.faults_served)
        for step in range(10):
            writer.add_image("noise", noise, step)
            writer.add_scalar("loss", step / 4, step)
            writer.flush()
        server.set_fault(None)
    assert writer.stats()["wandb"]["dropped"] == 6
    assert [point for point in points(server.run.rows) if point[0] == "loss"] == losses(range(10))
    assert writer.stats()["tensorboard"]["delivered"] == 21
