"""The checks of W&B's server. Three small jobs log to one run, and it is read back after each."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tbshim._base.config import WandBConfig
from tbshim._base.reporter import SilentReporter
from tbshim._commands.check_steps import Check, CheckFailed, run_python
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.client import RunPath, RunUnreadable
from tbshim._upload.registry import Registry
from tbshim._wandb import compat
from tbshim._wandb.options import options_for
from tbshim._wandb.server import WandbServer

# How long W&B may take to show what it has been sent.
_WAIT_SECONDS = 20
_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 10
# Far apart, as a resume must not go by the number of rows.
_STEPS = {"first": [10, 20, 30], "killed": [40, 50], "resumed": [60, 70]}
_LARGE_INTEGER = 2**53 - 1
# These would make the jobs join another run, keep them offline, or have them write elsewhere.
_IGNORED_VARIABLES = (
    *("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID"),
    *("WANDB_MODE", "WANDB_DIR", "WANDB_RUN_GROUP", "WANDB_SERVICE", "SLURM_JOB_ID"),
)
_JOB = f"""
import os, signal, numpy, tbshim
folder, project, entity, job = sys.argv[1:]
config = tbshim.WandBConfig(
    project=project, entity=entity or None, name="tbshim check", tags=["tbshim-check"],
    mode="online", axes=tbshim.MEGATRON_AXES, close_timeout=30,
)
writer = tbshim.SummaryWriter(folder, config=config)
for step in {_STEPS!r}[job]:
    writer.add_scalar("loss", 1 / step, step)
    writer.add_scalar("loss vs samples", 1 / step, 8 * step)
    writer.add_scalar("count", {_LARGE_INTEGER}, step)
if job == "first":
    writer.add_image("image", numpy.eye(8)[None], step)
if job == "killed":
    writer.flush()
    os.kill(os.getpid(), signal.SIGKILL)
