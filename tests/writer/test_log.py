"""Beyond SummaryWriter: log, update_summary, alert and tbshim.health."""

import numpy as np
import pytest
import torch
from readback import offline_run, points, scalars

from tbshim import SummaryWriter, health


def test_log_flattens_and_averages_for_both_outputs(logs):
    several = {"tensor": torch.tensor([1, 2]), "array": np.array([2.0, 3.0]), "list": [3, 4]}
    with SummaryWriter(logs) as writer:
        writer.log({"note": "text", "train": {"loss": 0.5, "mean": several}, "n": 2**40}, 7)
    means = [(f"train/mean/{name}", 7, 1.5 + index) for index, name in enumerate(several)]
    expected = [("train/loss", 7, 0.5), *means, ("n", 7, 2**40)]
    assert scalars(logs) == expected
    assert set(points(offline_run(logs).rows)) == {*expected, ("note", 7, "text")}


def test_log_without_a_step_follows_the_latest_or_counts_by_itself(logs):
    with SummaryWriter(logs) as writer:
        writer.log({"a": 1})
        writer.log({"b": 2})
        writer.log({"c": 3, "a": 4})
        writer.add_scalar("loss", 5, 50)
        writer.add_scalar("loss vs samples", 5, 5000)
        writer.log({"a": 6})
    expected = [("a", 0, 1), ("b", 0, 2), ("c", 1, 3), ("a", 1, 4), ("loss", 50, 5), ("a", 50, 6)]
    assert set(points(offline_run(logs).rows)) == set(expected)
    assert [point for point in scalars(logs) if " vs " not in point[0]] == expected


def test_summary_and_alerts(logs, server):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("best/loss", 9.0, 1)
        writer.update_summary({"best": {"loss": torch.tensor(0.5)}, "status": "done"})
        writer.alert("diverged", "the loss is NaN")
        writer.alert("out of memory", "rank 3", level=" Error")
    assert (server.run.summary["best/loss"], server.run.summary["status"]) == (0.5, "done")
    alerts = [(alert["title"], alert["text"], alert["severity"]) for alert in server.run.alerts]
    assert alerts == [("diverged", "the loss is NaN", "WARN"), ("out of memory", "rank 3", "ERROR")]


def test_parameter_health(logs):
    weights = [torch.tensor([3.0], dtype=torch.bfloat16), torch.tensor([4.0], requires_grad=True)]
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    monitor = health.ParameterHealth({"weights": iter(weights), "from zero": layer})
    weights[0] -= 3
    torch.nn.init.constant_(layer.weight[:, :1], 2)
    with SummaryWriter(logs) as writer:
        writer.log(monitor.stats(), 1)
    assert {tag: value for tag, _, value in scalars(logs)} == {
        "health/weights/norm": 4,
        "health/weights/drift": pytest.approx(0.6),
        "health/from zero/norm": 2,
        "health/from zero/drift": 2,
    }
    assert list(health.ParameterHealth({"a": layer}, drift=False).stats()) == ["health/a/norm"]


def test_parameter_health_reads_no_value():
    meta = torch.nn.Linear(2, 2, device="meta")  # reading a meta tensor raises
    assert all(value.is_meta for value in health.ParameterHealth({"a": meta}).stats().values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_gpu_stats_is_empty_without_cuda():
    assert health.gpu_stats() == {}
