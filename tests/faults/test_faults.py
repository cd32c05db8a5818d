"""The server, wandb's core process and the disk fail; training goes on.

A test script that reaches `pause()` during a fault shows that no call waited for it. One that
ends while the fault lasts shows that closing is bounded.
"""

import os
import signal

import numpy as np
import pytest
from jobs import records
from readback import losses, offline_run, points, scalars, sync_here, wait_until

from tbshim import SummaryWriter, WandBConfig
from tbshim._writer.dispatch import call_queue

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


def fix_server(server, fault):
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
    wait_until(lambda: job.warned("retrying in the background"))
    fix_server(server, fault)
    job.resume().ends()
    assert points(server.run.rows, "_step") == losses(range(20))
    assert len(job.warned()) == 1


@pytest.mark.parametrize("fault", ["down", 429])
def test_an_outage_in_the_middle_loses_nothing(fault, program, server):
    job = first_half(program, server, WITH_CLOSE)
    break_server(server, fault)
    job.resume().wait_paused()
    wait_until(lambda: fault == "down" or server.faults_served > 2)
    fix_server(server, fault)
    job.resume().ends()
    assert points(server.run.rows) == losses(range(20))


@pytest.mark.parametrize(
    ("fault", "closes"),
    [
        ("hung start", True),
        (429, True),
        ("hang", False),
        ("frozen core", False),
    ],
)
def test_the_end_is_bounded_and_counts_what_is_left(fault, closes, program, server, sync, logs):
    source = WITH_CLOSE if closes else WITHOUT_CLOSE
    if fault == "hung start":
        server.set_fault("hang")
        job = program(source, 2, 300).wait_paused()
    else:
        job = first_half(program, server, source, close_timeout=2, steps=300)
        if fault == "frozen core":
            job.core().send_signal(signal.SIGSTOP)
        else:
            server.set_fault(fault)
    job.resume().wait_paused().resume().ends()

    assert scalars(logs) == losses(range(300))
    assert job.warned()[-1].endswith(
        f"300 points were not delivered to W&B; to send them, run: tbshim sync {logs}"
    )
    assert "Traceback" not in job.stderr
    server.set_fault(None)
    sync(logs).ends()
    assert points(server.run.rows) == losses(range(300))


@pytest.mark.parametrize("uploading", [True, False])
def test_a_killed_core_is_replaced_and_the_run_resumed(uploading, program, server):
    job = first_half(program, server, WITH_CLOSE)
    if uploading:
        job.core().kill()
        job.resume().wait_paused()
    else:  # the core takes rows with it that the server never got
        server.rows_fault = 500  # any other upload that failed would keep them waiting behind it
        job.resume().wait_paused()
        wait_until(lambda: any(b'global_step\\":10' in body for body in server.bodies))
        job.core().kill()
        server.rows_fault = None
    job.resume().ends()
    assert points(server.run.rows, "_step") == losses(range(20))
    assert "'delivered': 20, 'pending': 0, 'dropped': 0" in job.stdout
    assert server.run.exit_code == 0


def test_a_value_is_not_blamed_for_a_killed_core(program, server):
    job = program("""
        import numpy
        writer = SummaryWriter("logs", config=WandBConfig(project="p"))
        for step in range(2):
            writer.add_image("i", numpy.full((3, 2, 2), step / 2), step)
            writer.flush_all()
            step or pause()
        writer.close()
        print(writer.stats()["wandb"])
    """).wait_paused()
    wait_until(lambda: server.runs and server.run.rows)
    job.core().kill()
    job.resume().ends()
    assert not job.warned("left out")
    assert "'delivered': 2, 'pending': 0, 'dropped': 0" in job.stdout


def test_clearing_up_after_a_killed_core_starts_no_other(program, server):
    """At exit, two threads clean up, in any order."""
    job = program("""
        from tbshim._wandb import sdk
        sys.addaudithook(lambda event, args: event == "subprocess.Popen" and print(args[0]))
        run = sdk.start({"run_id": "a", "root_dir": "."}, {})
        sdk.kill_core(), sdk.kill_core()
        try:
            sdk.finish(run, 0)
        except Exception:
            print("failed")
    """).ends()
    assert (job.stdout.count("wandb-core"), job.stdout.count("failed")) == (1, 1)


