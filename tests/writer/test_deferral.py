"""CUDA tensors are read off the training thread. Here a subclass plays one, with no GPU."""

import contextlib
import ctypes
import gc
import shutil
import subprocess
import threading
import types
import weakref

import pytest
import torch
from readback import event_files, losses, offline_run, points, scalars, wait_until

from tbshim import SummaryWriter, WandBConfig, health
from tbshim._writer import tensors
from tbshim._writer.tensors import DeviceTensor

READS = ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__index__", "__bool__")


class Watched(torch.Tensor):
    """Stands for a CUDA tensor: it records what is done with it, and on which thread."""

    calls = []  # noqa: RUF012
    is_cuda = True

    def record_stream(self, stream):
        self.calls.append(("record_stream", threading.current_thread()))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls.append((func.__name__, threading.current_thread()))
        result = super().__torch_function__(func, types, args, kwargs or {})
        is_on_host = func.__name__ == "to" and "non_blocking" in (kwargs or {})
        return result.as_subclass(torch.Tensor) if is_on_host else result


def watched(value, dtype=torch.float32):
    return torch.tensor(value, dtype=dtype).as_subclass(Watched)


def readers():
    """The threads that have waited for the device."""
    return {thread for name, thread in Watched.calls if name in READS}


@pytest.fixture(autouse=True)
def no_calls_yet():
    Watched.calls.clear()


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    """Its events are done at once. `blocks` has each piece of memory that was pinned."""
    stream = types.SimpleNamespace(query=lambda: True, blocks=[])
    stream.record_event = lambda: types.SimpleNamespace(query=stream.query)

    def pinned(size):
        stream.blocks.append(torch.empty(size, dtype=torch.uint8))
        return stream.blocks[-1]

    monkeypatch.setattr("torch.cuda.current_stream", lambda: stream)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("torch.cuda.device", contextlib.nullcontext)
    monkeypatch.setattr("torch.cuda.set_device", lambda device: None)
    monkeypatch.setattr(tensors, "_relaxed_capture_mode", contextlib.nullcontext)
    monkeypatch.setattr(tensors, "_pinned", pinned)
    return stream


def test_a_tensor_of_any_other_device_is_read_in_the_caller(logs, monkeypatch):
    monkeypatch.setattr(Watched, "is_cuda", False)
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        writer.add_scalar("loss", watched(2.0), 1), writer.add_histogram("h", watched([2.0]), 1)
    assert readers() == {threading.current_thread()}
    assert scalars(logs) == [("loss", 1, 2.0)]


def test_a_thread_sets_the_tensors_device_before_it_queries_an_event(logs, stream, monkeypatch):
    device_of_thread, queried_on = {}, set()

    def set_device(device):
        device_of_thread[threading.current_thread()] = device

    def query():
        queried_on.add(device_of_thread.get(threading.current_thread()))
        return True

    monkeypatch.setattr("torch.cuda.set_device", set_device)
    monkeypatch.setattr(Watched, "device", torch.device("cuda:3"))
    stream.query = query
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        writer.add_scalar("loss", watched(2.0), 1), writer.add_histogram("h", watched([2.0]), 1)
    assert queried_on == {torch.device("cuda:3")}
    assert threading.current_thread() not in device_of_thread


def test_media_is_read_off_the_training_thread(logs):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        writer.add_histogram("h", values := watched([1.0, 2.0]), watched(7, torch.int64))
        values.zero_()
    (_, event) = event_files(logs)["."][0]
    assert (event.step, event.summary.value[0].histo.sum) == (7, 3)
    assert not readers()


def test_values_are_exact_and_none_is_read_in_the_training_thread(logs):
    loss, count = watched(0.0), watched([2**60], torch.int64)
    small = watched(1e-9, torch.bfloat16)
    with SummaryWriter(logs) as writer:
        assert writer.run
        for step in range(50):
            writer.add_scalar("loss", loss.add_(1), watched(step, torch.int64))
            writer.add_scalar("count", count.add_(1), step)
            writer.log({"small": small, "mean": watched([1.0, 2.0])}, step)
    assert not readers()
    rows = offline_run(logs).rows
    sent = [(row["_step"], row["loss"], row["count"], row["small"], row["mean"]) for row in rows]
    assert sent == [(n, n + 1, 2**60 + n + 1, float(small), 1.5) for n in range(50)]
    assert [tag for tag, _, _ in scalars(logs)] == ["loss", "count", "small", "mean"] * 50


def test_a_scalar_costs_the_device_one_copy_into_memory_that_is_reused(logs, stream, monkeypatch):
    monkeypatch.setattr(tensors, "_SLOTS_IN_BLOCK", 16)
    monkeypatch.setattr(tensors, "_current_block", None)
    monkeypatch.setattr(tensors, "_free_blocks", [])
    values = [watched(step / 4) for step in range(200)]
    Watched.calls.clear()
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        for step, value in enumerate(values):
            writer.add_scalar("loss", value, step)
            writer.flush() if step % 20 == 0 else None
    assert scalars(logs) == losses(range(200))
    without_work = {"__get__", "numel", "is_complex", "detach", "element_size", "record_stream"}
    work = [call for call in Watched.calls if call[0] not in without_work]
    assert work == [("copy_", threading.current_thread())] * 200
    assert len(stream.blocks) <= 4  # of the 13 that were filled


