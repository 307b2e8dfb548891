"""UAOR on shrunken Hugging Face models, held to what the models themselves report."""

import pytest
import torch
from torch.testing import assert_close

from dejavla.errors import UserError
from dejavla.uaor import attach
from dejavla.uaor.lenses import entropy

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 90,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.4,
    "pad_token_id": 0,
}
IDS = torch.randint(3, 80, (3, 7), generator=torch.Generator().manual_seed(0))
SEEN = slice(0, 4)


def make(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def hidden(model, ids=IDS, **more):
    """The first layer's input, then each layer's output. The last has been through the final norm."""
    return model(ids, output_hidden_states=True, **more).hidden_states


@pytest.fixture(params=["llama", "gemma", "gemma2"])
def model(request):
    return make(request.param)


@pytest.mark.parametrize("off", [{"alpha": 0, "trigger": "always"}, {"gamma": 1}, {"trigger": "off"}])
def test_switched_off_it_changes_no_bit(model, off):
    plain = model(IDS).logits
    with attach(model, **off):
        assert model(IDS).logits.equal(plain)


def test_it_acts_until_removed_never_in_training_and_leaves_the_weights(model):
    plain, weights = model(IDS).logits, {name: w.clone() for name, w in model.state_dict().items()}
    with attach(model, trigger="always"):
        assert not model(IDS).logits.allclose(plain, atol=1e-3)
        assert model.train()(IDS).logits.equal(plain)
    assert model.eval()(IDS).logits.equal(plain)
    assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_a_layers_entropy_is_that_of_the_model_cut_off_after_it(model):
    with attach(model, trigger="off") as uaor:
        model(IDS)
    for depth in reversed(uaor.layers):
        del model.model.layers[depth + 1]
        assert_close(uaor.trace.entropy[:, depth], entropy(model(IDS).logits[:, -1]))


def test_a_firing_changes_the_next_layers_feed_forward_output_and_nothing_before(model):
    layer, seen = model.model.layers[2], {}
    last = getattr(layer, "post_feedforward_layernorm", layer.mlp)
    layer.mlp.register_forward_pre_hook(lambda _, args: seen.update(inputs=args[0]))
    last.register_forward_hook(lambda _, __, outputs: seen.update(outputs=outputs))
    plain = hidden(model)
    table, own = plain[0][:, SEEN], seen["outputs"]
    found = seen["inputs"] @ table.mT @ table
    found *= own.abs().mean(dim=(1, 2), keepdim=True) / found.abs().mean(dim=(1, 2), keepdim=True)
    for content, wanted in {"observation": found, "none": 0}.items():
        with attach(model, observation=SEEN, trigger="always", first_layer=1, last_layer=1, content=content):
            changed = hidden(model)
        assert_close(changed[:3], plain[:3], atol=0, rtol=0)
        assert_close(changed[3], plain[3] + 0.05 * (wanted - own), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sample_is_the_same_alone_as_padded_in_a_batch(side):
    model = make()
    kept = slice(2, None) if side == "left" else slice(0, 5)
    mask = torch.ones_like(IDS)
    mask[0], mask[0, kept] = 0, 1
    with attach(model, trigger="soft", alpha=0.5) as uaor:
        together, entropies = model(IDS, mask).logits, uaor.trace.entropy
        assert_close(model(IDS[:1, kept]).logits, together[:1, kept], atol=1e-4, rtol=1e-4)
    assert_close(uaor.trace.entropy, entropies[:1], atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_generated_words_look_up_their_own_prompt_whatever_ran_between():
    model = make()
    with attach(model, observation=SEEN, trigger="always", write="read_rows", alpha=0.5) as uaor:
        first = model(IDS[:1, :6]).past_key_values
        model(IDS[1:, :6])
        continued = model(IDS[:1, 6:], past_key_values=first).logits
        assert model.generate(IDS, max_new_tokens=3, min_new_tokens=3).shape == (3, 10)
        assert uaor.trace.fired.all()
        fresh = model(IDS[:1, :6]).past_key_values
        assert continued.equal(model(IDS[:1, 6:], past_key_values=fresh).logits)
        other = model(IDS[:1, :6]).past_key_values
        with uaor.rows(observation=slice(0, 2)):
            narrow = model(IDS[:1, :6]).past_key_values
        narrow.layers = other.layers  # The same keys and values, so that only the observation differs.
        assert not continued.allclose(model(IDS[:1, 6:], past_key_values=narrow).logits, atol=1e-3)


def test_calibration_gives_the_rate_asked_for():
    model = make()
    ids = torch.randint(3, 80, (2, 300, 7), generator=torch.Generator().manual_seed(1))
    with attach(model, rate=0.3, content="other_episode") as uaor:
        uaor.calibrate({"input_ids": batch} for batch in ids[0].split(100))
        model(ids[1])
    assert uaor.trace.fired.float().mean(dim=0).tolist() == pytest.approx([0.3] * 3, abs=0.1)


def test_a_vision_language_model_looks_up_its_image_tokens():
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(
        text_config={"model_type": "gemma", **SIZES},
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        image_token_index=89,
        projection_dim=16,
        hidden_size=16,
    )
    model = transformers.PaliGemmaForConditionalGeneration(config).eval().requires_grad_(False)
    inputs = {"input_ids": IDS.index_fill(1, torch.arange(4), 89), "pixel_values": torch.randn(3, 3, 8, 8)}
    logits = []
    for observation in (None, SEEN, slice(None)):
        with attach(model, observation=observation, trigger="always"):
            logits.append(model(**inputs).logits)
    assert logits[0].equal(logits[1])
    assert not logits[0].allclose(logits[2], atol=1e-4)


def test_it_runs_where_a_program_calls_the_parts_of_the_layers_itself():
    model = make()
    decoder = model.model

    def by_parts():
        rows = decoder.embed_tokens(IDS)
        for layer in decoder.layers:
            rows = rows + layer.input_layernorm(rows).cumsum(dim=1)
            rows = rows + layer.mlp(layer.post_attention_layernorm(rows))
        return rows

    plain = by_parts()
    with attach(model, trigger="always"):
        assert not by_parts().allclose(plain, atol=1e-3)


def test_mistakes_are_named():
    with pytest.raises(UserError, match="cannot attach to Linear"):
        attach(torch.nn.Linear(2, 2))
    model = make()
    with (
        attach(model, observation=torch.ones(2, 2, dtype=torch.bool)),
        pytest.raises(UserError, match="3, 7"),
    ):
        model(IDS)
