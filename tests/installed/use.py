"""What a user does with a bare install. check.sh runs it."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from synthetic import write_dot_dataset

import dejavla

assert Path(dejavla.__file__).is_relative_to(sys.prefix)
assert find_spec("mujoco") is None

with tempfile.TemporaryDirectory() as folder:
    command, run = Path(sys.executable).with_name("dejavla"), Path(folder, "run")
    data = write_dot_dataset(Path(folder, "data"), episodes=6)
    subprocess.run([command, "train", data, "--out", run, "--steps", "20", "--image-size", "32"], check=True)
    assert "Retrieved moments" in (run / "report.html").read_text()

    episode = dejavla.open_dataset(data)[0]
    controller = dejavla.load(run).start(episode.instruction)
    action = controller.step({"images": {"top": episode.frame("top", 0)}, "state": episode.states[0]})
    assert action.shape == (2,) and np.isfinite(action).all()

    refused = subprocess.run(
        [command, "eval", run, "--env", "metaworld-mt10"], capture_output=True, text=True
    )
    assert refused.returncode == 2 and "sim" in refused.stderr and "Traceback" not in refused.stderr

    refused = subprocess.run([command, "serve", run], capture_output=True, text=True, timeout=120)
    assert refused.returncode == 2 and "'serve' extra" in refused.stderr and "Traceback" not in refused.stderr
