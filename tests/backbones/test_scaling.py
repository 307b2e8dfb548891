"""Between the data's units and the network's."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from small import ARM, CHUNK, arm_episodes

from dejavla.backbones.scaling import Scale, Scaling
from dejavla.schema import ActionDimension, Robot


def fit(episodes):
    return Scaling.fit(ARM, [e.states for e in episodes], [e.actions for e in episodes], CHUNK)


def test_ordinary_dimensions_get_zero_mean_and_unit_variance():
    rows = np.random.default_rng(0).normal([5, -300], [0.5, 40], (500, 2)).astype(np.float32)
    assert_allclose(Scale.fit(rows).apply(rows), (rows - rows.mean(axis=0)) / rows.std(axis=0), atol=1e-4)


@given(arrays(np.float32, st.tuples(st.integers(1, 200), st.just(3)), elements=st.integers(-9999, 9999)))
def test_every_fitted_row_survives_the_round_trip(rows):
    scale = Scale.fit(rows)
    assert_allclose(scale.undo(scale.apply(rows)), rows, atol=0.01)


def test_a_rare_excursion_is_not_cut_off():
    rows = np.zeros((10_000, 1), np.float32)
    rows[7] = 1
    scale = Scale.fit(rows)
    assert_allclose(scale.undo(scale.apply(rows)), rows, atol=1e-6)


def test_constant_and_nearly_constant_dimensions_stay_moderate():
    random = np.random.default_rng(0)
    columns = np.full(200, 0.5), random.uniform(1.5686, 1.5696, 200), random.normal(size=200)
    rows = np.stack(columns, axis=1).astype(np.float32)
    scale = Scale.fit(rows)
    assert np.abs(scale.apply(rows)[:, 1]).max() < 1
    assert np.abs(scale.apply(rows + 0.1)).max() <= 10
    assert not scale.apply(rows + 0.1)[:, 0].any()
    assert scale.undo(np.float32([3, 0, 0]))[0] == 0.5


def test_absolute_targets_are_relative_to_their_own_state_entry_at_the_time_of_prediction():
    robot = Robot(
        cameras=("top",),
        state_names=("a", "a speed", "b", "b speed"),
        actions=(ActionDimension("a", "absolute", anchor=0), ActionDimension("b", "absolute", anchor=2)),
        fps=10,
    )
    random = np.random.default_rng(0)
    states = random.uniform(0, 30, (400, 4)).astype(np.float32)
    scaling = Scaling.fit(robot, [states], [states[:, [0, 2]] + random.normal(size=(400, 2))], chunk=4)
    offsets = scaling.chunk.apply(np.ones((4, 2), np.float32))
    state = np.float32([10, -3, 20, 7])
    assert_allclose(scaling.restore_chunk(offsets, state), [[11, 21]] * 4, atol=1e-4)
    assert_allclose(scaling.scale_chunk(np.float32([[11, 21]] * 4), state), offsets, atol=1e-5)


def test_each_place_in_a_chunk_has_the_statistics_of_its_offset_within_episodes():
    episodes = arm_episodes()
    scaling = fit(episodes)
    centres = np.concatenate([scaling.past.centre, scaling.chunk.centre])
    spreads = np.concatenate([scaling.past.spread, scaling.chunk.spread])
    for place, offset in enumerate(range(-CHUNK, CHUNK)):
        gaps = [
            episode.actions[min(max(step + offset, 0), len(episode) - 1), 0] - episode.states[step, 1]
            for episode in episodes
            for step in range(len(episode))
        ]
        assert_allclose([centres[place, 0], spreads[place, 0]], [np.mean(gaps), np.std(gaps)], atol=1e-5)


def test_chunks_survive_the_round_trip():
    episodes = arm_episodes()
    scaling, chunk, state = fit(episodes), episodes[0].actions[3 : 3 + CHUNK], episodes[0].states[3]
    assert_allclose(scaling.restore_chunk(scaling.scale_chunk(chunk, state), state), chunk, atol=1e-5)


@pytest.mark.parametrize("sign", [-1, 1])
def test_wild_outputs_end_just_outside_the_demonstrated_range(sign):
    episodes = arm_episodes()
    actions = sign * np.concatenate([episode.actions for episode in episodes])
    restored = fit(episodes).restore_chunk(np.full((CHUNK, 4), sign * 1e6, np.float32), episodes[0].states[0])
    beyond = (sign * restored - actions.max(axis=0)) / np.ptp(actions, axis=0)
    assert 0 < beyond.min() <= beyond.max() < 0.2


def test_a_constant_absolute_target_comes_back_as_itself_wherever_the_state_is():
    episodes = arm_episodes()
    for episode in episodes:
        episode.actions[:, 0] = 0.5
    restored = fit(episodes).restore_chunk(np.ones((CHUNK, 4), np.float32), np.float32([0, 3, 0]))
    assert_array_equal(restored[:, 0], 0.5)


def test_statistics_survive_json_exactly():
    episodes = arm_episodes()
    scaling = fit(episodes)
    loaded = Scaling.from_json(json.loads(json.dumps(scaling.to_json())), ARM, CHUNK)
    assert loaded.to_json() == scaling.to_json()
    given = episodes[0].actions[:CHUNK], episodes[0].states[0]
    assert_array_equal(loaded.scale_chunk(*given), scaling.scale_chunk(*given), strict=True)
