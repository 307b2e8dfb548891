"""Episodes through dejavla-client, where there is neither dejavla nor PyTorch. Prints their actions."""

import json
import sys
from importlib.util import find_spec

import dejavla_client
from world import play

assert find_spec("torch") is None and find_spec("dejavla") is None
policy = dejavla_client.connect(*sys.argv[1:])
print(
    json.dumps({"episodes": [play(policy, 0), play(policy, 1)], "realtime": play(policy, 0, realtime=True)})
)
