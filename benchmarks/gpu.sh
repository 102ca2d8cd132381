#!/usr/bin/env bash
# The GPU tests, and the benchmark even if they fail, with whichever python3 is on the path.
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH}
python3 -m pytest -n 8 -m gpu tests/gpu
status=$?
python3 -m benchmarks.gpu "$@" && exit $status
