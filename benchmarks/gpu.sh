#!/usr/bin/env bash
# `python -m benchmarks.gpu` with whichever python3 is on the path, and with no need to install Ostro.
# Packages that this Python lacks may be brought along in .gpu-packages, which `make gpu-packages` fills.
root=$(cd "$(dirname "$0")/.." && pwd) || exit
export PYTHONPATH=$root/src:$root${PYTHONPATH:+:$PYTHONPATH}:$root/.gpu-packages
exec python3 -m benchmarks.gpu "$@"
