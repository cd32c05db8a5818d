"""`tbshim check` passes against a sound server and file system, and notices each fault."""

import json
import os
import subprocess
from unittest import mock

import pytest
from readback import KEY, wait_until
from standin import HISTORY

from tbshim._cli import check
from tbshim._cli.check import folder_checks
from tbshim._folder import state_file

OF_SERVER = [
    "key",
    "logging",
    "integers",
    "axes",
    "image",
    "stamps",
    "lag",
    "paging",
    "standby",
    "resuming",
]


def test_all_is_well(no_torch, server, spawn, tmp_path, monkeypatch):
    for name, value in {"PROJECT": "theirs", "RUN_ID": "theirs", "MODE": "disabled"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (tmp_path / "folder").mkdir()
    done = spawn("-m", "tbshim", "check", "--folder", "folder", "--json", fresh=True).ends()
    report, lines = json.loads(done.stdout), done.stderr.splitlines()
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert results == dict.fromkeys([*OF_SERVER, "rewrite", "lease"], "ok")
    assert (len(lines), "project tbshim-check" in lines[0], "wandb 0." in lines[-1]) == (
        15,
        True,
        True,
    )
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
        check.ServerChecks("p", None, tmp_path)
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
        if server.runs and server.run.exit_code:  # the standby has ended the killed job's run
            history = server.run.streams[HISTORY]
            history.append(history[-1])
        return original(variables)

    server.history_share = 0 if fault == "logging" else 1
    server.loses_files = fault == "image"
    server.keeps_sources = fault != "stamps"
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


@pytest.mark.parametrize("fault", OF_SERVER[1:])
def test_each_check_fails_if_its_assumption_is_broken(fault, server, spawn, tmp_path, monkeypatch):
    def has_standby_finished():
        return any(
            "side process has finished" in log.read_text() for log in tmp_path.glob("logs/*.log")
        )

    def run_job(source, *arguments):
        job = spawn("-c", f"import sys\n{source}", *arguments)
        exit_code = job.process.wait()
        if exit_code:
            wait_until(has_standby_finished)
        return subprocess.CompletedProcess([], exit_code, "", job.stderr)

    monkeypatch.setattr(check, "run_python", run_job)  # the same, without the imports
    monkeypatch.setenv("WANDB_X_FILE_TRANSFER_RETRY_MAX", "1")
    break_server(server, fault)
    with mock.patch.dict(os.environ):
        checks = check.ServerChecks("p", None, tmp_path, timeout=0).checks()
        results = {}
        for result in check._run_in_turn(checks):
            results[result.check.name] = result.result
            if result.check.name == fault:
                break
    assert results == dict.fromkeys(OF_SERVER[: OF_SERVER.index(fault)], "ok") | {fault: "failed"}


@pytest.mark.parametrize("fault", ["rewrite", "lease"])
def test_each_check_of_a_folder_fails_on_a_file_system_that_breaks_it(fault, tmp_path, monkeypatch):
    write = state_file.write

    def lose_write(records, machine):
        ((path, content),) = records.items()
        if not (content == b"second" if fault == "rewrite" else path.suffix == ".lease"):
            write(records, machine)

    monkeypatch.setattr(state_file, "write", lose_write)
    results = {r.check.name: r.result for r in check._run_in_turn(folder_checks(tmp_path))}
    assert results == {"rewrite": "ok", "lease": "ok"} | {fault: "failed"}
