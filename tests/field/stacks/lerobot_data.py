"""Writes a small LeRobot dataset with no camera, whose actions follow from the state."""

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

NAMES = ("observation.state", "observation.environment_state", "action")
features = {name: {"dtype": "float32", "shape": (2,), "names": ["x", "y"]} for name in NAMES}
dataset = LeRobotDataset.create("local/circles", fps=10, features=features, root="circles", use_videos=False)
for episode in range(8):
    for frame in range(50):
        angle = episode + frame / 10
        point = np.array([np.cos(angle), np.sin(angle)], np.float32)
        dataset.add_frame(dict(zip(NAMES, (point, 2 * point, -point), strict=True)) | {"task": "circle"})
    dataset.save_episode()
dataset.finalize()
