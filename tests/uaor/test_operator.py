"""The operator against its equations, written out as loops."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dejavla.errors import UserError
from dejavla.uaor.lenses import BINS, VocabularyLens, action_bins, entropy, fit_bin_lens, marginal_lens
from dejavla.uaor.lookup import Lookup, Roles, last_row
from dejavla.uaor.reinjection import Reinjection
from dejavla.uaor.settings import AWARE, UAORSettings
from dejavla.uaor.trigger import Survey, Trigger

WIDTH, LAYERS = 6, 5
KINDS = "pppTT.s"  # Pictures, text, padding and the state.
CPU = torch.device("cpu")


def roles_of(kinds=KINDS, read=(4,)):
    def flags(letters):
        return torch.tensor([[kind in letters for kind in kinds]])

    return Roles(
        valid=flags("pTs"), pictures=flags("p"), state=flags("s"), text=flags("T"), read=torch.tensor([read])
    )


def rows(
    seed,
):
    return torch.randn(1, len(KINDS), WIDTH, generator=torch.Generator().manual_seed(seed))


def lens(hidden):
    return hidden[..., 0].sigmoid()


def blended(tokens, inputs, outputs, roles=None, foreign=None, hidden=None, **switches):
    """Layer 2's feed-forward result after a firing at layer 1."""
    settings, roles = UAORSettings(**switches), roles or roles_of()
    lookup = Lookup(settings, tokens, roles, None if foreign is None else foreign[None])
    reinjection = Reinjection(settings, lens, lookup, roles, torch.tensor([[-1.0]]), range(1, 2), LAYERS)
    reinjection.after_layer(1, inputs if hidden is None else hidden)
    return reinjection.feed_forward(2, inputs, outputs)


def by_hand(table, inputs, outputs, weight, written=(0, 1, 2, 3, 4, 6), shares=None):
    found = torch.stack(
        [sum(weight(inputs[0, n], row, i) * row for i, row in enumerate(table)) for n in written]
    )
    own = outputs[0, list(written)]
    shares = 0.05 if shares is None else shares[:, None]
    expected = outputs.clone()
    expected[0, list(written)] = (1 - shares) * own + shares * found * own.abs().mean() / found.abs().mean()
    return expected


def dot(row, key, _):
    return row @ key


def test_entropy_runs_from_sure_to_uniform():
    assert entropy(torch.zeros(9)) == pytest.approx(1)
    assert entropy(torch.tensor([1e4, -1e4, 0])) == 0
    assert entropy(torch.tensor([0, 0, -1e4, -1e4])) == pytest.approx(0.5)


