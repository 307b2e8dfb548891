"""An episode's clock, queue, noise and memory."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from small import CHUNK, EXECUTE, TASKS, act, arm_recording, make_rig, observation_at, unit_noise
from torch.testing import assert_close

from dejavla import UserError
from dejavla.methods.base import Method, Recall

EPISODE, OTHER = arm_recording(1, 40), arm_recording(2, 40, TASKS[1])
NOISE = unit_noise().numpy()


def at(step, /, **more):
    return observation_at(EPISODE, step, **more)


@pytest.mark.parametrize("temporal", ["mamba", "window"])
@pytest.mark.parametrize("stride", [1, 8, 13])
def test_live_inputs_equal_the_training_samples_of_the_same_steps(temporal, stride):
    rig = make_rig(unimpa={"temporal": temporal})
    corpus, controller = rig.prepared([OTHER]), rig.policy.start(OTHER.instruction)
    for step in range(0, 12 if stride == 1 else 40, stride):
        executed = OTHER.actions[max(step - stride, 0) : step]
        with mock.patch.object(rig.model, "sample", wraps=rig.model.sample) as sample:
            controller.predict(observation_at(OTHER, step, step=step, executed=executed))
        assert_close(sample.call_args.args[0], rig.sample([step], corpus).inputs, atol=1e-5, rtol=1e-5)


def test_the_same_seed_gives_the_same_actions_whatever_the_global_random_state(policy):
    first = act(policy, EPISODE, seed=3)
    state = torch.manual_seed(99).get_state()
    assert_array_equal(act(policy, EPISODE, seed=3), first)
    assert torch.get_rng_state().equal(state)
    assert not np.allclose(act(policy, EPISODE, seed=4), first)


def test_interleaved_controllers_act_as_they_would_alone(policy):
    steady, restarted = policy.start(EPISODE.instruction), policy.start(OTHER.instruction, 5)
    ours, theirs = [], []
    for step in range(16):
        if step == 6:
            restarted, theirs = policy.start(OTHER.instruction, 5), []
        ours.append(steady.step(at(step)))
        theirs.append(restarted.step(observation_at(OTHER, len(theirs))))
    assert_array_equal(ours, act(policy, EPISODE, 16))
    assert_array_equal(theirs, act(policy, OTHER, 10, seed=5))


def test_threads_can_share_a_policy(policy):
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: act(policy, EPISODE, seed=seed), range(3)))
    assert_allclose(together, [act(policy, EPISODE, seed=seed) for seed in range(3)], atol=1e-5)


def test_a_policy_cannot_be_changed(policy):
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.scaling = None


@pytest.mark.parametrize("execute", [None, 1, 3, CHUNK])
def test_step_runs_the_first_actions_of_the_chunks_that_predict_gives(policy, execute):
    stepped, chunked = policy.start(TASKS[0], execute=execute), policy.start(TASKS[0])
    count = execute or EXECUTE
    for start in range(0, 3 * count, count):
        chunk = chunked.predict(at(start, step=start))
        actions = np.stack([stepped.step(at(start + offset)) for offset in range(count)])
        assert (chunk.shape, chunk.dtype) == ((CHUNK, 4), np.float32)
        assert_array_equal(actions, chunk[:count], strict=True)


@pytest.mark.parametrize("given", [{"execute": 0}, {"execute": CHUNK + 1}, {"execute": 2.5}, {"seed": 1.5}])
def test_a_start_that_cannot_work_is_refused(policy, given):
    with pytest.raises(UserError, match=next(iter(given))):
        policy.start(TASKS[0], **given)


def test_given_noise_takes_the_place_of_the_seed(policy):
    first, second = (policy.start(TASKS[0], seed).predict(at(0), NOISE) for seed in (1, 2))
    assert_array_equal(first, second)
    assert not np.allclose(policy.start(TASKS[0], 1).predict(at(0), -NOISE), first)


def second_chunk(policy, executed=None):
    controller = policy.start(TASKS[0])
    first = controller.predict(at(0), NOISE)
    told = {} if executed is None else {"executed": executed(first[:3])}
    return controller.predict(at(3, step=3, **told), NOISE)


def test_its_own_actions_are_taken_as_executed_unless_it_is_told_otherwise(policy, stateless):
    assert_array_equal(second_chunk(policy, np.ndarray.tolist), second_chunk(policy))
    assert not np.allclose(second_chunk(policy, np.negative), second_chunk(policy))
    assert_array_equal(second_chunk(stateless, np.negative), second_chunk(stateless))


def test_executed_actions_may_be_told_one_step_at_a_time(policy):
    stepped, chunked = policy.start(TASKS[0]), policy.start(TASKS[0])
    stepped.step(at(0))
    actions = [stepped.step(at(step, executed=EPISODE.actions[step - 1])) for step in range(1, EXECUTE + 1)]
    chunked.predict(at(0))
    chunk = chunked.predict(at(EXECUTE, step=EXECUTE, executed=EPISODE.actions[:EXECUTE]))
    assert_array_equal(actions[-1], chunk[0])


def test_the_caller_may_write_to_what_it_gave_and_got(policy):
    controller, actions = policy.start(TASKS[0]), []
    for step in range(10):
        action = controller.step(at(step))
        actions.append(action.copy())
        action.fill(99)
    assert_array_equal(actions, act(policy, EPISODE))

    controller = policy.start(TASKS[0])
    chunk = controller.predict(at(0), NOISE)
    executed = chunk[1:2].copy()
    chunk.fill(99)
    controller.observe(at(1, step=1))
    controller.observe(at(2, step=2, executed=executed))
    executed.fill(99)
    controller.observe(at(3, step=3))
    assert_array_equal(controller.predict(at(3, step=3), NOISE), second_chunk(policy))


def test_only_a_policy_with_state_needs_the_step_for_predict(policy, stateless):
    remembering, forgetful = policy.start(TASKS[0]), stateless.start(TASKS[0])
    remembering.predict(at(0))
    with pytest.raises(UserError, match=r'observation\["step"\]'):
        remembering.predict(at(4))
    forgetful.predict(at(0))
    assert_array_equal(forgetful.predict(at(4), NOISE), stateless.start(TASKS[0]).predict(at(4), NOISE))


def test_a_gap_longer_than_a_chunk_asks_for_the_executed_actions(policy):
    controller = policy.start(TASKS[0])
    controller.predict(at(0))
    with pytest.raises(UserError, match=rf"{CHUNK + 1} steps have passed.*executed"):
        controller.predict(at(9, step=CHUNK + 1))


def test_actions_stay_near_the_demonstrated_range_in_a_state_never_seen(rig, policy):
    low, high = rig.corpus.actions.min(axis=0), rig.corpus.actions.max(axis=0)
    for state in (-1e6, 1e6):
        chunk = policy.start(TASKS[0]).predict(at(0, state=np.full(3, state)), 1000 * NOISE)
        assert np.abs((chunk - (low + high) / 2) / (high - low)).max() < 0.7


def test_the_trace_names_the_stored_moment_that_the_actions_repeat(rig, policy):
    stored = rig.corpus.episodes[4]
    controller = policy.start(stored.instruction)
    controller.predict(observation_at(stored, 11, step=11, executed=stored.actions[:11]))
    expected = {"step": 11, "retrieved_episode": stored.index, "retrieved_step": 11, "similarity": 1}
    assert controller.trace == pytest.approx(expected, abs=1e-5)


class Watcher(Method):
    """A method that remembers pictures."""

    name, has_state, frame_stride = "watcher", True, 3

    def __init__(self):
        super().__init__(None, None, None)
        self.seen = []

    def start(self, task, scaling, generator):
        recall = Recall()
        recall.see = lambda moment: self.seen.append((moment.step, moment.images))
        return recall


@pytest.fixture
def watching():
    policy = make_rig(method="flow").policy
    policy.model.methods.append(Watcher())
    return policy


def test_memory_sees_pictures_at_each_multiple_of_the_frame_stride(watching):
    act(watching, EPISODE, 11)
    steps, pictures = zip(*watching.model.methods[0].seen, strict=True)
    assert watching.frame_stride == 3
    assert steps == (0, 3, 6, 9)
    assert_array_equal(np.stack(pictures)[:, 1], EPISODE.pictures["wrist"][:10:3])


def test_skipping_a_picture_that_memory_needs_says_how_often_to_call(watching):
    controller = watching.start(TASKS[0])
    controller.predict(at(0))
    with pytest.raises(UserError, match=r"step 3.*every multiple of 3"):
        controller.predict(at(4, step=4))
    controller.observe(at(3, step=3))
    controller.predict(at(4, step=4))
    assert [step for step, _ in watching.model.methods[0].seen] == [0, 3]
