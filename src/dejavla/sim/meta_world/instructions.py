"""Instructions for each task. Meta-World itself supplies none."""

from itertools import permutations
from pathlib import Path

from dejavla.errors import UserError

INSTRUCTIONS = {
    "assembly": "lift the ring by its handle and drop it over the peg",
    "basketball": "carry the ball up and into the hoop",
    "bin-picking": "move the cube from its bin into the other bin",
    "box-close": "lift the lid and set it on the box",
    "button-press": "press the button from the front",
    "button-press-topdown": "press the button from above",
    "button-press-topdown-wall": "get past the wall and press the button from above",
    "button-press-wall": "get past the wall and press the button from the front",
    "coffee-button": "press the coffee machine's button",
    "coffee-pull": "pull the mug away from the coffee machine",
    "coffee-push": "push the mug under the coffee machine's spout",
    "dial-turn": "turn the dial to the marker",
    "disassemble": "lift the ring off the peg",
    "door-close": "swing the door shut",
    "door-lock": "turn the latch down to lock the door",
    "door-open": "swing the door open by its handle",
    "door-unlock": "turn the latch up to unlock the door",
    "drawer-close": "push the drawer shut",
    "drawer-open": "pull the drawer out",
    "faucet-close": "turn the faucet off",
    "faucet-open": "turn the faucet on",
    "hammer": "take the hammer and drive the nail in",
    "hand-insert": "lower the block into the hole in the table",
    "handle-press": "press down the handle that faces the robot",
    "handle-press-side": "press down the handle that faces sideways",
    "handle-pull": "raise the handle that faces the robot",
    "handle-pull-side": "raise the handle that faces sideways",
    "lever-pull": "swing the lever upright",
    "peg-insert-side": "take the peg and slide it into the hole in the side of the box",
    "peg-unplug-side": "draw the plug out of the side of the box",
    "pick-out-of-hole": "lift the puck out of the hole and hold it at the marker",
    "pick-place": "lift the puck and hold it at the marker",
    "pick-place-wall": "lift the puck over the wall and hold it at the marker",
    "plate-slide": "slide the plate forward into the net",
    "plate-slide-back": "slide the plate back out of the net",
    "plate-slide-back-side": "slide the plate sideways out of the net",
    "plate-slide-side": "slide the plate sideways into the net",
    "push": "push the puck along the table to the marker",
    "push-back": "drag the block back to the marker",
    "push-wall": "push the puck around the wall to the marker",
    "reach": "move the gripper to the marker",
    "reach-wall": "move the gripper over the wall to the marker",
    "shelf-place": "lift the block onto the shelf",
    "soccer": "knock the ball into the net",
    "stick-pull": "hook the stick into the flask's handle and pull the flask to the marker",
    "stick-push": "take the stick and push the flask to the marker with it",
    "sweep": "sweep the block to the edge of the table",
    "sweep-into": "sweep the block into the hole",
    "window-close": "slide the window shut",
    "window-open": "slide the window open",
}

_PAIRS = (
    "door-open door-close",
    "drawer-open drawer-close",
    "faucet-open faucet-close",
    "window-open window-close",
)
OPPOSITES = {one: other for pair in _PAIRS for one, other in permutations(pair.split())}


def wordings(task: str, kind: str) -> list[str]:
    """`varied` ones are to train on, `unseen` ones to test on, and `opposite` asks for the wrong task."""
    if kind == "standard":
        return [INSTRUCTIONS[task]]
    if kind == "varied":
        return [INSTRUCTIONS[task], *_listed(f"{task} varied")]
    if kind == "unseen":
        return _listed(f"{task} unseen")
    if kind != "opposite":
        raise UserError(
            f"Meta-World has no wording {kind!r}. Choose from: standard, varied, unseen, opposite."
        )
    if task not in OPPOSITES:
        raise UserError(f"{task} has no opposite. Choose another wording, or one of: {', '.join(OPPOSITES)}.")
    return wordings(OPPOSITES[task], "varied")


def _listed(heading: str) -> list[str]:
    lines = Path(__file__).with_name("wordings.txt").read_text(encoding="utf-8").splitlines()
    return next(line for line in lines if line.startswith(f"{heading}: ")).partition(": ")[2].split(" | ")
