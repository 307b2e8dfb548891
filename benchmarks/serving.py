"""The server's added time for a chunk, its gain from batching, and its memory over many episodes.

    python benchmarks/serving.py RUN WORK [--quick]

The server is `dejavla serve` in a process of its own, on loopback. Every picture has 224 pixels a side.
"""

import argparse
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from trials import COMMAND, record
from websockets.sync.client import connect

import dejavla
from dejavla.client.wire import pack, revive, unpack

CLIENTS = 8
# With the model's pass taken out, a chunk is too short for a busy machine to interrupt it often.
WITHOUT_MODEL = """
import dejavla
dejavla.Policy.sample_together = lambda _, queries: [(query.noise[0].numpy(), {}) for query in queries]
"""


@contextmanager
def serving(run: Path, *flags: str, command: list[str] = COMMAND) -> Iterator[tuple[str, psutil.Process]]:
    with subprocess.Popen(
        [*command, "serve", run, "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(word for line in server.stderr for word in line.split() if word.startswith("ws://"))
            yield url, psutil.Process(server.pid)
        finally:
            server.terminate()


def observation_for(policy: dejavla.Policy, step: int) -> dict:
    random = np.random.default_rng(step)
    images = {camera: random.integers(0, 256, (224, 224, 3), np.uint8) for camera in policy.cameras}
    return {"images": images, "state": policy.scaling.state.centre, "step": step}


def processor_seconds(server: psutil.Process) -> float:
    return time.clock_gettime(~server.pid << 3 | 2)  # Linux's clock of a process; psutil counts in 10 ms.


def added_time(run: Path, policy: dejavla.Policy, chunks: int, command: list[str] = COMMAND) -> dict:
    """The same chunks locally and through each protocol, in a shuffled order.

    The processor time is split into the server's and the client's. The time by the clock holds both.
    """
    instruction, stride = policy.instructions[0], policy.frame_stride
    with serving(run, command=command) as (url, server), connect(url, compression=None, proxy=None) as openpi:
        openpi.recv()

        def infer(observation: dict) -> np.ndarray:
            openpi.send(pack(observation | {"prompt": instruction}))
            return revive(unpack(openpi.recv()))["actions"]

        callers: dict[str, Callable] = {
            "local": policy.start(instruction).predict,
            "openpi": infer,
            "connect": dejavla.connect(url).start(instruction).predict,
        }
        taken: dict[str, list] = {name: [] for name in callers}
        random = np.random.default_rng(0)

        def clocks() -> np.ndarray:
            return 1000 * np.array([processor_seconds(server), time.process_time(), time.perf_counter()])

        for step in range(0, chunks * stride, stride):
            observation = observation_for(policy, step)
            # Whoever follows a call in the same process finds the caches warm.
            for name in random.permutation(list(callers)):
                began = clocks()
                callers[name](observation)
                taken[name].append(clocks() - began)
    _, processor, wall = np.median(taken["local"], axis=0).tolist()
    figures: dict = {"chunks": chunks, "local_ms": round(wall, 2), "local_processor_ms": round(processor, 2)}
    figures["load_average"] = round(psutil.getloadavg()[0], 1)
    for name in ("openpi", "connect"):
        added = np.median(taken[name], axis=0) - [processor, 0, wall]
        keys = "server_processor_ms", "client_processor_ms", "added_ms"
        figures[name] = dict(zip(keys, added.round(2).tolist(), strict=True))
    return figures


def added_time_without_model(run: Path, policy: dejavla.Policy, chunks: int) -> dict:
    with mock.patch.object(dejavla.Policy, "sample_together"):  # Puts the real one back afterwards.
        exec(WITHOUT_MODEL)
        return added_time(
            run,
            policy,
            chunks,
            [sys.executable, "-c", f"{WITHOUT_MODEL}import dejavla.cli; dejavla.cli.main()"],
        )


def batching(run: Path, policy: dejavla.Policy, chunks: int) -> dict:
    """The server's processor time for a chunk, while eight clients ask as fast as they can."""
    observation, figures = observation_for(policy, 0), {"clients": CLIENTS}

    def client(url: str) -> None:
        controller = dejavla.connect(url).start(policy.instructions[0])
        for step in range(0, chunks * policy.frame_stride, policy.frame_stride):
            controller.predict(observation | {"step": step})

    for largest in ("1", "16"):
        with serving(run, "--max-batch", largest) as (url, server), ThreadPoolExecutor(CLIENTS) as pool:
            used = processor_seconds(server)
            list(pool.map(client, [url] * CLIENTS))
            figures[f"ms_with_max_batch_{largest}"] = round(
                1000 * (processor_seconds(server) - used) / CLIENTS / chunks, 2
            )
    return figures


def broken_episode(url: str, policy: dejavla.Policy, number: int) -> None:
    """One chunk by one of the protocols, then a reset: at rest, after a request, or within one."""
    instruction, observation = (
        policy.instructions[number % len(policy.instructions)],
        observation_for(policy, 0),
    )
    path, silent, answered = [
        ("/", [], [None, observation | {"prompt": instruction}]),
        (
            "/dejavla",
            [],
            [
                None,
                {"type": "start", "instruction": instruction},
                {"type": "forecast", "observation": observation},
            ],
        ),
        (
            "/vla-eval",
            [{"type": "episode_start", "payload": {}}],
            [{"type": "observation", "payload": observation | {"task_description": instruction}}],
        ),
    ][number % 3]
    with connect(url + path, compression=None, proxy=None) as client:
        for message in silent:
            client.send(pack(message))
        for message in answered:
            if message is not None:
                client.send(pack(message))
            assert unpack(client.recv()).get("type") != "error"
        if (ending := number // 3 % 3) == 1:
            client.send(pack(answered[-1]))
        elif ending == 2:  # The header of a masked frame of 1 MiB, and a tenth of it.
            client.socket.sendall(b"\x82\xff" + struct.pack(">Q", 1 << 20) + bytes(100_000))
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.socket.shutdown(socket.SHUT_RD)  # Its reading thread then closes it, which sends a reset.


def memory(run: Path, policy: dejavla.Policy, episodes: int) -> dict:
    resident = {}
    with serving(run) as (url, server), ThreadPoolExecutor(CLIENTS) as pool:
        for numbers in np.array_split(range(episodes), 10):
            list(pool.map(partial(broken_episode, url, policy), numbers.tolist()))
            resident[int(numbers[-1]) + 1] = round(server.memory_info().rss / 1e6, 1)
        time.sleep(1)
        return {
            "resident_mb_by_episodes": resident,
            "threads": server.num_threads(),
            "open_files": server.num_fds(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("work", type=Path, help="finished trials are noted here, and not run again")
    parser.add_argument("--quick", action="store_true", help="a twentieth, printed and not recorded")
    options = parser.parse_args()
    policy = dejavla.load(options.run)
    options.work.mkdir(parents=True, exist_ok=True)
    for trial, size in [(added_time, 500), (added_time_without_model, 500), (batching, 40), (memory, 2000)]:
        if options.quick:
            print(trial(options.run, policy, size // 20))
        else:
            name = f"{policy.config.policy.method} {trial.__name__}"
            record("serving", options.work, name, partial(trial, options.run, policy, size))


if __name__ == "__main__":
    main()
