"""Starts test scripts and uploader processes by forking a process that has done their imports.

The imports take three seconds for a script and one for an uploader process, and the tests start
hundreds. Each is still a real process, which exits as an interpreter does. A `fresh` script, and
whatever a script starts itself, is a new interpreter. Run as a script, this file is a launcher.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import pkgutil
import re
import runpy
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

EXECUTABLE = sys.executable  # a script that changes it gets a real start
SHOW_STACKS = signal.SIGRTMAX  # a forked process prints those of its threads, and then ends
FLIGHTS = "TESTS_FLIGHTS"  # the variable that names the file of a `flying_clock`
# The variables with each launcher's address. pytest's first process starts the launchers, and its
# workers share them.
SCRIPT = "TESTS_LAUNCHER_OF_SCRIPTS"
UPLOADER_PROCESSES = "TESTS_LAUNCHER_OF_UPLOADER_PROCESSES"
ONLY_TORCH = "TESTS_LAUNCHER_WITH_ONLY_TORCH"
# What would otherwise be imported after each fork.
LIBRARIES = ["wandb.apis.public", "yaml", "encodings.idna", "encodings.utf_32_be"]
PACKAGES = ["tbshim._uploader_process", "tbshim._wandb", "tbshim._upload", "tbshim._cli"]
SCRIPT_PACKAGES = ["tbshim._sharing"]


@contextlib.contextmanager
def launchers():
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    with contextlib.ExitStack() as stack:
        for kind in (UPLOADER_PROCESSES, SCRIPT, ONLY_TORCH):
            os.environ[kind] = f"tbshim-tests-{secrets.token_hex(8)}"
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"\0{os.environ[kind]}")
                listener.listen(256)
                launcher = subprocess.Popen(
                    [sys.executable, __file__, kind, str(listener.fileno())],
                    pass_fds=[listener.fileno()],
                    env=os.environ | quiet,
                    stdin=subprocess.PIPE,  # it ends when this is closed
                    stdout=subprocess.DEVNULL,
                )
                stack.enter_context(launcher)
        yield


def preload_only_torch(monkeypatch):
    """Make this test's scripts import tbshim and wandb, and start an uploader process, for real.

    That saves the two seconds that a `fresh` script spends on importing torch.
    """
    monkeypatch.setenv(SCRIPT, os.environ[ONLY_TORCH])


def launcher_for(arguments):
    """Return the address of a launcher. Most commands, like an uploader process, need no torch."""
    is_light = arguments[:2] == ["-m", "tbshim"] and "run" not in arguments[2:3]
    return os.environ[UPLOADER_PROCESSES if is_light else SCRIPT]


def start_forked(arguments, stderr):
    """Return what `subprocess.Popen` would for `python ARGUMENTS`, with pipes in text mode."""
    their_stdin, stdin = os.pipe()
    stdout, their_stdout = os.pipe()
    descriptors = {0: their_stdin, 1: their_stdout, 2: stderr.fileno()}
    channel = ask(launcher_for(arguments), descriptors, arguments, os.environ)
    os.close(their_stdin), os.close(their_stdout)
    return Forked(channel, os.fdopen(stdin, "w"), os.fdopen(stdout))


def stand_in_for_python(arguments):
    """For a shell: have a script forked, pass Ctrl-C on to it, and end as it does."""
    channel = ask(launcher_for(arguments), {0: 0, 1: 1, 2: 2}, arguments, os.environ)
    script = Forked(channel, None, None)
    signal.signal(signal.SIGINT, lambda number, frame: os.kill(script.pid, number))
    sys.exit(script.wait())


def ask(address, descriptors, arguments, environment, uploader=None):
    """Have a process forked, with our descriptors under the given numbers."""
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(f"\0{address}")
    socket.send_fds(channel, [b"."], list(descriptors.values()))
    request = {"arguments": arguments, "environment": dict(environment), "uploader": uploader}
    request |= {"numbers": list(descriptors), "folder": os.getcwd(), "umask": umask()}
    channel.sendall(json.dumps(request).encode() + b"\n")
    return channel


def umask():
    """Return the umask. `os.umask` could read it only by changing it, for all threads."""
    return int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8)


def flying_clock(path):
    """Return an `uptime` that gains 50 s a second during the flights that a file lists."""

    def uptime():
        now = time.monotonic()
        flights = json.loads(Path(path).read_bytes())
        return now + sum(min(most, 50 * ((end or now) - start)) for start, end, most in flights)

    return uptime


def name_of_uploader_process(trainer_pid):
    """Return the name of a forked uploader process, whose command line is the launcher's."""
    return f"upload {trainer_pid}"


