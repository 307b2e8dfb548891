"""Each fault is found, and the flag that its finding names is a cure."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import DOT_ROBOT, dot_recording, random_recording, robot_for

import dejavla
from dejavla import UserError
from dejavla.data import Selection, inspect, open_dataset, open_datasets, require_sound, write_dataset
from dejavla.data.selection import spans
from dejavla.schema import Segment


def remedy_in(finding):
    """The first flag that a finding offers, as a keyword argument."""
    name, *values = shlex.split(re.search(r"--[a-z-]+( [\w-]+)*?(?=,| or |$)", finding.split(": ")[-1])[0])
    return {name[2:].replace("-", "_"): (values[0] if len(values) == 1 else values) or True}


def moving(index, length=60):
    """A hand that keeps moving, in pictures that keep changing."""
    episode = random_recording(index, length, state_dim=2)
    episode.states = episode.actions.cumsum(axis=0) - episode.actions
    return episode


def freeze(episode):
    episode.pictures["top"][25:] = episode.pictures["top"][25]


def darken(episode):
    episode.pictures["top"] //= 64


def spike(episode):
    episode.states[7, 1] = 65535


def rest(episode, steps=slice(15)):
    episode.actions[steps] = 0
    episode.states = episode.actions.cumsum(axis=0) - episode.actions
    episode.pictures["top"][steps.start : steps.stop + 1] = episode.pictures["top"][steps.stop]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (freeze, "Camera 'top' is frozen while the robot moves (episode 2)"),
        (darken, "Camera 'top' shows black pictures (episode 2)"),
        (spike, "up to 6.55e+04, in state dimension 1 (s1) (episode 2)"),
        (rest, "rests for up to 1.5 s before it starts (episode 2)"),
        (lambda episode: rest(episode, slice(10, 55)), "still for 3 s or more after its start (episode 2)"),
    ],
)
def test_a_spoilt_episode_is_found_and_cured(tmp_path, spoil, words):
    episodes = [moving(index) for index in range(4)]
    spoil(episodes[2])
    write_dataset(tmp_path, episodes, robot_for(episodes[0]))
    (finding,) = inspect(tmp_path)["problems"]
    assert words in finding
    assert inspect(tmp_path, **remedy_in(finding))["problems"] == []


def test_actions_that_copy_the_state_are_cured_by_a_lead(tmp_path):
    episode = moving(0)
    write_dataset(tmp_path, [replace(episode, actions=episode.states)], robot_for(episode))
    (finding,) = inspect(tmp_path)["problems"]
    assert "copied by action dimensions 0 (a0), 1 (a1)" in finding
    assert inspect(tmp_path, action_lead=1)["problems"] == []
    led = open_dataset(tmp_path, action_lead=1)[0]
    np.testing.assert_array_equal(led.actions, episode.states[[*range(1, 60), 59]])
    assert led.fingerprint == open_dataset(tmp_path)[0].fingerprint


def test_a_camera_that_rests_with_the_robot_is_not_frozen(tmp_path):
    write_dataset(tmp_path, [dot_recording(index, 38) for index in range(4)], DOT_ROBOT)
    assert not any("frozen" in problem for problem in inspect(tmp_path, thorough=True)["problems"])


def test_a_thorough_look_finds_what_a_sample_misses(tmp_path):
    episodes = [moving(0)]
    episodes[0].pictures["top"][3] = 0
    write_dataset(tmp_path, episodes, robot_for(episodes[0]))
    assert inspect(tmp_path)["problems"] == []
    assert "black" in inspect(tmp_path, thorough=True)["problems"][0]


def test_every_fault_is_listed_at_once_and_one_flag_leaves_them_out(write_v2):
    episodes = [moving(index, 10) for index in range(6)]
    episodes[4].actions[3, 0] = np.nan
    folder = write_v2(episodes)
    folder.rows.unlink()
    next(folder.path.rglob("episode_000002.mp4")).write_bytes(b"half")
    lost, nan, video, remedy = inspect(folder.path)["faults"]
    assert ("000001.parquet is missing" in lost, "NaN" in nan, "000002.mp4 is damaged" in video) == (
        True,
    ) * 3
    assert remedy.endswith("--skip-episodes 1-2 4")
    with pytest.raises(UserError, match=r"(?s)NaN.*damaged.*--skip-episodes '2@v2 données' '4@v2 données'$"):
        require_sound(open_dataset(folder.path, skip_episodes=1), among_others=True)
    assert inspect(folder.path, **remedy_in(remedy))["problems"] == []


def test_a_bad_row_spoils_only_its_own_episode_of_a_shared_file(v3, recordings):
    actions = np.concatenate([it.actions for it in recordings]).tolist()
    v3.set_columns({"action": [*actions[:12], None, *actions[13:]]})
    summary = inspect(v3.path)
    assert summary["episodes"] == 3
    assert summary["faults"][-1].endswith("--skip-episodes 1")


def test_trimming_keeps_rows_pictures_and_segments_together(tmp_path):
    episodes = [moving(0), moving(1)]
    for episode in episodes:
        rest(episode)
    episodes[0].segments = (Segment(0, 5, "wait"), Segment(5, 60, "go"))
    episodes[1].pictures["top"][6] = 255  # It may be waiting for that flash.
    write_dataset(tmp_path, episodes, robot_for(episodes[0]))
    cut, kept = open_dataset(tmp_path, trim_idle=True)
    assert (len(cut), len(kept), cut.segments) == (46, 60, (Segment(0, 46, "go"),))
    np.testing.assert_array_equal(cut.actions, episodes[0].actions[14:])
    np.testing.assert_array_equal(list(cut.frames("top")), episodes[0].pictures["top"][14:])
    np.testing.assert_array_equal(cut.frame("top", -1), episodes[0].pictures["top"][-1])
    assert cut.fingerprint == episodes[0].fingerprint


def test_cameras_are_chosen_and_swapped_by_name(tmp_path):
    episode = random_recording(cameras=("left", "right", "top"))
    write_dataset(tmp_path, [episode], robot_for(episode))
    data = open_dataset(tmp_path, rename_cameras={"left": "right", "right": "left"}, skip_cameras="top")
    assert data.cameras == ("right", "left")
    np.testing.assert_array_equal(data[0].frame("left", 2), episode.frame("right", 2))
    assert open_dataset(tmp_path, skip_cameras="all").cameras == ()
    with pytest.raises(UserError, match="one name"):
        open_dataset(tmp_path, rename_cameras={"left": "top"})


def test_an_entry_may_be_meant_for_one_of_several_datasets(v2, v3):
    selection, sources = Selection.parse({"skip_episodes": ["0", "2-3@v3"]}), [v2.path, v3.path]
    assert [it.indices for it in open_datasets(sources, selection)] == [[1, 2, 3], [1]]


def test_a_camera_need_only_be_in_one_of_several_datasets(tmp_path, v3):
    episode = random_recording(cameras=("front", "wrist"))
    write_dataset(tmp_path / "other", [episode], robot_for(episode))

    def cameras(**selection):
        return [it.cameras for it in open_datasets([v3.path, tmp_path / "other"], Selection.parse(selection))]

    assert cameras(cameras=["top", "wrist"]) == [("top",), ("wrist",)]
    assert cameras(cameras="top", rename_cameras={"front": "top"}) == [("top",), ("top",)]
    for mistake in ({"skip_cameras": "side"}, {"cameras": "wrist"}):
        with pytest.raises(UserError, match="v3 has no camera"):
            cameras(**mistake)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"skip_episodes": 9}, "no episode 9. Its episodes: 0-3"),
        ({"skip_episodes": "0-99999999999999"}, "Every episode"),
        ({"only_episodes": "3-1"}, "names no episodes"),
        ({"skip_episodes": "1@cups"}, "a dataset called 'cups'"),
        ({"cameras": "side"}, "no camera 'side'. Its cameras: top"),
        ({"state": "joints"}, r"--state among observation.state \(3\), action \(2\)"),
        ({"action": "action[2:]"}, "no numbers under"),
        ({"fps": 0}, "fps"),
    ],
)
def test_a_mistaken_selection_is_refused(v3, selection, message):
    with pytest.raises(UserError, match=message):
        open_dataset(v3.path, **selection)


@given(st.sets(st.integers(0, 30)))
def test_ranges_name_exactly_their_episodes(numbers):
    selection = Selection.parse({"skip_episodes": spans(numbers)})
    assert {number for number in range(32) if not selection.keeps(number)} == numbers


def test_the_page_shows_users_text_as_text_and_replaces_only_its_own_kind(tmp_path):
    markup = '</script><img src=x onerror="alert(1)">'
    episode = random_recording(instruction=markup, cameras=("<b>",), shape=(9, 15))
    robot = robot_for(episode)
    robot = replace(robot, actions=(replace(robot.actions[0], name=markup), robot.actions[1]))
    write_dataset(tmp_path / "<i>", [episode], robot)
    for _ in range(2):
        dejavla.inspect(tmp_path / "<i>", html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert not re.search("<img|<b>[^S]|<i>", page)
    assert (page.count("&lt;img src=x"), page.count("<video"), page.count("<svg")) == (3, 1, 2)
    (tmp_path / "page.html").write_text("my notes")
    with pytest.raises(UserError, match="is kept"):
        dejavla.inspect(tmp_path / "<i>", html=tmp_path / "page.html")
