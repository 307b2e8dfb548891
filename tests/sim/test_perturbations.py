import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import dejavla
from dejavla.sim.perturbations import KINDS, PerturbedEnv

TASKS = ("metaworld-mt10/push", "scara-mt10/push", "memory/put_back")


@pytest.fixture(scope="module", params=TASKS)
def plain(request):
    return dejavla.make_env(request.param, image_size=48)


def first_look(env, seed=0):
    observation, _ = env.reset(seed=seed)
    fixed, on_the_arm = observation["images"].values()
    return {"fixed": fixed, "on the arm": on_the_arm, "state": observation["state"], "words": env.instruction}


def differences(one, other):
    return {name for name in one if not np.array_equal(one[name], other[name])}


def test_each_kind_changes_only_what_it_names_and_leaves_no_trace(plain):
    pictures = {"fixed", "on the arm"}
    changed = {"camera": {"fixed"}, "robot": {*pictures, "state"}, "language": {"words"}}
    usual = first_look(plain)
    for kind in KINDS:
        assert differences(usual, first_look(PerturbedEnv(plain, kind))) == changed.get(kind, pictures), kind
        assert not differences(usual, first_look(PerturbedEnv(plain, f"{kind}=0"))), kind


def test_the_expert_still_succeeds_and_looking_changes_nothing(plain):
    env = PerturbedEnv(plain, ",".join(KINDS))
    env.render_on_demand = True
    endings = []
    for looks in (False, True):
        observation, _ = env.reset(seed=1)
        expert, done = env.expert(), False
        while not done:
            observation, _, terminated, truncated, info = env.step(expert.act())
            done = terminated or truncated
            if looks and env._steps % 20 == 0:
                dict(observation["images"])
        assert info["success"]
        endings.append(dict(observation["images"]))
    assert not differences(*endings)


def test_mixed_takes_the_kinds_in_turn():
    mixed = dejavla.make_env("elbow-mt10/reach", image_size=24, perturb="mixed")
    for episode, kind in enumerate(KINDS):
        assert not differences(
            first_look(mixed, episode), first_look(PerturbedEnv(mixed.plain, kind), episode)
        )


@pytest.mark.filterwarnings("ignore:.*(infinity|having a spec)")
def test_gymnasiums_checker_accepts_it():
    check_env(dejavla.make_env("metaworld-mt10/reach", image_size=16, perturb="mixed"))


@pytest.mark.parametrize(
    ("perturb", "message"),
    [("fog", "camera, robot"), ("", "camera, robot"), ("light=x", "from 0 to 4"), ("light=9", "from 0 to 4")],
)
def test_a_wrong_perturbation_is_explained(perturb, message):
    with pytest.raises(dejavla.UserError, match=message):
        dejavla.make_env("memory/put_back", perturb=perturb)


def test_demonstrations_are_never_perturbed(tmp_path):
    with pytest.raises(dejavla.UserError, match="eval` only"):
        dejavla.collect("memory/put_back", tmp_path / "data", options={"perturb": "light"})
