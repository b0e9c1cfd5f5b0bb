#!/usr/bin/env bash
# Takes each of a new user's routes on Linux, outside the checkout: a git dependency, a packaged one, and `cargo install`.
# Each has the default features, and none of CUDA's files.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}/routes
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Any attempt to compile a kernel fails.
export RUST_SRC=$scratch/no-rust-src
unset CUDA_LIBRARY_PATH CUDA_PATH CUDA_HOME

# Cargo takes what it has built from one of its own git checkouts to be fresh for any other.
rm -rf "$CARGO_TARGET_DIR"/debug/.fingerprint/warpweft*

"$root/tests/snapshot.sh" "$scratch/repository"
cd "$scratch/repository"

# Makes a crate of the README's first Rust block, given the rest of its manifest, and runs it.
dependent() {
    mkdir -p "$scratch/$1/src" && cd "$scratch/$1"
    printf '[package]\nname = "%s"\nversion = "0.1.0"\nedition = "2024"\n[dependencies]\n%s\n' "$1" "$2" >Cargo.toml
    awk '/^```/ && inside { exit } inside; /^```rust/ { inside = 1 }' "$root/README.md" >src/main.rs
    cargo build --quiet
    timeout 60 "$CARGO_TARGET_DIR/debug/$1"
}

echo "-- cargo install"
cargo install --quiet --debug --locked --git "file://$scratch/repository" --root "$scratch/installed" warpweft-cli
"$scratch/installed/bin/warpweft" conv --input 1x2x5x5 --filter 2x2x3x3 >/dev/null
"$scratch/installed/bin/warpweft" info | grep 'built with the `cuda` feature'

echo "-- a git dependency"
dependent by-git "warpweft = { git = \"file://$scratch/repository\" }"

echo "-- a packaged dependency"
cd "$scratch/repository"
rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --no-verify --package=warpweft{,-kernels,-emulator,-ptx-builder,-ptx-hopper,-fit,-cli}
patches=
for package in "$CARGO_TARGET_DIR"/package/*.crate; do
    name=$(basename "$package" .crate) bytes=$(stat --format=%s "$package")
    echo "$name: $bytes bytes"
    ((bytes < 10000000)) || { echo "that is over the 10 MB that a published crate may have" >&2 && exit 1; }
    tar -C "$scratch" --extract --touch --file "$package"
    patches+="${name%-*} = { path = \"$scratch/$name\" }"$'\n'
done
dependent by-package "warpweft = \"*\""$'\n[patch.crates-io]\n'"$patches"
echo "Every route works."
