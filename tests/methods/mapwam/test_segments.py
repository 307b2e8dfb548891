"""Segments come from labels or from discovery, and tile their episodes either way."""

from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from small import (
    ARM,
    SIZE,
    TASKS,
    arm_recording,
    corpus_of,
    labelled_episodes,
    labelled_recording,
    make_rig,
    write_arm_dataset,
)
from synthetic import DOT_ROBOT

from dejavla import UserError
from dejavla.methods.mapwam.discovery import best_cuts
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.segments import record_steps
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.schema import ActionDimension, Recording, Segment
from dejavla.training import TrainSettings
from dejavla.training.corpora import configure, make_corpora
from dejavla.training.sources import open_mixture

PRESSER = replace(DOT_ROBOT, actions=(*DOT_ROBOT.actions, ActionDimension("fingers", "gripper")))


def segments_of(episodes, robot=ARM, skipped=None, **settings):
    corpus = corpus_of(episodes, robot=robot, skipped=skipped)
    planning = Planning("mapwam", MaPWAMSettings(**settings), corpus.layout).requires_grad_(False)
    planning.stages(corpus)[1].begin()
    return planning.segmenter.segments(corpus), planning.segmenter.labels


def segments_in_training(folders, holdout):
    """Those of the episodes trained on and, if there are any, of those held out."""
    settings = TrainSettings.parse({"method": "mapwam", "image_size": SIZE, "holdout": holdout})
    mixture = open_mixture(folders, settings)
    corpora = list(filter(None, make_corpora(configure(mixture, settings), mixture, None, settings, None)))
    planning = Planning("mapwam", settings.mapwam, corpora[0].layout).requires_grad_(False)
    for corpus in corpora:
        planning.prepare(corpus, learn=corpus is corpora[0])
    return list(map(planning.segmenter.segments, corpora))


def moving(index, actions):
    """A blind episode whose state is where its first two actions have led."""
    actions = np.array(actions, np.float32)
    actions[:, :2] += np.random.default_rng(index).normal(0, 0.02, (len(actions), 2))
    states = actions[:, :2].cumsum(axis=0) - actions[:, :2]
    pictures = {"top": np.zeros((len(actions), SIZE, SIZE, 3), np.uint8)}
    return Recording(index=index, instruction=TASKS[0], states=states, actions=actions, pictures=pictures)


def presses(index, sides):
    """An episode of presses, and where each begins. Only the pause that ends each one is a boundary."""
    random, actions, starts = np.random.default_rng(index), [], []
    for side in sides:
        starts.append(len(actions))
        actions += [(side, 1, 1)] * 9 + [(0, 0.1, 1)] * (index % 3)  # Out with closed fingers, slowing down.
        actions += [(0, 0, 0)] * (index % 2)  # Sometimes a wait for them to open.
        actions += [(-side, -1, 0)] * 9 + [(0, 0, 0)] * random.integers(2, 6)
    return moving(index, actions), starts


@pytest.mark.parametrize(
    ("length", "steps"),
    [(1, "11111111"), (7, "12345677"), (8, "12345678"), (9, "23456789")],
)
def test_a_record_divides_its_segment_evenly_and_ends_at_its_end(length, steps):
    assert (record_steps(np.array(10), np.array(10 + length), 1) - 10).tolist() == list(map(int, steps))


def test_a_record_holds_only_steps_on_the_clock():
    assert record_steps(np.array(5), np.array(22), 4).tolist() == [8, 8, 12, 12, 16, 16, 20, 20]


def test_labels_are_read_and_gaps_and_idle_starts_are_absorbed():
    gappy = replace(arm_recording(0, 30), segments=(Segment(2, 8, "reach out"), Segment(12, 25, "go home")))
    segments, names = segments_of([gappy, labelled_recording(1, (4, 6, 5))], skipped=[0, 5])
    assert list(zip(segments.start, segments.stop, strict=True)) == [(0, 12), (12, 30), (5, 10), (10, 15)]
    assert [names[label] for label in segments.label] == ["reach out", "go home", "press down", "go home"]
    assert segments.at(np.array([11, 12, 29, 30, 40])).tolist() == [0, 1, 1, 2, 3]