def fork_uploader_processes():
    """From now on, this process and its forks get their uploader processes from the launcher."""
    address = os.environ[UPLOADER_PROCESSES]

    def popen(command, *, pass_fds, env, start_new_session, stdin, stdout, stderr):
        assert stdin == stdout == stderr == subprocess.DEVNULL
        if command[0] != EXECUTABLE or not start_new_session:  # the latter must be a real child
            quiet = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            return subprocess.Popen(
                command, pass_fds=pass_fds, env=env, start_new_session=start_new_session, **quiet
            )
        blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        uploader = {"name": name_of_uploader_process(os.getpid()), "blocked": blocked}
        with open(os.devnull, "r+") as null:
            descriptors = dict.fromkeys(range(3), null.fileno()) | {n: n for n in pass_fds}
            channel = ask(address, descriptors, command[1:], env, uploader)
        return Forked(channel, None, None)

    module = importlib.import_module("tbshim._uploader_process.proxy")
    module.subprocess = types.SimpleNamespace(Popen=popen, DEVNULL=subprocess.DEVNULL)


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, channel, stdin, stdout):
        self.stdin, self.stdout, self.returncode = stdin, stdout, None
        self._answers = os.fdopen(channel.detach(), "rb", buffering=0)
        self.pid = int(self._answers.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._answers], [], [], timeout)[0]:
            self.returncode = int(self._answers.readline())
            self._answers.close()
        return self.returncode

    def wait(self):
        return self.poll(timeout=None)

    def communicate(self, timeout):
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()
        if self.poll(timeout) is None:  # the scripts print far less than a pipe holds
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        with self.stdout:
            return self.stdout.read(), None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(listener):
    """Fork each script, and tell whoever asked its pid and later its exit code.

    Return the script's arguments, in its process. Otherwise this never returns.
    """
    channels = {}  # by the descriptor that says when a script has ended; each with its pid
    while sys.stdin not in (ready := select.select([listener, sys.stdin, *channels], [], [])[0]):
        for ended in channels.keys() & ready:
            channel, pid = channels.pop(ended)
            tell(channel, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            channel.close(), os.close(ended)
        if listener not in ready:
            continue
        channel, _ = listener.accept()
        received = socket.recv_fds(channel, 1, 4)[1]
        with channel.makefile("rb") as lines:
            request = lines.readline()
        if not request.endswith(b"\n"):  # a trainer may be killed while it is asking
            channel.close()
        elif pid := os.fork():
            channels[os.pidfd_open(pid)] = channel, pid
            tell(channel, pid)
        else:
            listener.close(), channel.close()
            for ended, (other, _) in channels.items():
                other.close(), os.close(ended)
            return become(json.loads(request), received)
        for descriptor in received:
            os.close(descriptor)
    os._exit(0)


def tell(channel, number):
    with contextlib.suppress(OSError):
        channel.sendall(b"%d\n" % number)


def become(request, received):
    """Give this fork the descriptors, folder and variables of a request. Return its arguments."""
    for number, descriptor in zip(request["numbers"], received, strict=True):
        if descriptor != number:
            os.dup2(descriptor, number)
            os.close(descriptor)
    if uploader := request["uploader"]:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, uploader["blocked"])
        Path("/proc/self/comm").write_text(uploader["name"])
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    faulthandler.register(SHOW_STACKS, file=2, chain=True)
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    if flights := os.environ.get(FLIGHTS):
        from tbshim._folder.machine import THIS_MACHINE

        sys.path.append(str(Path(__file__).parents[1] / "unit"))
        THIS_MACHINE.queue = importlib.import_module("fast_machine").FastMachine().queue
        THIS_MACHINE.uptime = flying_clock(flights)
    return request["arguments"]


def skip_destructors_of_libraries():
    """Skip C++ destructors at exit, which for torch take 0.15 s. All else runs as usual."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # it is called with the status, after the next
    libc["__cxa_atexit"](libc.fflush, None, None)


def run(arguments):
    """Do what `python ARGUMENTS` would."""
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        code = compile(arguments[1], "<string>", "exec")
    else:
        main.__file__ = os.path.abspath(arguments[0])
        sys.argv, sys.path[0] = arguments, os.path.dirname(main.__file__)
        with open(main.__file__) as file:
            code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


def preload(kind):
    """Do a launcher's imports. Return the temporary folders that each fork must make again."""
    if kind != UPLOADER_PROCESSES:
        importlib.import_module("torch")
    if kind == ONLY_TORCH:
        return []
    names = [*LIBRARIES, *(["tbshim._writer.torch_writer"] if kind == SCRIPT else [])]
    for package in PACKAGES + (SCRIPT_PACKAGES if kind == SCRIPT else []):
        path = importlib.import_module(package).__path__
        names += [module.name for module in pkgutil.iter_modules(path, f"{package}.")]
    for name in names:
        importlib.import_module(name)
    fork_uploader_processes()

    import wandb
    from wandb.sdk.data_types._private import MEDIA_TMP

    return [MEDIA_TMP, wandb.Artifact._TMP_DIR]  # wandb makes them on import, removes them at exit


if __name__ == "__main__":
    _, kind, descriptor = sys.argv
    listener = socket.socket(fileno=int(descriptor))
    if kind == ONLY_TORCH and sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        sys.exit()  # no test has needed it
    folders = preload(kind)
    for folder in folders:
        folder.cleanup()
    skip_destructors_of_libraries()
    gc.freeze()  # collecting torch's heap would take a third of a short script's time
    script_arguments = serve(listener)
    for folder in folders:
        folder.__init__()
    run(script_arguments)
