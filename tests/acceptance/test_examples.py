"""The examples, as a user runs them."""

import contextlib
import csv
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from readback import REPOSITORY, offline_run, points, scalars, wait_until


def test_the_demos_runs_are_equal_and_tensorboards_server_shows_them(spawn, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    demo = spawn(REPOSITORY / "examples" / "demo.py", "--train-iters=50").ends()
    (logs,) = Path().glob("runs/demo-*/live/runs/tiny-gpt")
    assert "The two runs are equal: 308 points" in demo.stdout
    assert f"tensorboard --logdir {logs.parents[2]}" in demo.stdout
    assert f"wandb leet {logs}/wandb" in demo.stdout

    board = spawn(
        "-m", "tensorboard.main", f"--logdir={logs}", "--host=127.0.0.1", "--port=0",
        "--load_fast=false",
    )  # fmt: skip
    wait_until(lambda: "http://127.0.0.1" in board.stderr)
    url = re.search(r"http://127\.0\.0\.1:\d+", board.stderr)[0]

    def get(path):
        with urllib.request.urlopen(f"{url}/data/plugin/scalars/{path}") as response:
            return json.load(response)

    wait_until(lambda: "lm loss" in get("tags").get(".", {}))
    wait_until(lambda: len(get("scalars?run=.&tag=lm+loss")) == 50)
    curve = [("lm loss", step, value) for _, step, value in get("scalars?run=.&tag=lm+loss")]
    assert curve[-1][2] < 0.7 * curve[0][2]
    run = offline_run(logs)
    assert [point for point in points(run.rows, "_step") if point[0] == "lm loss"] == curve
    assert (len(run.ids), run.config["rank"]) == (1, 1)


def test_the_demos_trainer_leaves_no_thread_of_gloos_to_abort_its_exit(program, monkeypatch):
    launch = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "lo", "WANDB_MODE": "disabled"}).items():
        monkeypatch.setenv(name, value)
    source = """
        import runpy, torch.distributed as dist

        dist.destroy_process_group = lambda real=dist.destroy_process_group: (pause(), real())
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
        pause()
    """
    job = program(source, REPOSITORY / "examples" / "tiny_gpt.py", "--train-iters=4")

    def has_gloo_thread():
        for thread in Path(f"/proc/{job.process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # that thread has just ended
                if "gloo" in (thread / "comm").read_text():
                    return True
        return False

    job.wait_paused()
    assert has_gloo_thread()
    job.resume().wait_paused()
    wait_until(lambda: not has_gloo_thread())
    job.resume().ends()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_smallest_example(source, tmp_path, spawn, monkeypatch):
    def run(*command):
        subprocess.run(command, cwd=copy, check=True, capture_output=True)

    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(REPOSITORY / "tbshim", copy / "tbshim")
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation")
        (requirement,) = (copy / "dist").glob("*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m.")
        requirement = f"git+file://{copy}"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)

    monkeypatch.setenv("PYTHONPATH", str(site))
    where = spawn("-c", "import tbshim; print(tbshim.__file__)", fresh=True).ends().stdout
    assert where.startswith(str(site))
    assert (site / "tbshim" / "py.typed").exists()
    spawn(shutil.copy(REPOSITORY / "examples" / "minimal.py", tmp_path), fresh=True).ends()
    assert len(scalars("runs/minimal")) == 200
    rows = offline_run("runs/minimal").rows
    assert (len(rows), len(points(rows))) == (10, 100)
    if source == "wheel":
        use_the_installed_commands(site, spawn)


def use_the_installed_commands(site, spawn):
    def tbshim(*arguments):
        return spawn(site / "bin" / "tbshim", *arguments, fresh=True).ends().stdout

    Path("train.py").write_text("""
import os, sys
from torch.utils.tensorboard import SummaryWriter

SummaryWriter("logs").add_scalar("loss", 0.1, 1)
print(sys.modules["tbshim"].__file__, os.environ["PYTHONPATH"])
""")
    Path("base.yaml").write_text("lr: 1e-3")
    package, startup = tbshim("run", "--config=base.yaml", sys.executable, "train.py").split()
    assert package.startswith(str(site)) and startup.startswith(str(site))
    run = offline_run("logs")
    assert (run.config, points(run.rows)) == ({"lr": 0.001}, [("loss", 1, 0.1)])

    (row,) = csv.DictReader(tbshim("export", "logs").splitlines())
    assert (row["tag"], row["step"], row["value"]) == ("loss", "1", "0.1")
    version = spawn("-c", "import tbshim; print(tbshim.__version__)", fresh=True).ends().stdout
    assert (site / f"tbshim-{version.strip()}.dist-info").exists()
    if importlib.util.find_spec("pandas"):  # an optional extra
        source = "import tbshim; print(tbshim.read_scalars('logs').value.tolist())"
        assert spawn("-c", source, fresh=True).ends().stdout == "[0.1]\n"
