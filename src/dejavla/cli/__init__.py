"""The `dejavla` command. Each subcommand is a module here with a `Command`, imported only when it is used."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from dejavla.cli.process import explained_exits, reserved_stdout

COMMANDS = {
    "demo": "Collect, train, evaluate and write a report, in a few minutes",
    "collect": "Record a simulated suite's scripted experts as a dataset",
    "inspect": "Summarise a dataset and list its problems",
    "convert": "Write a dataset of any format as LeRobot v3.0",
    "train": "Train a policy on demonstrations",
    "eval": "Score a run in a simulator or on recordings",
    "compare": "Play the same episodes with several runs, and test the differences",
    "calibrate": "Set UAOR's thresholds from a dataset",
    "serve": "Serve a run to robots and benchmarks over a websocket",
    "report": "Write a run's report.html again",
}


def main() -> None:
    with explained_exits(), reserved_stdout():
        dispatch(sys.argv[1:])


def dispatch(arguments: Sequence[str]) -> None:
    """Run one command and print its result. What the work itself prints goes to standard error."""
    name = _parser().parse_args(arguments[:1] or ["--help"]).command

    import tyro

    from dejavla.cli.output import show

    command = tyro.cli(
        import_module(f"{__name__}.{name}").Command,
        args=arguments[1:],
        prog=f"dejavla {name}",
        description=f"{COMMANDS[name]}.",
    )
    with redirect_stdout(sys.stderr):
        result = command.run()
    if result is not None:
        show(result)


def _parser() -> argparse.ArgumentParser:
    """Chooses the command. tyro would load every command's flags for that, and PyTorch with them."""
    parser = argparse.ArgumentParser(
        prog="dejavla",
        description="Vision-language-action robot policies that remember and predict.",
        epilog="`dejavla COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


class _Version(argparse.Action):
    """Looks the version up only when asked, which takes longer than all the rest of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"dejavla {version('dejavla')}")
        parser.exit()
