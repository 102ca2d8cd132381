#!/usr/bin/env bash
# The GPU's tests, its kernels' times and its cases of `benchmarks.speed`, which takes this script's arguments.
# It uses whichever python3 is on the path, with no network and no need to install Ostro. Packages that this Python
# lacks may be brought along in .gpu-packages, which `make gpu-packages` fills. PARTS chooses among the parts below.
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}:$PWD/.gpu-packages HF_HUB_OFFLINE=1
if [[ " $* " == *" --pretend "* ]]; then
    exec python3 -m tests.pretend_gpu -m benchmarks.speed gpu-gpt2 gpu-llama --rounds 1 "$@"
fi
python3 -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || exit
status=0
for part in ${PARTS:-tests kernels gpu-gpt2 gpu-llama}; do
    case $part in
        tests) python3 -m pytest -n 6 -m gpu --tb=short tests/gpu ;;
        kernels) python3 -m benchmarks.kernels llama-1b && python3 -m benchmarks.kernels gpt2-small model.dropout=0 ;;
        *) python3 -m benchmarks.speed "$part" --rounds 2 "$@" ;;
    esac || status=1
done
exit $status
