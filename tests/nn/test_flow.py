"""Flow matching against closed forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from dejavla.nn import flow

CLEAN, SOURCE = torch.randn(2, 5, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_the_path_runs_from_the_source_at_one_to_the_data_at_zero():
    assert flow.interpolate(CLEAN, SOURCE, torch.tensor(1.0)).equal(SOURCE)
    assert flow.interpolate(CLEAN, SOURCE, torch.tensor(0.0)).equal(CLEAN)


@given(st.floats(0.001, 1))
def test_the_velocity_is_source_minus_data_all_along_the_path(time):
    noisy = flow.interpolate(CLEAN, SOURCE, torch.tensor(time, dtype=torch.float64))
    assert_close(flow.velocity_towards(CLEAN, noisy, time), SOURCE - CLEAN)


@given(st.integers(1, 30))
def test_the_oracle_velocity_ends_at_the_data(steps):
    assert_close(flow.integrate(lambda *_: SOURCE - CLEAN, SOURCE, steps), CLEAN)
    assert_close(flow.integrate(lambda x, t: flow.velocity_towards(CLEAN, x, t), SOURCE, steps), CLEAN)


def test_euler_steps_are_even_and_start_at_one():
    times = []

    def velocity(point, time):
        times.append(time)
        return point

    assert_close(flow.integrate(velocity, SOURCE, 4), SOURCE * 0.75**4)
    assert times == pytest.approx([1, 0.75, 0.5, 0.25])


def test_times_follow_the_beta_distribution_and_avoid_zero():
    torch.manual_seed(0)
    times = flow.draw_times((20_000,), torch.device("cpu"))
    assert 0.001 <= times.min() < times.max() <= 1
    assert stats.kstest(times.numpy(), stats.beta(1.5, 1).cdf).statistic < 0.02
