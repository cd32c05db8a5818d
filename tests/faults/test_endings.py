"""However the process ends, and whatever it forks, the points arrive."""

import gc
import pickle
import signal
import threading

import pytest
import wandb
from conftest import uploader_processes
from readback import KEY, losses, offline_run, points, scalars, status_here, sync_here, wait_until

from tbshim import SummaryWriter, WandBConfig
from tbshim._writer.recorder import Recorder


@pytest.mark.parametrize(
    ("ending", "process_code", "run_code"),
    [
        ("pass", 0, 0),
        ("sys.exit()", 0, 0),
        ("sys.exit(3)", 3, 3),
        ("1 / 0", 1, 1),
        ("os.kill(os.getpid(), 2); time.sleep(60)", -signal.SIGINT, 1),
        ("writer.finish(exit_code=7)", 0, 7),
        ("with writer: raise SystemExit(4)", 4, 4),
    ],
)
def test_an_ending_without_close_delivers_everything(
    ending, process_code, run_code, program, server
):
    source = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        writer = SummaryWriter("logs")
        train(writer, range(50))
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        {ending}
    """
    done = program(source).ends(process_code)
    assert scalars("logs") == points(server.run.rows) == losses(range(50))
    assert server.run.exit_code == run_code
    assert not done.warned()


def test_a_thread_left_in_native_code_does_not_abort_the_script(program):
    source = """
        import threading, torch

        def keep_busy(frame, event, argument):
            is_ours = threading.current_thread().name.startswith("tbshim")
            if is_ours and event == "call" and frame.f_back.f_code.co_name == "_round":
                while has_logged:
                    is_busy.set()
                    torch.ones(200, 200).sum()

        has_logged, is_busy = False, threading.Event()
        threading.setprofile(keep_busy)
        writer = SummaryWriter("logs", config=WandBConfig(close_timeout=0.5))
        has_logged = True
        train(writer, range(2))
        is_busy.wait()
        sys.exit(3)
    """
    done = program(source).ends(3)
    assert done.warned("close_timeout (0.5 s) ran out")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("hook", ["setprofile", "settrace"])
def test_a_script_under_a_profiler_or_a_debugger_ends(hook, program):
    source = f"""
        import threading
        from tbshim._base.threads import Worker

        is_stuck = threading.Event()
        Worker("stuck", print).put(lambda: (is_stuck.set(), time.sleep(3600)))
        is_stuck.wait()
        sys.{hook}(lambda frame, event, argument: None)
        sys.exit(3)
    """
    assert not program(source).ends(3).stderr


def test_clearing_the_exit_handlers_stops_no_thread(program):
    source = """
        import atexit
        writer = SummaryWriter("logs", config=WandBConfig(mode="disabled"))
        atexit._clear()
        train(writer, range(2))
        writer.close()
    """
    assert not program(source).ends().warned()
    assert scalars("logs") == losses(range(2))


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "os._exit"])
def test_a_sudden_death_leaves_complete_event_files(ending, program):
    source = """
        train(SummaryWriter("logs", flush_secs=3600), range(50))
        pause()
        os._exit(5)
    """
    job = program(source).wait_paused()
    wait_until(lambda: len(scalars("logs")) == 50)
    if ending == "os._exit":
        job.resume().ends(5)
    else:
        job.process.send_signal(getattr(signal, ending))
        job.ends(-getattr(signal, ending))
    assert scalars("logs") == losses(range(50))


def test_logging_after_the_main_thread_has_ended(program, server):
    source = """
        import atexit, threading
        writer = SummaryWriter("logs")
        atexit.register(train, writer, range(20, 30))
        train(writer, range(10))

        def later():
            threading.main_thread().join()
            train(writer, range(10, 20))

        threading.Thread(target=later).start()
    """
    program(source).ends()
    assert scalars("logs") == points(server.run.rows) == losses(range(30))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_with_its_own_writer_needs_no_close(method, program, server):
    source = """
        import multiprocessing

        def child():
            train(SummaryWriter("child"), range(5))

        if __name__ == "__main__":
            writer = SummaryWriter("logs")
            train(writer, range(10))
            assert writer.run
            process = multiprocessing.get_context(sys.argv[1]).Process(target=child)
            process.start()
            process.join()
            train(writer, range(10, 20))
    """
    program(source, method).ends()
    stored = sorted((points(run.rows) for run in server.runs.values()), key=len)
    assert stored == [scalars("child"), scalars("logs")] == [losses(range(5)), losses(range(20))]


def test_children_that_use_the_parents_writer_harm_nothing(program, server):
    source = """
        import multiprocessing, torch

        def child(writer):
            train(writer, range(1000, 2000))
            writer.flush(), writer.stats(), writer.close()

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                writer.add_scalar("loader", index, index)
                return index

        if __name__ == "__main__":
            writer = SummaryWriter("logs")
            train(writer, range(10))
            assert writer.run
            if (pid := os.fork()) == 0:
                child(writer)
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            process = multiprocessing.get_context("spawn").Process(target=child, args=[writer])
            process.start()
            process.join()
            assert process.exitcode == 0
            forking = {"num_workers": 1, "multiprocessing_context": "fork"}
            loader = torch.utils.data.DataLoader(Data(), **forking)
            assert len(list(loader)) == 4
            train(writer, range(10, 20))
    """
    done = program(source).ends()
    assert scalars("logs") == points(server.run.rows) == losses(range(20))
    assert server.run.exit_code == 0
    assert (len(done.warned("forked child")), len(done.warned("pickled writer"))) == (2, 1)


def test_a_pickled_writer_holds_no_key(logs):
    config = WandBConfig(api_key=KEY, config={"wandb_api_key": KEY}, mode="disabled")
    with SummaryWriter(logs, config=config) as writer:
        assert KEY.encode() not in pickle.dumps(writer)


@pytest.mark.parametrize("standby", [True, False])
def test_a_closed_writer_leaves_no_thread_running(standby, program, server):
    source = f"""
        import threading
        with SummaryWriter("logs", config=WandBConfig(standby={standby})) as writer:
            train(writer, range(2))
        is_active = lambda thread: "tbshim" in thread.name and "uploader process" not in thread.name
        while any(map(is_active, threading.enumerate())):
            time.sleep(0.05)
    """
    assert not program(source).ends().warned()


def test_closing_twice_and_logging_after_close(logs, server):
    writer = SummaryWriter(logs, config=WandBConfig(resume="never"))
    writer.add_scalar("loss", 0.0, 0)
    writer.close()
    requests = len(server.bodies)
    writer.close(), writer.flush(), writer.flush_all()
    assert len(server.bodies) == requests
    writer.add_scalar("loss", 0.25, 1)
    writer.finish()
    assert scalars(logs) == points(server.run.rows) == losses(range(2))


def test_several_threads_log_while_another_closes(logs):
    def log(name):
        for step in range(500):
            writer.add_scalar(name, float(step), step)
            if step % 200 == 199 and name == "t0":
                writer.close()

    writer = SummaryWriter(logs)
    threads = [threading.Thread(target=log, args=[f"t{index}"]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.finish()
    expected = sorted((f"t{index}", step, step) for index in range(4) for step in range(500))
    run = offline_run(logs)
    assert sorted(scalars(logs)) == sorted(points(run.rows)) == expected
    assert len(run.ids) == 1


@pytest.mark.parametrize(
    "way", ["default", "thread", "disabled", "in the script's run", "with wandb.log"]
)
def test_closed_writers_are_freed(way, server):
    def use_one(index):
        run = wandb.init() if way == "in the script's run" else None
        with SummaryWriter(f"logs/{index}", config=WandBConfig(**settings.get(way, {}))) as writer:
            writer.add_scalar("loss", 0.0, 0)
            wandb.log({"theirs": 1}) if way == "with wandb.log" else None
        run and run.finish()

    def alive():
        # The next writer releases those that were kept until W&B had confirmed their rows.
        SummaryWriter("next", config=WandBConfig(mode="disabled")).close()
        gc.collect()
        return sum(type(item) is Recorder for item in gc.get_objects())

    settings = {"thread": {"uploader": "thread"}, "disabled": {"mode": "disabled"}}
    before = alive()
    for index in range(3):
        use_one(index)
    kept = way == "with wandb.log"  # the last, for a `wandb.log` that comes after its close
    wait_until(lambda: alive() <= before + kept, seconds=20)


def test_a_writer_has_few_threads(program, server):
    source = """
        import threading
        writer = SummaryWriter("logs")
        train(writer, [0])
        assert writer.url
        while sum(thread.name.startswith("tbshim") for thread in threading.enumerate()) > 4:
            time.sleep(0.05)
    """
    assert not program(source).ends().warned()


CRASHES = {
    "close in finally": ("try:\n    1 / 0\nfinally:\n    writer.close()", 1, 1),
    "close, then exit": (
        "try:\n    1 / 0\nexcept Exception:\n    writer.close()\n    sys.exit(4)",
        4,
        4,
    ),
    "survived": ("try:\n    1 / 0\nexcept Exception:\n    writer.close()", 0, 0),
    "survived, and another": (
        "try:\n    1 / 0\nexcept Exception as e:\n    kept = e\n    writer.close()\n[][0]",
        1,
        0,
    ),
    "a writer was dropped": (
        "del writer\nwriter = SummaryWriter('logs')\ntrain(writer, [1])\n1 / 0",
        1,
        1,
    ),
}


@pytest.mark.parametrize(
    ("case", "uploader"),
    [*((case, "") for case in CRASHES), ("close in finally", "thread"), ("survived", "thread")],
)
def test_a_crash_fails_the_run_and_a_caught_error_does_not(
    case, uploader, program, server, monkeypatch
):
    monkeypatch.setenv("TBSHIM_UPLOADER", uploader)
    code, exit_code, status = CRASHES[case]
    done = program(f"writer = SummaryWriter('logs')\ntrain(writer, [0])\n{code}").ends(exit_code)
    assert (server.run.exit_code, points(server.run.rows)[0], done.warned()) == (
        status,
        *losses([0]),
        [],
    )
    assert [run[0] for run in status_here("logs")] == ["failed" if status else "finished"]


def test_a_crash_after_a_first_writer_was_dropped(program, server):
    source = """
        def main():
            train(SummaryWriter("first"), [0])
            train(SummaryWriter("second"), [0])
            1 / 0
        main()
    """
    program(source).ends(1)
    ends = {run.fields["displayName"]: run.exit_code for run in server.runs.values()}
    assert ends == {"first": 0, "second": 1}


@pytest.mark.parametrize(("method", "closes"), [("fork", False), ("fork", True), ("spawn", True)])
def test_a_child_of_multiprocessing_whose_target_raises(method, closes, program, server):
    source = f"""
        import multiprocessing
        def work():
            writer = SummaryWriter("logs")
            try:
                train(writer, [0])
                1 / 0
            finally:
                writer.close() if {closes} else None
        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=work)
            child.start(), child.join()
    """
    program(source).ends()
    assert (server.run.exit_code, points(server.run.rows)) == (1, losses([0]))


def test_sys_exit_of_a_main_that_builds_the_writer(spawn, server):
    source = "import sys, tbshim\ndef main():\n"
    source += (
        "    tbshim.SummaryWriter('logs').add_scalar('a', 1.0, 1)\n    return 3\nsys.exit(main())"
    )
    spawn("-c", source, fresh=True).ends(3)
    assert server.run.exit_code == 3


EXITS = {
    "exit": ("exit(1)", 1),
    "raise": ('raise SystemExit("NaN")', 1),
    "imported early": ("early_exit(7)", 7),
    "in a function": ("def main():\n    mine = globals().pop('writer')\n    exit(2)\nmain()", 2),
    "closed in finally": ("try:\n    exit(5)\nfinally:\n    writer.close()", 5),
    "wraps around": ("sys.exit(256)", 0),
    "passed on": ("try:\n    sys.exit(0)\nexcept SystemExit as e:\n    sys.exit(e)", 0),
    "replaced": ("try:\n    sys.exit(3)\nexcept SystemExit:\n    exit(0)", 0),
    "the script's run": ("import wandb\nwandb.init()\nexit(4)", 4),
}
STARTING = """
import sys
from sys import exit as early_exit
from tbshim import SummaryWriter
writer = SummaryWriter("logs")
writer.add_scalar("loss", 0.0, 0)
"""


@pytest.mark.parametrize("case", EXITS)
def test_the_run_gets_the_true_exit_status(case, spawn, server):
    source, code = EXITS[case]
    job = spawn("-c", STARTING + source).ends(code)
    wait_until(lambda: not uploader_processes(job.process.pid))
    assert (server.run.exit_code, points(server.run.rows), job.warned()) == (code, losses([0]), [])
    assert status_here("logs") == [("failed" if code else "finished", 1, 0)]


def test_the_folder_keeps_the_true_status_for_whoever_uploads_next(spawn, server, monkeypatch):
    monkeypatch.setenv("TBSHIM_STANDBY", "0")  # as if a container's end had taken it along
    spawn("-c", STARTING + "exit(3)").ends(3)
    assert (server.run.exit_code, status_here("logs")) == (0, [("failed", 1, 0)])
    assert (sync_here("logs"), server.run.exit_code, len(server.run.received)) == (0, 3, 1)


def test_the_true_status_counts_though_the_uploader_process_still_has_the_ended_upload(
    program, server
):
    """The trainer withdraws an upload at its end, unless its next request overtakes that."""
    source = """
        from tbshim._uploader_process.proxy import UploaderProcess
        UploaderProcess.remove = lambda process, key: None
        writer = SummaryWriter("logs")
        train(writer, [0])
        exit(3)
    """
    job = program(source).ends(3)
    wait_until(lambda: not uploader_processes(job.process.pid))
    assert server.run.exit_code == 3


def test_an_exit_that_is_not_seen_fails_only_the_last_trial(program, server):
    source = """
        for trial in "abc":
            writer = SummaryWriter(trial)
            train(writer, [0])
            try:
                1 / 0
            except ZeroDivisionError:
                writer.close() if trial == "a" else None
        exit(1)
    """
    job = program(source).ends(1)
    wait_until(lambda: not uploader_processes(job.process.pid))
    ends = {run.fields["displayName"]: run.exit_code for run in server.runs.values()}
    assert ends == {"a": 0, "b": 0, "c": 1}


def test_sys_exit_is_as_it_was(program):
    source = """
        import pickle

        class Program:
            leave = sys.exit

        assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
        try:
            Program().leave((1, 2))
        except SystemExit as error:
            print(type(error).__name__, error.code)
    """
    assert program(source).ends().stdout == "SystemExit (1, 2)\n"


def test_under_tbshim_run_any_system_exit_is_seen(spawn, server, tmp_path):
    source = "from tbshim import SummaryWriter as W\nW('logs').add_scalar('a', 1.0, 1)\n"
    (tmp_path / "train.py").write_text(source + "raise SystemExit(5)")
    spawn("-m", "tbshim", "run", "train.py").ends(5)
    wait_until(lambda: server.run.exit_code == 5)


@pytest.mark.parametrize("preempt_time", ["None", "2026-01-31T12:00:00"])
def test_a_job_in_its_grace_time_is_preempted(preempt_time, logs, server, tmp_path, monkeypatch):
    answer = (
        f"JobState=RUNNING Restarts=0 PreemptEligibleTime=2026-01-30 PreemptTime={preempt_time}"
    )
    (scontrol := tmp_path / "scontrol").write_text(f"#!/bin/sh\necho {answer}")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":"), monkeypatch.setenv("SLURM_JOB_ID", "7")
    writer = SummaryWriter(logs)
    writer.add_scalar("a", 1.0, 1), writer.finish(143)
    assert server.run.was_preempted == (preempt_time != "None")


@pytest.mark.parametrize("wait", ["os.wait()", "os.wait3(0)", "os.waitpid(-1, os.WNOHANG)"])
def test_a_script_that_waits_for_all_its_children_ends(wait, program, server):
    source = f"""
        writer = SummaryWriter("logs")
        train(writer, [0]), writer.url
        own = {{os.posix_spawnp("sleep", ["sleep", "0.2"], {{}}) for _ in range(2)}}
        try:
            while True:
                own.discard({wait}[0])
        except ChildProcessError:
            assert not own
    """
    assert not program(source).ends().warned()
    assert (points(server.run.rows), server.run.exit_code) == (losses([0]), 0)
