"""`tbshim check` passes against a sound server and file system, and notices each fault."""

import json
import os
import subprocess
from unittest import mock

import pytest
from conftest import uploader_processes
from readback import KEY, wait_until
from standin import HISTORY

from tbshim._cli import check
from tbshim._folder import state_file

SERVER_CHECKS = {one.name: one for one in check.SERVER_CHECKS}
JSON_NAMES = "key logging integers axes image stamps lag paging standby resuming rewrite lease"


def test_all_is_well(no_torch, server, spawn, tmp_path, monkeypatch):
    for name, value in {"PROJECT": "theirs", "RUN_ID": "theirs", "MODE": "disabled"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (tmp_path / "folder").mkdir()
    done = spawn("-m", "tbshim", "check", "--folder", "folder", "--json", fresh=True).ends()
    report, lines = json.loads(done.stdout), done.stderr.splitlines()
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert results == dict.fromkeys(JSON_NAMES.split(), "ok")
    assert (len(lines), "project tbshim-check" in lines[0]) == (15, True)
    assert "wandb 0." in lines[-1]
    assert not any(word in done.stderr for word in ("stamp", "standby", "lease"))
    assert (server.run.project, server.run.fields["tags"]) == ("tbshim-check", ["tbshim-check"])
    assert (len(server.run.rows), server.run.exit_code, "theirs" in server.runs) == (3012, 0, False)
    assert len(server.run.received) == 3012
    assert report["lag"] >= 0 and f"(it took {report['lag']} s)" in done.stderr
    assert not os.listdir("folder")


def test_a_refused_key_skips_the_rest_and_is_not_printed(server, spawn):
    server.answer = lambda path, body: (401, {"errors": [{"message": f"bad key {KEY}"}]})
    done = spawn("-m", "tbshim", "check", "--project", "mine").ends(1)
    results = [line.split()[0] for line in done.stdout.splitlines()[1:-1]]
    assert (results, "wandb login" in done.stdout) == (["FAILED"] + ["skipped"] * 9, True)
    assert KEY not in done.stdout + done.stderr


def test_of_our_variables_the_check_goes_by_the_lag_alone(server, tmp_path):
    with mock.patch.dict(os.environ, TBSHIM_SERVER_LAG="45", TBSHIM_EXCLUDE="*"):
        check.TestRun("p", None, tmp_path)
        assert (os.environ["TBSHIM_SERVER_LAG"], os.environ.get("TBSHIM_EXCLUDE")) == ("45", None)


def break_server(server, fault):
    def change(name, how):
        original = getattr(server, name)
        setattr(server, name, lambda *arguments: how(original, *arguments))

    def rounded(original, variables):
        return json.loads(json.dumps(original(variables)).replace(str(2**53 - 1), "9.0072e15"))

    def without_definitions(original, variables):
        return original(variables | {"config": "{}"})

    def later_than_allowed(original, run):
        server.lag = 10**6 if len(run.streams[HISTORY]) > 3 else server.lag
        return original(run)

    def in_small_pages(original, variables):
        return original(variables | {"pageSize": 100})

    def never_failed(original, run, request):
        return original(run, request | {"exitcode": 0})

    def repeating_a_row(original, variables):
        if server.runs:
            history = server.run.streams[HISTORY]
            history.append(history[-1])
        return original(variables)

    if fault == "logging":
        server.history_share = 0
    server.loses_files |= fault == "image"
    server.keeps_sources &= fault != "stamps"
    changes = {
        "integers": ("_on_HistoryPage", rounded),
        "axes": ("_on_UpsertBucket", without_definitions),
        "lag": ("count_shown", later_than_allowed),
        "paging": ("_on_HistoryPage", in_small_pages),
        "standby": ("_file_stream", never_failed),
        "resuming": ("_on_RunResumeStatus", repeating_a_row),
    }
    if fault in changes:
        change(*changes[fault])


@pytest.mark.parametrize(
    ("passing", "problems"),
    [
        ("", {"logging": "0 rows came"}),
        (
            "logging",
            {"integers": "came back as", "axes": "x-axis", "image": "image", "stamps": "that key"},
        ),
        ("logging", {"lag": "it counted"}),
        ("logging lag", {"paging": "are missing"}),
        ("logging", {"standby": "the run is finished"}),
        ("logging", {"resuming": "rows"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_each_check_fails_if_its_assumption_is_broken(
    passing, problems, server, spawn, tmp_path, monkeypatch
):
    def run_forked(source, *arguments):
        job = spawn("-c", f"import sys\n{source}", *arguments)
        exit_code = job.process.wait()
        wait_until(lambda: not uploader_processes(job.process.pid))
        return subprocess.CompletedProcess([], exit_code, "", job.stderr)

    monkeypatch.setattr(check, "run_python", run_forked)  # the same, without the imports
    monkeypatch.setenv("WANDB_X_FILE_TRANSFER_RETRY_MAX", "1")
    server.lag = 0
    for fault in problems:
        break_server(server, fault)
    with mock.patch.dict(os.environ):
        run = check.TestRun("p", None, tmp_path)
        for name in passing.split():
            SERVER_CHECKS[name].test(run)
        run._timeout = 0  # the server has no lag, so a later attempt would find the same
        checks = [SERVER_CHECKS[name]._replace(needs=None) for name in problems]
        for result in check.run_checks(checks, run, print):
            assert (result.result, problems[result.name] in result.problem) == ("failed", True)


@pytest.mark.parametrize("fault", ["rewrite", "lease"])
def test_each_check_of_a_folder_fails_on_a_file_system_that_breaks_it(fault, tmp_path, monkeypatch):
    state_file.create_files(tmp_path)
    write = state_file.write

    def lose_write(records, machine):
        ((path, content),) = records.items()
        if not (content == b"second" if fault == "rewrite" else path.suffix == ".lease"):
            write(records, machine)

    monkeypatch.setattr(state_file, "write", lose_write)
    results = {r.name: r.result for r in check.run_checks(check.FOLDER_CHECKS, tmp_path, print)}
    assert results == {"rewrite": "ok", "lease": "ok"} | {fault: "failed"}
