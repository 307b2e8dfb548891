"""Instructions for a model that knows only the words of its data."""

import pytest

from dejavla import UserError
from dejavla.backbones.words import Vocabulary, nearest_instruction

KNOWN = ("put red on blue", "put blue on red", "open the drawer")


def bag(instruction, known=KNOWN):
    return sorted(number for number in Vocabulary(known).encode([instruction])[0].tolist() if number)


def test_word_order_tells_instructions_apart():
    assert bag(KNOWN[0]) != bag(KNOWN[1])


def test_case_and_punctuation_make_no_difference_and_draw_no_remark(capsys):
    assert bag("  Put RED on blue!") == bag(KNOWN[0])
    assert not capsys.readouterr().err


def test_a_reworded_instruction_is_matched_and_remarked_on(capsys):
    assert nearest_instruction("please put blue on red now", KNOWN) == 1
    assert bag("please put blue on red now") == bag(KNOWN[1])
    assert KNOWN[1] in capsys.readouterr().err


def test_an_instruction_without_a_known_word_is_refused_with_examples():
    with pytest.raises(UserError, match=r"juggle.*open the drawer"):
        bag("juggle")


def test_a_policy_with_one_task_takes_any_instruction(capsys):
    assert bag("juggle", KNOWN[:1]) == bag(KNOWN[0], KNOWN[:1])
    assert KNOWN[0] in capsys.readouterr().err


def test_empty_and_foreign_instructions_are_told_apart():
    known = ("", "öffne die Tür", "打开抽屉", "关上抽屉")
    assert len({tuple(bag(instruction, known)) for instruction in known}) == 4


def test_instructions_with_the_same_words_and_pairs_are_told_apart():
    known = ("from the left tray to the right tray", "from the right tray to the left tray")
    assert bag(known[0], known) != bag(known[1], known)
    assert bag(known[0].upper(), known) == bag(known[0], known)


@pytest.mark.parametrize(
    "known",
    [
        ("move +x", "move -x", "move x", "move +y"),
        ("jog x+", "jog x-"),
        ("turn by 90", "turn by -90", "turn by -.9"),
        ("stop if a < b", "stop if a > b"),
        ("\u2191", "\u2193", "take \U0001f34e", "take \U0001f34c"),
        ("\u0915\u093e\u0932", "\u0915\u0940\u0932"),  # Hindi words that differ in a vowel.
    ],
)
def test_signs_symbols_and_marks_tell_instructions_apart(known):
    assert len({tuple(bag(instruction, known)) for instruction in known}) == len(known)
    assert [nearest_instruction(f"please {text}", known) for text in known] == list(range(len(known)))


@pytest.mark.parametrize(
    ("typed", "known"), [("pick-up", "pick up"), ("o\u0308ffne", "\u00f6ffne"), ("go \u2212x", "go -x")]
)
def test_ways_of_typing_the_same_words_are_alike(typed, known):
    assert bag(typed, (known, "go +x")) == bag(known, (known, "go +x"))
