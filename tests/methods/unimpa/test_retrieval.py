"""Coarse-to-fine search against a plain loop."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.testing import assert_close

from dejavla.methods.unimpa.retrieval import Index, retrieve

TEMPERATURE = 0.1
EPISODES = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6)), min_size=1, max_size=5).map(sorted)


def bank(episodes):
    """From each episode's task and length."""
    rows = [(task, n, place, length) for n, (task, length) in enumerate(episodes) for place in range(length)]
    return (
        normalize(torch.randn(len(rows), 5)),
        torch.randn(len(rows), 5),
        Index(*torch.tensor(rows).T.contiguous()),
    )


@given(EPISODES, st.integers(0, 99))
def test_the_softmax_runs_over_the_best_other_episode_only(episodes, seed):
    torch.manual_seed(seed)
    keys, values, index = bank(episodes)
    queries, tasks = normalize(torch.randn(6, 5)), torch.randint(4, (6,))
    own = torch.randint(-1, len(episodes), (6,))
    got = retrieve(keys, values, index, queries, tasks, own, TEMPERATURE)
    for row, query in enumerate(queries):
        others = [n for n in range(len(episodes)) if n != own[row]]
        if not others:
            assert not (got.found[row] or got.value[row].any() or got.weights[row].any())
            continue
        candidates = [n for n in others if episodes[n][0] == tasks[row]] or others
        steps = index.episode == max(candidates, key=lambda n: (keys[index.episode == n] @ query).max())
        cosines = keys[steps] @ query
        weights = (cosines / TEMPERATURE).softmax(dim=0)
        assert got.found[row]
        assert got.entry[row] == steps.nonzero()[cosines.argmax()]
        assert_close(got.similarity[row], cosines.max())
        assert_close(got.weights[row, : len(weights)], weights)
        assert not got.weights[row, len(weights) :].any()
        assert_close(got.value[row], weights @ values[steps])


def test_search_stays_exact_under_autocast():
    torch.manual_seed(0)
    _, values, index = bank([(0, 30), (0, 30)])
    keys = normalize(1 + 0.02 * torch.randn(60, 5))
    asked = keys[:30], torch.zeros(30, dtype=torch.int64), torch.ones(30, dtype=torch.int64)
    with torch.autocast("cpu", torch.bfloat16):
        got = retrieve(keys, values, index, *asked, TEMPERATURE)
    assert got.entry.tolist() == list(range(30))
