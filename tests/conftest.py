import contextlib
import gc
import json
import math
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from fast_machine import FastMachine
from launcher import (
    FLIGHTS,
    SHOW_STACKS,
    flying_clock,
    fork_uploader_processes,
    launchers,
    name_of_uploader_process,
    start_forked,
)
from readback import KEY, PATIENCE, wait_until
from standin import StandIn

from tbshim._base import redact
from tbshim._folder.machine import THIS_MACHINE
from tbshim._sharing import live_runs
from tbshim._uploader_process import proxy
from tbshim._writer import process

NOWHERE = "http://127.0.0.1:9"


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and the scripts of the tests would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(launchers())
    fork_uploader_processes()


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that torch has imported


def end_all_writers():
    """Close all writers, as the end of a script would, and forget them."""
    process._close_all()
    process.sessions.clear()
    process.still_closing.clear()
    process.last_closed.clear()
    redact._known.clear()
    live_runs.process_runs.has_seen_init = False
    live_runs.process_runs.last_logged_to = None
    live_runs.process_runs.last_delivered.clear()
    live_runs.process_runs.update_patches()


def uploader_processes(trainer_pid):
    """Return a trainer's uploader processes. They are detached, and have its pid as an argument."""

    def is_its_own(process):
        with contextlib.suppress(psutil.Error):
            if process.name() == name_of_uploader_process(trainer_pid):
                return True
            command = process.cmdline()
            return command[4:5] == [str(trainer_pid)] and "_uploader_process.main" in command[2]
        return False

    psutil.process_iter.cache_clear()  # pids are reused
    # Not the process that forks it, which leads their session; nor a fork of its own.
    own = {other.pid: other for other in psutil.process_iter() if is_its_own(other)}
    found = []
    for uploader in own.values():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            is_detached = os.getsid(uploader.pid) != uploader.pid and uploader.ppid() not in own
            if is_detached and uploader.status() != psutil.STATUS_ZOMBIE:
                found.append(uploader)
    return found


def family_of(pid):
    """Return a process's descendants, all their uploader processes, and the children of those."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family += psutil.Process(pid).children(recursive=True)
    for trainer_pid in (pid, *(child.pid for child in family)):
        for uploader in uploader_processes(trainer_pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                family += [uploader, *uploader.children(recursive=True)]
    return family


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's login or settings, and wandb can reach nothing but loopback."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_", "TBSHIM_", "SLURM_")) or name in (
            "NETRC",
            "RANK",
            "WORLD_SIZE",
        ):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", NOWHERE)
    monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", NOWHERE)
    # Listing the installed packages would take a third of a short run's time.
    monkeypatch.setenv("WANDB_X_SAVE_REQUIREMENTS", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")  # they take a process for each run
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # more would spin at each import
        monkeypatch.setenv(name, "1")
    monkeypatch.chdir(tmp_path)
    yield
    end_all_writers()
    if wandb := sys.modules.get("wandb"):
        with contextlib.suppress(OSError):
            wandb.finish()
            wandb.teardown()


@pytest.fixture
def only_loopback(monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run make test-ray"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


@pytest.fixture
def server(monkeypatch):
    standin = StandIn()
    monkeypatch.setenv("WANDB_BASE_URL", standin.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("TBSHIM_SERVER_LAG", str(3 * standin.lag))
    # By default wandb waits 15 s between uploads and 2 s between retries; under 1 s is ignored.
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    for client in ("GRAPHQL", "FILE_STREAM", "FILE_TRANSFER"):
        monkeypatch.setenv(f"WANDB_X_{client}_RETRY_WAIT_MIN_SECONDS", "1")
        monkeypatch.setenv(f"WANDB_X_{client}_RETRY_WAIT_MAX_SECONDS", "1")
    yield standin
    if wandb := sys.modules.get("wandb"):
        standin.set_fault(None)
        end_all_writers()
        wandb.finish()
    standin.stop()


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def time_flies(monkeypatch, tmp_path):
    """Within `with time_flies(most):`, our clock gains 50 s a second, up to `most` seconds.

    So does the clock of the uploader process, which only this test uses.
    """

    def save():
        path.with_suffix(".new").write_text(json.dumps(flights))
        path.with_suffix(".new").replace(path)

    @contextlib.contextmanager
    def fly(most=math.inf):
        flights.append(flight := [time.monotonic(), None, most])
        save()
        try:
            yield
        finally:
            flight[1] = time.monotonic()
            save()

    flights, path = [], tmp_path / "flights.json"
    save()
    monkeypatch.setenv(FLIGHTS, str(path))
    monkeypatch.setattr(THIS_MACHINE, "uptime", flying_clock(path))
    monkeypatch.setattr(THIS_MACHINE, "queue", FastMachine().queue)
    monkeypatch.setattr(proxy, "_processes", [])
    yield fly
    end_all_writers()
    for own in proxy._processes:
        own._kill()


@pytest.fixture
def warned(caplog):
    """A function that returns tbshim's log messages so far that contain a text."""

    def lines(text=""):
        return [r.message for r in caplog.records if r.name == "tbshim" and text in r.message]

    return lines


