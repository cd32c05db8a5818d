"""`tbshim run` and `install()`: no edit at all."""

import json
import os
import shutil
import signal
import sys
import venv
from pathlib import Path

import pytest
from readback import offline_run, points, scalars

SCRIPT = """
import atexit, json, os, sys
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.writer import SummaryWriter as ByItsOtherPath

def report():
    print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__]))

assert SummaryWriter is ByItsOtherPath and sys.modules["__main__"].report is report
report()
writer = SummaryWriter("logs")
writer.add_scalar("loss", 0.5, 1)
writer.add_scalar("loss vs samples", 0.5, 512)
writer.add_hparams({"lr": 0.1}, {"acc": 1})
sys.exit(int(os.environ.get("STATUS", 0)))
"""
TBSHIM = Path(sys.executable).with_name("tbshim")
ONE_NODE = ["--standalone", "--local-addr=127.0.0.1"]
ARGUMENTS = ["--name", "theirs", "-m", "--", "a b", "--help"]


@pytest.fixture(autouse=True)
def script(isolated, monkeypatch):
    monkeypatch.setenv("PATH", str(TBSHIM.parent), prepend=os.pathsep)
    Path("tools").mkdir()
    Path("tools/train.py").write_text(SCRIPT)


@pytest.mark.parametrize("target", [["tools/train.py"], ["-m", "tools.train"]])
def test_the_script_sees_what_it_would_under_python(target, spawn, monkeypatch):
    monkeypatch.setenv("STATUS", "3")
    options = ["--project", "p", "--name=ours", "--mode", "Offline", "--megatron-axes"]
    under_python = spawn(*target, *ARGUMENTS, fresh=True).ends(3).stdout
    shutil.rmtree("logs")
    assert spawn(TBSHIM, "run", *options, *target, *ARGUMENTS).ends(3).stdout == under_python
    run = offline_run("logs")
    assert (run.info.project, run.info.display_name, run.exit_code) == ("p", "ours", 3)
    assert ("loss vs samples", 512, 0.5) in points(run.rows, "samples")
    assert (len(run.ids), run.config) == (1, {"lr": 0.1})


def test_a_script_keeps_the_interpreters_options(spawn):
    Path("train").write_text("import sys; print(sys.stdout.write_through, __debug__)")
    done = spawn("-u", "-O", "-m", "tbshim", "run", "train", fresh=True).ends()
    assert done.stdout == "True False\n"


def test_a_shell_script_with_an_inner_run_gets_flags_and_config(spawn, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "of the variable")
    Path("base.yaml").write_text("optimizer: {name: adam, lr: 1}\nlayers: 1\npassword: made-up-1")
    Path("train.py").write_text("""
from tbshim import SummaryWriter, WandBConfig
SummaryWriter("logs", config=WandBConfig(config={"layers": 2})).add_scalar("loss", 0.5, 1)
""")
    inner = "tbshim run --name inner --config optimizer.lr=1e-3 python train.py"
    Path("job.sh").write_text(f"env; {inner}; exit 7")
    outer = ["--project=p", "--name=outer", "--mode=offline", "--config=base.yaml"]
    done = spawn(TBSHIM, "run", *outer, "bash", "job.sh").ends(7)
    run = offline_run("logs")
    assert (run.info.project, run.info.display_name, done.warned()) == ("p", "inner", [])
    optimizer = {"name": "adam", "lr": 0.001}
    assert run.config == {"optimizer": optimizer, "layers": 2, "password": "[redacted]"}
    assert "made-up-1" not in done.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE, signal.SIGUSR1])
def test_signals_reach_the_command(number, spawn):
    job = spawn(TBSHIM, "run", "bash", "-c", "trap 'exit 9' USR1; echo paused; read -t 60")
    job.wait_paused().process.send_signal(number)
    job.ends(9 if number == signal.SIGUSR1 else -number)


def test_under_torchrun(spawn):
    done = spawn(
        "-m",
        "torch.distributed.run",
        *ONE_NODE,
        "-m",
        "tbshim",
        "run",
        "--project",
        "p",
        "tools/train.py",
        "x",
    ).ends()
    assert json.loads(done.stdout)[0] == ["tools/train.py", "x"]
    assert points(offline_run("logs").rows) == [("loss", 1, 0.5)]


def test_a_launcher_passes_it_on_to_its_ranks(spawn):
    torchrun = ["torchrun", *ONE_NODE, "--nproc-per-node=2", "tools/train.py"]
    options = ["--project=p", "--rank=last", "--mode=offline", "--megatron-axes"]
    assert not spawn(TBSHIM, "run", *options, *torchrun).ends().warned()
    run = offline_run("logs")
    assert (run.info.project, [tag for tag, *_ in scalars("logs")].count("loss")) == ("p", 1)
    assert ("loss vs samples", 512, 0.5) in points(run.rows, "samples")


