"""What Slurm says of the job that a writer runs in."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from typing import Any

_ANSWER_SECONDS = 3
_SET_ASIDE = ("PREEMPTED", "REQUEUED", "REQUEUE_HOLD", "PENDING")


def this_start() -> dict[str, Any] | None:
    if job_id := os.environ.get("SLURM_JOB_ID", "").strip():
        restarts = os.environ.get("SLURM_RESTART_COUNT", "").strip()
        attempt = 1 + int(restarts if restarts.isdecimal() else 0)
        return {"job_id": job_id, "attempt": attempt, "host": socket.gethostname()}
    return None


def was_preempted(start: Mapping[str, Any]) -> bool:
    """Whether Slurm has preempted or requeued that attempt. False if it cannot be asked."""
    command = ["scontrol", "--oneliner", "show", "job", "--", start["job_id"]]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    job = dict(re.findall(r"\b(JobState|Restarts)=(\w+)", answer.stdout))
    return job.get("JobState") in _SET_ASIDE or int(job.get("Restarts", 0)) >= start["attempt"]
