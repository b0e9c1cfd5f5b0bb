// Convolves a row of four numbers, adds a bias and applies ReLU. It uses an emulated device, whose memory is the
// host's. For a GPU, call ww_device_create_cuda, and pass device pointers and a stream.
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "warpweft.h"

int main(void) {
    ww_device *device;
    check(ww_device_create_emulated(9, 0, &device));

    const size_t input_shape[] = {1, 1, 4}, filter_shape[] = {1, 1, 3}, padding = 1;
    ww_conv *conv;
    check(ww_conv_create(input_shape, filter_shape, 3, &conv));
    check(ww_conv_set_padding(conv, &padding, &padding, 1));

    ww_ranking *ranking;
    ww_candidate best = WW_CANDIDATE_INIT;
    ww_plan *plan;
    check(ww_conv_rank(conv, WW_PASS_FORWARD, WW_DTYPE_F32, WW_DTYPE_F32, device, &ranking));
    check(ww_ranking_get_candidate(ranking, 0, &best));
    check(ww_ranking_plan(ranking, 0, &plan));
    fprintf(stderr, "warpweft %s chose %s\n", ww_version(), best.description);

    _Alignas(16) const float input[] = {1, 2, 3, 4}, filter[] = {1, 1, 1}, bias[] = {-4};
    _Alignas(16) float output[4];
    void *workspace = malloc(best.workspace_bytes);
    ww_epilogue epilogue = WW_EPILOGUE_INIT;
    epilogue.bias = bias;
    epilogue.activation = WW_ACTIVATION_RELU;
    check(ww_conv_run(plan, input, filter, output, &epilogue, workspace, best.workspace_bytes, NULL));
    printf("%g %g %g %g\n", output[0], output[1], output[2], output[3]);

    free(workspace);
    ww_plan_destroy(plan);
    ww_ranking_destroy(ranking);
    ww_conv_destroy(conv);
    ww_device_destroy(device);
    return EXIT_SUCCESS;
}