class Program:
    """A real training process. `pause()` in its source waits for `resume()` here."""

    PRELUDE = """
import os, sys, time
from tbshim import SummaryWriter, WandBConfig

def pause():
    print("paused", flush=True)
    sys.stdin.readline()

def train(writer, steps):
    for step in steps:
        writer.add_scalar("loss", step / 4, step)
"""

    def __init__(self, start, arguments, stderr_path):
        self._stderr_path = stderr_path
        with stderr_path.open("w") as stderr:
            self.process = start(arguments, stderr)
        self.stdout = ""
        self._descendants = []

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def warned(self, text=""):
        lines = self.stderr.splitlines()
        return [line for line in lines if line.startswith("tbshim:") and text in line]

    def wait_paused(self):
        while (line := self.process.stdout.readline()) != "paused\n":
            assert line, self.stderr
            self.stdout += line
        self._descendants += psutil.Process(self.process.pid).children(recursive=True)
        return self

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        return self

    def core(self):
        cores = [p for p in family_of(self.process.pid) if p.name() == "wandb-core"]
        (core,) = [p for p in cores if p.status() != psutil.STATUS_ZOMBIE]
        self._descendants.append(core)
        return core

    def uploader_process(self):
        wait_until(lambda: uploader_processes(self.process.pid))
        (uploader,) = uploader_processes(self.process.pid)
        return uploader

    def kill(self):
        """SIGKILL the whole job, as a scheduler does."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGSTOP)  # or it would replace its children
        for descendant in self._descendants + family_of(self.process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self.process.kill()
        self.process.wait()

    def ends(self, exit_code=0):
        try:
            self.stdout += self.process.communicate(timeout=PATIENCE)[0]
        except subprocess.TimeoutExpired:
            self.process.send_signal(SHOW_STACKS)
            self.process.wait()
            pytest.fail(f"the program did not end:\n{self.stderr}")
        assert self.process.returncode == exit_code, self.stderr
        return self


def start_interpreter(arguments, stderr):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return subprocess.Popen([sys.executable, *arguments], text=True, **pipes)


@pytest.fixture
def spawn(tmp_path):
    """Start `python ARGUMENTS`; whatever still runs at the end of the test is killed.

    Unless it is `fresh`, the script starts with torch and wandb imported.
    """
    started = []

    def start(*arguments, fresh=False):
        how = start_interpreter if fresh else start_forked
        stderr = tmp_path / f"stderr{len(started)}.txt"
        started.append(Program(how, list(map(str, arguments)), stderr))
        return started[-1]

    yield start
    for program in started:
        program.kill()


@pytest.fixture
def program(spawn, tmp_path):
    def start(source, *arguments, fresh=False):
        script = tmp_path / f"program{len(list(tmp_path.glob('program*.py')))}.py"
        script.write_text(Program.PRELUDE + textwrap.dedent(source))
        return spawn(script, *arguments, fresh=fresh)

    return start


@pytest.fixture
def sync(spawn):
    return lambda *arguments: spawn("-m", "tbshim", "sync", *arguments)


@pytest.fixture
def no_torch(tmp_path, monkeypatch):
    """No new interpreter can import torch. The launcher, which does, has been started before."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
