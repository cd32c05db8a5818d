"""The Ray recipes of docs/frameworks.md, as they are written. `make test-ray` runs them."""

import shlex
from pathlib import Path

import pytest
from manual import blocks, section
from readback import losses, points, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("only_loopback")]

PAGE = section("frameworks.md", "Ray")
SMALL_NODE = """ray.init(
    num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1",
"""


def assert_each_trial_is_a_run(server, exit_code):
    wait_until(lambda: [run.exit_code for run in server.runs.values()] == [exit_code] * 2, 60)
    held = {r.fields["displayName"]: (r.project, points(r.rows)) for r in server.runs.values()}
    assert held == dict.fromkeys(["trial0", "trial1"], ("example", losses(range(50))))


def test_on_one_node(spawn, server):
    source, _ = blocks(PAGE, "py")
    (command,) = blocks(PAGE, "console")
    Path("train.py").write_text(source.replace("ray.init(", SMALL_NODE))
    assert not spawn("-m", *shlex.split(command)[1:], fresh=True).ends().warned()
    assert_each_trial_is_a_run(server, exit_code=1)


def test_with_a_setup_hook_and_writers_that_close(spawn, server):
    source, init = blocks(PAGE, "py")
    source = source.replace("ray.init()", init).replace("flush()", "close()")
    Path("train.py").write_text(source.replace("ray.init(", SMALL_NODE))
    spawn("train.py", fresh=True).ends()
    assert_each_trial_is_a_run(server, exit_code=0)
