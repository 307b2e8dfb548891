"""Other ways to give the same instruction. The synonyms and frames are model-written."""

import re

import numpy as np

_SYNONYMS = {
    "ball": ("round ball", "little ball"),
    "bin": ("container", "tub"),
    "block": ("brick", "cuboid"),
    "blocks": ("bricks", "cuboids"),
    "box": ("crate", "case"),
    "button": ("switch", "key"),
    "carry": ("bring", "convey"),
    "cube": ("die", "small block"),
    "cubes": ("dice", "small blocks"),
    "door": ("hatch", "safe's door"),
    "drag": ("haul", "tow"),
    "drawer": ("sliding compartment", "cabinet's tray"),
    "faucet": ("tap", "spigot"),
    "from above": ("from the top", "downwards"),
    "from the front": ("head-on", "horizontally"),
    "gripper": ("hand", "claw"),
    "handle": ("grip", "grab bar"),
    "hold": ("keep", "leave"),
    "hole": ("opening", "cavity"),
    "lamp": ("light", "indicator"),
    "lift": ("raise", "hoist"),
    "marker": ("target", "goal"),
    "move": ("bring", "shift"),
    "mug": ("cup", "beaker"),
    "net": ("goal", "cage"),
    "object": ("item", "thing"),
    "open": ("wide", "ajar"),
    "peg": ("rod", "pin"),
    "plate": ("dish", "flat disc"),
    "press": ("depress", "hit"),
    "puck": ("disc", "cylinder"),
    "pull": ("tug", "draw"),
    "push": ("shove", "nudge"),
    "put": ("place", "set"),
    "ring": ("loop", "wrench"),
    "shut": ("closed", "until it closes"),
    "slide": ("glide", "ease"),
    "stick": ("rod", "baton"),
    "swap": ("exchange", "interchange"),
    "sweep": ("brush", "scoot"),
    "swing": ("pivot", "rotate"),
    "table": ("desk", "surface"),
    "take": ("grab", "grasp"),
    "turn": ("rotate", "twist"),
    "wall": ("barrier", "partition"),
    "window": ("pane", "sash"),
}
_FRAMES = (
    "could you please {}?",
    "before we break for lunch, {}",
    "{}, and that will be all for today",
    "your next job is to {}",
    "it would help me a lot if you would {}",
)
_PHRASES = re.compile(rf"\b({'|'.join(_SYNONYMS)})\b")


def reworded(instruction: str, random: np.random.Generator, share: float) -> str:
    """The instruction inside some chatter, with synonyms for about `share` of the words that have one."""

    def replacement(match: re.Match[str]) -> str:
        return random.choice(_SYNONYMS[match[0]]) if random.random() < share else match[0]

    return random.choice(_FRAMES).format(_PHRASES.sub(replacement, instruction))