@pytest.mark.frameworks
def test_accelerate_launch(spawn, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    accelerate = ["accelerate", "launch", "--cpu", "tools/train.py"]
    assert not spawn(TBSHIM, "run", "--mode=offline", *accelerate).ends().warned("built no")
    assert points(offline_run("logs").rows) == [("loss", 1, 0.5)]


@pytest.mark.parametrize(("ranks", "lines"), [(1, 1), (2, 0)])
def test_no_writer_is_reported_once_unless_another_node_may_have_it(ranks, lines, spawn):
    launcher = ["python", "-c", f"import os; os.system('WORLD_SIZE={ranks} python -c pass')"]
    done = spawn(TBSHIM, "run", "tbshim", "run", *launcher).ends()
    assert len(done.warned("built no SummaryWriter")) == lines


def test_spawned_children_get_our_writers_whatever_they_import_first(spawn):
    Path("train.py").write_text("""
import importlib, multiprocessing

def work(first, library):
    importlib.import_module(first)
    importlib.import_module(library).SummaryWriter(library).add_scalar("loss", 0.5, 1)

if __name__ == "__main__":
    ours = "tbshim._writer.torch_writer"
    for imports in [(ours, "torch.utils.tensorboard"), ("os", "tensorboardX")]:
        multiprocessing.get_context("spawn").Process(target=work, args=imports).start()
""")
    assert not spawn(TBSHIM, "run", "--project=p", "--mode=offline", "train.py").ends().warned()
    for run in map(offline_run, ["torch.utils.tensorboard", "tensorboardX"]):
        assert (run.info.project, points(run.rows)) == ("p", [("loss", 1, 0.5)])


@pytest.mark.parametrize("has_own", [False, True])
def test_a_child_without_a_writer_is_as_it_would_be(has_own, spawn, monkeypatch, tmp_path):
    if has_own:
        Path("tools/sitecustomize.py").write_text("print('their own', flush=True)")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "tools"), prepend=os.pathsep)
    Path("child.py").write_text("""
import sys
print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None))
print(*sys.modules, file=sys.stderr)
""")
    Path("train.py").write_text("import os, sys; os.system(f'{sys.executable} child.py')")
    plain = spawn("train.py").ends()
    ours = spawn(TBSHIM, "run", "train.py").ends()
    assert ours.stdout == "their own\n" * has_own + plain.stdout  # tbshim itself runs it too
    assert ("their own" in plain.stdout) == has_own
    added = set(ours.stderr.splitlines()[0].split()) - set(plain.stderr.split())
    assert added <= {"importlib", "importlib.machinery", "warnings", "__future__"} | {
        "importlib._bootstrap",
        "importlib._bootstrap_external",
    }
    assert len(ours.warned("built no SummaryWriter")) == 1


def test_a_python_without_tbshim_and_torch_keeps_its_writer(spawn):
    venv.create("bare", symlinks=True)
    Path("tensorboardX.py").write_text("SummaryWriter = 'their own'")
    source = "import tensorboardX; print(tensorboardX.SummaryWriter)"
    done = spawn(TBSHIM, "run", "bare/bin/python", "-c", source).ends()
    assert (done.stdout, done.stderr.splitlines()) == ("their own\n", done.warned("keeps its own"))
    assert len(done.warned()) == 1


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["absent.py"], 127, "there is no command or script absent.py"),
        (["./job.sh"], 126, "use tbshim run bash ./job.sh"),
        (["--mode=of", "bash", "job.sh"], 2, "online, offline, disabled"),
        (["--config=absent.yaml", "bash", "job.sh"], 2, "--config: cannot read 'absent.yaml'"),
    ],
)
def test_a_job_that_cannot_start_says_why(arguments, exit_code, message, spawn):
    Path("job.sh").write_text("echo started")
    done = spawn(TBSHIM, "run", *arguments).ends(exit_code)
    assert (message in done.stderr, done.stdout) == (True, "")


def test_installed_settings_reach_the_guard_and_the_event_files(program):
    source = """
        import numpy, pytest, tbshim
        tbshim.install(WandBConfig(mode="disabled", try_catch_guard=False, with_tensorboard=False))
        writer = SummaryWriter("logs")
        writer.add_embedding(numpy.eye(2))
        assert writer.tb_writer is None
        with pytest.raises(ValueError):
            writer.add_scalar("loss", "no number")

        own = WandBConfig(try_catch_guard=False, with_tensorboard=True)
        writer = SummaryWriter("own", config=own)
        own.try_catch_guard = True
        writer.add_scalar("loss", "no number")
        writer.add_scalar("loss", 1.0, 1)
    """
    program(source).ends()
    assert not list(Path().glob("logs/**/*.tsv"))
    assert scalars("own") == [("loss", 1, 1)]


def test_install_is_idempotent_and_leaves_torchs_own_class_working(program):
    source = """
        import tbshim, torch.utils.tensorboard as tensorboard
        original = tensorboard.SummaryWriter
        tbshim.install(WandBConfig(project="p"))
        tbshim.install()
        assert tensorboard.SummaryWriter is tensorboard.writer.SummaryWriter is SummaryWriter
        train(tensorboard.SummaryWriter("logs"), [1])
        with original("plain") as writer:
            writer.add_hparams({"lr": 0.1}, {"acc": 1}, run_name="trial")
    """
    program(source).ends()
    assert offline_run("logs").info.project == "p"
    assert scalars("plain", "trial") == [("acc", 0, 1)]
    assert not offline_run("plain").ids