def test_a_last_try_that_success_cut_short_goes_at_the_pace_of_whole_ones():
    tries = (Segment(0, 16, "try"), Segment(16, 32, "try"), Segment(32, 41, "try"))
    segments, _ = segments_of([replace(arm_recording(0, 41), segments=tries), labelled_recording(1, (16, 4))])
    assert segments.progress(np.array([8, 40, 60]), np.array([1])).ravel().tolist() == [9 / 16, 9 / 16, 1]
    assert segments.plan_rows(np.array(2)).tolist() == [34, 36, 38, 40, 40, 40, 40, 40]
    assert segments.is_recorded(np.arange(5)).sum(axis=1).tolist() == [8, 8, 4, 8, 8]


def test_demanding_labels_that_an_episode_lacks_is_refused():
    with pytest.raises(UserError, match="episode 7 has no segment labels"):
        segments_of([*labelled_episodes(), arm_recording(7)], segments="labelled")


def test_fixed_segments_ignore_the_labels():
    segments, names = segments_of([labelled_recording(0, (7, 18))], segments="fixed", fixed_length=10)
    assert segments.stop.tolist() == [10, 20, 25]
    assert names[segments.label[0]] == "skill 1"


def test_each_press_is_one_segment_and_equal_presses_share_a_skill():
    orders = [[-1] * (2 + n % 3) + [1] * (2 + n % 2) for n in range(6)]
    episodes, starts = zip(*(presses(n, sides) for n, sides in enumerate(orders)), strict=True)
    segments, _ = segments_of(episodes, PRESSER)
    assert segments.counts.tolist() == list(map(len, orders))
    assert np.array_equal(segments.start, np.concatenate(starts))
    assert len(set(zip(segments.label, np.concatenate(orders), strict=True))) == len(set(segments.label)) == 2


def test_discovery_repeats_itself_and_reads_no_label():
    episodes = [presses(n, [1, -1, 1])[0] for n in range(4)]
    misleading = [replace(episode, segments=(Segment(0, len(episode), "all"),)) for episode in episodes]
    plain, _ = segments_of(episodes, PRESSER)
    forced, _ = segments_of(misleading, PRESSER, segments="discovered")
    assert np.array_equal([plain.start, plain.label], [forced.start, forced.label])


def test_a_fork_is_cut_just_before_the_ways_part_though_nothing_rests():
    episodes = [moving(n, [(0, 1)] * 25 + [(0.8 * (-1) ** n, 0.6)] * 20) for n in range(16)]
    segments, _ = segments_of(episodes, DOT_ROBOT)
    assert segments.counts.tolist() == [2] * 16
    assert set(segments.start[1::2].tolist()) <= set(range(21, 26))


def test_one_held_out_episode_is_cut_at_the_fork_that_only_the_others_show(tmp_path):
    episodes = [moving(n, [(0, 1)] * 25 + [(0.8 * (-1) ** n, 0.6)] * 20) for n in range(16)]
    _, held_out = segments_in_training([write_arm_dataset(tmp_path / "data", episodes, DOT_ROBOT)], 0.05)
    assert held_out.counts.tolist() == [2]
    assert 21 <= held_out.start[1] <= 25


def test_another_robots_actions_do_not_hide_a_rest(tmp_path):
    resting = [moving(n, [(1, 0)] * 15 + [(0, 0)] * 6 + [(0, 1)] * 15) for n in range(2)]
    drifting = [moving(n, [(1, 1)] * 20) for n in range(2, 4)]
    folders = [
        write_arm_dataset(tmp_path / "resting", resting, DOT_ROBOT),
        write_arm_dataset(tmp_path / "drifting", drifting, replace(DOT_ROBOT, fps=5)),
    ]
    assert segments_in_training(folders, 0)[0].start.tolist() == [0, 21, 0, 21, 0, 0]


