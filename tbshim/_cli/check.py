"""`tbshim check`: tests what tbshim assumes of the user's W&B server and file system."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._base.reporter import SilentReporter, describe_error
from tbshim._base.version import VERSION
from tbshim._cli import output
from tbshim._cli.run_upload import RunUpload, UploadOutcome, UploadPlan
from tbshim._cli.survey import Selection, survey_all
from tbshim._folder import formats, state_file
from tbshim._folder.leases import Lease
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE, create_shared
from tbshim._rows.source_ranges import SOURCES_KEY, RowSources
from tbshim._runs.protocols import RunPath, RunUnreadable
from tbshim._runs.registry import Registry
from tbshim._runs.upload_state import ServerRow, read_rows
from tbshim._settings.config import WandBConfig
from tbshim._wandb.client import WandbAccess
from tbshim._wandb.options import base_url_of, options_for
from tbshim._wandb.server import WandbServer

# Importing wandb from a cold network file system can take most of this.
_CHILD_SECONDS = 180
# How long an uploader process or W&B may take, besides twice the server's maximum lag.
_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.25
_REQUEST_SECONDS = 10
_MAX_PROBLEM_CHARACTERS = 300
# These would make the jobs join another run, keep them offline, or have them write elsewhere.
_IGNORED_VARIABLES = (
    *("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID"),
    *("WANDB_MODE", "WANDB_DISABLED", "WANDB_DIR", "WANDB_RUN_GROUP", "WANDB_SERVICE"),
    "SLURM_JOB_ID",
)
# By job. The steps are far apart, to show that a resumed run does not go by its number of rows.
_STEPS = {
    "first": range(10, 40, 10),
    "long": range(1000, 112_000, 37),  # three pages of rows
    "killed": range(200_000, 200_020, 10),
    "killed with uploader": range(300_000, 300_050, 10),
    "resumed": range(400_000, 400_020, 10),
}
_LARGE_INTEGER = 2**53 - 1
_ONE_PIXEL_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_JOB = f"""
import base64, os, signal, time, tbshim
from tbshim._writer.base_writer import PlainWriter
folder, project, entity, job = sys.argv[1:]
os.environ.pop("WANDB_SERVICE", None)  # the command's wandb-core would outlive a kill
if job == "resumed":  # a fork needs no imports, so the restart follows the kill at once
    if os.fork():
        os.wait()
    else:
        job = "killed with uploader"
        os.environ["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "1"
config = tbshim.WandBConfig(
    project=project, entity=entity or None, name="tbshim check", tags=["tbshim-check"],
    mode="disabled" if job == "long" else "online", axes=tbshim.MEGATRON_AXES,
    standby=job != "killed with uploader",
)
writer = PlainWriter(folder, config)
for step in {_STEPS!r}[job]:
    writer.log(dict(loss=1 / step), step)
    writer.log({{"loss vs samples": 1 / step}}, 8 * step)
    writer.log(dict(count={_LARGE_INTEGER}), step)
if job == "first":
    writer.add_png("image", base64.b64decode({_ONE_PIXEL_PNG!r}), step)
if job == "killed with uploader":  # once its rows are uploaded, and before W&B shows them
    writer.url
    time.sleep(1.5)
if job.startswith("killed"):
    writer.flush()
    os.kill(os.getpid(), signal.SIGKILL)
writer.close()
"""
_IMPORTS = "from pathlib import Path; from tbshim._folder import leases, state_file"
_READ_RECORD = f"{_IMPORTS}; print(state_file.read(Path(sys.argv[1])).decode())"
_READ_LEASE = f"{_IMPORTS}; print(leases.state_of(Path(sys.argv[1])).name)"
_Test = Callable[[Any], str | None]
_Decorator = Callable[[_Test], _Test]


class CheckFailed(Exception):
    """An assumption does not hold. The message says what was found."""


class Check(NamedTuple):
    """One assumption, and the function that tests it."""

    name: str  # in the JSON report; the test's name without `check_`
    test: _Test  # raises if the assumption does not hold; may return a measurement
    assumption: str
    consequence: str  # for the user, if the assumption does not hold
    needs: str | None  # the name of a check that must have passed


class Checks(list[Check]):
    """Checks that run in the order in which they are defined."""

    def add(self, assumption: str, consequence: str, needs: str | None = "logging") -> _Decorator:
        """Return a decorator that adds a test to the list."""

        def decorate(test: _Test) -> _Test:
            name = test.__name__.removeprefix("check_")
            self.append(Check(name, test, assumption, consequence, needs))
            return test

        return decorate


SERVER_CHECKS = Checks()  # each leaves the test run as the next one expects it
FOLDER_CHECKS = Checks()


class Result(NamedTuple):
    """The result of one check, as the JSON report has it."""

    name: str
    result: str  # ok, failed or skipped
    problem: str | None = None
    consequence: str | None = None


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    output.exit_on_signals()
    folder = options.folder and os.path.expanduser(options.folder)
    if folder and not os.path.isdir(folder):
        raise output.CommandFailed(f"{folder} is not a folder")

    def show(text: str) -> None:
        print(_clean(text), file=sys.stderr if options.json else sys.stdout, flush=True)

    with tempfile.TemporaryDirectory(prefix="tbshim-check-", ignore_cleanup_errors=True) as scratch:
        run = TestRun(options.project, options.entity, Path(scratch))
        show(f"Making one small test run in the project {options.project} at {run.address}")
        results = list(run_checks(SERVER_CHECKS, run, show))
    if folder:
        with tempfile.TemporaryDirectory(prefix=".tbshim-check-", dir=folder) as scratch:
            state_file.create_files(Path(scratch))
            results += run_checks(FOLDER_CHECKS, Path(scratch), show)
    if run.url:
        show(f"The test run, which you may delete: {run.url}")
    versions = {"tbshim": VERSION}
    for name in ("wandb", "torch", "tensorboard"):
        with contextlib.suppress(metadata.PackageNotFoundError):  # a login node may have no torch
            versions[name] = metadata.version(name)
    versions |= {"Python": platform.python_version(), platform.system(): platform.release()}
    show(", ".join(f"{name} {version}" for name, version in versions.items()))
    if options.json:
        report = {"project": options.project, "server": run.address, "run": run.url, "lag": run.lag}
        report |= {"versions": versions, "checks": [result._asdict() for result in results]}
        print(json.dumps(redact.scrubbed(report), indent=1))
    return int(any(result.result != "ok" for result in results))


def run_checks(checks: list[Check], subject: Any, show: Callable[[str], None]) -> Iterator[Result]:
    """Call each check's test with `subject`, show a line about it, and yield its result."""
    passed: set[str | None] = {None}
    for check in checks:
        if check.needs not in passed:
            show(f"skipped  {check.assumption}")
            yield Result(check.name, "skipped", f'it needs "{check.needs}"')
            continue
        try:
            measurement = check.test(subject)
        except Exception as error:
            problem = " ".join(_clean(describe_error(error)).split())[:_MAX_PROBLEM_CHARACTERS]
            show(f"FAILED   {check.assumption}: {problem}. {check.consequence}")
            yield Result(check.name, "failed", problem, check.consequence)
        else:
            passed.add(check.name)
            show(f"ok       {check.assumption}" + (f" ({measurement})" if measurement else ""))
            yield Result(check.name, "ok")


def run_python(source: str, *arguments: object) -> "subprocess.CompletedProcess[str]":
    """Run code in a second process that sees the same packages. Raises CheckFailed if it hangs."""
    with_path = f"import sys; sys.path = {sys.path!r}\n{source}"
    command = [sys.executable, "-c", with_path, *map(str, arguments)]
    try:
        return subprocess.run(
            command, input="", capture_output=True, errors="replace", timeout=_CHILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise CheckFailed(f"a second process did not end within {_CHILD_SECONDS} s") from None


def _clean(text: str) -> str:
    return output.printable(redact.scrub(text).replace("\n", " "))


class TestRun:
    """A run that small jobs log to, and that is read back after each. See `SERVER_CHECKS`."""

    def __init__(self, project: str, entity: str | None, scratch: Path) -> None:
        for name in list(os.environ):
            is_setting = name.startswith("TBSHIM_") and name != "TBSHIM_SERVER_LAG"
            if is_setting or name in _IGNORED_VARIABLES:
                del os.environ[name]
        cache = str(scratch)
        os.environ.update(WANDB_SILENT="true", WANDB_CACHE_DIR=cache, XDG_CACHE_HOME=cache)
        options = options_for(WandBConfig(mode="online"), SilentReporter())
        self.address = base_url_of(options)
        self.url: str | None = None  # once the run exists
        self.lag: float | None = None  # the seconds that the server took to count rows
        self._server = WandbServer(options, _REQUEST_SECONDS)
        self._timeout = _TIMEOUT_SECONDS + 2 * self._server.max_lag
        self._logs = LogFolder(scratch / "logs")
        self._run = RunPath(entity, project, "")
        self._steps: list[int] = []  # that the jobs have logged
        self._rows: list[ServerRow] = []  # as they were last read back

    @SERVER_CHECKS.add(
        "the server accepts your API key",
        "Nothing can be uploaded. Check WANDB_BASE_URL, and run wandb login.",
        needs=None,
    )
    def check_key(self) -> None:
        if not (self._server.default_entity() or self._run.entity or os.getenv("WANDB_ENTITY")):
            raise CheckFailed("the key has no default team; pass --entity")

    @SERVER_CHECKS.add(
        "points arrive, and can be read back",
        "Points may not reach W&B, and --verify cannot work. Keep your log folders.",
        needs="key",
    )
    def check_logging(self) -> None:
        self._run_job("first")
        self._retry(self._require_rows)

    @SERVER_CHECKS.add(
        "a large integer stays exact",
        "Counts of tokens or samples will be rounded in W&B.",
    )
    def check_integers(self) -> None:
        for value in (row.get("count") for row in self._rows):
            if value != _LARGE_INTEGER:
                raise CheckFailed(f"{_LARGE_INTEGER} came back as {value}")

    @SERVER_CHECKS.add(
        "each series keeps its x-axis",
        "Charts will use W&B's row number; choose global_step as their x-axis by hand.",
    )
    def check_axes(self) -> None:
        def require_axes() -> None:
            definitions = self._server.read_definitions(self._run)
            axes = {name: definition["step_metric"] for name, definition in definitions.items()}
            for name, axis in {"loss": "global_step", "loss vs samples": "samples"}.items():
                if axes.get(name) != axis or any(axis not in row for row in self._rows):
                    raise CheckFailed(f"{name!r} does not have the x-axis {axis!r}")

        self._retry(require_axes)

    @SERVER_CHECKS.add(
        "an image's file arrives",
        "Images, audio and tables will be missing. Check that W&B's storage can be reached.",
    )
    def check_image(self) -> None:
        def require_file() -> None:
            path = self._rows[-1].get("image.path") or self._rows[-1].get("image", {}).get("path")
            if not path or self._server.missing_files(self._run, [path]):
                raise CheckFailed("the run does not have the image")

        self._retry(require_file)

    @SERVER_CHECKS.add(
        f"each row comes back with its key {SOURCES_KEY}",
        "After a crash, some rows may stay missing, and --verify cannot work.",
    )
    def check_stamps(self) -> None:
        for text in (row.get(SOURCES_KEY) for row in self._rows):
            sources = RowSources.from_text(text)
            if sources is None or not sources.ranges:
                raise CheckFailed(f"a row came back with {text!r} for that key")

    @SERVER_CHECKS.add(
        "the server counts a row soon after its upload",
        "A quick restart may repeat or lose rows. Set TBSHIM_SERVER_LAG to more seconds.",
    )
    def check_lag(self) -> str:
        """Measure the lag. This process uploads the rows, to know exactly when wandb is done."""

        def require_count() -> None:
            self.lag = round(time.monotonic() - uploaded_at, 1)
            if (count := self._server.count_rows(self._run)) != len(self._steps):
                raise CheckFailed(f"it counted {count} of {len(self._steps)} rows")

        self._run_job("long")
        (folder,) = survey_all([self._logs], Selection())
        registry, plan = folder.open_registry(), UploadPlan(SilentReporter())
        plan.progress.close()  # so that it shows nothing
        access = WandbAccess(WandBConfig(mode="online"), plan.reporter)
        upload = RunUpload(UploadOutcome(folder, plan.reporter), access, plan)
        with registry.editing() as runs:
            upload.open(folder.assign_runs(runs)[0])
        upload.finish()
        uploaded_at = time.monotonic()
        self._retry(require_count)
        upload.confirm()
        if (self.lag or 0) > self._server.max_lag:
            raise CheckFailed(f"it took {self.lag} s, and {self._server.max_lag:g} s are allowed")
        return f"it took {self.lag} s"

    @SERVER_CHECKS.add(
        "thousands of rows with gaps between their steps can be read back",
        "After a crash of a long job, rows may stay missing, and --verify cannot work.",
        needs="lag",
    )
    def check_paging(self) -> None:
        self._retry(self._require_rows)

    @SERVER_CHECKS.add(
        "a killed job's last points arrive, and its run is marked as failed",
        "After a crash, restart the job or run tbshim sync to upload its last points.",
    )
    def check_standby(self) -> None:
        def require_failed_run() -> None:
            self._require_rows()
            if (state := self._server.read_state(self._run)) != "failed":
                raise CheckFailed(f"the run is {state}")

        self._run_job("killed")
        self._retry(require_failed_run)

    @SERVER_CHECKS.add(
        "a job that restarts at once continues its run, and each point is there once",
        "A restart may lose or repeat rows; tbshim rebuild makes a clean run afterwards.",
    )
    def check_resuming(self) -> None:
        self._steps += _STEPS["killed with uploader"]  # the job "resumed" runs that job first
        self._run_job("resumed")
        self._retry(self._require_rows)
        if (count := self._server.count_rows(self._run)) != len(self._rows):
            raise CheckFailed(f"the run has {count} rows, and should have {len(self._rows)}")

    def _run_job(self, job: str) -> None:
        """Run one of the jobs in `_STEPS`, and require that it has logged to the test run."""
        self._steps += _STEPS[job]
        process = run_python(_JOB, self._logs.path, self._run.project, self._run.entity or "", job)
        runs = Registry(self._logs).read()
        if process.returncode > 0 or not runs or runs[-1].url is None:
            lines = process.stderr.splitlines()
            warnings = [line for line in lines if line.startswith("tbshim: ")]
            raise CheckFailed(next(iter(warnings or lines[-1:]), "the job made no run"))
        if self.url not in (None, runs[-1].url):
            raise CheckFailed("the job got another run")
        self.url, self._run = runs[-1].url, runs[-1].path

    def _require_rows(self) -> None:
        """Read the run back, and require one row with the right value for each logged step."""
        steps = self._steps
        # With room for rows that should not be there.
        self._rows = list(read_rows(self._server, self._run, range(2 * steps[-1]), 2 * len(steps)))
        found = [row.get("global_step") for row in self._rows if "loss" in row]
        if found != steps:
            lost = len(set(steps).difference(found))
            raise CheckFailed(f"{len(found)} rows came for {len(steps)} steps; {lost} are missing")
        for row in self._rows:
            if abs(row["loss"] * row["global_step"] - 1) > 1e-6:
                raise CheckFailed(f"the value of step {row['global_step']} came back changed")

    def _retry(self, require: Callable[[], None]) -> None:
        """Call a function until it does not raise, or until the time is up."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(CheckFailed, RunUnreadable):
                return require()
            time.sleep(_POLL_SECONDS)
        return require()


@FOLDER_CHECKS.add(
    "a second process sees a file that was changed in place",
    "tbshim cannot store which run a folder has; keep the logs on another file system.",
    needs=None,
)
def check_rewrite(folder: Path) -> None:
    for content in ("first", "second"):
        state_file.write({folder / "record": content.encode()}, THIS_MACHINE)
        if run_python(_READ_RECORD, folder / "record").stdout.strip() != content:
            raise CheckFailed("it did not see the new content")


@FOLDER_CHECKS.add(
    "a second process can tell whether a job is live",
    "A sync may mark a live job as failed, or upload twice; sync only after it has ended.",
    needs=None,
)
def check_lease(folder: Path) -> None:
    path = folder / "tbshim-check.run.lease"
    create_shared(writer_file := formats.writer_file(folder, "check"))
    lease = Lease(LogFolder(folder), path, writer_file)
    try:
        if run_python(_READ_LEASE, path).stdout.strip() != "LIVE":
            raise CheckFailed("a live job seemed to be dead")
    finally:
        lease.release()
    if run_python(_READ_LEASE, path).stdout.strip() != "FREE":
        raise CheckFailed("a job that had ended still seemed to be live")
