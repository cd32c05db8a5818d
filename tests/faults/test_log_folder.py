"""The user may delete, move, copy and publish the log folder, and `close()` is quick."""

import os
import resource
import shutil
import signal

import psutil
import pytest
from conftest import family_of
from readback import (
    is_gone,
    losses,
    named,
    points,
    scalars,
    status_here,
    sync_here,
    wait_until,
)

# Longer than a test may take: a script that waited so long would fail it.
LONG_TIMEOUT = "WandBConfig(project='p', close_timeout=1000)"


def run_to_the_end(job, exit_code=0, then=lambda: None):
    """Resume a paused script. Call `then` at its exit, and wait for its other processes."""
    job.uploader_process()
    family = family_of(job.process.pid)
    job.resume().ends(exit_code)
    then()
    wait_until(lambda: all(map(is_gone, family)))
    return job


def our_files(logs):
    return {path for path in logs.rglob("*") if "tfevents" not in path.name}


def open_paths(processes):
    links = (f"/proc/{p.pid}/fd/{n}" for p in processes for n in os.listdir(f"/proc/{p.pid}/fd"))
    return set(map(os.path.realpath, links))


def test_trials_each_in_a_temporary_directory(program, server, tmp_path):
    source = """
        import tempfile, wandb
        for trial in range(3):
            with tempfile.TemporaryDirectory(dir="trials") as folder:
                wandb.init(project="p", name=str(trial))
                writer = SummaryWriter(folder)
                train(writer, range(10 + trial))
                writer.close()
                wandb.finish()
        pause()
    """
    (tmp_path / "trials").mkdir()
    job = run_to_the_end(program(source).wait_paused())
    runs = sorted(server.runs.values(), key=lambda run: run.fields["displayName"])
    assert [(points(run.rows), run.exit_code) for run in runs] == [
        (losses(range(10 + trial)), 0) for trial in range(3)
    ]
    assert (list((tmp_path / "trials").iterdir()), job.warned()) == ([], [])


def test_a_live_job_removes_its_folder_right_after_each_flush(program, server, logs):
    source = """
        import shutil
        writer = SummaryWriter("logs", config=WandBConfig(project="p"))
        for start in range(0, 100, 10):
            train(writer, range(start, start + 10))
            writer.flush()
            if start == 50:  # the rounds before this one meet an upload that is starting
                writer.url
            shutil.rmtree("logs")
        pause()
    """
    job = run_to_the_end(program(source).wait_paused())
    assert "Traceback" not in job.stderr
    assert not logs.exists()
    assert server.run.exit_code == 0
    assert set(points(server.run.rows)) <= set(losses(range(100)))
    assert len(server.run.received) == len(set(points(server.run.rows)))


def test_a_run_without_finish_stays_finished_when_its_folder_is_moved(program, server, logs):
    source = """
        import wandb
        wandb.init(project="p")
        train(writer := SummaryWriter("logs"), range(10))
        pause()
    """
    archive = logs.with_name("archive")
    run_to_the_end(program(source).wait_paused(), then=lambda: logs.rename(archive))
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(10)), 0)
    assert not logs.exists()
    assert [run[:2] for run in status_here(archive)] == [("finished", 10)]


def test_a_job_after_kill_and_rm_has_a_new_run(program, server, logs):
    source = """
        writer = SummaryWriter("logs", config=WandBConfig(project="p"))
        train(writer, range(int(sys.argv[1]), int(sys.argv[2]))), writer.flush(), writer.url
        pause()
    """
    first = program(source, 0, 10).wait_paused()
    uploader = first.uploader_process()
    first.process.terminate()
    shutil.rmtree(logs)
    second = program(source, 10, 30).wait_paused()  # by its steps, it could be a restart
    run_to_the_end(second)
    wait_until(lambda: is_gone(uploader))
    old, new = server.runs.values()
    assert set(points(old.rows)) <= set(losses(range(10)))
    assert (points(new.rows), new.exit_code) == (losses(range(10, 30)), 0)
    assert status_here(logs) == [("finished", 20, 0)]