@given(st.integers(0, 99), st.floats(-50, 50))
def test_entropy_ignores_a_constant(seed, constant):
    assert_close(entropy(rows(seed) + constant), entropy(rows(seed)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("words", [40, 1000])
def test_only_the_256_likeliest_words_count(words):
    head = torch.randn(words, WIDTH, generator=torch.Generator().manual_seed(0))
    chances = (2 * rows(1) @ head.T).sort(descending=True).values[..., :256].softmax(dim=-1)
    expected = -(chances * chances.log()).sum(dim=-1) / math.log(min(words, 256))
    assert_close(VocabularyLens(lambda hidden: 2 * hidden, head)(rows(1)), expected)


@pytest.mark.parametrize(
    ("switches", "places"),
    [
        ({}, [0, 1, 2, 6]),
        ({"use_state": False}, [0, 1, 2]),
        ({"content": "instruction"}, [3, 4]),
        ({"content": "observation+instruction"}, [0, 1, 2, 3, 4, 6]),
    ],
)
def test_the_lookup_is_a_loop_over_the_chosen_rows(switches, places):
    tokens, inputs, outputs = rows(0), rows(1), rows(2)
    assert_close(
        blended(tokens, inputs, outputs, **switches), by_hand(tokens[0, places], inputs, outputs, dot)
    )


def test_the_other_retrievals_and_centring():
    tokens, inputs, outputs = rows(0), rows(1), rows(2)
    table = tokens[0, [0, 1, 2, 6]]

    def softmax(row, _, number):
        return (torch.cosine_similarity(row[None], table) / 0.1).softmax(dim=0)[number]

    for switches, expected in [
        ({"retrieval": "mean"}, by_hand(table, inputs, outputs, lambda *_: 1)),
        ({"retrieval": "softmax"}, by_hand(table, inputs, outputs, softmax)),
        ({"center": True}, by_hand(table - table.mean(dim=0), inputs, outputs, dot)),
    ]:
        assert_close(blended(tokens, inputs, outputs, **switches), expected)


def test_foreign_rows_stand_in_and_noise_takes_the_observations_lengths():
    tokens, inputs, outputs, foreign = rows(0), rows(1), rows(2), rows(3)[0, :4]
    other = blended(tokens, inputs, outputs, foreign=foreign, content="other_episode")
    assert_close(other, by_hand(foreign, inputs, outputs, dot))
    matched = foreign * (tokens[0, [0, 1, 2, 6]].norm(dim=1) / foreign.norm(dim=1))[:, None]
    noise = blended(tokens, inputs, outputs, foreign=foreign, content="gaussian")
    assert_close(noise, by_hand(matched, inputs, outputs, dot))


def test_aware_follows_its_equations():
    tokens, inputs, outputs, hidden = rows(0), rows(1), rows(2), rows(3)
    table = tokens[0, [0, 1, 2, 6]]
    likeness = torch.stack([sum((word @ row).relu() for word in tokens[0, 3:5]) for row in table])
    gains = (4 * likeness / likeness.sum()).clamp(max=1)
    shares = 0.05 * lens(hidden)[0, 3:5] * 2 / (LAYERS - 1)
    expected = by_hand(table, inputs, outputs, lambda row, key, i: gains[i] * (row @ key), (3, 4), shares)
    assert_close(blended(tokens, inputs, outputs, roles_of(read=(3, 4)), hidden=hidden, **AWARE), expected)


def test_what_is_added_has_the_size_of_the_feed_forward_output():
    valid = roles_of().valid
    added = blended(rows(0), rows(1), rows(2), merge="add") - rows(2)
    assert_close(added[valid].abs().mean(), rows(2)[valid].abs().mean())


@given(st.permutations(range(3)), st.floats(0.1, 1000))
def test_the_order_and_scale_of_the_observation_change_nothing(order, scale):
    shuffled = scale * rows(0)[:, [*order, 3, 4, 5, 6]]
    assert_close(blended(shuffled, rows(1), rows(2)), blended(rows(0), rows(1), rows(2)))


@pytest.mark.parametrize("retrieval", ["linear", "mean", "softmax"])
def test_nothing_to_look_up_only_scales_the_output_down(retrieval):
    expected = torch.where(roles_of().valid[..., None], 0.95 * rows(2), rows(2))
    assert_close(blended(0 * rows(0), rows(1), rows(2), retrieval=retrieval), expected)
    assert_close(blended(rows(0), rows(1), rows(2), retrieval=retrieval, content="none"), expected)


def test_padding_cannot_enter_even_as_nan():
    spoilt = [rows(seed).index_fill(1, torch.tensor(5), math.nan) for seed in range(3)]
    valid = roles_of().valid
    for switches in ({}, AWARE, {"center": True}):
        assert_close(blended(*spoilt, **switches)[valid], blended(*map(rows, range(3)), **switches)[valid])


def test_half_precision_does_not_overflow():
    large = [(300 * rows(seed)).half() for seed in range(3)]
    with torch.autocast("cpu", torch.float16):
        result = blended(*large)
    assert result.dtype == torch.float16
    assert_close(result.float(), blended(*(part.float() for part in large)), rtol=1e-3, atol=0.5)


@pytest.mark.parametrize("switches", [{"once": True}, AWARE, {"retrieval": "softmax", "center": True}])
def test_a_pass_never_asks_an_accelerator_for_a_value(switches):
    """Tensors on the meta device have none, and raise if they are asked."""
    settings = UAORSettings(**switches)
    with mock.patch.object(torch, "autocast"):  # It does not know this device.
        tokens, flags = torch.empty(2, 7, WIDTH, device="meta"), torch.empty(2, 7, dtype=bool, device="meta")
        roles = Roles(valid=flags, pictures=flags, state=flags, text=flags, read=last_row(flags))
        words = VocabularyLens(torch.tanh, tokens.new_empty(300, WIDTH))
        lookup = Lookup(settings, tokens, roles, None)
        reinjection = Reinjection(settings, words, lookup, roles, tokens.new_empty(2, 2), range(2), LAYERS)
        for depth in range(3):
            reinjection.after_layer(depth, reinjection.feed_forward(depth, tokens, tokens))
        assert reinjection.trace.change.shape == (2, 2)


def fired(entropies, survey=None, passes=1, **switches):
    """Whether each of two layers fires, for passes that measure `entropies` [passes or 1, 2]."""
    settings, roles = UAORSettings(**switches), roles_of()
    trigger, result = Trigger(settings, 2, WIDTH, survey, seed=0), []
    lookup = Lookup(settings, rows(0), roles, None)
    for measured in torch.as_tensor(entropies).expand(passes, 2):
        reinjection = Reinjection(settings, lens, lookup, roles, trigger.draw(1, CPU).thresholds, range(2), 4)
        for depth in range(2):
            reinjection.after_layer(depth, measured[depth].logit().expand(1, len(KINDS), WIDTH))
            reinjection.feed_forward(depth + 1, rows(1), rows(2))
        trigger.note(reinjection.trace.entropy)
        result.append(reinjection.trace.fired[0].tolist())
    return result


# The first layer's entropies run from 0 to 0.5, and the second's from 0.5 to 1.
SURVEY = Survey(torch.linspace(0, 0.5, 101)[:, None] + torch.tensor([0, 0.5]), rows(3))


@pytest.mark.parametrize(
    ("entropies", "switches", "expected"),
    [
        ([0.41, 0.89], {}, [True, False]),
        ([0.39, 0.91], {}, [False, True]),
        ([0.41, 0.89], {"thresholds": "pooled"}, [False, True]),
        ([0.26, 0.74], {"rate": 0.5}, [True, False]),
        ([0.09, 0.61], {"trigger": "confident"}, [True, False]),
        ([0.31, 0.29], {"gamma": 0.3}, [True, False]),
        ([0.99, 0.99], {"once": True}, [True, False]),
        ([0.01, 0.99], {"once": True}, [False, True]),
        ([0.01, 0.01], {"trigger": "always"}, [True, True]),
        ([0.99, 0.99], {"trigger": "off", "gamma": 0}, [False, False]),
    ],
)
def test_triggers(entropies, switches, expected):
    assert fired(entropies, SURVEY, **switches) == [expected]


@pytest.mark.parametrize(
    ("switches", "rates"),
    [({}, [0.2, 0.2]), ({"thresholds": "pooled"}, [0, 0.4]), ({"random_rates": (0.7, 0.1)}, [0.7, 0.1])],
)
def test_the_random_trigger_keeps_each_layers_rate_and_leaves_other_generators_alone(switches, rates):
    before = torch.get_rng_state()
    trigger = Trigger(UAORSettings(trigger="random", **switches), 2, WIDTH, SURVEY, seed=0)
    assert (trigger.draw(5000, CPU).thresholds < 0).float().mean(dim=0).tolist() == pytest.approx(
        rates, abs=0.02
    )
    assert torch.get_rng_state().equal(before)


def test_without_a_survey_thresholds_follow_the_passes_so_far():
    entropies = [[0.1, 0.9], [0.2, 0.8], [0.3, 0.7], [0.4, 0.6], [0.35, 0.83], [0.2, 0.95]]
    assert fired(entropies, passes=6) == [[False, False]] * 4 + [[True, False], [False, True]]


def test_impossible_requests_are_refused():
    with pytest.raises(UserError, match="0 to 3"):
        UAORSettings(last_layer=4).window(3)
    with pytest.raises(UserError, match="1 rates for 4"):
        UAORSettings(trigger="random", random_rates=(0.1,)).window(3)
    with pytest.raises(UserError, match="Calibrate"):
        Trigger(UAORSettings(content="other_episode"), 2, WIDTH, None, 0)


def test_the_fitted_head_is_sure_only_where_the_rows_tell_the_action():
    generator = torch.Generator().manual_seed(0)
    telling = torch.arange(2048) % 2 == 0
    kinds, guesses = torch.randint(4, (2, 2048), generator=generator)
    features = torch.eye(WIDTH)[torch.where(telling, kinds, 5)] + 0.05 * torch.randn(
        2048, WIDTH, generator=generator
    )
    bins = action_bins(torch.where(telling, kinds, guesses)[:, None] / 3, torch.zeros(1), torch.ones(1))
    assert bins.unique().tolist() == [0, 21, 42, BINS - 1]
    layered = features[:, None] + 7
    head = fit_bin_lens(layered[:1024], bins[:1024])
    held_out = layered[1024:], bins[1024:]
    assert head.surprise(*held_out) < 0.7 * marginal_lens(bins[:1024], WIDTH).surprise(*held_out)
    assert head(layered[telling]).max() < head(layered[~telling]).min()
