#!/bin/sh
# Runs every test executable of this bundle, with the GPU tests that `cargo test` skips.
# Arguments go to each executable: `./test.sh gpu` runs the GPU tests alone.
bundle=$(cd "$(dirname "$0")" && pwd) || exit
PATH=$bundle/bin:$PATH
export PATH

failed=
for test in "$bundle"/tests/*; do
    echo "== ${test##*/}"
    "$test" --include-ignored "$@" || failed="$failed ${test##*/}"
done

if [ -n "$failed" ]; then
    echo "FAILED:$failed" >&2
    exit 1
fi
echo "Every test executable passed."