def test_parameter_health_is_read_off_the_training_thread(logs):
    with SummaryWriter(logs) as writer:
        writer.log(health.ParameterHealth({"a": [watched([3.0, 4.0])]}).stats(), 1)
    assert scalars(logs) == [("health/a/norm", 1, 5), ("health/a/drift", 1, 0)]
    assert not readers()


def test_a_queued_tensor_does_not_keep_its_graph_alive(logs, stream):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        writer.add_scalar("first", 1.0, 0)
        writer.flush()
        leaf, is_computed = watched([1.0]).requires_grad_(), threading.Event()
        stream.query = is_computed.is_set
        alive = weakref.ref(leaf)
        writer.add_scalar("loss", leaf * leaf, 1)
        del leaf
        gc.collect()
        assert writer.stats()["tensorboard"]["pending"] == 1
        assert alive() is None
        is_computed.set()


def test_a_tensor_that_cannot_be_read_costs_only_itself(logs, warned, stream):
    def fail():
        raise RuntimeError("device-side assert triggered")

    with SummaryWriter(logs) as writer:
        stream.query = fail
        writer.add_scalar("broken", watched(1.0), 1)
        stream.query = lambda: True
        writer.add_scalar("fine", watched(2.0), 1)
    assert scalars(logs) == points(offline_run(logs).rows) == [("fine", 1, 2.0)]
    assert "device-side assert" in warned("'broken'")[0]
    assert writer.stats()["wandb"]["dropped"] == 1


def test_a_hung_device_holds_up_neither_earlier_points_nor_the_end(logs, warned, stream):
    stream.query = lambda: False
    with SummaryWriter(logs, config=WandBConfig(mode="disabled", close_timeout=3)) as writer:
        writer.add_scalar("before", 1.0, 1)
        writer.add_scalar("stuck", watched(2.0), 1)
        writer.add_scalar("after", 3.0, 1)
        wait_until(lambda: scalars(logs) == [("before", 1, 1.0)])
    assert scalars(logs) == [("before", 1, 1.0), ("after", 1, 3.0)]
    assert "never computed" in warned("'stuck'")[0]


def test_a_dtensor_is_read_only_if_that_needs_no_collective(program):
    source = """
        import torch
        from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
        torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0,
                                             world_size=1)
        mesh, writer = init_device_mesh("cpu", (1,)), SummaryWriter("logs")
        for tag, placement in (("replicated", Replicate()), ("partial", Partial())):
            writer.add_scalar(tag, DTensor.from_local(torch.tensor(2.0), mesh, [placement]), 1)
    """
    assert "full_tensor()" in program(source).ends().warned("'partial'")[0]
    assert scalars("logs") == [("replicated", 1, 2.0)]


def test_a_dropped_writer_leaves_no_deadline_for_the_tensors_of_later_ones(tmp_path, monkeypatch):
    def is_pending(tensor):
        polls[tensor] = polls.get(tensor, 0) + 1
        return polls[tensor] == 1 and len(polls) % 20 == 0

    polls = {}
    monkeypatch.setattr(DeviceTensor, "is_pending", is_pending)
    SummaryWriter(tmp_path / "dropped", config=WandBConfig(mode="disabled", close_timeout=0))
    with SummaryWriter(tmp_path / "later", config=WandBConfig(mode="disabled")) as writer:
        for step in range(200):
            writer.add_scalar("loss", watched(step / 4), step)
    assert scalars(tmp_path / "later") == losses(range(200))


def test_a_tensors_memory_is_kept_until_the_stream_has_copied_it(logs):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        writer.add_scalar("loss", watched(2.0), 1), writer.add_histogram("h", watched([2.0, 3]), 1)
    names = [name for name, _ in Watched.calls if name in ("copy_", "to", "record_stream")]
    assert names == ["copy_", "record_stream", "to", "record_stream"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize("has_function", [True, False])
def test_rocms_library_is_found_under_any_name(has_function, tmp_path, monkeypatch):
    name = "hipThreadExchangeStreamCaptureMode" if has_function else "other"
    (tmp_path / "hip.c").write_text(f"int {name}(int *mode) {{ return *mode = 7; }}")
    (tmp_path / "torch.c").write_text(f"int {name}(int *); void use(int *mode) {{ {name}(mode); }}")
    library = tmp_path / "libamdhip64.so.7"
    subprocess.run(["cc", "-shared", "-fPIC", "hip.c", "-o", library], check=True)
    subprocess.run(["cc", "-shared", "-fPIC", "torch.c", library, "-o", "_C.so"], check=True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch._C, "__file__", str(tmp_path / "_C.so"))
    tensors._capture_mode_function.__wrapped__()(ctypes.byref(mode := ctypes.c_int(2)))
    assert mode.value == (7 if has_function else 2)
