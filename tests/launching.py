"""Several processes under a real launcher, which meet on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def launch(processes: int, *arguments: object) -> subprocess.CompletedProcess[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)]),
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
