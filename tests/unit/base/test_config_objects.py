"""Settings of any library become a config, and none of them can raise."""

import collections
import dataclasses

import attrs
import ml_collections
import pydantic
import pytest
from jobs import RecordingReporter
from omegaconf import OmegaConf

from tbshim import WandBConfig
from tbshim._base.plain_data import plain_config

VALUES = {"lr": 0.1, "layers": [1, 2], "data": {"path": "a"}}


@dataclasses.dataclass
class Dataclass:
    lr: float
    layers: list
    data: dict


@attrs.define
class Attrs:
    lr: float
    layers: list
    data: dict


class Pydantic(pydantic.BaseModel, extra="allow"):
    lr: float
    layers: list


@pytest.mark.parametrize(
    "settings",
    [
        *(kind(**VALUES) for kind in (Dataclass, Attrs, Pydantic)),
        *(kind(VALUES) for kind in (OmegaConf.create, ml_collections.ConfigDict)),
        ml_collections.FrozenConfigDict(VALUES),
        collections.ChainMap(VALUES | {"layers": collections.deque([1, 2])}),
    ],
    ids=lambda settings: type(settings).__name__,
)
def test_at_the_top_and_in_a_section(settings):
    assert plain_config(settings, reporter := RecordingReporter()) == VALUES
    assert plain_config({"section": settings}, reporter) == {"section": VALUES}
    assert reporter.lines == []


def test_what_omegaconf_cannot_resolve_is_left_out_with_one_warning():
    settings = OmegaConf.create(
        {"lr": 1, "ckpt": "???", "model": {"a": "${nowhere}", "b": 2}, "list": [1, "???", 3]}
    )
    config = plain_config(settings, reporter := RecordingReporter())
    assert config == {"lr": 1, "model": {"b": 2}, "list": [1, 3]}
    (warning,) = reporter.lines
    assert all(name in warning for name in ("'ckpt'", "'a' in 'model'", "item 1 in 'list'"))


def test_a_forks_arguments_may_be_unreadable():
    args = OmegaConf.create({"wandb_project": "p", "wandb_name": "???", "rank": "???"})
    config = WandBConfig.from_args(args)
    assert (config.project, config.name) == ("p", None)


class Broken(collections.UserDict):
    def keys(self):
        raise RuntimeError("broken")


@pytest.mark.parametrize(
    "settings",
    [Broken(), 5, [1, 2], OmegaConf.create([1])],
    ids=lambda settings: type(settings).__name__,
)
def test_what_has_no_names_is_left_out(settings):
    assert plain_config(settings, reporter := RecordingReporter()) == {}
    assert reporter.warned("the config")
