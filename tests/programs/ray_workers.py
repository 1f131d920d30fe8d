"""Asks its Ray for workers as verl does: an actor that holds a CPU waits for a placement group."""

import ray
from ray.util.placement_group import placement_group


@ray.remote(num_cpus=1)
class TaskRunner:
    def run(self):
        ray.get(placement_group([{"CPU": 1, "GPU": 1}]).ready())


ray.init()
runner = TaskRunner.remote()
ray.get(runner.run.remote())
