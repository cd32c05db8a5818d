"""The checks of W&B's server. Small jobs log to one run, and it is read back after each."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from tbshim._base.reporter import SilentReporter
from tbshim._cli.check.check_steps import Check, CheckFailed, run_python
from tbshim._cli.survey import survey
from tbshim._cli.sync.run_upload import Outcome, RunUpload, UploadPlan
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.config import WandBConfig
from tbshim._upload.policy import StopSignals
from tbshim._upload.protocols import RunPath, RunUnreadable
from tbshim._upload.rows.stamps import STAMP_KEY, Stamp
from tbshim._upload.state.history import ServerRow, read_rows
from tbshim._upload.state.registry import Registry, registry_for_command
from tbshim._wandb.access import WandbAccess
from tbshim._wandb.options import base_url_of, options_for
from tbshim._wandb.server import WandbServer

# How long a side process or W&B may take, besides twice the lag that is allowed for.
_PATIENCE_SECONDS = 20
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 10
# Far apart, as a resume must not go by the number of rows.
_STEPS = {
    "first": range(10, 40, 10),
    "long": range(1000, 112_000, 37),  # three pages' worth of rows
    "killed": range(200_000, 200_020, 10),
    "cut short": range(300_000, 300_050, 10),
    "resumed": range(400_000, 400_020, 10),
}
_LARGE_INTEGER = 2**53 - 1
# These would make the jobs join another run, keep them offline, or have them write elsewhere.
_IGNORED_VARIABLES = (
    *("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID"),
    *(
        "WANDB_MODE",
        "WANDB_DISABLED",
        "WANDB_DIR",
        "WANDB_RUN_GROUP",
        "WANDB_SERVICE",
        "SLURM_JOB_ID",
    ),
)
# One black pixel.
_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_JOB = f"""
import base64, os, signal, time, tbshim
from tbshim._writer.api.plain_writer import PlainWriter
folder, project, entity, job = sys.argv[1:]
os.environ.pop("WANDB_SERVICE", None)  # the core process of the command would outlive a kill
if job == "resumed":  # with the imports done, the restart follows the kill at once
    if os.fork():
        os.wait()
    else:
        job = "cut short"
        os.environ["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "1"
config = tbshim.WandBConfig(
    project=project, entity=entity or None, name="tbshim check", tags=["tbshim-check"],
    mode="disabled" if job == "long" else "online", axes=tbshim.MEGATRON_AXES,
    standby=job != "cut short",
)
writer = PlainWriter(folder, config)
for step in {_STEPS!r}[job]:
    writer.log(dict(loss=1 / step), step)
    writer.log({{"loss vs samples": 1 / step}}, 8 * step)
    writer.log(dict(count={_LARGE_INTEGER}), step)
if job == "first":
    writer.add_png("image", base64.b64decode({_PNG!r}), step)
if job == "cut short":  # its rows are to be uploaded, and not yet shown
    writer.url
    time.sleep(1.5)
if job in ("killed", "cut short"):
    writer.flush()
    os.kill(os.getpid(), signal.SIGKILL)
writer.close()
"""


class ServerChecks:
    """Run its checks in their order. `url` is the test run's, once there is one, and
    `lag` the seconds that the server has taken to count rows.
    """

    def __init__(
        self, project: str, entity: str | None, scratch: Path, patience: float = _PATIENCE_SECONDS
    ) -> None:
        self._patience = patience
        for name in list(os.environ):
            is_setting = name.startswith("TBSHIM_") and name != "TBSHIM_SERVER_LAG"
            if is_setting or name in _IGNORED_VARIABLES:
                del os.environ[name]
        os.environ.update(WANDB_SILENT="true", WANDB_CACHE_DIR=str(scratch))
        os.environ["XDG_CACHE_HOME"] = str(scratch)
        options = options_for(WandBConfig(mode="online"), SilentReporter())
        self.address = base_url_of(options)
        self.url: str | None = None
        self.lag: float | None = None
        self._server = WandbServer(options, _ANSWER_SECONDS)
        self._project = project
        self._entity = entity
        self._folder = scratch / "logs"
        self._run = RunPath(entity, project, "")
        self._rows: list[ServerRow] = []
        self._jobs_run: list[str] = []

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
                "stamps",
                f"each row comes back with its key {STAMP_KEY}",
                "After a crash, some rows may stay missing, and --verify cannot work.",
                self._check_stamps,
                needs="logging",
            ),
            Check(
                "lag",
                f"the server counts a row within {self._server.max_lag:g} s of its upload",
                "A quick restart may repeat or lose rows. Set TBSHIM_SERVER_LAG to more seconds.",
                self._check_lag,
                needs="logging",
            ),
            Check(
                "paging",
                "thousands of rows with gaps between their steps can be read back",
                "After a crash of a long job, rows may stay missing, and --verify cannot work.",
                self._check_paging,
                needs="lag",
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
                "a job that restarts at once continues its run, and each point is there once",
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
        self._eventually(self._require_steps)

    def _check_integers(self) -> None:
        for value in (row.get("count") for row in self._rows):
            if value != _LARGE_INTEGER:
                raise CheckFailed(f"{_LARGE_INTEGER} came back as {value}")

    def _check_axes(self) -> None:
        def require_axes() -> None:
            definitions = self._server.read_definitions(self._run)
            axes = {name: definition["step_metric"] for name, definition in definitions.items()}
            for name, axis in {"loss": "global_step", "loss vs samples": "samples"}.items():
                if axes.get(name) != axis or any(axis not in row for row in self._rows):
                    raise CheckFailed(f"{name!r} does not have the x-axis {axis!r}")

        self._eventually(require_axes)

    def _check_image(self) -> None:
        row = self._rows[-1]
        path = row.get("image.path") or row.get("image", {}).get("path")

        def require_file() -> None:
            if not path or self._server.lacking_files(self._run, [path]):
                raise CheckFailed("the run does not have the image")

        self._eventually(require_file)

    def _check_stamps(self) -> None:
        for row in self._rows:
            stamp = Stamp.from_text(row.get(STAMP_KEY))
            if stamp is None or not stamp.spans:
                raise CheckFailed(f"a row came back with {row.get(STAMP_KEY)!r} for its stamp")

    def _check_lag(self) -> str:
        """This process uploads the rows, so as to know just when wandb is done with them."""

        def require_count() -> None:
            self.lag = round(time.monotonic() - uploaded_at, 1)  # as the question is put
            count = self._server.count_rows(self._run)
            if count != len(self._steps()):
                raise CheckFailed(f"it counted {count} of {len(self._steps())} rows")

        self._run_job("long")
        upload = self._upload_folder()
        uploaded_at = time.monotonic()
        self._eventually(require_count)
        upload.confirm()
        if self.lag is not None and self.lag > self._server.max_lag:
            raise CheckFailed(f"it took {self.lag} s")
        return f"it took {self.lag} s"

    def _check_paging(self) -> None:
        self._eventually(self._require_steps)

    def _check_standby(self) -> None:
        def require_failed_and_whole() -> None:
            self._require_steps()
            state = self._server.read_state(self._run)
            if state != "failed":
                raise CheckFailed(f"the run is {state}")

        self._run_job("killed")
        self._eventually(require_failed_and_whole)

    def _check_resuming(self) -> None:
        self._jobs_run.append("cut short")
        self._run_job("resumed")
        self._eventually(self._require_steps)
        if (count := self._server.count_rows(self._run)) != len(self._rows):
            raise CheckFailed(f"the run has {count} rows, and should have {len(self._rows)}")

    def _upload_folder(self) -> RunUpload:
        """As `tbshim sync` does, but for the wait at the end."""
        (folder,) = survey(LogFolder(self._folder))
        registry = registry_for_command(folder.folder)
        access = WandbAccess(WandBConfig(mode="online"), SilentReporter())
        plan = UploadPlan(StopSignals(), wait_out_outages=False)
        plan.signals.shutdown.set()
        upload = RunUpload(Outcome(folder, SilentReporter()), registry, access, plan)
        with registry.editing() as runs:
            upload.open(folder.runs_to_sync(registry, runs)[0])
        upload.finish()
        return upload

    def _run_job(self, job: str) -> None:
        self._jobs_run.append(job)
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

    def _steps(self) -> list[int]:
        return [step for job in self._jobs_run for step in _STEPS[job]]

    def _require_steps(self) -> None:
        expected = self._steps()
        # With room for rows that should not be there.
        self._rows = list(
            read_rows(self._server, self._run, range(2 * expected[-1]), 2 * len(expected))
        )
        found = [row.get("global_step") for row in self._rows if "loss" in row]
        if found != expected:
            lacking = len(set(expected).difference(found))
            got = f"{len(found)} rows came back for {len(expected)} steps"
            raise CheckFailed(f"{got}, of which {lacking} are missing")
        for row in self._rows:
            if abs(row["loss"] * row["global_step"] - 1) > 1e-6:
                raise CheckFailed(f"the value of step {row['global_step']} came back changed")

    def _eventually(self, require: Callable[[], None]) -> None:
        """Call a function until it does not raise, or the time is up."""
        deadline = time.monotonic() + self._patience + 2 * self._server.max_lag
        while True:
            try:
                require()
            except (CheckFailed, RunUnreadable):
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)
            else:
                return
