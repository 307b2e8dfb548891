#!/bin/sh
# Build an environment in DIR with the published clients of openpi and vla-eval, and with dejavla-client.
# openpi-client needs NumPy below 2, and nothing here needs PyTorch.
# Afterwards: DEJAVLA_CLIENTS_PYTHON=DIR/bin/python pytest tests/stock
set -eu

if [ $# -ne 1 ]; then
    echo "usage: $0 DIR" >&2
    exit 2
fi
checkout=$(cd "$(dirname "$0")/../.." && pwd)

[ -x "$1/bin/python" ] || "${PYTHON:-python3}" -m venv "$1"
"$1/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check \
    openpi-client==0.1.2 vla-eval==0.8.0 "$checkout/packages/dejavla-client"
