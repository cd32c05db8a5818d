"""`tbshim check`: tests what tbshim assumes of the user's W&B server and file system."""

import contextlib
import functools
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
from tbshim._cli.survey import survey_folder
from tbshim._folder import formats, state_file
from tbshim._folder.leases import Lease
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE, create_shared
from tbshim._rows.source_ranges import SOURCES_KEY, RowSources
from tbshim._runs.protocols import RunPath, RunUnreadable, StopSignals
from tbshim._runs.registry import Registry, registry_for_command
from tbshim._runs.upload_state import ServerRow, read_rows
from tbshim._settings.config import WandBConfig
from tbshim._wandb.client import WandbAccess
from tbshim._wandb.options import base_url_of, options_for
from tbshim._wandb.server import WandbServer

# What the checks of `tbshim check` are made of.

# Importing wandb from a cold network file system can take most of this.
_CHILD_SECONDS = 180


class CheckFailed(Exception):
    """The message says what was found."""


class Check(NamedTuple):
    """One thing that tbshim assumes."""

    name: str
    assumption: str
    consequence: str  # for the user, if it does not hold
    run: Callable[[], str | None]  # raises if it does not; it may return what it has measured
    needs: str | None = None  # the name of a check that must have passed


def run_python(source: str, *arguments: object) -> "subprocess.CompletedProcess[str]":
    """Run code in a second process that sees the same packages. Raises CheckFailed if it hangs."""
    with_path = f"import sys; sys.path = {sys.path!r}\n{source}"
    command = [sys.executable, "-c", with_path, *map(str, arguments)]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CheckFailed(f"a second process did not end within {_CHILD_SECONDS} s") from None


# The checks of a file system. Each works in a temporary folder on it.

_READ_RECORD = """
import pathlib
from tbshim._folder import state_file
print(state_file.read(pathlib.Path(sys.argv[1])).decode())
"""
_READ_LEASE = """
import pathlib
from tbshim._folder import leases
print(leases.state_of(pathlib.Path(sys.argv[1])).name)
"""


def folder_checks(folder: Path) -> list[Check]:
    def inside(check: Callable[[Path], None]) -> Callable[[], None]:
        return functools.partial(_in_temporary_folder, folder, check)

    return [
        Check(
            "rewrite",
            "a second process sees a file that was changed in place",
            "tbshim cannot store which run a folder has; keep the logs on another file system.",
            inside(_check_rewrite),
        ),
        Check(
            "lease",
            "a second process can tell whether a job is live",
            "A sync may mark a live job as failed, or upload twice; sync only after it has ended.",
            inside(_check_lease),
        ),
    ]


def _in_temporary_folder(folder: Path, check: Callable[[Path], None]) -> None:
    with tempfile.TemporaryDirectory(prefix=".tbshim-check-", dir=folder) as scratch:
        state_file.create_files(Path(scratch))
        check(Path(scratch))


def _check_rewrite(folder: Path) -> None:
    for content in ("first", "second"):
        state_file.write({folder / "record": content.encode()}, THIS_MACHINE)
        if _answer_of(_READ_RECORD, folder / "record") != content:
            raise CheckFailed("a second process did not see the new content")


def _check_lease(folder: Path) -> None:
    path = folder / "tbshim-check.run.lease"
    create_shared(writer_file := formats.writer_file(folder, "check"))
    lease = Lease(LogFolder(folder), path, writer_file)
    try:
        if _answer_of(_READ_LEASE, path) != "LIVE":
            raise CheckFailed("a live process was taken for dead")
    finally:
        lease.release()
    if _answer_of(_READ_LEASE, path) != "FREE":
        raise CheckFailed("a lease that was released still seemed to be held")


def _answer_of(source: str, path: Path) -> str:
    return run_python(source, path).stdout.strip()


# The checks of W&B's server. Small jobs log to one run, and it is read back after each.

