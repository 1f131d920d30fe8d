import random

import pytest

from tests.backends import faults
from tests.backends.chaos import Scene, disturb


@pytest.mark.parametrize("fault", [faults.kill_raylet, faults.kill_gcs])
def test_the_death_of_ray_is_an_error_that_names_it(tmp_path, fault):
    scene = Scene(tmp_path, random.Random(1))
    assert disturb(fault, scene) == []
    assert any(stage["status"] == "error" for stage in scene.stages)
    assert "--num-cpus" not in scene.drivers["out"].output