def test_a_result_after_close_arrives_though_the_folder_is_deleted(program, server, logs):
    source = """
        import shutil
        writer = SummaryWriter("logs")
        train(writer, range(10)), writer.close()
        writer.add_scalar("test", 0.5, 10), writer.close()
        shutil.rmtree("logs")
        pause()
    """
    job = run_to_the_end(program(source).wait_paused())
    assert points(server.run.rows) == [*losses(range(10)), ("test", 10, 0.5)]
    assert (server.run.exit_code, logs.exists(), job.warned()) == (0, False, [])


def test_what_a_clean_job_and_its_restart_leave(program, server, logs, tmp_path, monkeypatch):
    """All of the folder is what `push_to_hub` publishes, and `copytree` has to read."""
    source = """
        import numpy
        writer = SummaryWriter("logs")
        for step in range(int(sys.argv[1]), int(sys.argv[2])):
            for index in range(20):
                writer.add_scalar(f"train/metric-{index}", 1 / (step + index + 3), step)
        writer.add_image("image", numpy.zeros((3, 4, 4)), step)
        writer.close()
        os.utime("logs", (0, 0))  # a file that is created, renamed or removed sets this anew
        pause()
    """

    def run(first_step, last_step):
        # A forked script has temporary folders of the launcher's.
        job = program(source, first_step, last_step, fresh=True).wait_paused()
        processes = [psutil.Process(job.process.pid), *family_of(job.process.pid)]
        held = open_paths(process for process in processes if not is_gone(process))
        assert [path for path in held if path.startswith(f"{logs}/")] == []
        run_to_the_end(job)
        assert (logs.stat().st_mtime, job.warned()) == (0, [])
        assert list(temporary.iterdir()) == list(home.glob(".cache/tbshim/*")) == []
        assert all(path.is_file() and not path.is_symlink() for path in logs.iterdir())
        assert all(path.name.lstrip(".").startswith("tbshim") for path in our_files(logs))
        return our_files(logs)

    home, temporary = tmp_path / "home", tmp_path / "tmp"
    temporary.mkdir(), monkeypatch.setenv("TMPDIR", str(temporary))
    after_first = run(0, 1000)
    (event_file,) = logs.glob("*tfevents*")
    assert len(after_first) <= 6
    assert sum(path.stat().st_size for path in logs.iterdir()) <= 1.3 * event_file.stat().st_size
    assert len(run(1000, 1010) - after_first) <= 3
    assert (len(server.run.rows), server.run.exit_code) == (1010, 0)
    assert not (tmp_path / "wandb").exists()

    shutil.rmtree(home)
    copy = shutil.copytree(logs, tmp_path / "copy")
    assert status_here(copy) == [("finished", 20 * 1010 + 2, 0)]


def test_a_killed_jobs_images_arrive_without_its_cache(program, server, logs, tmp_path):
    source = """
        import numpy
        writer = SummaryWriter("logs")
        for step in range(5):
            writer.add_image("image", numpy.full((3, 4, 4), step / 5), step)
        writer.flush_all(), writer.flush()
        pause()
    """
    server.loses_files = True
    job = program(source).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 5)
    job.kill()
    shutil.rmtree(cache := tmp_path / "home/.cache/tbshim")
    server.loses_files = False
    assert sync_here(logs) == 0
    images = [server.run.files[row["image"]["path"]] for row in server.run.rows]
    assert len(set(images)) == len(server.run.received) == 5
    assert all(image.startswith(b"\x89PNG") for image in images)
    assert list(cache.glob("*")) == []


