"""Set a simulator up for a policy, or say why the two do not fit."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dejavla.errors import UserError
from dejavla.evaluation.choosing import Names, choose_robot
from dejavla.schema import Robot
from dejavla.sim.catalog import Task

if TYPE_CHECKING:
    from dejavla.policy import Policy


def fitting_options(policy: "Policy", task: Task, given: Mapping[str, Any], execute: int) -> dict[str, Any]:
    """The environment's options: those that the policy's data had, unless `given` says otherwise."""
    # Rendered small, pictures would be aliased where the resized ones of training were smooth.
    options: dict[str, Any] = {"image_size": policy.member.recorded_size}
    knows_control = not policy.config.is_foreign  # Otherwise the simulator's default holds.
    if "control" in task.option_names and knows_control:
        options["control"] = _control(policy.robot)
    if set(policy.cameras) <= set(task.cameras):
        options["cameras"] = ",".join(policy.cameras)
    options |= given
    with task.make(options) as env:
        if env.longest_chunk is not None and execute > env.longest_chunk:
            raise UserError(
                f"{task.suite} allows {env.longest_chunk} actions from one observation, since a longer chunk "
                f"is itself a memory. This would run {execute}: lower --execute."
            )
        problems = _mismatches(policy.robot, env.robot)
        # Kinds may have been inferred wrongly, so a control that the user names is taken on trust.
        if knows_control and "control" not in given and _control(policy.robot) != _control(env.robot):
            problems.append(f"it gives {_control(policy.robot)} actions, not {_control(env.robot)} ones")
    if problems:
        raise UserError(
            f"This policy does not fit {task.suite}: {'; '.join(problems)}. "
            f"Train on the output of `dejavla collect {task.suite}`, or score it on recordings with --data."
        )
    return options


def fitting_robot(policy: "Policy", task: Task, given: Mapping[str, Any], execute: int) -> "Policy":
    def names_for(one: "Policy") -> Names:
        with task.make(fitting_options(one, task, given, execute)) as env:
            robot = env.robot
        return robot.state_names, [action.name for action in robot.actions]

    return choose_robot(policy, task.suite, names_for)


def _control(robot: Robot) -> str:
    # By majority, since a gripper may be recorded as a position beside an arm that moves by deltas.
    absolute = sum(action.kind == "absolute" for action in robot.actions)
    return "absolute" if 2 * absolute > robot.action_dim else "delta"


def _mismatches(trained: Robot, simulated: Robot) -> list[str]:
    problems = []
    if missing := [camera for camera in trained.cameras if camera not in simulated.cameras]:
        problems.append(f"it needs the cameras {missing}, and the simulator has {list(simulated.cameras)}")
    if trained.state_dim != simulated.state_dim:
        problems.append(f"its state has {trained.state_dim} numbers, not {simulated.state_dim}")
    if trained.action_dim != simulated.action_dim:
        problems.append(f"its actions have {trained.action_dim} numbers, not {simulated.action_dim}")
    return problems
