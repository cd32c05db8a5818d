"""Every kind of summary reaches W&B as W&B's own type, in its step's row."""

import json
import sys

import numpy as np
import pytest
import torch
from every_method import every_call
from readback import event_files, offline_run, points, scalars
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard.summary import hparams

from tbshim import SummaryWriter

TYPES = {
    "histogram": "histogram",
    "raw": "histogram",
    "image": "image-file",
    "images": "image-file",
    "boxes": "image-file",
    "figure": "image-file",
    "video": "video-file",
    "audio": "audio-file",
    "mesh": "object3D-file",
    "tensor": "table-file",
    "default": "table-file",
    "pr_table": "table-file",
    "pr raw_table": "table-file",
}


@pytest.mark.parametrize("way", ["live", "sync"])
def test_every_method_online(way, logs, server, sync, warned):
    with SummaryWriter(logs) if way == "live" else TorchWriter(logs) as writer:
        for method, arguments in every_call().items():
            getattr(writer, method)(*arguments)
    expected = dict(TYPES)
    if way == "sync":
        sync(logs).ends()
        del expected["default"]  # embeddings are not in event files

    (row,) = server.run.rows
    assert row["_step"] == row["global_step"] == 3
    media = {name: value for name, value in row.items() if isinstance(value, dict)}
    assert {name: value["_type"] for name, value in media.items()} == expected
    others = {name: value for name, _, value in points([row]) if name not in media}
    scalar = pytest.approx(0.1)
    assert others == {"scalar": scalar, "group/main/a": 1, "group/main/b/c": 2, "text": "é <b>"}
    assert server.run.config == {"lr": 0.1, "on": True, "opt": "adam"}
    assert server.run.summary["acc"] == pytest.approx(0.9)
    written = {v.tag: v for event in event_files(logs)["."][0] for v in event.summary.value}
    uploaded = {name: server.run.files[row[name]["path"]] for name in ("image", "video", "audio")}
    assert uploaded["image"] == written["image"].image.encoded_image_string
    assert uploaded["video"] == written["video"].image.encoded_image_string
    assert uploaded["audio"] == written["audio"].audio.encoded_audio_string
    assert not warned()


def file_of(run, name):
    return (run.files / run.rows[0][name]["path"]).read_text()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint8", "bool"])
def test_a_tensor_is_a_table_of_its_values(dtype, logs):
    tensor = torch.arange(6).view(2, 3).to(getattr(torch, dtype))
    with SummaryWriter(logs) as writer:
        writer.add_tensor("t", tensor, 1)
    assert json.loads(file_of(offline_run(logs), "t"))["data"] == tensor.tolist()


def test_embeddings_curves_and_meshes_hold_their_data(logs):
    matrix, triangle = torch.eye(2), torch.eye(3)[None]
    with SummaryWriter(logs) as writer:
        writer.add_embedding(matrix, [["a", 1], ["b", 2]], None, 1, "e", ["word", "count"])
        matrix += 1
        writer.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.9]), 1, 3)
        writer.add_mesh("m", triangle, faces=torch.tensor([[[0, 1, 2]]]), global_step=1)
    run = offline_run(logs)
    table = {"columns": ["word", "count", "D0", "D1"], "data": [["a", "1", 1, 0], ["b", "2", 0, 1]]}
    assert json.loads(file_of(run, "e")) == table
    assert json.loads(file_of(run, "pr_table"))["data"] == [[1, 0.5, 0], [1, 1, 0.5]]
    assert file_of(run, "m") == "v 1.0 0.0 0.0\nv 0.0 1.0 0.0\nv 0.0 0.0 1.0\nf 1 2 3"


def test_a_table_past_its_limit_stays_in_tensorboard(logs, warned):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.add_embedding(torch.zeros(501, 500), global_step=1, tag="wide")
    assert (logs / "00001" / "wide" / "tensors.tsv").exists()
    assert points(offline_run(logs).rows) == [("loss", 1, 1.0)]
    assert "250,000 cells" in warned("'wide' is left out")[0]


@pytest.mark.parametrize(
    ("values", "finite"),
    [
        (torch.tensor([131072, 1e-9], dtype=torch.bfloat16), [1e-9, 131072]),
        (np.array([np.nan, 1, 2, np.inf]), [1, 2]),
        (np.array([-1e25, 1e25]), [-1e25, 1e25]),
        (np.array([3.0, 3.0]), [3, 3]),
    ],
)
def test_a_histogram_shows_its_finite_values(values, finite, logs):
    with SummaryWriter(logs) as writer:
        writer.add_histogram("h", values, 1)
    written = event_files(logs)["."][0][1].summary.value[0].histo
    sent = offline_run(logs).rows[0]["h"]
    assert sum(written.bucket) == written.num == sum(sent["values"]) == 2
    assert [written.min, written.max] == [sent["bins"][0], sent["bins"][-1]]
    assert [written.min, written.max] == pytest.approx(finite, rel=2**-8)
    assert len(sent["bins"]) - 1 == len(sent["values"]) <= 512


@pytest.mark.parametrize("values", [np.array([]), torch.tensor([np.nan])])
def test_a_histogram_of_nothing_warns_once(values, logs, warned):
    with SummaryWriter(logs) as writer:
        for step in range(2):
            writer.add_histogram("h", values, step)
            writer.add_scalar("loss", 1.0, step)
    assert len(warned("add_histogram('h')")) == 1
    assert points(offline_run(logs).rows) == scalars(logs) != []


def test_a_missing_library_is_named_once(logs, warned, monkeypatch):
    monkeypatch.setitem(sys.modules, "moviepy", None)
    with SummaryWriter(logs) as writer:
        for tag in "ab":
            writer.add_video(tag, torch.rand(1, 2, 3, 4, 4), 1)
    assert len(warned("moviepy")) == 1


def test_hparams_go_to_the_config_and_summary_of_the_same_run(logs, server):
    with SummaryWriter(logs) as writer:
        for summary in hparams({"batch": 32, "name": "x"}, {"unused": 0}):  # as Lightning does
            writer.file_writer.add_summary(summary)
        writer.add_scalar("acc", 0.5, 1)
        writer.add_hparams({"big": 2**53 + 1, "layers": [1, 2]}, {"acc": torch.tensor(0.75)})
    assert server.run.config == {"batch": 32, "name": "x", "big": 2**53 + 1, "layers": [1, 2]}
    assert type(server.run.config["batch"]) is int
    assert server.run.summary["acc"] == 0.75
    assert points(server.run.rows) == [("acc", 1, 0.5)]


def test_a_media_tag_cannot_leave_the_runs_folder(logs):
    with SummaryWriter(logs) as writer:
        writer.add_image("../../../../escaped", torch.rand(3, 4, 4), 1)
    files = offline_run(logs).files
    assert all(files in path.parents for path in logs.parent.rglob("*escaped*"))
    assert len(offline_run(logs).rows) == 1
