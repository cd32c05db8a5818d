"""Texts before the first scalar go to the config. Only a dump of them stays out of the rows."""

import time

import pytest
from jobs import Job, losses, sync, write_plain_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb

from tbshim._base import redact
from tbshim._base.records import CallKind
from tbshim._writer.dispatch import CallInfo, Dispatcher, call_queue

TABLE = "|name|value|\n|-|-|\n|lr|0.5|"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redact, "_known", set())


def text_event(tag, text, step):
    return Event(summary=text_pb(tag, text), step=step, wall_time=time.time())


def test_each_attempts_first_sample_is_at_its_step(logs, wandb):
    for steps in ([0, 1], [2, 3]):
        job = Job(logs, wandb)
        for step in steps:
            job.text("sample", f"text {step}", step), job.train([step])
        job.close()
    samples = [point for point in wandb.run.points() if point[0] == "sample"]
    assert samples == [("sample", step, f"text {step}") for step in range(4)]


def test_each_evaluators_sample_is_at_its_step(logs, wandb):
    Job(logs, wandb).train(range(3)).close()
    for step in range(3):
        job = Job(logs, wandb)
        job.text("sample", f"text {step}", step), job.scalar("score", 1.0, step), job.close()
    samples = [point for point in wandb.run.points() if point[0] == "sample"]
    assert samples == [("sample", step, f"text {step}") for step in range(3)]


@pytest.mark.parametrize(
    ("texts", "is_dump"),
    [
        ([(f"a{n}", "x", 0) for n in range(9)], False),
        ([(f"a{n}", "x", 0) for n in range(10)], True),
        ([(f"a{n}", "x", 0) for n in range(1005)], True),
        ([(f"a{n}", "x", n) for n in range(12)], False),
        ([("settings", TABLE, 0)], True),
        ([("ds", '{"a": 1}', 0)], True),
    ],
)
def test_what_is_a_dump_in_another_writers_file(texts, is_dump, logs, wandb):
    write_plain_file(logs, [*(text_event(*text) for text in texts), 20])
    sync(logs, wandb)
    in_rows = [] if is_dump else [(tag, step, text) for tag, text, step in texts]
    assert wandb.run.points() == [*in_rows, *losses([20])]
    assert len(wandb.run.config) == len(texts)


def test_a_text_in_a_row_lacks_a_secret_that_the_next_one_names(logs, wandb):
    texts = [("command", "train.py madeUpPwd", 0), ("db_pwd", "madeUpPwd", 0), ("secret", "abc", 0)]
    write_plain_file(logs, [text_event(*text) for text in texts])
    sync(logs, wandb)
    held = [text for _, _, text in wandb.run.points()]
    assert held == ["train.py [redacted]", "[redacted]", "[redacted]"]


@pytest.mark.parametrize("count", [9, 10])
def test_a_dump_is_known_though_the_dispatcher_finds_only_its_start(count, logs, wandb):
    job, dispatcher = Job(logs), Dispatcher(wandb.machine())
    for number in range(count):
        info, event = CallInfo(job._recorder, CallKind.EVENT), text_event(f"t{number}", "x", 0)
        call_queue.extend((info, f"t{number}", event, 0, event.wall_time))
        if number == 3:
            dispatcher.wake()
    wandb.clock.advance(1)
    assert not call_queue
    job.train([1]).close(), sync(logs, wandb)
    in_rows = [(f"t{number}", 0, "x") for number in range(count)] if count < 10 else []
    assert (wandb.run.points(), len(wandb.run.config)) == (in_rows + losses([1]), count)
