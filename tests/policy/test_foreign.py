"""LeRobot's checkpoints as users really have them, and as they must be refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from shrunken import PRETRAINED, shrunken_checkpoint, write_language_model
from small import TASKS, arm_recording, contents, observation_at, write_arm_dataset

import dejavla
from dejavla.errors import UserError

OBSERVATION = observation_at(arm_recording(0), 0)
STATISTICS = "policy_statistics.safetensors"


def chunk(folder, observation=OBSERVATION, **options):
    return dejavla.load(folder, "cpu", options=options).start(TASKS[0]).predict(observation)


def copy(kind, folder):
    return shutil.copytree(shrunken_checkpoint(kind), folder / "checkpoint")


def edit(path, change):
    is_json = path.suffix == ".json"
    saved = json.loads(path.read_text()) if is_json else {k: v.clone() for k, v in load_file(path).items()}
    changed = change(saved)
    saved = changed if isinstance(changed, dict) else saved
    path.write_text(json.dumps(saved)) if is_json else save_file(saved, path)


@pytest.mark.parametrize("kind", PRETRAINED)
@pytest.mark.parametrize(
    "ending", ["layers.0.self_attn.k_proj.weight", "layers.3.mlp.up_proj.weight", "action_out_proj.bias"]
)
@pytest.mark.parametrize("fault", ["Missing", "Misshapen", "Unexpected"])
def test_a_missing_misshapen_or_extra_weight_is_named(tmp_path, kind, ending, fault):
    weights = copy(kind, tmp_path) / "model.safetensors"
    name = max(name for name in load_file(weights) if name.endswith(ending) and "vision" not in name)
    name += ".extra" * (fault == "Unexpected")
    edit(weights, lambda saved: saved.pop(name) if fault == "Missing" else saved | {name: torch.ones(3, 5)})
    with pytest.raises(UserError, match=f"{fault}: {name}"):
        dejavla.load(weights.parent)


def add_step(saved):
    saved["steps"].append({"registry_name": "image_crop_resize_processor"})


def escape(saved):
    saved["steps"][0]["state_file"] = f"../{STATISTICS}"


def poison(saved):
    saved["action_in_proj.weight"][0, 0] = torch.nan


REFUSALS = {
    "use_visual_memory": ("config.json", lambda saved: saved | {"use_visual_memory": True}),
    "use_proprioceptive_memory": ("config.json", lambda saved: saved | {"use_proprioceptive_memory": True}),
    "adapt_to_pi_aloha": ("config.json", lambda saved: saved | {"adapt_to_pi_aloha": True}),
    "rtc_config": ("config.json", lambda saved: saved | {"rtc_config": {"enabled": True}}),
    "'act' policy": ("config.json", lambda saved: saved | {"type": "act"}),
    "Only square": ("config.json", lambda saved: saved | {"image_resolution": [32, 48]}),
    "config.json is damaged": ("config.json", lambda saved: saved | {"input_features": None}),
    "image_crop_resize_processor": ("policy_preprocessor.json", add_step),
    "only .* are supported": ("policy_preprocessor.json", lambda saved: {"steps": saved["steps"][1:]}),
    "lies outside": ("policy_postprocessor.json", escape),
    "migrate_policy_normalization": (
        "model.safetensors",
        lambda saved: saved | {"normalize_inputs.buffer_observation_state.mean": torch.ones(3)},
    ),
    "action_in_proj.weight is not finite": ("model.safetensors", poison),
    "lacks the statistics action.q99": (STATISTICS, lambda saved: saved.pop("action.q99")),
    "action.q01 is misshapen": (
        STATISTICS,
        lambda saved: saved | {"action.q01": torch.full((4,), torch.inf)},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_would_change_the_actions_silently_is_refused_by_name(tmp_path, message):
    folder, (file, change) = copy("pi05", tmp_path), REFUSALS[message]
    edit(folder / file, change)
    with pytest.raises(UserError, match=message):
        dejavla.load(folder)


@pytest.mark.parametrize(
    "file", ["model.safetensors", "policy_preprocessor.json", STATISTICS, "tokenizer/tokenizer.json"]
)
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_lost_or_cut_file_is_named(tmp_path, file, fault):
    path = copy("pi05", tmp_path) / file
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=f"checkpoint/{file} is {fault}"):
        dejavla.load(tmp_path / "checkpoint")


def test_prefixed_statistics_must_be_chosen_or_supplied(tmp_path):
    folder, table = copy("smolvla", tmp_path), {}
    for key, row in load_file(folder / STATISTICS).items():
        table.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = row.tolist()
    edit(folder / STATISTICS, lambda saved: {f"so100.buffer.{key}": row for key, row in saved.items()})
    with pytest.raises(UserError, match=r"prefixes \['so100.buffer'\]"):
        dejavla.load(folder)
    expected = chunk(shrunken_checkpoint("smolvla"))
    assert np.array_equal(chunk(folder, statistics="so100"), expected)
    (tmp_path / "stats.json").write_text(json.dumps(table))
    (folder / "dejavla.json").write_text(json.dumps({"statistics": str(tmp_path / "stats.json")}))
    assert np.array_equal(chunk(folder), expected)


def test_shards_older_names_and_a_training_folder_give_the_same_actions(tmp_path):
    folder = shutil.copytree(
        shrunken_checkpoint("pi05"), tmp_path / "checkpoints" / "last" / "pretrained_model"
    )
    older = {"vision_tower.": "vision_tower.vision_model.", "time_mlp": "action_time_mlp"}
    older["model.language_model.embed_tokens"] = "lm_head"
    weights = {"state_proj.weight": torch.ones(2, 2)}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for new, old in older.items():
            name = name.replace(new, old)
        weights[f"model.{name}"] = tensor.clone()
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert np.array_equal(chunk(tmp_path), chunk(shrunken_checkpoint("pi05")))


def test_cameras_have_the_names_of_the_users_data_and_may_be_left_out_but_not_misspelt(tmp_path):
    folder = copy("smolvla", tmp_path)
    renaming = {"observation.images.front": "observation.images.top"}
    step = {"registry_name": "rename_observations_processor", "config": {"rename_map": renaming}}
    edit(folder / "policy_preprocessor.json", lambda saved: {"steps": [step, *saved["steps"]]})
    top, wrist = OBSERVATION["images"].values()
    renamed = chunk(folder, OBSERVATION | {"images": {"wrist": wrist, "front": top}})
    assert np.array_equal(renamed, chunk(shrunken_checkpoint("smolvla")))
    assert not np.allclose(chunk(folder, OBSERVATION | {"images": {"front": top}}), renamed)
    with pytest.raises(UserError, match="expects the cameras"):
        chunk(folder, OBSERVATION | {"images": {"front": top, "wirst": wrist}})


def test_cameras_that_fine_tuning_left_unused_are_not_asked_for(tmp_path):
    folder = copy("smolvla", tmp_path)
    camera, keys = (
        {"type": "VISUAL", "shape": [3, 32, 32]},
        ["observation.images.camera1", "observation.images.camera3"],
    )
    edit(folder / "config.json", lambda saved: saved["input_features"].update(dict.fromkeys(keys, camera)))
    step = {
        "registry_name": "rename_observations_processor",
        "config": {"rename_map": {"observation.images.up": keys[0]}},
    }
    edit(folder / "policy_preprocessor.json", lambda saved: {"steps": [step, *saved["steps"]]})
    assert dejavla.load(folder).cameras == ("top", "wrist", "up")
    assert dejavla.load(folder, options={"cameras": ["camera3", "top"]}).cameras == ("top", "camera3")


def test_a_hub_id_is_fetched_without_pickles(monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("someone/policy", "v2")
        assert all(pattern.endswith((".json", ".safetensors")) for pattern in allow_patterns)
        return str(shrunken_checkpoint("pi05"))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert np.array_equal(chunk("someone/policy@v2"), chunk(shrunken_checkpoint("pi05")))


def test_a_bare_language_model_cannot_act(tmp_path):
    with pytest.raises(UserError, match="cannot act yet"):
        dejavla.load(write_language_model(tmp_path))


def test_a_checkpoint_is_scored_on_data_and_left_as_it_was(tmp_path):
    folder = copy("smolvla", tmp_path)
    before = contents(folder)
    score = dejavla.evaluate(
        folder, data=write_arm_dataset(tmp_path / "data", [arm_recording(0, 3)]), device="cpu"
    )
    assert 0 < score["mse"] < 100
    assert contents(folder) == before


def test_a_hub_id_beside_a_folder_of_its_owners_name_needs_a_revision(tmp_path, monkeypatch):
    (tmp_path / "lerobot").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: shrunken_checkpoint("smolvla"))
    with pytest.raises(UserError, match=r"does not exist.*lerobot/cups@main"):
        dejavla.load("lerobot/cups", "cpu")
    assert dejavla.load("lerobot/cups@main", "cpu").config.policy.backbone == "smolvla"