def test_a_daemon_thread_that_logs_during_the_exit(program, server, logs):
    source = """
        import itertools, threading
        writer = SummaryWriter("logs")

        def monitor():
            for step in itertools.count():
                writer.add_scalar("memory", 1.0, step)
                time.sleep(0.05)

        threading.Thread(target=monitor, daemon=True).start()
        train(writer, range(10))
        pause()
    """
    run_to_the_end(program(source).wait_paused())
    assert (named(server.run.rows, "loss"), server.run.exit_code) == (losses(range(10)), 0)
    assert status_here(logs) == [("finished", len(scalars(logs)), 0)]


@pytest.mark.parametrize("fault", [None, 503])
def test_a_writer_in_each_epoch_has_one_run(fault, program, server, logs):
    source = f"""
        from tbshim._writer import closing
        if {fault}:  # an outage is noticed sooner
            closing._CLOSE_SECONDS = closing._STALLED_SECONDS = 0.5
        for epoch in range(40):
            with SummaryWriter("logs", config={LONG_TIMEOUT}) as writer:
                train(writer, [2 * epoch, 2 * epoch + 1])
        pause()
    """
    server.set_fault(fault)
    job = program(source).wait_paused()
    assert len(server.runs) == (fault is None)
    server.set_fault(None)
    run_to_the_end(job)
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(80)), 0)
    assert len(server.run.received) == 80
    assert server.operations["RunResumeStatus"] <= 2  # the third writer and later start nothing
    assert status_here(logs) == [("finished", 80, 0)]
    assert job.warned("not delivered") == []
    assert len(job.warned("has not waited")) <= 2  # later writers do not wait again


def test_close_does_not_wait_for_the_confirmation(program, server, logs, monkeypatch):
    monkeypatch.setenv("TBSHIM_SERVER_LAG", "100")
    source = f"""
        with SummaryWriter("logs", config={LONG_TIMEOUT}) as writer:
            train(writer, range(10))
        pause()
    """
    server.lag = 1000
    job = program(source).wait_paused()
    assert (points(server.run.rows), server.count_shown(server.run)) == (losses(range(10)), 0)
    server.lag = 0
    assert run_to_the_end(job).warned() == []  # it would say so if it had given up waiting
    assert status_here(logs) == [("finished", 10, 0)]


@pytest.mark.parametrize("ending", ["pass", "writer.close()", "writer.finish()"])
def test_a_second_ctrl_c_ends_the_wait_in_an_outage(ending, program, server, logs):
    source = f"""
        import signal, threading, traceback
        from tbshim._writer import closing

        def print_when_waiting():
            main = threading.main_thread().ident
            while not any(
                frame.filename == closing.__file__ and frame.name.startswith("wait")
                for frame in traceback.extract_stack(sys._current_frames()[main])
            ):
                time.sleep(0.05)
            print("paused", flush=True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=print_when_waiting, daemon=True).start()
        writer = SummaryWriter("logs", config={LONG_TIMEOUT})
        try:
            train(writer, range(10)), writer.flush()
            pause()
        finally:
            {ending}
    """
    server.set_fault(503)
    job = program(source).wait_paused()
    job.process.send_signal(signal.SIGINT)
    job.wait_paused().process.send_signal(signal.SIGINT)
    job.ends(-signal.SIGINT)
    assert job.stderr.count("Traceback") == 1  # of the first, in the script
    assert "/tbshim/" not in job.stderr
    assert scalars(logs) == losses(range(10))


def test_a_full_disk_at_the_end_brings_only_our_messages(program, server):
    source = """
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=2))
        train(writer, range(100)), writer.flush_all(), writer.flush()
        pause()
        train(writer, range(100, 200))
        writer.close()
    """
    job = program(source).wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 100)
    for process in (psutil.Process(job.process.pid), job.uploader_process()):
        process.rlimit(resource.RLIMIT_FSIZE, (3000, 3000))  # less than the event file has
    job.resume().ends()
    assert job.warned("cannot write events")
    assert [line for line in job.stderr.splitlines() if not line.startswith("tbshim")] == []
    assert "closed file" not in job.stderr
