"""The geometry of the report's charts."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dejavla.evaluation.html.charts import Axis, Chart


@settings(max_examples=200)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=3), st.booleans())
@example([-2.0, -2.0], False)
@example([1.0, 1.0011], False)
@example([0.011, 0.9], True)
def test_an_axis_holds_its_values_under_a_few_different_labels(values, may_be_logarithmic):
    chart = Chart.of({"a": list(enumerate(values))}, Axis.counting(3), may_be_logarithmic=may_be_logarithmic)
    assert all(-1e-6 <= chart.y.position(value) <= 100 + 1e-6 for value in [*values, *chart.y.ticks])
    labels = [label for _, label in chart.y_labels]
    assert 2 <= len(set(labels)) == len(labels) <= 8


def test_larger_values_are_drawn_higher():
    chart = Chart.of({"loss": [(0, 1.0), (5, 0.5), (10, 0.0)]}, Axis.counting(10))
    assert chart.line("loss") == "M0.00,0.0 50.00,50.0 100.00,100.0h0"
    assert (chart.y_labels[0], chart.y_labels[-1]) == ((100, "0"), (0, "1"))


def test_only_positive_values_of_a_wide_range_get_a_logarithmic_axis():
    assert Axis.around([0.01, 1], may_be_logarithmic=True).position(0.1) == pytest.approx(50)
    for values in ([0.5, 1], [0, 1], [-0.01, 1]):
        assert not Axis.around(values, may_be_logarithmic=True).logarithmic
