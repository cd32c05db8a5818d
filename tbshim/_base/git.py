"""Runs git."""

import subprocess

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
