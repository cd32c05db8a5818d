"""Event files hold what torch's own writer would have written."""

import os

import numpy as np
import psutil
import pytest
import torch
from every_method import calling, every_call, other_files, parameters, private_names_added
from readback import event_files, offline_run, points, scalars, timeless, wait_until
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard.summary import scalar

from tbshim import SummaryWriter, WandBConfig

NO_WANDB = WandBConfig(mode="disabled", try_catch_guard=False)
METHODS = [name for name in vars(TorchWriter) if name.startswith("add_")]


def assert_same_as_torch(tmp_path, use, **options):
    with TorchWriter(tmp_path / "torch", **options) as writer:
        use(writer)
    with SummaryWriter(tmp_path / "ours", **options, config=NO_WANDB) as writer:
        use(writer)
    assert timeless(tmp_path / "ours") == timeless(tmp_path / "torch")
    assert other_files(tmp_path / "ours") == other_files(tmp_path / "torch")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_has_torchs_signature_and_output(method, tmp_path):
    assert parameters(SummaryWriter, method) == parameters(TorchWriter, method)
    assert_same_as_torch(tmp_path, calling(method, every_call()[method]))


def test_no_private_name_can_clash_with_one_of_a_subclass(logs):
    with SummaryWriter(logs, config=NO_WANDB) as writer:
        assert {name[:8] for name in private_names_added(writer, TorchWriter)} == {"_tbshim_"}


def test_a_subclass_keeps_its_own_attributes(logs, warned):
    class Tracker(SummaryWriter):
        def __init__(self):
            self.cfg, self.run, self.url, self._tag, self._start = {"lr": 1}, 2, 3, 4, 5
            super().__init__(logs, config=WandBConfig(mode="offline"))

    with Tracker() as writer:
        writer.add_scalar("loss", 0.25, 1), writer.tb_writer.add_embedding(np.eye(2))
        writer.tb_writer.add_histogram("weights", np.ones(3), 1)
    own = writer.cfg, writer.run, writer.url, writer._tag, writer._start
    assert (own, warned()) == (({"lr": 1}, 2, 3, 4, 5), [])
    assert points(offline_run(logs).rows) == [("loss", 1, 0.25)]


def test_all_22_methods_are_covered_by_a_true_subclass():
    assert len(METHODS) == 22
    assert issubclass(SummaryWriter, TorchWriter)


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"double_precision": True}])
def test_scalars_of_every_type(style, tmp_path):
    values = [0.1, -0.0, 7, True, 2**62 + 1, 1e300, np.float16(0.1), np.int8(3), "1.5"]
    values += [np.array([[0.1]]), torch.tensor([0.1], requires_grad=True), torch.tensor(2**40)]

    def use(writer):
        for step in (None, 0, -3, 2.9, np.int64(4), torch.tensor(5), 2**62):
            for value in values:
                writer.add_scalar("précision", value, step, **style)
                writer.add_scalar("b", value, step, new_style=True, double_precision=True)

    assert_same_as_torch(tmp_path, use)


def test_purge_step_reopening_and_the_file_writer(tmp_path):
    def use(writer):
        writer.file_writer.add_summary(scalar("direct", 1), 5)
        writer._get_file_writer().add_event(Event(summary=scalar("event", 2), step=6))
        writer.close()
        writer.add_scalar("after close", 3.0, 7)

    assert_same_as_torch(tmp_path, use, purge_step=5, filename_suffix=".end")
    assert all(path.name.endswith(".end") for path in (tmp_path / "ours").glob("*tfevents*"))


def test_a_given_walltime_is_kept_in_both_outputs(logs):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("a", 1.0, 1, walltime=1234.5)
    assert event_files(logs)["."][0][1].wall_time == 1234.5
    assert offline_run(logs).rows[0]["_timestamp"] == 1234.5


def test_the_default_folder_is_torchs():
    with SummaryWriter(comment="-trial", config=NO_WANDB) as writer:
        assert writer.get_logdir().startswith("runs/")
        assert writer.get_logdir().endswith("-trial")
        assert sum("tfevents" in name for name in os.listdir(writer.get_logdir())) == 1


def test_points_reach_the_file_without_a_flush_whatever_flush_secs_says(logs):
    with SummaryWriter(logs, flush_secs=10**6, max_queue=10**6, config=NO_WANDB) as writer:
        writer.add_scalar("a", 1.0, 1)
        wait_until(lambda: scalars(logs))
        writer.add_scalar("a", 2.0, 2)
        writer.flush()
        assert scalars(logs) == [("a", 1, 1.0), ("a", 2, 2.0)]


def test_add_scalars_with_300_keys_is_one_row_and_holds_nothing_open(logs, tmp_path):
    values = {f"key{index}": float(index) for index in range(300)}
    with TorchWriter(tmp_path / "torch") as writer:
        writer.add_scalars("layers", values, 1)
    process = psutil.Process()
    with SummaryWriter(logs) as writer:
        assert writer.run
        before = process.num_threads() + process.num_fds()
        writer.add_scalars("layers", values, 1)
        writer.flush()
        assert process.num_threads() + process.num_fds() < before + 10
    assert timeless(logs) == timeless(tmp_path / "torch")
    (row,) = offline_run(logs).rows
    assert set(points([row])) == {(f"layers/{key}", 1, value) for key, value in values.items()}


def test_a_folder_name_that_the_disk_refuses_costs_only_that_series(logs, warned):
    with SummaryWriter(logs) as writer:
        writer.add_scalars("main", {"x" * 300: 1.0, "fine": 2.0}, 1)
    assert scalars(logs, "main_fine") == [("main", 1, 2.0)]
    assert len(points(offline_run(logs).rows)) == 2
    assert writer.stats()["tensorboard"]["dropped"] == len(warned("cannot write events")) == 1


def test_a_file_url_is_a_folder(tmp_path):
    with SummaryWriter(f"file://{tmp_path}/remote") as writer:
        writer.add_scalar("a", 1.0, 1)
        writer.flush()
        writer.add_scalar("a", 2.0, 2)
    assert scalars(tmp_path / "remote") == [("a", 1, 1.0), ("a", 2, 2.0)]
    assert points(offline_run(tmp_path / "remote").rows) == scalars(tmp_path / "remote")
