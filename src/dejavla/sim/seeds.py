"""The seed of an episode, which depends on nothing that happened before it."""

import hashlib
from enum import IntEnum

# Every number up to 16 divides this, so a second attempt keeps the first one's `seed % n`,
# and a suite that deals its cases in turn stays balanced when attempts fail.
_ATTEMPT_STRIDE = 720_720
_EPISODE_BITS = 29


class Purpose(IntEnum):
    COLLECTION = 0
    EVALUATION = 1
    POLICY_NOISE = 2


def episode_seed(purpose: Purpose, seed: int, task: str, episode: int, attempt: int = 0) -> int:
    """A 63-bit seed. Consecutive episodes get consecutive integers.

    The top bits hold the purpose, so a policy is never evaluated on a seed that it was shown.
    """
    series = int.from_bytes(hashlib.sha256(f"{seed}/{task}".encode()).digest()[:4])
    return (purpose << 61) + (series << _EPISODE_BITS) + attempt * _ATTEMPT_STRIDE + episode


def episode_number(seed: int) -> int:
    """The episode that has this seed at its first attempt. A small seed is its own number."""
    return seed % 2**_EPISODE_BITS
