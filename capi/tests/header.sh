#!/usr/bin/env bash
# Checks, on Linux, that the header and the libraries agree. The argument is the folder that holds them.
set -euo pipefail
capi=$(cd "$(dirname "$0")/.." && pwd)
lib=$(cd "${1:?usage: header.sh LIBRARY_FOLDER}" && pwd)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
strict=(-Wall -Wextra -Wpedantic -Werror)

cc -std=c99 "${strict[@]}" -fsyntax-only -x c "$capi/include/warpweft.h"
c++ -std=c++11 "${strict[@]}" -fsyntax-only -x c++ "$capi/include/warpweft.h"

cc -E -P "$capi/include/warpweft.h" | grep -oE '\bww_\w+\(' | tr -d '(' | sort >"$scratch/declared"
nm --dynamic --defined-only --format=just-symbols "$lib/libwarpweft_capi.so" | sort >"$scratch/exported"
diff -u "$scratch/declared" "$scratch/exported"

# Builds and runs an example with the shared library and with the static one. It must print the second argument.
example() {
    local compile=(cc -std=c11 "${strict[@]}" -I"$capi/include" "$capi/examples/$1.c")
    "${compile[@]}" -o "$scratch/shared" -L"$lib" -Wl,-rpath,"$lib" -lwarpweft_capi
    "${compile[@]}" -o "$scratch/static" "$lib/libwarpweft_capi.a" -lm -ldl -lpthread
    for program in shared static; do
        "$scratch/$program" >"$scratch/printed"
        diff -u <(echo "$2") "$scratch/printed"
    done
}
example conv "0 2 5 3"
example sddmm "12 7 34; 10 1 11 2"
echo "The header declares the library's $(wc -l <"$scratch/exported") functions, and the examples are right."
