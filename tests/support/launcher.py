"""Starts test programs by forking a process that has imported torch and wandb already.

Those imports take three seconds, and the tests start hundreds of programs. Each is still a real
process, which imports tbshim itself and ends as an interpreter does. Run as a script, this file is
the process that forks them.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import types


class Launcher:
    def __init__(self):
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **quiet)

    def start(self, arguments, stderr):
        """Return what `subprocess.Popen` would for `python ARGUMENTS`, with pipes in text mode."""
        their_stdin, stdin = os.pipe()
        stdout, their_stdout = os.pipe()
        channel, their_channel = socket.socketpair()
        descriptors = [their_stdin, their_stdout, stderr.fileno(), their_channel.fileno()]
        socket.send_fds(self._socket, [b"."], descriptors)
        os.close(their_stdin), os.close(their_stdout), their_channel.close()
        request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}
        channel.sendall(json.dumps(request).encode() + b"\n")
        return Forked(channel, os.fdopen(stdin, "w"), os.fdopen(stdout))

    def stop(self):
        self._socket.close()
        self._process.wait()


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
        if self.poll(timeout) is None:  # the programs print far less than a pipe holds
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


def serve(requests):
    """Return the arguments of a program, in that program's process. Otherwise it never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return fork_and_report(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(stdin, stdout, stderr, channel):
    """Fork the program, and tell the test its pid and then its exit code."""
    with open(channel, "rb", closefd=False) as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        os.close(stdin), os.close(stdout)
        os.write(channel, b"%d\n" % pid)
        os.write(channel, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.close(channel)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    return request["arguments"]


def run(arguments):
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


if __name__ == "__main__":
    import torch.utils.tensorboard  # noqa: F401
    import wandb
    import wandb.apis.public
    from wandb.sdk.data_types._private import MEDIA_TMP

    # wandb makes these on import and removes them at exit, so each program needs its own.
    folders = [MEDIA_TMP, wandb.Artifact._TMP_DIR]
    for folder in folders:
        folder.cleanup()
    gc.freeze()  # collecting torch's heap would take a third of a short program's time
    program_arguments = serve(socket.socket(fileno=int(sys.argv[1])))
    for folder in folders:
        folder.__init__()
    run(program_arguments)
