"""`tbshim run` and `install()`: no edit at all."""

import json
import os
import shutil
import sys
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
ARGUMENTS = ["--name", "theirs", "-m", "--", "a b", "--help"]


@pytest.fixture(autouse=True)
def script(isolated):
    Path("tools").mkdir()
    Path("tools/train.py").write_text(SCRIPT)


@pytest.mark.parametrize("target", [["tools/train.py"], ["-m", "tools.train"]])
def test_the_program_sees_what_it_would_under_python(target, spawn, monkeypatch):
    monkeypatch.setenv("STATUS", "3")
    options = ["--project", "p", "--name=ours", "--mode", "Offline", "--megatron-axes"]
    under_python = spawn(*target, *ARGUMENTS, fresh=True).ends(3).stdout
    for command in ([TBSHIM], ["-m", "tbshim"]):
        shutil.rmtree("logs")
        assert spawn(*command, "run", *options, *target, *ARGUMENTS).ends(3).stdout == under_python
        run = offline_run("logs")
        assert (run.info.project, run.info.display_name, run.exit_code) == ("p", "ours", 3)
        assert ("loss vs samples", 512, 0.5) in points(run.rows, "samples")
        assert (len(run.ids), run.config) == (1, {"lr": 0.1})


def test_under_torchrun(spawn):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = spawn(*torchrun, "-m", "tbshim", "run", "--project", "p", "tools/train.py", "x").ends()
    assert json.loads(done.stdout)[0] == ["tools/train.py", "x"]
    assert points(offline_run("logs").rows) == [("loss", 1, 0.5)]


def test_a_launcher_passes_it_on_to_its_ranks(spawn):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ranks = ["--nproc-per-node=2", "tools/train.py"]
    options = ["--project=p", "--rank=last", "--mode=offline", "--megatron-axes"]
    assert not spawn(TBSHIM, "run", *options, *torchrun, *ranks).ends().said()
    run = offline_run("logs")
    assert (run.info.project, [tag for tag, *_ in scalars("logs")].count("loss")) == ("p", 1)
    assert ("loss vs samples", 512, 0.5) in points(run.rows, "samples")


def test_spawned_children_get_our_writers_whatever_they_import_first(spawn):
    Path("train.py").write_text("""
import importlib, multiprocessing

def work(first, library):
    importlib.import_module(first)
    importlib.import_module(library).SummaryWriter(library).add_scalar("loss", 0.5, 1)

if __name__ == "__main__":
    ours = "tbshim._writer.api.torch_writer"
    for imports in [(ours, "torch.utils.tensorboard"), ("os", "tensorboardX")]:
        multiprocessing.get_context("spawn").Process(target=work, args=imports).start()
""")
    assert not spawn(TBSHIM, "run", "--project=p", "--mode=offline", "train.py").ends().said()
    for run in map(offline_run, ["torch.utils.tensorboard", "tensorboardX"]):
        assert (run.info.project, points(run.rows)) == ("p", [("loss", 1, 0.5)])


@pytest.mark.parametrize("has_own", [False, True])
def test_a_child_without_a_writer_is_as_it_would_be(has_own, spawn, monkeypatch, tmp_path):
    if has_own:
        Path("tools/sitecustomize.py").write_text("print('their own')")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "tools"), prepend=os.pathsep)
    Path("child.py").write_text("""
import sys
print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None))
print(*sys.modules, file=sys.stderr)
""")
    Path("train.py").write_text("import os, sys; os.system(f'{sys.executable} child.py')")
    plain = spawn("train.py").ends()
    ours = spawn(TBSHIM, "run", "train.py").ends()
    assert (ours.stdout, "their own" in ours.stdout) == (plain.stdout, has_own)
    added = set(ours.stderr.splitlines()[0].split()) - set(plain.stderr.split())
    assert added <= {"importlib", "importlib.machinery", "warnings", "__future__"} | {
        "importlib._bootstrap",
        "importlib._bootstrap_external",
    }
    assert len(ours.said("built no SummaryWriter")) == 1


def test_a_child_that_cannot_import_tbshim_keeps_its_writer(spawn):
    child = "import sys; sys.modules['tbshim'] = None; import tensorboardX as x"
    command = [sys.executable, "-c", f"{child}; print(x.SummaryWriter.__module__)"]
    Path("train.py").write_text(f"import subprocess; subprocess.run({command}, check=True)")
    done = spawn(TBSHIM, "run", "train.py").ends()
    assert (done.stdout, len(done.said("keeps its own"))) == ("tensorboardX.writer\n", 1)


def test_a_missing_script_or_a_wrong_mode_is_named(spawn):
    assert "there is no script absent.py" in spawn(TBSHIM, "run", "absent.py").ends(2).stderr
    wrong = spawn(TBSHIM, "run", "--mode", "of", "tools/train.py").ends(2)
    assert "online, offline, disabled" in wrong.stderr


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
