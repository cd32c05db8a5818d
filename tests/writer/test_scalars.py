"""Scalars and texts in W&B: values, steps, names and axes."""

import math
import random
import sys

import numpy as np
import pytest
import torch
from readback import IS_OLD_WANDB, PATIENCE, counts, offline_run, points, scalars, wait_until
from torch.utils.tensorboard.summary import scalar

from tbshim import SummaryWriter, WandBConfig


def test_any_sequence_of_points_arrives_on_its_steps(logs):
    rng = random.Random(0)
    calls = [(rng.choice("abcde"), rng.randrange(-2, 40), rng.randrange(4)) for _ in range(1000)]
    with SummaryWriter(logs) as writer:
        for tag, step, value in calls:
            writer.add_scalar(tag, value, step)
    rows = offline_run(logs).rows
    assert set(points(rows)) == set(calls)
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
    assert counts(writer) == ["closed", 1000, 0, 0]


def test_integers_stay_exact_and_odd_floats_arrive(logs):
    values = {"int": 2**53 + 1, "tensor": torch.tensor(2**60 + 1), "numpy": np.int64(2**55 + 1)}
    with SummaryWriter(logs) as writer:
        for tag, value in {**values, "nan": math.nan, "inf": math.inf, "huge": 10**30}.items():
            writer.add_scalar(tag, value, 1)
    (row,) = offline_run(logs).rows
    assert [row[tag] for tag in values] == [int(value) for value in values.values()]
    assert math.isnan(row["nan"])
    assert (row["inf"], row["huge"]) == (math.inf, 1e30)


def test_bfloat16_keeps_its_range(logs):
    values = torch.tensor([131072, 1e-9], dtype=torch.bfloat16)
    with SummaryWriter(logs) as writer:
        for step, value in enumerate(values):
            writer.add_scalar("a", value, step)
    expected = [("a", step, value) for step, value in enumerate(values.tolist())]
    assert scalars(logs) == points(offline_run(logs).rows) == expected


def test_steps_and_values_are_taken_as_they_were_at_the_call(logs):
    step, value = torch.tensor(3), torch.tensor(0.5)
    with SummaryWriter(logs) as writer:
        for each in (1.0, np.int64(2), step):
            writer.add_scalar("a", value, each)
        step += 10
        value += 10
    rows = offline_run(logs).rows
    assert points(rows) == points(rows, "_step") == [("a", 1, 0.5), ("a", 2, 0.5), ("a", 3, 0.5)]


def test_awkward_tags_arrive_and_corrupt_no_axis(logs, server):
    kept = ["val / ppl (en)", "précision", "a.b", "a", "a*b", "a*", "_hidden"]
    moved = ["_step", "global_step", "_timestamp", "_runtime", "_wandb", ""]
    with SummaryWriter(logs) as writer:
        for step in (1, 2):
            for tag in kept + moved:
                writer.add_scalar(tag, 100.0 + step, step)
    assert scalars(logs) == [(tag, step, 100.0 + step) for step in (1, 2) for tag in kept + moved]
    names = kept + [f"tb/{tag}" for tag in moved]
    expected = {(name, step, 100.0 + step) for step in (1, 2) for name in names}
    assert set(points(server.run.rows)) == set(points(server.run.rows, "_step")) == expected


def test_a_vs_tag_is_held_back_with_a_way_to_send_it(logs, tmp_path, warned):
    for folder, axes in ((logs, None), (tmp_path / "sent", {"real vs fake": "global_step"})):
        with SummaryWriter(folder, config=WandBConfig(axes=axes)) as writer:
            for step in range(2):
                writer.add_scalar("real vs fake", 0.5, step)
    assert len(scalars(logs)) == 2
    assert offline_run(logs).rows == []
    (line,) = warned('" vs "')
    assert "axes={'real vs fake': 'global_step'}" in line
    assert points(offline_run(tmp_path / "sent").rows) == scalars(logs)


def test_a_series_faster_than_the_step_keeps_all_its_points(logs):
    with SummaryWriter(logs, config=WandBConfig(axes={"micro/*": "micro/step"})) as writer:
        for step in range(5):
            for micro in range(4 * step, 4 * step + 4):
                writer.add_scalar("micro/loss", micro / 2, micro)
                writer.add_scalar("micro/step", -1.0, micro)
            writer.add_scalar("loss", step / 2, step)
    run = offline_run(logs)
    micro = [(row["micro/step"], row["micro/loss"], row["tb/micro/step"]) for row in run.rows]
    assert micro == [(index, index / 2, -1) for index in range(20)]
    assert [p for p in points(run.rows) if p[0] == "loss"] == [("loss", i, i / 2) for i in range(5)]
    assert run.axes["micro/loss"] == "micro/step"


def test_exclude_and_rename_leave_the_event_files_alone(logs):
    config = WandBConfig(exclude=["*-time", "acc [%]"], rename={"lm loss": "train/loss"})
    tags = ["lm loss", "forward-time", "acc [%]"]
    with SummaryWriter(logs, config=config) as writer:
        for tag in tags:
            writer.add_scalar(tag, 1.0, 1)
    assert scalars(logs) == [(tag, 1, 1.0) for tag in tags]
    assert points(offline_run(logs).rows) == [("train/loss", 1, 1.0)]


