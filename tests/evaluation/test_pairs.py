"""Paired statistics, against published figures and against their own promise."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multinomial

from dejavla.evaluation.pairs import holm, paired_difference


def outcomes(both=0, won=0, lost=0, neither=0):
    return [(True, True)] * both + [(True, False)] * won + [(False, True)] * lost + [(False, False)] * neither


def test_the_worked_example_of_fagerland_lydersen_and_laake():
    found = paired_difference(outcomes(1, 1, 7, 12))
    assert found["difference"] == pytest.approx(-6 / 21)
    assert found["interval"] == pytest.approx([-0.517, -0.026], abs=1e-3)
    assert found["p_value"] == pytest.approx(2 * (1 + 8) / 2**8)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 50))
def test_the_interval_holds_the_difference_and_turns_round_with_the_sides(both, won, lost):
    found, turned = paired_difference(outcomes(both, won, lost)), paired_difference(outcomes(both, lost, won))
    low, high = found["interval"]
    assert -1 <= low <= found["difference"] <= high <= 1
    assert turned["interval"] == pytest.approx([-high, -low])
    assert turned["p_value"] == pytest.approx(found["p_value"])


def test_runs_that_never_differ_are_not_proved_equal():
    found = paired_difference(outcomes(both=20))
    assert found["p_value"] == 1
    assert found["interval"] == pytest.approx([-3.8415 / 23.8415, 3.8415 / 23.8415], abs=1e-4)
    assert paired_difference([])["difference"] is None


@pytest.mark.parametrize(("winning", "losing"), [(0.1, 0.1), (0.3, 0.05), (0.02, 0.6)])
def test_the_interval_covers_the_truth_about_95_times_in_100(winning, losing):
    covered = 0.0
    for won, lost in itertools.product(range(25), repeat=2):
        chance = multinomial.pmf([won, lost, 24 - won - lost], 24, [winning, losing, 1 - winning - losing])
        if won + lost <= 24 and chance > 1e-4:
            low, high = paired_difference(outcomes(24 - won - lost, won, lost))["interval"]
            covered += chance * (low <= winning - losing <= high)
    assert 0.935 < covered < 0.99


def test_holms_steps():
    np.testing.assert_allclose(holm([0.04, 0.01, 0.03, 0.9]), [0.09, 0.04, 0.09, 0.9])