def test_a_killed_core_of_an_offline_run(program, logs, server, sync, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    job = program(WITH_CLOSE, 60, 20).wait_paused()
    wait_until(lambda: records(logs, "*.exported"))
    job.core().kill()
    job.resume().wait_paused().resume().ends()
    run = offline_run(logs)
    exported = points(run.rows, "_step")
    # What the dead core had been handed is left to the sync.
    assert (len(set(exported)), len(run.ids)) == (len(exported), 1)
    sync(logs, "--mode", "online").ends()
    assert points(server.run.rows) == losses(range(20))


@pytest.mark.parametrize("when", ["start", "middle"])
def test_a_refused_key_is_reported_once(when, program, server):
    job = first_half(program, server, WITH_CLOSE) if when == "middle" else None
    server.set_fault(401)
    job = job or program(WITH_CLOSE, 60, 20).wait_paused()
    job.resume().wait_paused().resume().ends()
    assert len(job.warned("W&B refused the API key")) == 1
    assert "20 points were not delivered" in job.warned()[-1]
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
    assert len(job.warned("W&B refused the run")) == 1
    assert "'dropped': 20" in job.stdout
    assert not server.runs


def test_a_stop_request_does_not_interrupt_training(program, server):
    server.stop_requested = True
    job = program(WITH_CLOSE, 60, 20).wait_paused()
    wait_until(lambda: job.warned("asked the run to stop"))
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
    assert len(job.warned()) == len(job.warned("cannot write events")) == 1
    assert scalars(logs) == losses(range(400))


@pytest.mark.parametrize("fault", ["hung", "full"])
def test_what_the_disk_has_not_taken_by_the_end_is_saved_and_uploaded(
    fault, program, server, logs, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = """
        from tbshim._writer import closing, dispatch
        closing.FLUSH_SECONDS = dispatch.FLUSH_SECONDS = 2
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=10))
        train(writer, range(5)), writer.flush_all(), writer.flush()
        pause()
        train(writer, range(5, 10))
        for _ in range(20):  # only the first of them waits
            writer.flush()
        sys.exit(3)
    """
    job = program(source).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 5)
    (file,) = logs.glob("*tfevents*")
    file.unlink()
    # Opening a pipe waits for its other end, and none comes.
    os.mkfifo(file) if fault == "hung" else file.symlink_to("/dev/full")
    job.resume().ends(3)
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(10)), 3)
    saved = job.warned("so the rest is in")[0].split()[-1]
    assert (scalars(saved), sync_here(saved)) == (losses(range(5, 10)), 0)
    assert len(server.run.received) == 10
    assert "5 points are not in the event files" in job.warned()[-1]


def test_a_stuck_wandb_holds_a_bounded_part_of_the_backlog_in_memory(program, server):
    source = """
        import psutil
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=0))
        for start in range(0, 3_000_000, 100_000):
            train(writer, range(start, start + 100_000))
            writer.flush()
            if start in (1_400_000, 2_900_000):
                print(psutil.Process().memory_info().rss)
        for output in writer.stats().values():
            print(*list(output.values())[:4])
    """
    server.set_fault("hang")
    half, whole, files, wandb = program(source).ends().stdout.splitlines()
    assert (files, wandb) == ("running 3000000 0 0", "connecting 0 3000000 0")
    assert int(whole) - int(half) < 30e6  # held in memory, these points would take 200 MB


@pytest.mark.parametrize("with_tensorboard", [True, False])
def test_a_stuck_wandb_fills_no_queue(with_tensorboard, logs, server, monkeypatch, warned):
    monkeypatch.setattr("tbshim._base.records.MAX_QUEUED_POINTS", 400)
    monkeypatch.setattr("tbshim._base.records.MAX_QUEUED_BYTES", 100_000)
    server.set_fault("hang")
    noise = np.random.default_rng(0).random((3, 100, 100))  # 30 kB as a PNG
    with SummaryWriter(logs, config=WandBConfig(with_tensorboard=with_tensorboard)) as writer:
        for step in range(1000):
            writer.add_scalar("loss", step / 4, step)
            writer.add_scalar("tokens", 2**40 + step, step)
            if step % 50 == 0:
                writer.add_image("noise", noise, step)
                writer.flush()
                wait_until(lambda: not call_queue)
        wait_until(lambda: server.faults_served)
        server.set_fault(None)

    held, stats = points(server.run.rows), writer.stats()["wandb"]
    assert (stats["delivered"], stats["dropped"]) == (len(held), 2020 - len(held))
    expected = losses(range(1000)) + [("tokens", n, 2**40 + n) for n in range(1000)]
    assert sorted(point for point in held if point[0] != "noise") == expected
    assert (len(held), len(server.run.rows), warned("retrying")) == (2020, 1000, warned())
