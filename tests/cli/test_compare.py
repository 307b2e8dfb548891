"""What `dejavla compare` says, and how UAOR's flags reach the Python API."""

from unittest.mock import create_autospec

import pytest

import dejavla
from dejavla.evaluation.pairs import paired_difference


@pytest.fixture
def compare(monkeypatch):
    function = create_autospec(dejavla.compare)
    monkeypatch.setitem(vars(dejavla), "compare", function)
    return function


def result(lost):
    difference = paired_difference([(False, True)] * lost + [(True, True)] * (20 - lost))
    verdict = {"adjusted_p_value": difference["p_value"], "within_noise": difference["p_value"] >= 0.05}
    rate = {"success": 0.5, "interval": [0.3, 0.7], "episodes": 20}
    return {
        "runs": {"a": rate, "[b]": rate},
        "differences": [{"run": "[b]", "against": "a", **difference, **verdict}],
    }


@pytest.mark.parametrize(
    ("lost", "said"), [(2, "The difference is within noise."), (9, "a is better than [b], by 45.0 points.")]
)
def test_the_last_line_is_a_plain_verdict(cli, compare, lost, said):
    compare.return_value = result(lost)
    assert cli("compare", "a", "[b]", "--env", "toy").out.splitlines()[-1] == said
    assert compare.call_args.args == (["a", "[b]"],)


@pytest.mark.parametrize(
    ("flags", "switches"), [([], False), (["--uaor"], True), (["--uaor.alpha", "0.1"], {"alpha": 0.1})]
)
def test_uaor_is_off_unless_a_flag_asks(cli, compare, flags, switches):
    compare.return_value = result(0)
    cli("compare", "a", "--env", "toy", *flags)
    assert compare.call_args.kwargs["uaor"] == switches
