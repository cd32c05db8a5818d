"""Old logs of Keras, Lightning, HParams grids, tensorboardX and TensorFlow 1."""

import pytest
from jobs import losses, scalar_event, status, sync, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hp
from tensorboard.plugins.image.metadata import create_summary_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from tbshim._reading import plain_files

LIGHTNING = """
lr: 1.0e-05
betas: !!python/tuple
- 0.9
- 0.95
data: !!python/object/apply:pathlib.PosixPath
- /
- data
args: !!python/object:argparse.Namespace
  layers: 2
activation: !!python/name:torch.nn.ReLU ''
hf_token: hf_madeUp
other: !!python/object/apply:numpy.core.multiarray.scalar [!!binary AAAAQA==]
"""


def by_name(wandb):
    return {run.labels["name"]: run for run in wandb.runs.values()}


def keras(folder, part, epochs, name="1.v2"):
    offset = 0.5 * (part == "validation")
    events = [scalar_event("epoch_loss", e + offset, e, 1000 + e + offset) for e in epochs]
    write_plain_file(folder / part, events, f"{part}.{name}")


@pytest.mark.parametrize("given", ["", "exp1", "exp1/train"])
def test_keras_has_one_run(given, logs, wandb):
    keras(logs / "exp1", "train", [0])
    sync(logs / given, wandb)
    keras(logs / "exp1", "validation", [0, 1]), keras(logs / "exp1", "train", [1], "2.v2")
    sync(logs / given, wandb), sync(logs, wandb)
    assert list(by_name(wandb)) == ["exp1"]
    assert wandb.run.points() == [
        (f"{part}/epoch_loss", epoch, epoch + offset)
        for epoch in (0, 1)
        for part, offset in (("train", 0), ("validation", 0.5))
    ]


def test_a_lone_train_folder_of_torchs_is_a_run(logs, wandb):
    write_plain_file(logs / "train", range(2))
    sync(logs, wandb)
    assert by_name(wandb)["train"].points() == losses(range(2))


@pytest.mark.parametrize("is_read_only", [False, True])
def test_keras_folders_that_were_synced_apart_stay_so(is_read_only, logs, wandb, monkeypatch):
    for part in ("train", "validation"):
        keras(logs, part, [0])
        (logs / part).chmod(0o555 if is_read_only else 0o755)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(plain_files, "KERAS_FOLDERS", ())
        sync(logs, wandb)
    keras(logs, "train", [1])
    sync(logs, wandb)
    assert sorted(len(run.rows) for run in wandb.runs.values()) == [1, 2]
    assert by_name(wandb)["train"].points() == [("epoch_loss", 0, 0), ("epoch_loss", 1, 1)]


def test_lightnings_settings_are_the_config(logs, wandb):
    copy = hp.hparams_pb({"betas": "(0.9, 0.95)", "args/layers": 2, "other": 1})
    write_plain_file(logs, [Event(summary=copy), 0, 1])
    (logs / "hparams.yaml").write_text(LIGHTNING)
    sync(logs, wandb)
    assert wandb.run.config == {
        "lr": 1e-5,
        "betas": [0.9, 0.95],
        "data": "/data",
        "args": {"layers": 2},
        "activation": "torch.nn.ReLU",
        "hf_token": "[redacted]",
        "other": 1,
    }


@pytest.mark.parametrize("text", ["a: [", "- 1", "? [1]\n: 2", "a: &a !x [*a]"])
def test_a_damaged_hparams_file_costs_no_point(text, logs, wandb):
    write_plain_file(logs, range(2))
    (logs / "hparams.yaml").write_text(text)
    assert sync(logs, wandb, fails=True).reporter.warned("hparams.yaml is left out")
    assert wandb.run.points() == losses(range(2))


def grid(folder):
    experiment = hp.hparams_config_pb([hp.HParam("units")], [hp.Metric("accuracy")])
    write_plain_file(folder, [Event(summary=experiment)])
    for trial in range(3):
        events = [Event(summary=hp.hparams_pb({"units": trial})), scalar_event("accuracy", 0.5, 1)]
        write_plain_file(folder / f"run-{trial}", events, f"{trial}.v2")


def test_each_trial_of_a_grid_is_a_run(logs, wandb):
    grid(logs)
    sync(logs, wandb), sync(logs, wandb)
    assert {name: (run.config, run.points()) for name, run in by_name(wandb).items()} == {
        f"run-{trial}": ({"units": trial}, [("accuracy", 1, 0.5)]) for trial in range(3)
    }


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_grid_that_was_synced_as_one_run_stays_so(is_read_only, logs, wandb, monkeypatch):
    grid(logs)
    logs.chmod(0o555 if is_read_only else 0o755)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(plain_files, "_is_part_of", lambda *_: True)
        sync(logs, wandb)
    sync(logs, wandb)
    assert (len(wandb.runs), len(status(logs))) == (1, 1)


def test_a_key_that_is_its_own_main_tag(logs, wandb):
    write_plain_file(logs, [])
    for number, (main, key) in enumerate([("a/b", "a/b"), ("k", "k"), ("k", "other")]):
        write_plain_file(logs / main / key, [scalar_event(main, number, 1)], str(number))
    sync(logs, wandb)
    assert sorted(wandb.run.points()) == [("a/b", 1, 0), ("k", 1, 1), ("k/other", 1, 2)]


def test_tensorflow_1_names_a_plugin_only_once(logs, wandb):
    def image(step, **metadata):
        tensor = make_tensor_proto([b"4", b"4", b"\x89PNG"])
        value = Summary.Value(tag="picture", tensor=tensor, **metadata)
        return Event(summary=Summary(value=[value]), step=step)

    write_plain_file(logs, [0, image(0, metadata=create_summary_metadata("", "")), 1, image(1)])
    sync(logs, wandb)
    write_plain_file(logs, [2, image(2)])
    sync(logs, wandb)
    assert [row["picture"].kind for row in wandb.run.rows] == ["images"] * 3
