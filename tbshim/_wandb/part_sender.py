"""Has `wandb sync` send one offline part."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tbshim._upload.protocols import RunPath, UploadStopped
from tbshim._wandb import compat
from tbshim._wandb.options import ClientOptions, base_url_of

# `wandb sync` exits with 0 whatever has happened, so its lines have to be read.
_ERROR = re.compile(r"^wandb: ERROR (.*)", re.MULTILINE)
_UNREADABLE = re.compile(r"Failed to (read|sync all data)|\.wandb file is (empty|incomplete)")
_FIRST_TO_RESUME = (0, 31)


class WandbSync:
    """See `PartSender`. Any thread may call it."""

    def __init__(self, options: ClientOptions) -> None:
        self.can_resume = compat.WANDB_RELEASE >= _FIRST_TO_RESUME
        self._running: set[subprocess.Popen[str]] = set()
        self._environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | {
            "WANDB_MODE": "online",
            "WANDB_SILENT": "false",
            "WANDB_BASE_URL": base_url_of(options),
        }

    def has_sent(self, part: Path, run: RunPath) -> bool:
        return _mark(part, run).exists()

    def send(self, part: Path, run: RunPath) -> bool:
        # wandb notes in the part that it is sent, also after an error or to another run, and from
        # which step. Through links each try starts afresh, and the part may be read-only.
        with tempfile.TemporaryDirectory(prefix="tbshim-sync-") as scratch:
            links = Path(scratch, part.name)
            links.mkdir()
            files = list(part.glob("*.wandb"))
            for path in (*files, part / "files"):
                (links / path.name).symlink_to(path)
            errors = self._errors_of_sync(links, run) if files else []
        if refusals := [error for error in errors if not _UNREADABLE.search(error)]:
            raise UploadStopped(
                f"wandb sync has failed on {part}: {refusals[0].rstrip('.')}."
                " Sync again; or to go on without that part, move it away first"
            )
        if errors or not files:
            return False
        if _mark(part, run).with_suffix("").exists():
            with contextlib.suppress(OSError):  # it keeps the user's own `wandb sync` away
                _mark(part, run).touch()
        return True

    def abort(self) -> None:
        for process in list(self._running):
            process.kill()

    def _errors_of_sync(self, part: Path, run: RunPath) -> list[str]:
        flags = {"id": run.run_id, "project": run.project, "entity": run.entity}
        command = [sys.executable, "-m", "wandb", "sync", str(part)]
        command += [f"--{name}={value}" for name, value in flags.items() if value]
        process = subprocess.Popen(
            command,
            env=self._environment | {"WANDB_DIR": str(part.parent)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # out of Ctrl-C's reach: half a part cannot be completed
        )
        self._running.add(process)
        printed = process.communicate()[0]
        self._running.discard(process)
        crashes = [f"exit code {process.returncode}"] if process.returncode else []
        return _ERROR.findall(printed) or crashes


def _mark(part: Path, run: RunPath) -> Path:
    return part / f"run-{run.run_id}.wandb.synced"
