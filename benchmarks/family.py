"""Counts the processes that a trial leaves behind it, such as a trainer's uploader process."""

import contextlib
import ctypes
import os
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Have every process below this one stay its descendant, though it detaches itself."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def cpu_seconds() -> float:
    """Return the CPU time of all descendants so far, whether or not they have ended."""
    seconds = sum(os.times()[2:4])
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def uploader_processes() -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "_uploader_process.main" in " ".join(child.cmdline()):
                found.append(child)
    return found


def wait_for_uploader_processes() -> None:
    while uploader_processes():
        time.sleep(0.02)