writer.close()
"""


class ServerChecks:
    """Run its checks in their order. `url` is the test run's, once there is one."""

    def __init__(self, project: str, entity: str | None, scratch: Path) -> None:
        for name in list(os.environ):
            if name in _IGNORED_VARIABLES or name.startswith("TBSHIM_"):
                del os.environ[name]
        os.environ.update(WANDB_SILENT="true", WANDB_CACHE_DIR=str(scratch))
        options = options_for(WandBConfig(mode="online"), SilentReporter())
        self.address = str(options.get("base_url") or compat.default_base_url())
        self.url: str | None = None
        self._server = WandbServer(options, _ANSWER_SECONDS)
        self._project = project
        self._entity = entity
        self._folder = scratch / "logs"
        self._run = RunPath(entity, project, "")
        self._rows: list[dict[str, Any]] = []
        self._count_at_end: int | RunUnreadable | None = None

    def checks(self) -> list[Check]:
        return [
            Check(
                "key",
                "the server accepts your API key",
                "Nothing can be uploaded. Check WANDB_BASE_URL, and run wandb login.",
                self._check_key,
            ),
            Check(
                "logging",
                "points arrive, and can be read back",
                "Points may not reach W&B, and --verify cannot work. Keep your log folders.",
                self._check_logging,
                needs="key",
            ),
            Check(
                "integers",
                "a large integer stays exact",
                "Counts of tokens or samples will be rounded in W&B.",
                self._check_integers,
                needs="logging",
            ),
            Check(
                "axes",
                "each series keeps its x-axis",
                "Charts will use W&B's row number; choose global_step as their x-axis by hand.",
                self._check_axes,
                needs="logging",
            ),
            Check(
                "image",
                "an image's file arrives",
                "Images, audio and tables will be missing. Check the way to W&B's storage.",
                self._check_image,
                needs="logging",
            ),
            Check(
                "row count",
                "the server counts rows as soon as it has them",
                "After a crash, rows may be sent twice or left out, and status may be wrong.",
                self._check_row_count,
                needs="logging",
            ),
            Check(
                "standby",
                "a killed job's last points arrive, and its run is marked as failed",
                "After a crash, restart the job or run tbshim sync to upload its last points.",
                self._check_standby,
                needs="logging",
            ),
            Check(
                "resuming",
                "a restarted job continues its run, and each point is there once",
                "A restart may lose or repeat rows; tbshim rebuild makes a clean run afterwards.",
                self._check_resuming,
                needs="logging",
            ),
        ]

    def _check_key(self) -> None:
        if not (self._server.default_entity() or self._entity or os.environ.get("WANDB_ENTITY")):
            raise CheckFailed("the key has no default team; pass --entity")

    def _check_logging(self) -> None:
        self._run_job("first")
        try:  # at once, since it is to be fresh
            self._count_at_end = self._server.count_rows(self._run)
        except RunUnreadable as error:
            self._count_at_end = error
        _eventually(lambda: self._require_steps("first"))

    def _check_integers(self) -> None:
        for value in (row.get("count") for row in self._rows):
            if value != _LARGE_INTEGER:
                raise CheckFailed(f"{_LARGE_INTEGER} came back as {value}")

    def _check_axes(self) -> None:
        def require_axes() -> None:
            axes = self._server.state_and_axes(self._run).axes
            for name, axis in {"loss": "global_step", "loss vs samples": "samples"}.items():
                if axes.get(name) != axis or any(axis not in row for row in self._rows):
                    raise CheckFailed(f"{name!r} does not have the x-axis {axis!r}")

        _eventually(require_axes)

    def _check_image(self) -> None:
        row = self._rows[-1]
        path = row.get("image.path") or row.get("image", {}).get("path")

        def require_file() -> None:
            if not path or self._server.lacking_files(self._run, [path]):
                raise CheckFailed("the run does not have the image")

        _eventually(require_file)

    def _check_row_count(self) -> None:
        if isinstance(self._count_at_end, RunUnreadable):
            raise self._count_at_end
        if self._count_at_end != len(_STEPS["first"]):
            raise CheckFailed(f"it counted {self._count_at_end} of {len(_STEPS['first'])} rows")

    def _check_standby(self) -> None:
        def require_failed_and_whole() -> None:
            self._require_steps("first", "killed")
            state = self._server.state_and_axes(self._run).state
            if state != "failed":
                raise CheckFailed(f"the run is {state}")

        self._run_job("killed")
        _eventually(require_failed_and_whole)

    def _check_resuming(self) -> None:
        self._run_job("resumed")
        _eventually(lambda: self._require_steps(*_STEPS))

    def _run_job(self, job: str) -> None:
        done = run_python(_JOB, self._folder, self._project, self._entity or "", job)
        runs = Registry(LogFolder(self._folder)).read()
        if done.returncode > 0 or not runs or runs[-1].address.url is None:
            lines = done.stderr.splitlines()
            ours = [line for line in lines if line.startswith("tbshim: ")]
            raise CheckFailed(next(iter(ours or lines[-1:]), "the job made no run"))
        if self.url not in (None, runs[-1].address.url):
            raise CheckFailed("the job got another run")
        self.url = runs[-1].address.url
        self._run = runs[-1].path

    def _require_steps(self, *jobs: str) -> None:
        self._rows = list(self._server.read_rows(self._run, 0))
        expected = [step for job in jobs for step in _STEPS[job]]
        found = [row.get("global_step") for row in self._rows if "loss" in row]
        if found != expected:
            raise CheckFailed(f"the run has the steps {found}, and should have {expected}")
        for row in self._rows:
            if abs(row["loss"] * row["global_step"] - 1) > 1e-6:  # a standby sends float32
                raise CheckFailed(f"the value of step {row['global_step']} came back changed")


def _eventually(require: Callable[[], None]) -> None:
    """Call a function until it does not raise, or the time is up."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            require()
        except (CheckFailed, RunUnreadable):
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)
        else:
            return
