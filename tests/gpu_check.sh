#!/usr/bin/env bash
# The test suite with every scan on the GPU, then the benchmark, within 10 minutes. Arguments go to pytest.
# It installs nothing, and needs only torch, Triton and pytest, and Hypothesis for the random cells.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
export PYTHON="${PYTHON:-python3}" DEVICE="${DEVICE:-cuda}"

"$PYTHON" -c "import torch, triton; torch.ones(1, device='$DEVICE')" || exit

# Compiling takes most of the time, so the tests are dealt out among the cores. Each process holds GPU memory.
cores=$(nproc)
shards=${SHARDS:-$((cores < 12 ? cores : 12))}
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
status=0
processes=()
for shard in $(seq "$shards"); do
    # An interrupt, so that pytest still reports what it has found.
    OMP_NUM_THREADS=1 timeout --signal=INT --kill-after=15 290 "$PYTHON" -m pytest -q -rsfE -p no:cacheprovider \
        --triton-on="$DEVICE" --shard="$shard/$shards" --seconds=240 --continue-on-collection-errors "$@" \
        > "$logs/$shard" 2>&1 &
    processes+=($!)
done
for process in "${processes[@]}"; do
    wait "$process" || status=1
done
cat "$logs"/*
if grep -q "NOT RUN" "$logs"/*; then
    status=1
fi

# Each table is printed as soon as it is whole.
timeout $((580 - SECONDS)) "$PYTHON" -m anyorder.bench --sections gpu gpu-examples || status=1
exit $status
