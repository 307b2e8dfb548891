"""Latent targets from a pretrained encoder."""

import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from encoders import shrunken_encoder
from small import act, arm_episodes, corpus_of, make_rig, metrics_of, train_small, write_arm_dataset

import dejavla
from dejavla.data.features import cache_features
from dejavla.errors import UserError
from dejavla.methods.unimpa.targets import PretrainedTargets
from dejavla.nn.pretrained import PictureEncoder


def targets_of(kind, **limits):
    corpus = corpus_of(arm_episodes())
    corpus.feature_cache = partial(cache_features, corpus.lengths.tolist(), corpus.frames, **limits)
    with torch.no_grad():
        PretrainedTargets(shrunken_encoder(kind), views=2, channels=3).fill(corpus, "targets")
    return corpus, np.asarray(corpus.columns["targets"], np.float32)


@pytest.mark.parametrize("kind", ["vjepa2", "dinov2"])
def test_targets_are_the_encoders_principal_components_with_unit_variance(kind):
    corpus, targets = targets_of(kind)
    pictures = torch.from_numpy(corpus.frames(np.arange(len(corpus)))).flatten(0, 1)
    raw = (
        PictureEncoder.pretrained(shrunken_encoder(kind), "")(pictures, 4)
        .numpy()
        .reshape(len(corpus), 2, 16, -1)
    )
    raw -= raw.mean(axis=0)
    expected = raw @ np.linalg.svd(raw.reshape(-1, raw.shape[-1]), full_matrices=False).Vh[:3].T
    expected /= expected.std(axis=(0, 2), keepdims=True)
    np.testing.assert_allclose(
        targets * np.sign((targets * expected).sum(axis=(0, 1, 2))), expected, atol=0.05
    )


def test_targets_between_encoded_steps_are_interpolated_within_their_episode():
    _, targets = targets_of("vjepa2", enough=1)  # Steps 0 and 16 of the first episode, which has 20.
    np.testing.assert_allclose(targets[4], 0.75 * targets[0] + 0.25 * targets[16], atol=0.01)
    assert np.array_equal(targets[19], targets[16])
    assert not np.allclose(targets[16], targets[0], atol=0.1)


def test_a_run_trains_on_them_and_then_acts_without_the_encoder(tmp_path):
    encoder = shutil.copytree(shrunken_encoder("vjepa2"), tmp_path / "encoder")
    run = train_small(
        write_arm_dataset(tmp_path / "data"), tmp_path / "run", unimpa={"target_encoder": str(encoder)}
    )
    shutil.rmtree(encoder)
    assert {row["stage"] for row in metrics_of(run)} == {"banks", "policy"}
    assert metrics_of(run)[-1]["train"]["latent_error_of_copying"] > 0
    assert np.isfinite(act(dejavla.load(run, "cpu"), arm_episodes()[0])).all()


def test_pretrained_backbones_ask_for_v_jepa_2_by_default(capsys):
    with mock.patch.object(PictureEncoder, "pretrained", side_effect=UserError("asked")) as fetch:
        make_rig(unimpa={"target_encoder": None})
        with pytest.raises(UserError, match="asked"):
            make_rig(backbone="smolvla", unimpa={"target_encoder": None})
    assert [call.args[0] for call in fetch.call_args_list] == ["facebook/vjepa2-vitg-fpc64-256"]
    assert "4 GB" in capsys.readouterr().err


def test_encoding_that_will_take_long_is_announced_once(capsys):
    corpus, now = corpus_of(arm_episodes()), [0]

    def encode(pictures):
        now[0] += 60 * len(pictures)
        return pictures.reshape(len(pictures), -1)[:, :5]

    with mock.patch("dejavla.data.features.time", monotonic=lambda: now[0]):
        cache_features(corpus.lengths.tolist(), corpus.frames, encode)
    assert capsys.readouterr().err.count(f"roughly {len(corpus) - 1} more minutes") == 1


def test_calibrating_uaor_encodes_only_a_few_of_them(tmp_path):
    settings = {"unimpa": {"target_encoder": shrunken_encoder("vjepa2")}}
    run, counts = train_small(write_arm_dataset(tmp_path / "data"), tmp_path / "run", **settings), []
    other = write_arm_dataset(tmp_path / "other", arm_episodes())
    forward = PictureEncoder.forward
    with mock.patch.object(PictureEncoder, "forward", lambda *a: counts.append(len(a[1])) or forward(*a)):
        dejavla.calibrate(run, other, observations=4, device="cpu")
    assert 0 < sum(counts) < sum(map(len, arm_episodes())) / 2


def test_an_encoder_too_slow_for_the_minutes_is_refused():
    with pytest.raises(UserError, match="more --minutes"):
        targets_of("vit", seconds=0)
