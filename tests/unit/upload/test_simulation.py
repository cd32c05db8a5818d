"""With a lag of up to 20 s each point is sent once. With more, none is lost to `--verify`."""

import pytest
from simulation import Simulation, SimulationWithUser


@pytest.mark.parametrize("seed", range(14))
def test_a_short_simulation(seed, logs):
    Simulation(seed, logs).run(actions=40)


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(100, 400))
def test_a_long_simulation(seed, logs):
    Simulation(seed, logs).run(actions=150)


@pytest.mark.parametrize("seed", range(14))
def test_a_short_simulation_with_folders_deleted_and_moved(seed, logs):
    SimulationWithUser(seed, logs).run(actions=30)


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(100, 300))
def test_a_long_simulation_with_folders_deleted_and_moved(seed, logs):
    SimulationWithUser(seed, logs).run(actions=100)
