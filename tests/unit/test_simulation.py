"""With a lag of up to 20 s each point is sent once. With more, none is lost to `--verify`."""

import pytest
from simulation import Simulation


@pytest.mark.parametrize("seed", range(24))
def test_a_short_story(seed, logs):
    Simulation(seed, logs).run(actions=40)


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(100, 400))
def test_a_long_story(seed, logs):
    Simulation(seed, logs).run(actions=150)
