"""The trunk against one masked softmax over all tokens."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import layer_norm
from torch.testing import assert_close

from dejavla.nn.trunk import Block, Geometry, Stream, run_trunk

GEOMETRY = Geometry(layers=2, heads=2, head_size=4)
BATCH = 2
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def three_blocks(seed=0, groups=3, length=4, padded=True, causal=False):
    torch.manual_seed(seed)

    def block(name, width, groups, length, **more):
        return Block(name, Stream(GEOMETRY, width, 16), torch.randn(BATCH, groups, length, width), **more)

    valid = torch.tensor([[True, False, True, True, False], [False, True, True, True, True]])
    mask = torch.ones(length, length, dtype=torch.bool).tril() if causal else None
    return [
        block("context", 12, 1, 5, valid=valid if padded else None),
        block("world", 6, 1, 2, reads=("context",)),
        block("actions", 8, groups, length, reads=("context", "world"), mask=mask),
    ]


def naive(blocks, row, group):
    """One row and one group, with the mask written out entry by entry."""
    tokens = [(block, place) for block in blocks for place in range(block.tokens.shape[2])]

    def sees(asker, place, owner, other):
        if owner.valid is not None and not owner.valid[row, other]:
            return False
        if owner is asker:
            return asker.mask is None or bool(asker.mask[place, other])
        return owner.name in asker.reads

    mask = torch.tensor([[sees(*query, *key) for key in tokens] for query in tokens])
    hidden = [block.tokens[row, min(group, block.tokens.shape[1] - 1)][None] for block in blocks]
    for depth in range(GEOMETRY.layers):
        layers = [block.stream.layer(depth) for block in blocks]
        heads = [layer.heads(part) for layer, part in zip(layers, hidden, strict=True)]
        key, value, query = (torch.cat(parts, dim=2) for parts in zip(*heads, strict=True))
        scores = (query @ key.mT / GEOMETRY.head_size**0.5).masked_fill(~mask, -torch.inf)
        attended = (scores.softmax(dim=-1) @ value).split([part.shape[1] for part in hidden], dim=2)
        hidden = [layer.update(*pair) for layer, *pair in zip(layers, hidden, attended, strict=True)]
    return {b.name: layer_norm(part[0], part.shape[-1:]) for b, part in zip(blocks, hidden, strict=True)}


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 4), st.booleans(), st.booleans(), st.booleans())
def test_joint_and_cached_runs_equal_one_masked_softmax(seed, groups, length, padded, causal, training):
    blocks = three_blocks(seed, groups, length, padded, causal)
    with torch.set_grad_enabled(training):
        joint, _ = run_trunk(blocks)
        early, cache = run_trunk(blocks[:2])
        cached = early | run_trunk(blocks[2:], cache)[0]
    for row in range(BATCH):
        real = blocks[0].valid[row] if padded else slice(None)
        for group in range(groups):
            expected = naive(blocks, row, group)
            for outputs in (joint, cached):
                assert_close(outputs["context"][row, 0, real], expected["context"][real], **CLOSE)
                assert_close(outputs["world"][row, 0], expected["world"], **CLOSE)
                assert_close(outputs["actions"][row, group], expected["actions"], **CLOSE)


def test_groups_do_not_see_each_other():
    *early, actions = three_blocks()
    tokens = actions.tokens.clone()
    tokens[:, 1] = torch.randn_like(tokens[:, 1])
    before = run_trunk([*early, actions])[0]["actions"]
    after = run_trunk([*early, replace(actions, tokens=tokens)])[0]["actions"]
    assert before[:, [0, 2]].equal(after[:, [0, 2]])
    assert not before[:, 1].allclose(after[:, 1])


def test_padding_changes_nothing():
    context, *later = three_blocks(padded=False)
    junk = 100 * torch.randn(BATCH, 1, 3, 12)
    valid = (torch.arange(8) < 5).expand(BATCH, -1)
    longer = replace(context, tokens=torch.cat([context.tokens, junk], dim=2), valid=valid)
    plain, padded = run_trunk([context, *later])[0], run_trunk([longer, *later])[0]
    padded["context"] = padded["context"][:, :, :5]
    assert_close(padded, plain, **CLOSE)


def test_a_block_of_nothing_but_padding_leaves_outputs_and_gradients_finite():
    context, *later = three_blocks()
    context = replace(context, valid=torch.zeros(BATCH, 5, dtype=torch.bool))
    context.tokens.requires_grad_()
    outputs, _ = run_trunk([context, *later])
    outputs["actions"][..., 0].sum().backward()
    assert all(output.isfinite().all() for output in outputs.values())
    assert not context.tokens.grad.any()


def test_a_cache_serves_many_calls_unchanged():
    *early, actions = three_blocks()
    _, cache = run_trunk(early)
    first = run_trunk([actions], cache)[0]["actions"]
    run_trunk([replace(actions, tokens=-actions.tokens)], cache)
    assert list(cache) == ["context", "world"]
    assert run_trunk([actions], cache)[0]["actions"].equal(first)


@pytest.mark.parametrize("output", [True, False])
def test_only_a_stream_without_output_has_no_weight_that_its_readers_leave_untrained(output):
    context, world, _ = three_blocks()
    stream = Stream(GEOMETRY, 12, 16, output=output)
    outputs, _ = run_trunk([replace(context, stream=stream), world])
    outputs["world"][..., 0].sum().backward()
    assert ("context" in outputs) == output
    assert any(weight.grad is None for weight in stream.parameters()) == output
