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

cc -std=c11 "${strict[@]}" -I"$capi/include" "$capi/examples/conv.c" -o "$scratch/conv" \
    -L"$lib" -Wl,-rpath,"$lib" -lwarpweft_capi
"$scratch/conv" >"$scratch/printed"
diff -u <(echo "0 2 5 3") "$scratch/printed"
echo "The header declares the library's $(wc -l <"$scratch/exported") functions, and the example is right."
