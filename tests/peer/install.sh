#!/bin/sh
# Build an environment in DIR that holds LeRobot, the peer against which datasets and actions are checked.
# Afterwards: DEJAVLA_PEER_PYTHON=DIR/bin/python pytest tests/peer
set -eu

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
case $1 in /*) dir=$1 ;; *) dir=$PWD/$1 ;; esac

if [ -x "$dir/bin/python" ]; then
    echo "Using the environment in $dir"
elif command -v micromamba >/dev/null; then
    # conda-forge has CPU builds of PyTorch, a tenth of the size of those that pip would choose.
    micromamba create --quiet --yes --prefix "$dir" --override-channels --channel conda-forge \
        python=3.12 pip "pytorch=2.13.*=cpu*" "torchvision=0.28.*=cpu*"
elif python3.12 -c "" 2>/dev/null; then
    python3.12 -m venv "$dir"
else
    echo "LeRobot needs Python 3.12. Put micromamba or python3.12 on PATH." >&2
    exit 1
fi

# LeRobot with its SmolVLA, and its dataset extra without torchcodec, which needs FFmpeg's libraries on the system.
"$dir/bin/python" -m pip install --quiet --no-compile --root-user-action ignore \
    "lerobot[av-dep,smolvla]==0.7.1" "datasets>=4.8,<6" "pandas>=2.2.3,<3.2" "pyarrow>=21,<30" "jsonlines>=4,<5"
# The plugin, and the Meta-World of LeRobot's extra. Run this again after a change to the plugin or the client.
packages=$(cd "$(dirname "$0")/../../packages" && pwd)
"$dir/bin/python" -m pip install --quiet --no-compile --root-user-action ignore \
    "$packages/lerobot_policy_dejavla" metaworld==3.0.0 mujoco==3.3.0
"$dir/bin/python" -c "import lerobot.datasets.lerobot_dataset, lerobot.policies.smolvla.modeling_smolvla"
