"""The published clients, unmodified and in an environment of their own, against the server."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from small import EXECUTE
from stock.world import STEPS, play
from wires import policy_with

from dejavla.serving import Server

KEY = "s3cr+t"
pytestmark = pytest.mark.skipif(
    "DEJAVLA_CLIENTS_PYTHON" not in os.environ, reason="DEJAVLA_CLIENTS_PYTHON is not set; see install.sh"
)


def run_client(script, *arguments):
    command = [
        os.environ["DEJAVLA_CLIENTS_PYTHON"],
        "-E",
        Path(__file__).with_name(script),
        *map(str, arguments),
    ]
    direct = os.environ | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=direct)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def remembering():
    """A server, and the episodes that its policy gives locally."""
    policy = policy_with("unimpa")
    with Server(policy, port=0, api_key=KEY) as server:
        yield server, [play(policy, episode) for episode in range(2)]


def test_openpi_runs_a_policy_without_state_as_it_is():
    with Server(policy_with("flow"), port=0, api_key=KEY) as server:
        told = run_client("run_openpi.py", server.port, KEY, EXECUTE)
    assert told["error"] is None and len(told["episodes"][1]) == STEPS
    assert told["episodes"][0] == play(policy_with("flow"), 0)


def test_openpi_is_shown_the_line_to_add_and_then_runs_a_policy_with_state(remembering):
    server, episodes = remembering
    told = run_client("run_openpi.py", server.port, KEY, EXECUTE)
    assert 'observation["step"] = step' in told["error"]
    assert told["episodes"] == episodes


def test_vla_eval_completes_its_episodes(remembering, tmp_path):
    server, episodes = remembering
    assert run_client("run_vla_eval.py", f"{server.url}/vla-eval?key={KEY}", tmp_path) == {
        "finished": 1,
        "episodes": episodes,
    }


def test_the_light_client_needs_no_pytorch(remembering):
    server, episodes = remembering
    told = run_client("run_light_client.py", server.url, KEY)
    assert told["episodes"] == episodes
    assert told["realtime"][:EXECUTE] == episodes[0][:EXECUTE] and len(told["realtime"]) == STEPS