def test_flush_keeps_the_row_open_and_flush_all_sends_it(logs, server):
    with SummaryWriter(logs, config=WandBConfig(project="p")) as writer:
        writer.add_scalar("train", 1.0, 7)
        writer.flush()
        writer.file_writer.add_summary(scalar("eval", 2.0), 7)
        writer.file_writer.add_summary(scalar("new", 3.0, new_style=True), 7)
        writer.flush_all()
        wait_until(lambda: server.runs and server.run.rows)
    assert sorted(points(server.run.rows, "_step")) == [
        ("eval", 7, 2),
        ("new", 7, 3),
        ("train", 7, 1),
    ]


def test_an_idle_row_is_sent_without_a_flush(logs, server, time_flies):
    with SummaryWriter(logs, config=WandBConfig(project="p")) as writer:
        writer.add_scalar("a", 1.0, 7)
        with time_flies():
            wait_until(lambda: server.runs and points(server.run.rows) == [("a", 7, 1.0)])


def test_arguments_go_to_the_config_and_later_text_stays_text(logs):
    arguments = {f"arg{index}": str(index) for index in range(850)}
    arguments |= {"path": "007", "flag": "True", "lr": "1e-4", "layers": "[1, 2]", "given": "1"}
    markup = "<script>alert(1)</script> **bold**"
    with SummaryWriter(logs, config=WandBConfig(config={"given": 1.5})) as writer:
        for name, text in arguments.items():
            writer.add_text(name, text, global_step=0)
        writer.add_scalar("loss", 1.0, 4)
        writer.add_text("sample", markup, 4)
    run = offline_run(logs)
    assert run.config.keys() == arguments.keys()
    chosen = [run.config[name] for name in ("arg849", "path", "flag", "lr", "layers", "given")]
    assert chosen == [849, "007", True, "1e-4", [1, 2], 1.5]
    assert len(run.rows) == 1
    assert sorted(points(run.rows)) == [("loss", 4, 1.0), ("sample", 4, markup)]


def test_a_script_that_logs_only_text_loses_none(logs):
    with SummaryWriter(logs) as writer:
        for step in range(3):
            writer.add_text("sample", f"text {step}", step)
    run = offline_run(logs)
    assert run.config == {"sample": "text 0"}
    assert points(run.rows) == [("sample", step, f"text {step}") for step in range(3)]


def test_a_value_past_the_limit_is_left_out_and_a_row_past_it_is_split(logs, server, warned):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 1.0, 1)
        writer.add_text("too long", "x" * 1_100_000, 1)
        for index in range(12):
            writer.add_text(f"long{index}", "é" * 150_000, 1)  # six bytes each as JSON
    names = [name for name, step, _ in points(server.run.rows) if step == 1]
    assert sorted(names) == sorted(["loss", *(f"long{index}" for index in range(12))])
    assert len(warned("'too long' is left out of W&B")) == len(warned("row is split")) == 1
    assert writer.stats()["wandb"]["dropped"] == 1


@pytest.mark.parametrize("with_tensorboard", [True, False])
def test_tb_writer_logs_to_tensorboard_alone(with_tensorboard, logs):
    with SummaryWriter(WandBConfig(local_dir=logs, with_tensorboard=with_tensorboard)) as writer:
        writer.add_scalar("both", 1.0, 1)
        if with_tensorboard:
            writer.tb_writer.add_scalar("alone", 2.0, 1)
            writer.tb_writer.add_histogram("alone too", np.ones(3), 1)
            assert writer.tb_writer.get_logdir() == logs
        else:
            assert writer.tb_writer is None
    assert points(offline_run(logs).rows) == [("both", 1, 1.0)]
    assert scalars(logs) == ([("both", 1, 1.0), ("alone", 1, 2.0)] if with_tensorboard else [])


def test_20_000_tags_all_arrive_on_the_step_axis(logs, server):
    # An old wandb gets 3,000 definitions, which keep its core busy before the first row.
    with SummaryWriter(logs, config=WandBConfig(close_timeout=PATIENCE)) as writer:
        for step in range(3):
            for index in range(20_000):
                writer.add_scalar(f"layer.{index}/norm", float(step), step)
        writer.finish()  # `close()` would not wait for so long
    assert len(set(points(server.run.rows))) == len(points(server.run.rows)) == 60_000
    assert IS_OLD_WANDB or server.run.axes["*"] == "global_step"
    assert len(server.run.axes) <= (3000 if IS_OLD_WANDB else 500)


def test_tags_logged_one_after_another_in_a_burst_share_their_rows(logs):
    with SummaryWriter(logs) as writer:
        assert writer.run
        for tag in range(20):
            for step in range(200):
                writer.add_scalar(f"tag{tag}", float(step), step)
    rows = offline_run(logs).rows
    assert len(rows) <= 400
    assert sorted(points(rows)) == sorted(scalars(logs))


@pytest.mark.parametrize("far", [sys.maxsize, sys.maxsize - 5, 2**53, -sys.maxsize])
def test_a_far_step_costs_the_run_nothing(far, logs, server):
    for steps in ([1, far, 2, 3], range(4, 12)):
        with SummaryWriter(logs) as writer:
            for step in steps:
                writer.add_scalar("a", 1.0, step)
                writer.flush_all()
            writer.finish()
    assert [step for _, step, _ in points(server.run.rows)] == [1, far, *range(2, 12)]
