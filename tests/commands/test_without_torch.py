"""All but torch's own writer works where torch cannot be imported."""

import configparser
import shlex
from pathlib import Path

from manual import blocks, section
from readback import REPOSITORY, losses, points, scalars

TRAIN = """
import numpy
from tensorboardX import SummaryWriter

class Array:  # as JAX's is: no ndarray, but it can become one
    def __array__(self, dtype=None, copy=None):
        return numpy.array([0.0, 1.0])

with SummaryWriter("logs") as writer:
    writer.add_scalar("loss", numpy.float32(0.25), 1)
    writer.log({"loss": Array(), "sample": "text"}, 2)
    writer.add_image("image", numpy.zeros((3, 2, 2)), 2)
    writer.add_histogram("h", numpy.ones(3), 2)
    writer.add_hparams({"lr": 0.5}, {"acc": 1.0})
"""


def test_a_tensorboardx_script_under_tbshim_run(no_torch, spawn, server):
    Path("train.py").write_text(TRAIN)
    assert not spawn("-m", "tbshim", "run", "train.py", fresh=True).ends().warned()
    sent = points(server.run.rows)
    assert [point for point in sent if point[0] == "loss"] == scalars("logs") == losses([1, 2])
    assert {name for name, _, _ in sent} == {"loss", "sample", "image", "h"}
    assert server.run.config == {"lr": 0.5}


def test_the_light_install_names_every_requirement_but_torch():
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    required = setup["options"]["install_requires"].split()
    (light,) = blocks(section("getting-started.md", "Install"), "sh")
    assert shlex.split(light.splitlines()[1])[2:] == [r for r in required if "torch" not in r]
