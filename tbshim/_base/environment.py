"""Reads the job's environment: on/off variables, Slurm and git."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from typing import Any

# The words with which a variable turns something on or off.

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")


def is_enabled(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ON


# What Slurm says of the job that a writer runs in.

# A busy controller answers within this; a job that is being ended has little more to spare.
_ANSWER_SECONDS = 3
_PREEMPTED_STATES = ("PREEMPTED", "REQUEUED", "REQUEUE_HOLD", "PENDING")


def slurm_attempt() -> dict[str, Any] | None:
    """Return this attempt's `job_id`, `attempt` and `host`, or None outside Slurm."""
    job_id = os.environ.get("SLURM_JOB_ID", "").strip()
    if not job_id:
        return None
    attempt = 1
    restarts = os.environ.get("SLURM_RESTART_COUNT", "").strip()
    if restarts.isdecimal():
        attempt += int(restarts)
    return {"job_id": job_id, "attempt": attempt, "host": socket.gethostname()}


def was_preempted(start: Mapping[str, Any]) -> bool:
    """Return whether Slurm has preempted or requeued that attempt; False if it cannot be asked."""
    command = ["scontrol", "--oneliner", "show", "job", "--", start["job_id"]]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    job = dict(re.findall(r"\b(JobState|Restarts|PreemptTime)=(\w+)", answer.stdout))
    has_restarted = int(job.get("Restarts", 0)) >= start["attempt"]
    # During its grace time a job still runs, and with PreemptMode=CANCEL it is then cancelled.
    has_preempt_time = job.get("PreemptTime", "None")[0].isdecimal()
    return has_restarted or has_preempt_time or job.get("JobState") in _PREEMPTED_STATES


# Runs git.

# Longer than git takes on a slow shared file system.
_TIMEOUT_SECONDS = 30


def git(folder: str, *arguments: str) -> str:
    """Return what git prints; nothing outside a repository, or without git."""
    command = ["git", "-C", folder, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout
