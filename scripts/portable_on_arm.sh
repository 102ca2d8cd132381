#!/bin/sh
# Repeats the first steps of the pinned portable runs on ARM, under qemu, and exits with 1 unless the bits are the same.
# For Debian 12 on x86-64, with uv. It needs no root, and installs nothing outside FOLDER.
#
#   scripts/portable_on_arm.sh FOLDER [--steps 50] [KEY=VALUE ...]
set -eu
mkdir -p "$1"
folder=$(realpath "$1")
shift
cd "$(dirname "$0")/.."

own_apt() {
    apt-get -qq -o Dir::State::Lists="$folder/apt/lists" -o Dir::State::status="$folder/apt/status" \
        -o Dir::Cache="$folder/apt/cache" -o Debug::NoLocking=1 -o APT::Architectures::=arm64 "$@"
}

if [ ! -d "$folder/qemu" ]; then
    mkdir -p "$folder/apt/lists/partial" "$folder/apt/cache/archives/partial"
    touch "$folder/apt/status"
    own_apt -o APT::Architectures::=amd64 update
    own_apt -o APT::Architecture=arm64 install --yes --download-only --no-install-recommends \
        python3.11 libstdc++6 libgomp1
    for package in "$folder"/apt/cache/archives/*.deb; do dpkg -x "$package" "$folder/armroot"; done
    # 2.10 is PyPI's last ARM build of torch that needs no CUDA libraries.
    uv pip install --quiet --target "$folder/armsite" --python-version 3.11 --python-platform aarch64-manylinux_2_28 \
        --only-binary :all: torch==2.10.0 numpy pydantic ruamel.yaml 'tokenizers<1' safetensors huggingface_hub \
        typer rich pyarrow fsspec filelock platformdirs ijson backports.zstd psutil
    (cd "$folder" && own_apt download qemu-user-static && dpkg -x qemu-user-static_*.deb qemu)
fi

PYTHONHOME="$folder/armroot/usr" PYTHONPATH="$folder/armsite:src:." exec "$folder/qemu/usr/bin/qemu-aarch64-static" \
    -cpu neoverse-n1 -L "$folder/armroot" "$folder/armroot/usr/bin/python3.11" \
    -m tests.ops.portable.pinned --steps 2 "$@"
