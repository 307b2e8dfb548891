"""MT50's four groups, as LeRobot and Evo-1 score it."""

_HARDER = {
    "medium": "basketball bin-picking box-close coffee-pull coffee-push hammer peg-insert-side push-wall "
    "soccer sweep sweep-into",
    "hard": "assembly hand-insert pick-out-of-hole pick-place push push-back",
    "very_hard": "disassemble pick-place-wall shelf-place stick-pull stick-push",
}


def difficulty(task: str) -> str:
    return next((group for group, names in _HARDER.items() if task in names.split()), "easy")
