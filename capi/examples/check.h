// How the examples handle a failure.
#include <stdio.h>
#include <stdlib.h>

#include "warpweft.h"

static void check(ww_status status) {
    if (status != WW_OK) {
        fprintf(stderr, "error: %s\n", ww_last_error());
        exit(EXIT_FAILURE);
    }
}
