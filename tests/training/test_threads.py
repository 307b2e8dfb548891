"""PyTorch's threads do not spin for long, unless the user says otherwise."""

import os
import runpy
from unittest import mock

import pytest

import dejavla


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_importing_bounds_the_spin_and_respects_the_users_choice(given, spins):
    with mock.patch.dict(os.environ, given, clear=True):
        runpy.run_path(dejavla.__file__)
        assert os.environ.get("GOMP_SPINCOUNT") == spins
