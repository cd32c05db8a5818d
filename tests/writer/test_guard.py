"""An error costs one call, in one output, and one warning."""

import pytest
import torch
from readback import offline_run, points, scalars, wait_until

from tbshim import SummaryWriter, WandBConfig, try_catch_guard

BAD_CALLS = [
    ("add_scalar", ("many", torch.ones(3), 1)),
    ("add_scalar", ("none", None, 1)),
    ("add_scalar", ("far", 1.0, 2**63)),
    ("add_scalar", ("nan step", 1.0, float("nan"))),
    ("add_scalar", ("when", 1.0, 1, "noon")),
    ("add_scalar", ("\udc80", 1.0, 1)),
    ("add_scalar", (5, 1.0, 1)),
    ("add_scalars", ("group", None, 1)),
    ("add_image", ("image", torch.ones(1), 1)),
    ("add_text", ("text", 5, 1)),
    ("log", ({"logged": object()}, 1)),
    ("alert", ("title", "text", "loud")),
    ("update_summary", (None,)),
]


def test_a_bad_call_costs_only_itself_and_is_logged_once_with_its_tag(logs, warned):
    with SummaryWriter(logs) as writer:
        for step in range(3):
            for method, arguments in BAD_CALLS:
                getattr(writer, method)(*arguments)
            writer.file_writer.add_summary("not a summary")
            writer.add_scalar("good", 1.0, step)
    assert scalars(logs) == points(offline_run(logs).rows) == [("good", i, 1) for i in range(3)]
    lines = warned("was skipped")
    assert len(lines) == len(BAD_CALLS) + 1
    assert all(line.startswith("tbshim: ") for line in lines)
    for tag in ("many", "none", "far", "group", "image", "text", "logged"):
        assert len(warned(f"('{tag}')")) == 1


@pytest.mark.parametrize(("method", "arguments"), BAD_CALLS)
def test_unguarded_a_bad_call_raises(method, arguments, logs):
    config = WandBConfig(try_catch_guard=False, mode="disabled")
    errors = (ValueError, TypeError, AttributeError, AssertionError, NotImplementedError)
    with SummaryWriter(logs, config=config) as writer, pytest.raises(errors):
        getattr(writer, method)(*arguments)


def test_unguarded_a_workers_error_raises_at_the_next_call(logs, warned):
    config = WandBConfig(try_catch_guard=False, project="p")  # or the run would start late
    with SummaryWriter(logs, config=config) as writer:
        writer.add_tensor("too long", torch.zeros(10_001), 1)
        writer.flush_all()
        wait_until(lambda: warned("left out"))
        with pytest.raises(ValueError, match="10,000 rows"):
            writer.add_scalar("next", 1.0, 2)
    assert scalars(logs) == [("next", 2, 1.0)]


def test_an_unusable_log_folder_does_not_cost_wandb(logs, server, warned, monkeypatch):
    monkeypatch.setattr(
        "tbshim._writer.closing.FLUSH_SECONDS", 0.5
    )  # then the disk counts as stuck
    logs.write_text("a file is in the way")
    with SummaryWriter(logs / "run") as writer:
        writer.add_scalar("a", 1.0, 1)
    assert points(server.run.rows) == [("a", 1, 1.0)]
    assert warned("1 points are not in the event files")


@pytest.mark.parametrize("decorator", [try_catch_guard, try_catch_guard()])
def test_the_decorator_on_the_users_own_code(decorator, warned):
    class Logger:
        cfg = WandBConfig()

        @decorator
        def call(self, error=None):
            if error:
                raise error
            return "result"

    logger = Logger()
    assert logger.call() == "result"
    assert [logger.call(KeyError(n)) for n in range(2)] == [None, None]
    assert warned() == ["tbshim: call() was skipped: KeyError: 0"]
    for error in (KeyboardInterrupt, SystemExit):
        with pytest.raises(error):
            logger.call(error)
    logger.cfg = WandBConfig(try_catch_guard=False)
    with pytest.raises(KeyError):
        logger.call(KeyError)
