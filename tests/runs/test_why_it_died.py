"""A failed run shows its traceback and its reason, and a synced one its trainer's metadata."""

import json
import socket
import subprocess

import pytest
from readback import KEY, sync_here

FAILS = """
    writer = SummaryWriter("logs")
    train(writer, range(3))
    raise ValueError("out of luck with " + os.environ["WANDB_API_KEY"])
"""


def logs_tab(run):
    return "\n".join(run.streams["output.log"])


def reason(spawn):
    status = spawn("-m", "tbshim", "status", "--json", "--max-idle", "1h", "logs").ends(1)
    return json.loads(status.stdout)["runs"][0]["reason"]


@pytest.fixture
def commit():
    identity = ["-c", "user.name=tbshim", "-c", "user.email=tbshim@example.invalid"]
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "-m", "a"], check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()


@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_live_synced_and_rebuilt_runs_say_why_and_where(
    mode, server, program, spawn, logs, commit, monkeypatch
):
    with monkeypatch.context() as for_job:
        for_job.setenv("WANDB_MODE", mode)
        program(FAILS, "--lr", "3", "--password", "opensesame").ends(1)
    assert sync_here(logs) == 0
    old = server.run
    spawn("-m", "tbshim", "rebuild", logs).ends()
    _, new = server.runs.values()
    for run in (old, new):
        assert logs_tab(run).count("Traceback (most recent call last)") == 1
        assert "ValueError: out of luck with" in logs_tab(run)
        metadata = json.loads(run.files["wandb-metadata.json"])
        assert metadata["program"].endswith("program0.py")
        assert metadata["args"][:3] == ["--lr", "3", "--password"]
        assert (metadata["git"]["commit"], run.fields["commit"]) == (commit, commit)
        assert metadata["host"] == run.fields["host"] == socket.gethostname()
    assert (old.fields["tags"], new.fields.get("tags", [])) == (["superseded"], [])
    assert reason(spawn).startswith("ValueError: out of luck with")
    written = [path.read_bytes() for path in logs.iterdir()] + server.bodies
    assert not any(KEY.encode() in text or b"opensesame" in text for text in written)


def test_wandbs_switches_keep_all_of_it_back(server, program, spawn, logs, commit, monkeypatch):
    with monkeypatch.context() as for_job:
        for_job.setenv("WANDB_MODE", "disabled")
        for_job.setenv("WANDB_CONSOLE", " Off")
        for_job.setenv("WANDB_DISABLE_GIT", "true")
        for_job.setenv("WANDB_X_DISABLE_META", "true")
        program(FAILS, "--unusual-flag").ends(1)
    assert sync_here(logs) == 0
    sent = b"".join(server.bodies)
    assert [t for t in ("out of luck", commit, "--unusual-flag") if t.encode() in sent] == []
    assert reason(spawn).startswith("ValueError")


@pytest.mark.parametrize("console", ["wrap", "the script's own run"])
def test_a_traceback_that_is_captured_anyway_comes_once(console, server, program, monkeypatch):
    start = "import wandb; wandb.init()"
    if console == "wrap":
        start = "os.environ['WANDB_CONSOLE'] = 'wrap'"
    program(f"\n    {start}{FAILS}").ends(1)
    assert logs_tab(server.run).count("Traceback (most recent call last)") == 1


@pytest.mark.parametrize(
    ("ending", "exit_code", "expected"),
    [
        ("sys.exit(3)", 3, "exit code 3"),
        ("sys.exit(143)", 143, "exit code 143 (SIGTERM)"),
        ("writer.flush(); os.kill(os.getpid(), 9)", -9, "killed by a signal"),
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", 1, "ZeroDivisionError: division by zero"),
        ("with writer: raise OSError('first\\n' + 'x' * 10**6)", 1, "OSError: first xxx"),
    ],
)
def test_status_gives_the_reason(ending, exit_code, expected, program, spawn, logs, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    program(f"writer = SummaryWriter('logs')\ntrain(writer, range(3))\n{ending}").ends(exit_code)
    assert reason(spawn).startswith(expected)
    assert sum(path.stat().st_size for path in logs.iterdir()) < 40_000
