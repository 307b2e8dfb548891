"""Which of a policy's robots a simulator or a dataset stands for."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dejavla.errors import UserError

if TYPE_CHECKING:
    from dejavla.policy import Policy

Names = tuple[Sequence[str], Sequence[str]]  # Of a state's numbers, and of the actions.


def choose_robot(policy: "Policy", subject: str, names_for: Callable[["Policy"], Names]) -> "Policy":
    """The policy for the one robot that fits, and names its numbers alike. Equal widths would prove little.

    `names_for` gives the subject's names, or raises a UserError if that robot cannot be scored on it.
    """
    if len(policy.robots) == 1 or policy.chosen is not None:
        return policy
    fitting, faults = [], []
    for name in policy.robots:
        one = policy.for_robot(name)
        try:
            states, actions = map(tuple, names_for(one))
        except UserError as error:
            faults.append(f"{name}: {error}")
            continue
        if (states, actions) == (one.robot.state_names, tuple(action.name for action in one.robot.actions)):
            fitting.append(name)
        else:
            faults.append(f"{name}: Its states or actions have other names.")
    if len(fitting) == 1:
        return policy.for_robot(fitting[0])
    if fitting:
        raise UserError(f"{subject} fits several robots. Choose one with --robot: {', '.join(fitting)}.")
    raise UserError(f"None of the run's robots is that of {subject}. --robot names one. {' '.join(faults)}")
