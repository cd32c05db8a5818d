"""No call makes the training thread wait for the GPU. CUDA's sync debug mode is the judge."""

import contextlib
import threading

import pytest
import torch
from readback import event_files, offline_run, scalars

from tbshim import SummaryWriter, WandBConfig, health

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
STRICT = WandBConfig(try_catch_guard=False, mode="offline")
BUSY_CYCLES = 10**9


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_judge_catches_a_read():
    value = torch.ones((), device="cuda")
    with no_synchronisation(), pytest.raises(RuntimeError, match="synchroniz"):
        value.item()


def test_values_are_exact_and_nothing_synchronises(logs):
    loss = torch.zeros((), device="cuda")
    count = torch.tensor([2**60], device="cuda")
    large = torch.tensor(131072, dtype=torch.bfloat16, device="cuda")
    monitor = health.ParameterHealth({"all": [torch.ones(4, device="cuda")]})
    with no_synchronisation(), SummaryWriter(logs, config=STRICT) as writer:
        for step in range(20):
            writer.add_scalar("loss", loss.add_(1), step)
            writer.add_scalar("count", count.add_(1), step)
            writer.log({"large": large.expand(2), **monitor.stats(), **health.gpu_stats()}, step)
    rows = offline_run(logs).rows
    sent = [(row["loss"], row["count"], row["large"], row["health/all/norm"]) for row in rows]
    assert sent == [(n + 1, 2**60 + n + 1, 131072, 2) for n in range(20)]
    assert 0 < rows[0]["gpu/allocated_gb"] <= rows[0]["gpu/peak_gb"] <= rows[0]["gpu/reserved_gb"]


def test_a_scalar_runs_no_kernel(logs):
    value = torch.ones((), device="cuda")
    activities = [torch.profiler.ProfilerActivity.CUDA]
    profile = torch.profiler.profile(activities=activities)
    with SummaryWriter(logs, config=STRICT) as writer, profile:
        writer.add_scalar("a", value, 1), writer.flush()
    on_device = [
        e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert on_device == ["Memcpy DtoH (Device -> Pinned)"]


def test_media_is_copied_without_synchronising(logs):
    values = torch.ones(3, 8, 8, device="cuda")
    with no_synchronisation(), SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        torch.cuda._sleep(BUSY_CYCLES)
        writer.add_histogram("h", values.add_(1), 1), writer.add_image("i", values, 1)
        values.zero_()
        assert not torch.cuda.current_stream().query()
    _, histogram, image = (event.summary.value for event in event_files(logs)["."][0])
    assert (histogram[0].histo.sum, image[0].image.width) == (384, 8)


@pytest.mark.parametrize(("device", "current"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_value_on_a_busy_side_stream_of_any_device(device, current, logs):
    if max(device, current) >= torch.cuda.device_count():
        pytest.skip("there is only one GPU")
    value, stream = torch.zeros((), device=f"cuda:{device}"), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with no_synchronisation(), SummaryWriter(logs, config=STRICT) as writer:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            with torch.cuda.device(current):
                writer.add_scalar("a", value.add_(1), 1)
            value.add_(1)
        assert not stream.query()
    assert scalars(logs) == [("a", 1, 1.0)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_a_rank_on_the_second_gpu_makes_no_context_on_the_first(program):
    source = """
        import torch
        torch.cuda.set_device(1)
        with SummaryWriter("logs", config=WandBConfig(mode="disabled")) as writer:
            torch.cuda._sleep(10**9)
            writer.add_scalar("a", torch.ones((), device="cuda"), 1)
        print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))
    """
    assert program(source, fresh=True).ends().stdout == "False True\n"
    assert scalars("logs") == [("a", 1, 1.0)]


def test_reading_back_does_not_break_a_graph_capture(logs):
    is_capturing = threading.Event()
    value, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with SummaryWriter(logs, config=STRICT) as writer:
        assert writer.run
        writer._tbshim_session.queue.put_task(is_capturing.wait)  # holds the reading back
        writer.add_scalar("before", value, 1)
        with torch.cuda.graph(graph):
            is_capturing.set()
            writer.flush()
            assert scalars(logs) == [("before", 1, 1.0)]
            with pytest.raises(RuntimeError, match="captured"):
                writer.add_scalar("during", value, 1)
            value.add_(1)
        graph.replay()
        writer.add_scalar("after", value, 1)
    assert scalars(logs) == [("before", 1, 1.0), ("after", 1, 2.0)]


def test_a_tensor_of_another_stream_may_be_freed_after_the_call(logs):
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        value = torch.full((), 1.0, device="cuda")
    other.synchronize()
    with SummaryWriter(logs, config=STRICT) as writer:
        torch.cuda._sleep(BUSY_CYCLES)
        writer.add_scalar("loss", value, 1)
        del value
        with torch.cuda.stream(other):
            torch.full((), 2.0, device="cuda")
    assert scalars(logs) == [("loss", 1, 1.0)]
