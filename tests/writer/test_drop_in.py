"""Less common things that work with torch's writer or with wandb."""

import json
import re

import pytest
import wandb
from conftest import end_all_writers
from readback import losses, points, scalars, sync_here
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import SummaryWriter, WandBConfig, tensorboardX
from tbshim._writer.base_writer import BaseWriter


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_the_event_writer_flushes_and_takes_events(writer_class, logs):
    with writer_class(str(logs), config=WandBConfig(mode="disabled")) as writer:
        event = Event(step=2, wall_time=5)
        event.summary.value.add(tag="loss", simple_value=0.5)
        writer.add_scalar("loss", 0.25, 1), writer.file_writer.event_writer.add_event(event)
        writer.file_writer.event_writer.flush()
        assert scalars(logs) == losses([1, 2])


@pytest.mark.parametrize(
    "order", ["ours, init, theirs", "init, ours, theirs", "init, theirs, ours"]
)
def test_sync_tensorboard_left_on_sends_each_point_once(order, program, server):
    source = """
        import torch.utils.tensorboard, wandb
        steps = {
            "init": lambda: wandb.init(sync_tensorboard=True),
            "ours": lambda: SummaryWriter("logs"),
            "theirs": lambda: torch.utils.tensorboard.SummaryWriter("logs"),
        }
        made = {name: steps[name]() for name in sys.argv[1].split(", ")}
        train(made["ours"], range(3)), made["theirs"].add_scalar("theirs", 1.0, 2)
        made["theirs"].close(), made["ours"].close(), wandb.finish()
    """
    done = program(source, order).ends()
    stored = sorted(points(server.run.rows))
    assert (len(done.warned()), len(done.warned("sync_tensorboard=True"))) == (1, 1)
    assert len(stored) == len(set(stored))
    if order.endswith("theirs"):
        assert stored == [*losses(range(3)), ("theirs", 2, 1.0)]


def test_a_placeholder_metric_yields_to_real_values(logs, server):
    with SummaryWriter(logs) as writer:
        writer.add_hparams({"lr": 0.1}, {"acc": 0.0}, run_name=".")
        writer.add_scalar("acc", 0.5, 1), writer.add_scalar("acc", 0.75, 2)
    assert (server.run.summary["acc"], server.run.config) == (0.75, {"lr": 0.1})


@pytest.mark.parametrize("writer_class", [SummaryWriter, TorchWriter])
def test_several_trials_make_a_table(writer_class, logs, server):
    for trials in ([0, 1], [2]):
        with writer_class(logs) as writer:
            writer.add_scalar("loss", 1.0, trials[0])
            for n in trials:
                writer.add_hparams({"lr": n + 0.5}, {"acc": n / 4, "f1": 1.0}, run_name=f"t{n}")
        end_all_writers()
        assert sync_here(logs) == 0
    table = json.loads(server.run.files[server.run.summary["hparams"]["path"]])
    assert table["columns"] == ["trial name", "lr", "acc", "f1"]
    assert table["data"] == [[f"t{n}", n + 0.5, n / 4, 1] for n in range(3)]
    assert wandb.run is None


def test_dynamo_traces_none_of_our_code(program):
    source = """
        import torch, tbshim.tensorboardX
        config = WandBConfig(mode="disabled")
        writers = SummaryWriter("logs", config=config), tbshim.tensorboardX.SummaryWriter(
            "x", config=config
        )

        @torch.compile(backend="eager")
        def step(x, number, writer):
            loss = x.sum() / 4
            writer.add_scalar("loss", loss, number), writer.add_histogram("x", x, number)
            writer.log({"text": "a"}, number), writer.flush()
            return loss + 1

        for writer in writers:
            for number in range(3):
                assert step(torch.tensor([float(number)]), number, writer) == number / 4 + 1
        print({code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen})
    """
    done = program(source).ends()
    assert "program0.py" in done.stdout
    assert "/tbshim/" not in done.stdout + done.stderr
    assert scalars("logs") == scalars("x") == losses(range(3))


def test_no_rank_of_several_says_that_it_built_no_writer(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "8")
    (tmp_path / "train.py").write_text("")
    assert not spawn("-m", "tbshim", "run", "train.py").ends().warned()


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_each_public_method_has_our_docstring(writer_class):
    for name in dir(writer_class):
        if name.startswith("add_") or (name in vars(BaseWriter) and not name.startswith("_")):
            summary = getattr(writer_class, name).__doc__.split("Args:")[0]
            assert re.search(
                "W&B|only to TensorBoard|[Bb]locks|blocking|`add_[a-z_]+` does", summary
            ), name
    assert "Args:" in writer_class.add_image.__doc__  # the library's own text follows ours
