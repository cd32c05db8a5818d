"""`tbshim check`: tries what tbshim assumes of W&B, and of a file system, on the user's own."""

import contextlib
import json
import os
import platform
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._base.reporter import describe
from tbshim._base.version import VERSION
from tbshim._cli import interrupts, output
from tbshim._cli.check.check_folder import folder_checks
from tbshim._cli.check.check_server import ServerChecks
from tbshim._cli.check.check_steps import Check
from tbshim._settings.config import WandBConfig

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
    interrupts.exit_on_signals()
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
            yield _Result(check, "failed", _clean(describe(error))[:_MAX_PROBLEM_CHARACTERS])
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
