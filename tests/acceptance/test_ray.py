"""Ray kills an actor's children with it. The uploader process is none, and finishes the run.

Ray probes outside addresses when it starts, so `make test-ray` runs this with loopback alone.
"""

import pytest
from readback import losses, points, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("only_loopback")]

ACTOR = """
    import ray
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8,
             _node_ip_address="127.0.0.1")

    @ray.remote
    class Trainer:
        def train(self):
            from tbshim import SummaryWriter
            self.writer = SummaryWriter("logs")
            for step in range(50):
                self.writer.add_scalar("loss", step / 4, step)
            self.writer.flush()

    trainer = Trainer.remote()
    ray.get(trainer.train.remote())
    {ending}
"""


@pytest.mark.parametrize("ending", ["ray.kill(trainer)", "ray.shutdown()"])
def test_every_row_of_an_actor_with_an_open_writer_arrives(ending, program, server):
    program(ACTOR.format(ending=ending), fresh=True).ends()
    wait_until(lambda: server.runs and server.run.exit_code is not None)
    assert points(server.run.rows) == losses(range(50))
