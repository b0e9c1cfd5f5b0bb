#!/usr/bin/env bash
# Checks, on Linux, that the header and the library agree. The argument is the folder that holds the library.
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

# Builds and runs an example, which must print the second argument.
example() {
    cc -std=c11 "${strict[@]}" -I"$capi/include" "$capi/examples/$1.c" -o "$scratch/$1" \
        -L"$lib" -Wl,-rpath,"$lib" -lwarpweft_capi
    "$scratch/$1" >"$scratch/printed"
    diff -u <(echo "$2") "$scratch/printed"
}
example conv "0 2 5 3"
example sddmm "12 7 34; 10 1 11 2"
echo "The header declares the library's $(wc -l <"$scratch/exported") functions, and the examples are right."