# How long an uploader process or W&B may take, besides twice the lag that is allowed for.
_TIMEOUT_SECONDS = 20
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
from tbshim._writer.base_writer import PlainWriter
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
        self, project: str, entity: str | None, scratch: Path, timeout: float = _TIMEOUT_SECONDS
    ) -> None:
        self._timeout = timeout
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
                f"each row comes back with its key {SOURCES_KEY}",
                "After a crash, some rows may stay missing, and --verify cannot work.",
                self._check_sources,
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
            if not path or self._server.missing_files(self._run, [path]):
                raise CheckFailed("the run does not have the image")

        self._eventually(require_file)

    def _check_sources(self) -> None:
        for row in self._rows:
            sources = RowSources.from_text(row.get(SOURCES_KEY))
            if sources is None or not sources.ranges:
                raise CheckFailed(f"a row came back with {row.get(SOURCES_KEY)!r} for its stamp")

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
        (folder,) = survey_folder(LogFolder(self._folder))
        registry = registry_for_command(folder.folder)
        access = WandbAccess(WandBConfig(mode="online"), SilentReporter())
        plan = UploadPlan(StopSignals(), wait_out_outages=False)
        plan.signals.shutdown.set()
        upload = RunUpload(UploadOutcome(folder, SilentReporter()), registry, access, plan)
        with registry.editing() as runs:
            upload.open(folder.runs_to_sync(registry, runs)[0])
        upload.finish()
        return upload

    def _run_job(self, job: str) -> None:
        self._jobs_run.append(job)
        done = run_python(_JOB, self._folder, self._project, self._entity or "", job)
        runs = Registry(LogFolder(self._folder)).read()
        if done.returncode > 0 or not runs or runs[-1].url is None:
            lines = done.stderr.splitlines()
            ours = [line for line in lines if line.startswith("tbshim: ")]
            raise CheckFailed(next(iter(ours or lines[-1:]), "the job made no run"))
        if self.url not in (None, runs[-1].url):
            raise CheckFailed("the job got another run")
        self.url = runs[-1].url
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
        deadline = time.monotonic() + self._timeout + 2 * self._server.max_lag
        while True:
            try:
                require()
            except (CheckFailed, RunUnreadable):
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)
            else:
                return


# `tbshim check`: tries what tbshim assumes of W&B, and of a file system, on the user's own.

_PACKAGES = ("wandb", "torch", "tensorboard")
_MAX_PROBLEM_CHARACTERS = 300


class _Result(NamedTuple):
    """How one check has gone."""

    check: Check
    result: str  # ok, failed or skipped
    problem: str | None = None
    measured: str | None = None


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    output.exit_on_signals()
    folder = options.folder and os.path.expanduser(options.folder)
    if folder and not os.path.isdir(folder):
        raise output.CommandFailed(f"{folder} is not a folder")
    lines = sys.stderr if options.json else sys.stdout
    results = []
    with tempfile.TemporaryDirectory(prefix="tbshim-check-", ignore_cleanup_errors=True) as scratch:
        server = ServerChecks(options.project, options.entity, Path(scratch))
        start = f"Making one small test run in the project {options.project} at {server.address}"
        print(_clean(start), file=lines, flush=True)
        checks = server.checks()
        if folder:
            checks += folder_checks(Path(folder))
        for result in _run_in_turn(checks):
            results.append(result)
            print(_as_line(result), file=lines, flush=True)
    versions = _versions()
    if server.url:
        print(_clean(f"The test run, which you may delete: {server.url}"), file=lines)
    print(", ".join(f"{name} {version}" for name, version in versions.items()), file=lines)
    if options.json:
        report = {
            "project": options.project,
            "server": server.address,
            "run": server.url,
            "lag": server.lag,
            "versions": versions,
            "checks": [_as_json(result) for result in results],
        }
        print(json.dumps(redact.scrubbed(report), indent=1))
    return int(any(result.result != "ok" for result in results))


def _run_in_turn(checks: list[Check]) -> Iterator[_Result]:
    passed: set[str | None] = {None}
    for check in checks:
        if check.needs not in passed:
            yield _Result(check, "skipped", f'it needs "{check.needs}"')
            continue
        try:
            measured = check.run()
        except Exception as error:
            yield _Result(check, "failed", _clean(describe_error(error))[:_MAX_PROBLEM_CHARACTERS])
        else:
            passed.add(check.name)
            yield _Result(check, "ok", measured=measured)


def _as_line(result: _Result) -> str:
    check = result.check
    if result.result == "ok":
        measured = f" ({result.measured})" if result.measured else ""
        return f"ok       {check.name}: {check.assumption}{measured}"
    if result.result == "skipped":
        return f"skipped  {check.name}: {result.problem}"
    return f"FAILED   {check.name}: {result.problem}. {check.consequence}"


def _as_json(result: _Result) -> dict[str, Any]:
    consequence = result.check.consequence if result.result == "failed" else None
    return {
        "name": result.check.name,
        "result": result.result,
        "problem": result.problem,
        "consequence": consequence,
    }


def _clean(text: str) -> str:
    return output.printable(" ".join(redact.scrub(text).split()))


def _versions() -> dict[str, str]:
    versions = {"tbshim": VERSION}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):  # a login node may have no torch
            versions[name] = metadata.version(name)
    return versions | {"Python": platform.python_version(), platform.system(): platform.release()}
