#!/usr/bin/env bash
# Tests the CUDA back end and `warpweft info` on Linux, with the mock in the driver's place. It needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-$PWD/target}/debug
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
packages=(--package warpweft-mock-driver --package warpweft-cli --features cuda)

cargo build "${packages[@]}" --lib --bins --test backend
cp "$built/warpweft" "$scratch"
cp "$built/libwarpweft_mock_driver.so" "$scratch/libcuda.so.1"
export LD_LIBRARY_PATH=$scratch

# Of NVIDIA's libraries, it links only the driver.
diff <(echo libcuda.so.1) <(readelf --dynamic "$scratch/warpweft" | grep -oP 'NEEDED.*\[\Klib(cu|nv|np)[^]]*')

# Runs the tests under a driver, whose first GPU must be described by each further argument.
driver() {
    echo "-- $1"
    env "$1" cargo test --quiet "${packages[@]}" --test backend
    env "$1" "$scratch/warpweft" info | sed '/cuda:1/,$d' >"$scratch/info"
    for expected in "${@:2}"; do
        grep --quiet "$expected" "$scratch/info" || { cat "$scratch/info" && echo "lacks: $expected" && exit 1; }
    done
}
driver MOCK_CUDA_VERSION=13000 'for CUDA 13.0' 'kernels up to sm_90a'
driver MOCK_CUDA_LACKS=cuTensorMapEncodeIm2col 'kernels up to sm_80' \
    'the sm_90a kernels are disabled, as the driver lacks cuTensorMapEncodeIm2col'
driver MOCK_CUDA_LACKS=cuMemFreeAsync 'kernels up to sm_90a' \
    'freeing memory waits for its stream, as the driver lacks cuMemFreeAsync'
driver MOCK_CUDA_VERSION=11080 'kernels up to sm_80' \
    'the sm_90a kernels are disabled, as they need a driver for CUDA 12.0, and this one is for 11.8'
driver MOCK_CUDA_VERSION=10020 'kernels up to sm_70' 'the sm_80 kernels are disabled' 'freeing memory waits'
