"""tensorboardX's users keep their dashboards too."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorboardX
import torch
from every_method import calling, every_call, other_files, parameters, private_names_added
from readback import losses, offline_run, points, scalars, sync_here, timeless

from tbshim import WandBConfig
from tbshim.tensorboardX import SummaryWriter

METHODS = [name for name in vars(tensorboardX.SummaryWriter) if name.startswith("add_")]


def assert_same(tmp_path, use, warned, **options):
    with tensorboardX.SummaryWriter(logdir=str(tmp_path / "theirs"), **options) as writer:
        use(writer)
    config = WandBConfig(mode="disabled")
    with SummaryWriter(logdir=str(tmp_path / "ours"), **options, config=config) as writer:
        use(writer)
    ours, theirs = timeless(tmp_path / "ours"), timeless(tmp_path / "theirs")
    for events in (events for files in ours.values() for events in files):
        events[0].ClearField("source_metadata")
    assert (ours, warned()) == (theirs, [])
    assert other_files(tmp_path / "ours") == other_files(tmp_path / "theirs")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_has_tensorboardxs_signature_and_output(method, tmp_path, warned):
    Path("model.xml").write_text(
        '<net><layers><layer id="0" name="a" type="b"/></layers><edges/></net>'
    )
    calls = every_call() | {"add_openvino_graph": ("model.xml",)}
    calls["add_hparams"] = ({"lr": 0.1, "opt": "adam"}, {"best acc": 0.9}, "trial", 3)
    assert parameters(SummaryWriter, method) == parameters(tensorboardX.SummaryWriter, method)
    assert_same(tmp_path, calling(method, calls[method]), warned)


def test_no_private_name_can_clash_with_one_of_a_subclass(logs):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        added = private_names_added(writer, tensorboardX.SummaryWriter)
    assert {name[:8] for name in added} == {"_tbshim_"}


def test_cleaned_tags_descriptions_and_default_steps(tmp_path, warned):
    def use(writer):
        for step in range(2):
            writer.add_scalar("/lm loss (é)", 0.5, step), writer.add_scalar("a b", [3], step)
            writer.add_scalar("named", torch.tensor(1.0), step, display_name="A name")
            writer.add_scalars("x y/z", {"a b": 1, "c": np.float32(2)}, step, 5.0)
            writer.add_histogram("a b", [1.0, 2.0], step), writer.add_histogram("c d", np.ones(3))
            writer.add_images("a list", [np.zeros((3, 2, 2))] * 2, step, dataformats="CHW")
        with writer.use_metadata(global_step=9):
            writer.add_scalar("inside", 1.0), writer.add_image("image", np.zeros((3, 2, 2)))
        writer.export_scalars_to_json(path := tmp_path / "exported.json")
        assert list(json.loads(path.read_text()).values()) == [
            [[5, 0, n], [5, 1, n]] for n in (1, 2)
        ]

    assert_same(tmp_path, use, warned, purge_step=1, filename_suffix=".end")


def test_wandb_gets_the_tags_that_tensorboard_shows(logs, server):
    with SummaryWriter(log_dir=logs, config=WandBConfig(name="n")) as writer:
        writer.add_text("lr", "0.1")
        writer.add_scalar("lm loss", 0.5, 1), writer.add_scalar("count", 2**40 + 1, 1)
        writer.add_scalar("named", 2.0, 1, display_name="A name")
        writer.add_scalars("pair", {"a": 1}, 1), writer.tb_writer.add_scalar("alone", 1.0, 1)
        writer.add_hparams({"batch": 8}, {"acc": 0.5})
        pickle.loads(pickle.dumps(writer)).add_scalar("copy", 1.0, 1)
        assert isinstance(writer, tensorboardX.SummaryWriter)
    expected = [("count", 1, 2**40 + 1), ("lm_loss", 1, 0.5), ("named", 1, 2), ("pair/a", 1, 1)]
    expected.append(("lr", 0, "0.1"))
    assert (sync_here(logs), sorted(points(server.run.rows))) == (0, sorted(expected))
    assert (server.run.config, server.run.summary["acc"]) == ({"lr": 0.1, "batch": 8}, 0.5)


def test_write_to_disk_false_silences_a_rank(logs, server):
    with SummaryWriter(logs, write_to_disk=False) as writer:
        writer.add_scalar("a", 1.0, 1), writer.add_scalars("b", {"c": 1}, 1)
        writer.add_hparams({"batch": 8}, {"acc": 0.5})
    assert (logs.exists(), server.runs) == (False, {})


def test_the_folders_of_tensorboardxs_add_scalars_sync_as_one_run(logs, server):
    with tensorboardX.SummaryWriter(str(logs)) as writer:
        writer.add_scalars("pair", {"a": 1, "b": 2}, 1)
    assert sync_here(logs) == 0
    assert sorted(points(server.run.rows)) == [("pair/a", 1, 1), ("pair/b", 1, 2)]


def test_forked_workers_log_to_their_parents_writer(program, server):
    source = """
        import multiprocessing, numpy, signal
        from tbshim.tensorboardX import SummaryWriter
        writer, forking = SummaryWriter("logs"), multiprocessing.get_context("fork")

        def work(first):
            train(writer, range(first, first + 10))

        def die_after_a_large_image_and_a_grandchild():
            writer.add_image("noise", numpy.random.rand(3, 300, 300), 0)
            grandchild = forking.Process(target=work, args=[30])
            grandchild.start(), grandchild.join()
            writer.close()
            os.kill(os.getpid(), signal.SIGKILL)

        with forking.Pool(3) as pool:  # which terminates its workers
            pool.map(work, [0, 10, 20])
        child = forking.Process(target=die_after_a_large_image_and_a_grandchild)
        child.start(), child.join()
    """
    job = program(source).ends()
    assert job.warned() == job.warned("gone back")  # the workers' steps come in any order
    sent = [point for point in points(server.run.rows) if point[0] == "loss"]
    assert sorted(sent) == sorted(scalars("logs")) == losses(range(40))
    assert (sum("noise" in row for row in server.run.rows), server.run.exit_code) == (1, 0)


def test_tbshim_run_puts_it_in_place(spawn):
    source = "import tensorboardX.writer as w, tensorboardX as x\n"
    source += "assert w.SummaryWriter is x.SummaryWriter\n"
    Path("train.py").write_text(source + "x.SummaryWriter(logdir='logs').add_scalar('a', 1, 1)")
    assert not spawn("-m", "tbshim", "run", "--mode=offline", "train.py").ends().warned()
    assert points(offline_run("logs").rows) == scalars("logs") == [("a", 1, 1)]


def test_tensorboardx_is_optional(spawn):
    absent = "import sys; sys.modules['tensorboardX'] = None; import tbshim.tensorboardX"
    done = spawn("-m", "tbshim", "run", sys.executable, "-c", absent).ends(1)
    assert "needs: pip install tensorboardX" in done.stderr
    assert len(done.warned("built no SummaryWriter")) == 1
