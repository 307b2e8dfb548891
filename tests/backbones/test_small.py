"""The `small` backbone, and the pretrained encoders under it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from encoders import SCALING, shrunken_encoder
from safetensors.torch import load_file, save_file
from small import TASKS, act, arm_recording, make_rig, train_small, unit_noise, write_arm_dataset
from torch.testing import assert_close

import dejavla
from dejavla.errors import UserError
from dejavla.nn.pretrained import PictureEncoder, TextEncoder

transformers = pytest.importorskip("transformers")
PICTURES = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def scaled(pictures):
    mean, spread = (torch.tensor(SCALING[part]) for part in ("image_mean", "image_std"))
    return ((pictures / 255 - mean) / spread).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("kind", "side", "skipped"), [("dinov2", 28, 1), ("vit", 16, 1), ("siglip_vision_model", 16, 0)]
)
def test_a_transformers_patches_are_those_of_the_library(kind, side, skipped):
    pictures, folder = PICTURES[:, :side, :side], shrunken_encoder(kind)
    expected = transformers.AutoModel.from_pretrained(folder)(scaled(pictures)).last_hidden_state[:, skipped:]
    assert_close(PictureEncoder.pretrained(folder, "")(pictures), expected)


def test_a_convolutional_network_keeps_its_batch_statistics_even_in_training():
    folder = shrunken_encoder("resnet")
    expected = transformers.AutoModel.from_pretrained(folder)(scaled(PICTURES)).last_hidden_state
    assert_close(PictureEncoder.pretrained(folder, "").train()(PICTURES), expected.flatten(2).mT)


def test_a_video_model_sees_a_picture_as_a_still_clip_at_its_own_size():
    folder, pictures = shrunken_encoder("vjepa2"), PICTURES[:, :16, :16]
    expected = transformers.AutoModel.from_pretrained(folder).get_vision_features(scaled(pictures)[:, None])
    encoder = PictureEncoder.pretrained(folder, "")
    assert_close(encoder(pictures), expected)
    assert_close(encoder(pictures, 2)[:, 1], expected[:, [2, 3, 6, 7]].mean(dim=1))
    assert encoder(PICTURES).shape == expected.shape


def test_a_text_encoder_gives_the_likeness_that_its_authors_publish():
    """The example in the documentation of Sentence Transformers."""
    encoder = TextEncoder("sentence-transformers/all-MiniLM-L6-v2", "")
    sentences = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = np.stack([encoder.encode(text) for text in sentences])
    assert (vectors @ vectors[0]).tolist() == pytest.approx([1, 0.6660, 0.1046], abs=1e-3)


def test_every_input_reaches_the_actions_and_cached_features_stand_in_for_the_encoder():
    rig = make_rig(method="flow", backbone="small")
    model, inputs, noise = rig.model, rig.sample([3, 25]).inputs, unit_noise(2, 1)
    plain, features = model.sample(inputs, noise), model.backbone.frozen_features(inputs.images)
    assert model.sample(inputs._replace(features=features), noise).equal(plain)
    for changed in (
        {"features": features.flip(1)},
        {"features": features.flip(2)},
        {"text": inputs.text.flip(0)},
    ):
        assert not model.sample(inputs._replace(**changed), noise).allclose(plain, atol=1e-4)
    assert model.backbone.nearest_instruction("push the boxes", TASKS) == 1


def test_the_nearest_instruction_is_the_one_that_the_policy_hears_most_alike():
    backbone, asked = make_rig(method="flow", backbone="small").model.backbone, "push the boxes"
    unheard = torch.nn.functional.normalize(backbone.tokenize([TASKS[0]]) - backbone.tokenize([asked]))
    weight = backbone.words.project.weight.data
    weight -= weight @ unheard.T @ unheard
    assert backbone.nearest_instruction(asked, TASKS) == 0


def test_a_new_instruction_does_not_wait_for_thousands_of_known_ones_to_be_encoded():
    backbone = make_rig(method="flow", backbone="small").model.backbone
    known = [f"take part {number}" for number in range(2000)] + [TASKS[1]]
    assert known[backbone.nearest_instruction(TASKS[1].upper(), known)] == TASKS[1]
    assert backbone.language.encode.cache_info().misses < 200


def test_a_run_holds_its_encoders_unchanged_and_needs_nothing_else(tmp_path):
    sources = {"picture_encoder": "dinov2", "text_encoder": "bert"}
    copies = {
        name: str(shutil.copytree(shrunken_encoder(kind), tmp_path / "hub" / kind))
        for name, kind in sources.items()
    }
    run = train_small(
        write_arm_dataset(tmp_path / "data"), tmp_path / "run", method="flow", backbone="small", small=copies
    )
    shutil.rmtree(tmp_path / "hub")
    policy = dejavla.load(run.rename(tmp_path / "moved"), "cpu")
    original = PictureEncoder.pretrained(shrunken_encoder("dinov2"), "")
    assert policy.model.backbone.encoder(PICTURES).equal(original(PICTURES))
    assert np.isfinite(act(policy, arm_recording(0, instruction="in quite other words"))).all()
    with pytest.raises(UserError, match="at most 256"):
        policy.start("a " * 300)
    for name, source in copies.items():
        with pytest.raises(UserError, match=f"trained on {source}. Leave --small.{name.replace('_', '-')}"):
            dejavla.train(
                tmp_path / "data", tmp_path / "next", start_from=tmp_path / "moved", small={name: "x"}
            )
    shutil.rmtree(tmp_path / "moved" / "backbone" / "text")
    with pytest.raises(UserError, match="whole folder"):
        dejavla.load(tmp_path / "moved")


def test_overwriting_a_run_removes_its_text_encoder(tmp_path):
    data, run = write_arm_dataset(tmp_path / "data"), tmp_path / "run"
    for backbone in ("small", "tiny"):
        train_small(data, run, method="flow", backbone=backbone, steps=1, overwrite=True)
        assert any(run.glob("backbone/**/*.safetensors")) == (backbone == "small")


def test_an_encoder_that_is_absent_incomplete_or_of_the_wrong_kind_is_named(tmp_path):
    cut = Path(shutil.copytree(shrunken_encoder("dinov2"), tmp_path / "cut"))
    weights = load_file(cut / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, cut / "model.safetensors")
    for settings, message in [
        ({"picture_encoder": str(cut)}, "lacks the weight layernorm.weight"),
        ({"picture_encoder": str(tmp_path / "none")}, "small.picture-encoder"),
        ({"picture_encoder": shrunken_encoder("bert")}, "preprocessor_config"),
        ({"text_encoder": shrunken_encoder("dinov2")}, "small.text-encoder"),
    ]:
        with pytest.raises(UserError, match=message):
            make_rig(method="flow", backbone="small", small=settings)
