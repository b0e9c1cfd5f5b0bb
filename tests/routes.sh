#!/usr/bin/env bash
# Takes each of a new user's routes on Linux, outside the checkout: a git dependency, a packaged one, and `cargo install`.
# Each has the default features, and none of CUDA's files. The example of a user's own kernels takes the first two as well.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}/routes
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Each route compiles the library anew and hardly runs it, so optimising would take most of the time.
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
# Any attempt to compile a kernel fails.
rust_source=${RUST_SRC-}
export RUST_SRC=$scratch/no-rust-src
unset CUDA_LIBRARY_PATH CUDA_PATH CUDA_HOME

# Cargo takes what it has built from one of its own git checkouts to be fresh for any other.
rm -rf "$CARGO_TARGET_DIR"/debug/.fingerprint/warpweft* "$CARGO_TARGET_DIR/warpweft-builder"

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

# Copies that example, which then finds each of our crates by this line, and keeps its PTX to be committed.
own_kernels() {
    cp -r "$scratch/repository/examples/own-kernel" "$scratch/$1" && cd "$scratch/$1"
    sed -i "s|path = \"\.\./\.\.[^\"]*\"|$2|" Cargo.toml
    sed -i 's|\.copy_to|.committed("kernels.ptx")&|' build.rs
}

# Checks that a command fails with a message.
fails_with() {
    local printed
    if printed=$("${@:2}" 2>&1) || ! grep --quiet --fixed-strings -- "$1" <<<"$printed"; then
        printf '%s\nshould have failed with: %s\n' "$printed" "$1" >&2 && return 1
    fi
}

echo "-- cargo install"
cargo install --quiet --debug --locked --git "file://$scratch/repository" --root "$scratch/installed" warpweft-cli
"$scratch/installed/bin/warpweft" conv --input 1x2x5x5 --filter 2x2x3x3 >/dev/null
"$scratch/installed/bin/warpweft" info | grep 'built with the `cuda` feature'

echo "-- a git dependency"
dependent by-git "warpweft = { git = \"file://$scratch/repository\" }"

echo "-- a user's own kernels, by git"
own_kernels own-by-git "git = \"file://$scratch/repository\""
fails_with 'Install the `rust-src` component' cargo check --quiet
(
    if [[ $rust_source ]]; then RUST_SRC=$rust_source; else unset RUST_SRC; fi
    cargo clippy --quiet --workspace --all-targets -- -D warnings
)
cargo test --quiet
cargo run --quiet
sed -i 's/(x, weight, y, 1e-6)/(x, weight, y, 1u32)/' src/lib.rs
fails_with "a kernel's parameter of type \`warpweft_std::handle::Value<f32>\` cannot take a \`u32\`" cargo check --quiet

echo "-- a packaged dependency"
cd "$scratch/repository"
rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --no-verify --package=warpweft{,-kernels,-emulator,-ptx-builder,-ptx-hopper,-std,-std-macros,-builder,-fit,-cli}
patches=
for package in "$CARGO_TARGET_DIR"/package/*.crate; do
    name=$(basename "$package" .crate) bytes=$(stat --format=%s "$package")
    echo "$name: $bytes bytes"
    ((bytes < 10000000)) || { echo "that is over the 10 MB that a published crate may have" >&2 && exit 1; }
    tar -C "$scratch" --extract --touch --file "$package"
    patches+="${name%-*} = { path = \"$scratch/$name\" }"$'\n'
done
dependent by-package "warpweft = \"*\""$'\n[patch.crates-io]\n'"$patches"

echo "-- a user's own kernels, by package, from their committed PTX"
own_kernels own-by-package 'version = "0.1"'
printf '[patch.crates-io]\n%s' "$patches" >>Cargo.toml
cp "$scratch/own-by-git/kernels.ptx" .
cargo test --quiet
echo "Every route works."
