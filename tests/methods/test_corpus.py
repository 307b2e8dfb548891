"""Cutting samples from episodes laid end to end."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from small import CHUNK, arm_episodes, arm_recording, corpus_of


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.lists(st.integers(-12, 12), min_size=1))
def test_a_window_never_leaves_its_episode(lengths, offsets):
    corpus = corpus_of([arm_recording(index, length) for index, length in enumerate(lengths)])
    rows, inside = corpus.window(np.arange(sum(lengths)), offsets)
    moments = [(episode, step) for episode, length in enumerate(lengths) for step in range(length)]
    for row, (episode, step) in enumerate(moments):
        last = lengths[episode] - 1
        assert [moments[r] for r in rows[row]] == [(episode, min(max(step + o, 0), last)) for o in offsets]
        assert inside[row].tolist() == [0 <= step + offset <= last for offset in offsets]


def test_a_subset_of_episodes_gives_the_samples_of_the_whole_set():
    episodes = arm_episodes()
    whole = corpus_of(episodes)
    subset = corpus_of([episodes[1], episodes[3]], scaling=whole.scaling, identities=[1, 3])
    for place, number in enumerate((1, 3)):
        ours, theirs = subset.episode_rows(place), whole.episode_rows(number)
        for mine, expected in zip(subset.chunk(ours), whole.chunk(theirs), strict=True):
            assert_array_equal(mine, expected)
        assert_array_equal(subset.past(ours), whole.past(theirs))
        assert_array_equal(subset.tasks[subset.episode[ours]], 1)


def test_a_chunk_starts_at_the_present_action_and_the_past_ends_before_it():
    corpus = corpus_of(arm_episodes())
    episode, scaling, rows = corpus.episodes[1], corpus.scaling, corpus.episode_rows(1)[[3]]
    base = [episode.states[3, 1], 0, 0, 0]
    chunk, valid = corpus.chunk(rows)
    past = corpus.past(rows)[0]
    assert valid.all()
    assert np.allclose(scaling.chunk.undo(chunk[0]) + base, episode.actions[3 : 3 + CHUNK], atol=1e-5)
    assert np.allclose(scaling.past.undo(past)[-3:] + base, episode.actions[:3], atol=1e-5)
    assert not past[:-3].any()


def test_skipped_steps_are_never_drawn():
    corpus = corpus_of([arm_recording(0, 4), arm_recording(1, 5)], skipped=[1, 3])
    assert corpus.drawable.tolist() == [1, 2, 3, 7, 8]


def test_a_column_is_the_same_whatever_the_batch():
    corpus = corpus_of(arm_episodes())
    corpus.compute("doubled", lambda rows: 2 * corpus.actions[rows], batch=13)
    assert_array_equal(corpus.columns["doubled"], 2 * corpus.actions)
