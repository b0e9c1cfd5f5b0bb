// Scores three edges of a graph, then finds the gradient of A. It uses an emulated device, whose memory is the host's.
// For a GPU, call ww_device_create_cuda, and pass device pointers and a stream.
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "warpweft.h"

int main(void) {
    ww_device *device;
    check(ww_device_create_emulated(9, 0, &device));

    const int32_t offsets[] = {0, 1, 3}, columns[] = {2, 0, 2};
    ww_pattern *pattern;
    ww_sddmm *sddmm;
    check(ww_pattern_create_csr(device, 2, 3, offsets, columns, 3, WW_INDEX_I32, WW_MEMORY_HOST, NULL, &pattern));
    check(ww_sddmm_create(pattern, 2, &sddmm));

    ww_spmm *gradient;
    ww_plan *forward, *backward;
    check(ww_sddmm_plan(sddmm, WW_DTYPE_F32, WW_DTYPE_F32, device, &forward));
    check(ww_sddmm_create_gradient(sddmm, WW_OPERAND_A, &gradient));
    check(ww_spmm_plan(gradient, WW_DTYPE_F32, WW_DTYPE_F32, device, &backward));

    size_t forward_bytes, backward_bytes;
    check(ww_plan_get_workspace_bytes(forward, &forward_bytes));
    check(ww_plan_get_workspace_bytes(backward, &backward_bytes));
    const size_t bytes = forward_bytes > backward_bytes ? forward_bytes : backward_bytes;
    void *workspace = malloc(bytes);

    _Alignas(16) const float a[] = {1, 2, 3, 4}, b[] = {1, 1, 0, 0, 10, 1}, d_scores[] = {1, 1, 1};
    _Alignas(16) float scores[3], d_a[4];
    check(ww_sddmm_run(forward, a, b, scores, NULL, 1.0, 0.0, workspace, bytes, NULL));
    check(ww_spmm_run(backward, d_scores, b, d_a, 1.0, 0.0, workspace, bytes, NULL));
    printf("%g %g %g; %g %g %g %g\n", scores[0], scores[1], scores[2], d_a[0], d_a[1], d_a[2], d_a[3]);

    free(workspace);
    ww_plan_destroy(backward);
    ww_plan_destroy(forward);
    ww_spmm_destroy(gradient);
    ww_sddmm_destroy(sddmm);
    ww_pattern_destroy(pattern);
    ww_device_destroy(device);
    return EXIT_SUCCESS;
}
