#!/usr/bin/env bash
# Installs the package with no constraints file, and runs the tests that depend most on versions against it.
#   installed.sh ROOT PYTHON:TORCH [pytest arguments]   keeps its environment in ROOT; TORCH may be "newest"
#   installed.sh ROOT as-a-user [pytest arguments]      uses $PYTHON and a temporary folder, and runs the demo too
# uv links every environment to one copy of each download.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
root=$(cd "$1" && pwd) pair=$2
shift 2
uv=$root/uv/bin/uv
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

slice=(
  versions purity/test_{python,effects,torch,watcher}.py fuse/test_{interface,spellings}.py
  scan/test_{functions,distributions,inner_gradients}.py nn/test_transforms.py
  compile/test_{higher_orders,export}.py compile/test_onnx_opsets.py
)
needs=(pytest hypothesis onnx onnxscript "onnxruntime; python_version < '3.15'")

if [[ $pair == as-a-user ]]; then
  python=${PYTHON:-python3} venv=$scratch/venv
  needs+=("$checkout[demo]")
else
  python=${pair%:*} venv=$root/${pair/:/-}
  needs+=("$checkout")
  [[ ${pair#*:} == newest ]] || needs+=("torch==${pair#*:}.*")
  if command -v micromamba >/dev/null; then # Otherwise uv finds or downloads that Python.
    [[ -d $root/python-$python ]] || micromamba create -q -y -p "$root/python-$python" -c conda-forge "python=$python"
    python=$root/python-$python/bin/python
  fi
fi
"$uv" venv -q --allow-existing --python "$python" "$venv"
"$uv" pip install -q --python "$venv" --upgrade --reinstall-package anyorder "${needs[@]}"

unset PYTHONPATH
export PYTHONWARNINGS="error:anyorder is using" ANYORDER_CACHE_DIR=$scratch/kernels OMP_WAIT_POLICY=PASSIVE
"$venv/bin/python" -m anyorder
if [[ $pair == as-a-user ]]; then
  "$venv/bin/python" -m anyorder.demo --rounds 3
fi
(($#)) || set -- "${slice[@]/#/tests/}"
cd "$checkout"
"$venv/bin/python" -m pytest -q -p no:cacheprovider "$@"
