from contextlib import ExitStack

import pytest
from wires import policy_with

from dejavla.serving import Server


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("DEJAVLA_API_KEY", raising=False)


@pytest.fixture
def serving():
    """Starts a server for a method or a policy, on a free port of loopback."""
    with ExitStack() as servers:

        def start(policy, **settings):
            policy = policy_with(policy) if isinstance(policy, str) else policy
            return servers.enter_context(Server(policy, port=0, **settings))

        yield start
