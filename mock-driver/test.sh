#!/usr/bin/env bash
# Tests the CUDA back end on Linux, with the mock in the driver's place. It needs no GPU.
# Only cust needs a toolkit to build, which CUDA_LIBRARY_PATH names.
set -euo pipefail
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-$PWD/target}/debug
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
packages=(--package warpweft --package warpweft-mock-driver --package warpweft-cli --features warpweft-mock-driver/cuda)

cargo build "${packages[@]}" --lib --bins --test backend --test graphs --test reset
cp "$built/warpweft" "$built/libwarpweft_mock_driver.so" "$scratch"
export LD_LIBRARY_PATH=$scratch

# Installs the mock as the driver, without the functions that are named: a change of name hides each from the loader.
driver_without() {
    local renames=()
    for function; do renames+=(-e "s/$function\x00/xx${function#cu}\x00/g"); done
    LC_ALL=C sed -e '' "${renames[@]}" "$scratch/libwarpweft_mock_driver.so" >"$scratch/libcuda.so.1"
}
since_12_0=(cuCtxGetId cuTensorMapEncodeTiled cuTensorMapEncodeIm2col)
since_11_2=("${since_12_0[@]}" cuLaunchKernelEx cuMemPoolCreate cuMemAllocFromPoolAsync cuMemFreeAsync)

# Checks that the standard input matches each argument.
expect() {
    local text
    text=$(cat)
    for expected; do
        grep --quiet -- "$expected" <<<"$text" || { printf '%s\nlacks: %s\n' "$text" "$expected" && return 1; }
    done
}
layer() {
    "$scratch/warpweft" conv --input 1x64x8x8 --filter 64x64x3x3 --padding 1 --layout nhwc --dtype bf16 "$@"
}

# Runs the tests on the installed driver, whose first GPU must be described by each argument.
works() {
    echo "-- A driver that works: $*"
    "$scratch/warpweft" info | sed '/cuda:1/,$d' | expect "$@"
    cargo test --quiet "${packages[@]}" --test backend
    MOCK_CUDA_EMULATES=1 cargo test --quiet "${packages[@]}" --test reset -- --ignored
}
# Checks that the command names the cause and does not run the layer, but still emulates when asked.
is_refused() {
    echo "-- A driver that is broken: $1"
    if layer >"$scratch/printed" 2>&1; then echo "the layer ran" && return 1; fi
    expect "the NVIDIA driver is installed, but $1" <"$scratch/printed"
    "$scratch/warpweft" info | expect "but $1" 'auto  *none'
    layer --device emulated | expect emulated:sm_90
}

echo "-- The command links none of NVIDIA's libraries"
diff /dev/null <(readelf --dynamic "$scratch/warpweft" | grep -P 'NEEDED.*\[lib(cu|nv|np)')

driver_without
works 'for CUDA 13.2' 'kernels up to sm_90a'
MOCK_CUDA_EMULATES=1 layer | expect cuda:0

echo "-- Calibration, on a GPU whose every run takes the same time"
"$scratch/warpweft" calibrate --device cuda:7 --seconds 1 --out "$scratch/card.toml" | expect 'held out' 'wrote .*card.toml'
layer --device cuda:7 --calibration "$scratch/card.toml" --dry-run | expect cuda:7
{ layer --calibration "$scratch/card.toml" 2>&1 || true; } | expect 'it is for mock (sm_89), but cuda:0 is mock (sm_90)'

MOCK_CUDA_FAILS=cuMemPoolCreate:2 works 'kernels up to sm_90a' \
    'freeing memory waits for its stream, as cuMemPoolCreate failed'
driver_without cuTensorMapEncodeIm2col
works 'kernels up to sm_80' 'the sm_90a kernels are disabled, as the driver lacks cuTensorMapEncodeIm2col'
driver_without cuMemFreeAsync
works 'kernels up to sm_90a' 'freeing memory waits for its stream, as the driver lacks cuMemFreeAsync'
driver_without "${since_12_0[@]}"
MOCK_CUDA_VERSION=11080 works 'kernels up to sm_80' \
    'the sm_90a kernels are disabled, as they need a driver for CUDA 12.0, and this one is for 11.8'
driver_without "${since_11_2[@]}"
MOCK_CUDA_VERSION=10020 works 'kernels up to sm_75' 'the sm_80 kernels are disabled' 'freeing memory waits'

echo "-- A driver without a GPU"
MOCK_CUDA_FAILS=cuInit:100 layer | expect emulated:sm_90

MOCK_CUDA_FAILS=cuInit:803 is_refused 'does not start: cuInit failed: .* (CUDA error 803)'
MOCK_CUDA_FAILS=cuInit:3 is_refused 'does not start: .* forked'
for function in cuDeviceGetCount cuLaunchKernel; do
    driver_without $function
    is_refused "is damaged: its library lacks $function"
done
LC_ALL=C sed 's/libgcc_s\.so/libmissy.so/' "$scratch/libwarpweft_mock_driver.so" >"$scratch/libcuda.so.1"
is_refused 'does not load: libmissy.so'
: >"$scratch/libcuda.so.1"
is_refused 'does not load: .*libcuda.so.1: file too short'

driver_without
export MOCK_CUDA_EMULATES=1
echo "-- The manual's examples, where Device::best() is a GPU"
cargo test --quiet "${packages[@]}" --doc

echo "-- Sparse patterns in a captured graph"
cargo test --quiet "${packages[@]}" --test graphs

echo "-- A user's kernels"
cargo test --quiet "${packages[@]}" --package warpweft-own-kernels --test stack -- --ignored --skip each_kind

echo "-- cust"
cargo test --quiet "${packages[@]}" --package warpweft-own-kernels --features warpweft-own-kernels/cust,warpweft/cust \
    --test cust -- --ignored
cargo build --quiet "${packages[@]}" --features warpweft/cust --example cust --test cust
"$built/examples/cust" |
    expect "cust's buffer holds \[3.0, 5.0, 7.0, 9.0]" "warpweft's buffer holds \[0.0, 3.0, 5.0, 7.0, 9.0, 0.0]"
