"""The command as a process: its imports, its standard output and its exit status."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from dejavla.cli import COMMANDS


def python(*arguments, stdout=subprocess.PIPE):
    return subprocess.run([sys.executable, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True)


def inspect_with(body, **streams):
    """Runs `dejavla inspect --json` with `body` in the place of the work."""
    script = [
        "import ctypes, dejavla, dejavla.cli, signal, subprocess, sys",
        f"def inspect(data, **_): {body}; return {{'episodes': 1}}",
        "dejavla.inspect = inspect",
        "dejavla.cli.main()",
    ]
    return python("-c", "\n".join(script), "inspect", "data", "--json", **streams)


def run_and_list_imports(*arguments):
    process = python("-X", "importtime", "-m", "dejavla", *arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout, {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}


def test_help_imports_no_library():
    output, imports = run_and_list_imports("--help")
    assert all(name in output for name in COMMANDS)
    assert "argparse" in imports
    assert not imports & {"numpy", "pydantic", "rich", "torch", "tyro"}


def test_inspect_needs_no_pytorch(dots):
    output, imports = run_and_list_imports("inspect", dots, "--json")
    assert json.loads(output)["episodes"] == 4
    assert "pyarrow" in imports
    assert "torch" not in imports


def test_version(cli):
    assert cli("--version").out == f"dejavla {version('dejavla')}\n"


@pytest.mark.parametrize("arguments", ["trian", "inspect", "inspect data --jsno", "eval run --seed one"])
def test_wrong_usage_leaves_standard_output_empty(cli, arguments):
    outcome = cli(*arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err


@pytest.mark.skipif(sys.platform == "win32", reason="calls the C library by its POSIX name")
def test_json_is_alone_on_standard_output():
    process = inspect_with(
        "print('from Python'); ctypes.CDLL(None).puts(b'from C'); "
        "subprocess.run([sys.executable, '-c', 'print(\"from a worker\")'])"
    )
    assert (process.returncode, process.stdout) == (0, '{"episodes": 1}\n')
    assert set(process.stderr.splitlines()) == {"from Python", "from C", "from a worker"}


def test_ctrl_c_ends_quietly():
    # A shell's background jobs inherit an ignored SIGINT, so the usual handler is put back first.
    process = inspect_with(
        "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)"
    )
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gets_one_message():
    with Path("/dev/full").open("w") as full:
        process = inspect_with("pass", stdout=full)
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert "No space left" in line
