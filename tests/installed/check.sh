#!/usr/bin/env bash
# Installs dejavla without extras outside the checkout, from a wheel and from the committed git URL, and uses it.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export DEJAVLA_CACHE="$scratch/cache"

"$checkout/.venv/bin/python" -m build --wheel --outdir dist "$checkout" >/dev/null
"$checkout/.venv/bin/python" -m venv env
cp "$checkout/tests/synthetic.py" "$checkout/tests/installed/use.py" .

for source in dist/*.whl "git+file://$checkout"; do
  echo "Installing $source"
  env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
  env/bin/python use.py
  env/bin/pip uninstall --quiet --yes dejavla
done

# The light client shares no file with dejavla, so either can go and leave the other whole.
client="git+file://$checkout#subdirectory=packages/dejavla-client"
for leaving in dejavla dejavla-client; do
  echo "Installing both, and removing $leaving"
  env/bin/pip install --quiet --constraint "$checkout/constraints.txt" dist/*.whl "$client"
  env/bin/python -c "import dejavla, dejavla_client; dejavla.serve, dejavla.connect, dejavla_client.connect"
  env/bin/pip uninstall --quiet --yes "$leaving"
  case $leaving in
    dejavla) env/bin/python -c "from dejavla_client import connect" ;;
    *) env/bin/python -c "from dejavla import connect, serve" ;;
  esac
done
