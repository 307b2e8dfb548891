"""Run by LeRobot's own interpreter: read the dataset in FOLDER, and save what it gives in OUT.npz."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

folder, out = sys.argv[1:]
dataset = LeRobotDataset("local/written", root=folder, video_backend="pyav", return_uint8=True)
items = [dataset[row] for row in range(len(dataset))]
results = {key: np.stack([np.asarray(item[key]) for item in items]) for key in items[0]}

# What training adds: shuffled batches of action chunks, and statistics to normalise with.
chunk = {"action": [step / dataset.fps for step in range(4)]}
chunked = LeRobotDataset("local/written", root=folder, video_backend="pyav", delta_timestamps=chunk)
batch = next(iter(DataLoader(chunked, batch_size=len(chunked), shuffle=True)))
results["chunks"] = batch["action"][batch["index"].argsort()].numpy()
for key, statistics in dataset.meta.stats.items():
    results |= {f"{key}/{name}": value for name, value in statistics.items()}
np.savez(out, **results)
