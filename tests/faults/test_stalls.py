"""Threads, signals, logging handlers, many tags and a hung disk stall no caller."""

import pytest
from readback import losses, offline_run, points, scalars


def test_writers_built_while_other_threads_hold_the_gil_all_write(program):
    source = """
        import threading

        def spin():
            while not done:
                pass

        done = False
        sys.setswitchinterval(0.0005)
        for _ in range(6):
            threading.Thread(target=spin).start()
        for index in range(12):
            with SummaryWriter(f"logs/{index}", config=WandBConfig(mode="disabled")) as writer:
                train(writer, range(3))
        done = True
    """
    assert not program(source).ends().warned()
    assert [scalars("logs", str(index)) for index in range(12)] == [losses(range(3))] * 12


@pytest.mark.parametrize("mode", ["disabled", "offline"])
def test_a_signal_handler_logs_and_flushes_at_every_line_of_a_call(mode, program):
    source = """
        import signal, wandb

        def handler(*_):
            sys.settrace(None)
            calls.append(len(calls))
            writer.add_scalar("handler", 1.0, calls[-1])
            writer.flush(), writer.stats()
            assert writer.stats()["tensorboard"]["pending"] <= 2

        def interrupt(frame, event, _):
            if event == "line" and (location := (frame.f_code, frame.f_lineno)) not in seen:
                if "tbshim" in location[0].co_filename or "threading" in location[0].co_filename:
                    seen.add(location)
                    signal.raise_signal(signal.SIGUSR1)
                    sys.settrace(interrupt)
            return interrupt

        calls, seen = [], set()
        signal.signal(signal.SIGUSR1, handler)
        writer = SummaryWriter("logs", config=WandBConfig(mode=sys.argv[1]))
        sys.settrace(interrupt)
        for step in range(3):
            train(writer, [step])
            writer.add_text("text", "t", step), writer.flush(), writer.flush_all(), writer.stats()
            writer.finish()
        sys.settrace(None)
        print(len(calls))
    """
    done = program(source, mode).ends()
    interruptions = int(done.stdout)
    expected = losses(range(3)) + [("handler", n, 1.0) for n in range(interruptions)]
    assert (interruptions > 100, done.warned()) == (True, [])
    assert sorted(scalars("logs")) == sorted(expected)
    if mode == "offline":
        held = [point for point in points(offline_run("logs").rows) if point[0] != "text"]
        assert sorted(held) == sorted(expected)


def test_a_logging_handler_may_call_the_writer(program):
    source = """
        import logging, threading

        class ToWriter(logging.Handler):
            def emit(self, record):  # with the handler's lock held
                print(record.getMessage(), file=sys.stderr)
                writer.add_scalars("bad", {"x" * 300 + str(len(lines) % 20): 1.0}, 0)  # warns
                lines.append(record)
                writer.flush()

        def work():
            for step in range(20):
                logging.warning("step %d", step)
                writer.add_scalar(f"bad{step}", None)

        writer, lines = SummaryWriter("logs"), []
        logging.getLogger().addHandler(ToWriter())
        thread = threading.Thread(target=work)
        thread.start(), work(), thread.join()
        train(writer, range(3))
    """
    done = program(source).ends()
    assert len(done.warned("cannot write events")) == 20
    assert not done.warned("to flush") + done.warned("ran out")
    assert scalars("logs") == losses(range(3))


def test_thousands_of_tags_a_step_do_not_keep_the_garbage_collector_at_work(program):
    source = """
        import gc
        writer = SummaryWriter("logs", config=WandBConfig(mode="disabled"))
        tags = [f"layer{index}" for index in range(4000)]
        for step in range(60):
            if step == 30:
                before = gc.get_stats()[0]["collections"]
            for tag in tags:
                writer.add_scalar(tag, 0.5, step)
            writer.flush()
        print(gc.get_stats()[0]["collections"] - before)
    """
    # The objects that outlive a few of these lead to full collections, which stop every thread.
    # One new object for each point would give 170.
    assert int(program(source).ends().stdout) < 60


def test_a_disk_that_hangs_from_the_start_blocks_no_call(program, server, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source = """
        import builtins, io, threading, wandb
        from tbshim._writer import closing, dispatch

        closing.FLUSH_SECONDS = dispatch.FLUSH_SECONDS = 1

        def hanging(function):
            def call(path, *args, **kwargs):
                if "hung" in str(path):
                    assert threading.current_thread() is not threading.main_thread()
                    threading.Event().wait()
                return function(path, *args, **kwargs)
            return call

        for name in ("stat", "lstat", "mkdir", "access", "scandir", "open"):
            setattr(os, name, hanging(getattr(os, name)))
        builtins.open = io.open = hanging(io.open)
        writer = SummaryWriter("hung/logs", config=WandBConfig(close_timeout=8))
        train(writer, range(3))
        writer.flush_all()
        pause()
    """
    job = program(source).wait_paused()
    assert job.warned("took over 1 s")
    assert job.resume().ends().warned("3 points are not in the event files")
    assert points(server.run.rows) == losses(range(3))