@pytest.mark.parametrize(("fps", "repeats"), [(30, 3), (50, 5), (50, 1)])
def test_the_same_presses_are_found_at_any_frame_rate(fps, repeats):
    episodes, starts = zip(*(presses(n, [1, 1, -1, 1, -1]) for n in range(6)), strict=True)
    filmed = [moving(each.index, each.actions.repeat(repeats, axis=0)) for each in episodes]
    segments, _ = segments_of(filmed, replace(PRESSER, fps=fps))
    assert np.array_equal(segments.start, repeats * np.concatenate(starts))


def test_labels_that_mark_no_boundary_give_way_to_discovery():
    episodes = [presses(n, [1, -1, 1])[0] for n in range(4)]
    named = [replace(episode, segments=(Segment(0, len(episode), "all"),)) for episode in episodes]
    assert segments_of(named, PRESSER)[0].counts.tolist() == [3] * 4
    assert segments_of(named, PRESSER, segments="labelled")[0].counts.tolist() == [1] * 4


def test_it_is_said_when_nothing_was_cut(capsys):
    segments_of([moving(0, [(1, 0)] * 30)], DOT_ROBOT)
    assert "No episode was cut" in capsys.readouterr().err


def test_records_are_trained_to_end_as_early_as_the_gate_ends_them():
    segments, _ = segments_of([labelled_recording(0, (40, 240, 5))])
    _, ends = segments.jittered(np.random.default_rng(0), np.tile([0, 1], (50, 1)))
    assert (ends.min(axis=0).tolist(), ends.max(axis=0).tolist()) == ([37, 280 - 240 // 20], [40, 280])


def test_rests_are_found_in_absolute_targets_too():
    robot = replace(
        DOT_ROBOT, actions=(ActionDimension("x", "absolute", 0), ActionDimension("y", "absolute", 1))
    )
    episode = moving(0, [(1, 0)] * 15 + [(0, 0)] * 6 + [(0, 1)] * 15)
    segments, _ = segments_of([replace(episode, actions=episode.states + episode.actions)], robot)
    assert segments.start.tolist() == [0, 21]


@pytest.mark.parametrize("length", [1, 3, 45])
def test_a_robot_that_never_moves_still_gets_segments_within_the_limits(length):
    still = replace(arm_recording(0, length), actions=np.ones((length, 4), np.float32) * [1, 0, 0, 1])
    segments, _ = segments_of([replace(still, actions=still.actions.astype(np.float32))], longest=16)
    assert (segments.start[0], segments.stop[-1]) == (0, length)
    assert (segments.stop - segments.start).max() <= 16


@pytest.mark.parametrize("seed", range(5))
def test_the_cuts_are_the_best_that_the_limits_allow(seed):
    scores = np.random.default_rng(seed).normal(size=15)

    def fits(bounds):
        *lengths, last = (stop - start for start, stop in pairwise(bounds))
        return all(3 <= length <= 6 for length in lengths) and 1 <= last <= 6

    tilings = [[1, *cuts, 15] for count in range(5) for cuts in combinations(range(2, 15), count)]
    assert best_cuts(scores, 1, 3, 6) == max(
        filter(fits, tilings), key=lambda bounds: scores[bounds[1:-1]].sum()
    )


def test_tasks_are_drawn_evenly_and_then_their_segments():
    rig = make_rig(
        [labelled_recording(0, (60, 2, 2)), labelled_recording(1, (4,), TASKS[1])], method="mapwam"
    )
    rows = rig.model.mapwam.choose_rows(rig.corpus, np.zeros(6000, np.int64), np.random.default_rng(0))
    shares = np.histogram(rows, [0, 60, 62, 64, 68])[0] / len(rows)
    assert shares == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2], abs=0.02)
