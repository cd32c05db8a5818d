"""Reads the job's environment: on/off variables, Slurm and git."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from typing import Any

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")
# A busy Slurm controller answers within this, and a job that is being ended has no more time.
_SLURM_SECONDS = 3
_GIT_SECONDS = 30  # longer than git takes on a slow shared file system
_PREEMPTED_STATES = ("PREEMPTED", "REQUEUED", "REQUEUE_HOLD", "PENDING")


def is_enabled(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ON


def slurm_attempt() -> dict[str, Any] | None:
    """Return this attempt's `job_id`, `attempt` and `host`, or None outside Slurm."""
    job_id = os.environ.get("SLURM_JOB_ID", "").strip()
    if not job_id:
        return None
    restarts = os.environ.get("SLURM_RESTART_COUNT", "").strip()
    attempt = int(restarts) + 1 if restarts.isdecimal() else 1
    return {"job_id": job_id, "attempt": attempt, "host": socket.gethostname()}


def was_preempted(start: Mapping[str, Any]) -> bool:
    """Return whether Slurm has preempted or requeued an attempt; False if it cannot be asked."""
    command = ["scontrol", "--oneliner", "show", "job", "--", start["job_id"]]
    answer = _output_of(command, _SLURM_SECONDS)
    job = dict(re.findall(r"\b(JobState|Restarts|PreemptTime)=(\w+)", answer))
    has_restarted = int(job.get("Restarts", 0)) >= start["attempt"]
    # During its grace time a job still runs, and with PreemptMode=CANCEL it is then cancelled.
    has_preempt_time = job.get("PreemptTime", "None")[0].isdecimal()
    return has_restarted or has_preempt_time or job.get("JobState") in _PREEMPTED_STATES


def git(folder: str, *arguments: str) -> str:
    """Return what git prints; nothing outside a repository, or without git."""
    return _output_of(["git", "-C", folder, *arguments], _GIT_SECONDS)


def _output_of(command: list[str], seconds: float) -> str:
    """Return a command's output; nothing if it is not installed, or times out."""
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout
