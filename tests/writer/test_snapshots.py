"""Media is copied in the caller, and encoded on another thread."""

import threading

import numpy as np
import pytest
import torch
from every_method import every_call
from readback import event_files, timeless
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import SummaryWriter, WandBConfig
from tbshim._writer import tensors

NO_WANDB = WandBConfig(mode="disabled")


@pytest.fixture
def encoders(monkeypatch):
    """The threads that have encoded media. Ours waits for the gate."""
    threads, gate, encode = [], threading.Event(), SummaryWriter._tbshim_media_summary

    def watched(*args, **kwargs):
        threads.append(threading.current_thread())
        threads[-1] is threading.main_thread() or gate.wait()
        return encode(*args, **kwargs)

    monkeypatch.setattr(SummaryWriter, "_tbshim_media_summary", watched)
    monkeypatch.setattr(tensors, "_seconds_per_byte", {"add_histogram": 5e-9})
    yield threads, gate
    gate.set()


@pytest.mark.parametrize("as_numpy", [False, True])
def test_changing_an_array_afterwards_changes_nothing(as_numpy, tmp_path, encoders, warned):
    def use(writer):
        for method, arguments in every_call().items():
            given = [a.numpy() if as_numpy and torch.is_tensor(a) else a for a in arguments]
            if method in tensors.MEDIA_METHODS:
                writer.add_scalar(f"before {method}", 1.0, 3)
                getattr(writer, method)(*given)
                for argument in arguments:
                    argument.zero_() if torch.is_tensor(argument) else None
                    argument.clear() if isinstance(argument, list) else None

    threads, gate = encoders
    with TorchWriter(tmp_path / "torch") as writer:
        use(writer)
    with SummaryWriter(tmp_path / "ours", config=NO_WANDB) as writer:
        use(writer)
        gate.set()
    assert (timeless(tmp_path / "ours"), warned()) == (timeless(tmp_path / "torch"), [])
    assert len(threads) == len(tensors.MEDIA_METHODS)
    assert threading.main_thread() not in threads


def test_snapshots_that_outrun_the_encoder_are_encoded_in_the_caller(
    logs, encoders, monkeypatch, warned
):
    monkeypatch.setattr("tbshim._base.records.MAX_QUEUED_BYTES", 2_500_000)
    threads, gate = encoders
    with SummaryWriter(logs, config=NO_WANDB) as writer:
        for step in range(10):
            writer.add_histogram("h", torch.full([100_000], float(step)), step)  # 400 kB
        assert threads.count(threading.main_thread()) == 7
        gate.set()
    stored = [(e.step, e.summary.value[0].histo.max) for e in event_files(logs)["."][0][1:]]
    assert (stored, warned()) == ([(step, step) for step in range(10)], [])


def test_a_scalar_waits_behind_less_than_a_second_of_media(logs, encoders):
    threads, gate = encoders
    image = np.zeros((3, 8, 8), np.uint8)
    tensors._seconds_per_byte["add_image"] = 0.1 / (image.nbytes + tensors._OVERHEAD_BYTES)
    with SummaryWriter(logs, config=NO_WANDB) as writer:
        for step in range(160):
            writer.add_image("image", image, step), writer.add_scalar("loss", 1.0, step)
        assert 160 - threads.count(threading.main_thread()) == 7  # each takes a tenth
        gate.set()
    order = [(event.step, event.summary.value[0].tag) for event in event_files(logs)["."][0][1:]]
    assert order == [(step, tag) for step in range(160) for tag in ("image", "loss")]
    assert tensors._backlog == {}


def test_the_estimate_follows_what_encoding_really_takes(monkeypatch):
    monkeypatch.setattr(tensors, "_seconds_per_byte", {})
    monkeypatch.setattr(tensors, "_backlog", {0: ("add_video", 1000)})
    for seconds, fits in [(0.001, True), (0.5, False), (0.001, True)]:
        for _ in range(5):
            tensors._record_encoding_time("add_video", 1000, seconds)
        assert tensors.has_time_to_encode("add_video", 1000) == fits


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_masked_array_gives_torchs_histogram(size, tmp_path):
    values = np.ma.masked_greater(np.linspace(0, 10, size), 5)
    for name, writer in [("torch", TorchWriter), ("ours", SummaryWriter)]:
        with writer(tmp_path / name) as writer:
            writer.add_histogram("h", values, 1)
    assert timeless(tmp_path / "ours") == timeless(tmp_path / "torch")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
def test_histograms_equal_torchs_also_on_the_edges_of_bins(dtype, tmp_path):
    def use(writer):
        rng, bins = np.random.default_rng(0), np.array(writer.default_bins)
        edges = bins[np.abs(bins) < 6e4].astype(dtype)
        near = [np.nextafter(edges, side.astype(dtype)) for side in np.array([-6e4, 6e4])]
        cases = [
            rng.normal(size=100_003),
            rng.normal(size=(300, 7)).T * 1e3,
            np.zeros(5),
            [-0.0, 7],
            [-0.0, 5e-324, -5e-324, 1e-13, -1e-13],
            rng.normal(size=5000) * 10.0 ** rng.uniform(-14, 4, 5000),
        ]
        cases += [edges, *near, *(edges[n : n + 1] for n in range(0, len(edges), 97))]
        for step, values in enumerate(cases):
            writer.add_histogram("h", np.asarray(values).astype(dtype, order="K"), step)
        writer.add_histogram("few", edges, 0, max_bins=5)
        writer.add_histogram("n", edges * 1.0, 0, 9)
        for own in (np.linspace(-9, 9, 7), np.linspace(-9, 9, 999)):
            writer.default_bins = own.tolist()
            writer.add_histogram("own bins", cases[0].astype(dtype), 0)

    with TorchWriter(tmp_path / "torch") as writer:
        use(writer)
    with SummaryWriter(tmp_path / "ours", config=NO_WANDB) as writer:
        use(writer)
    assert timeless(tmp_path / "ours") == timeless(tmp_path / "torch")
