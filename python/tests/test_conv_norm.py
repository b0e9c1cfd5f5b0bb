"""`warpweft.conv_norm`, against PyTorch's separate operators."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
import warpweft
from support import DEVICE, assert_close, channels_last, check, counts, every_dtype, random
from torch import Tensor
from torch.nn import functional

SHAPE = 2, 8, 6, 8
every_format = pytest.mark.parametrize("arrange", [Tensor.contiguous, channels_last], ids=["nchw", "nhwc"])


def operands(dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """An input, a filter, a weight, a bias and a residual."""
    return [random(*shape, dtype=dtype) for shape in (SHAPE, (8, 8, 3, 3), (8,), (8,), SHAPE)]


def ours(x: Tensor, f: Tensor, w: Tensor, b: Tensor, r: Tensor, **options: object) -> Tensor:
    return warpweft.conv_norm(x, f, padding=1, weight=w, bias=b, residual=r, activation="silu", **options)


def theirs(x: Tensor, f: Tensor, w: Tensor, b: Tensor, r: Tensor, num_groups: int | None = None) -> Tensor:
    y = functional.conv2d(x, f, padding=1)
    y = functional.group_norm(y, num_groups, w, b) if num_groups else functional.batch_norm(y, None, None, w, b, True)
    return functional.silu(y + r)


@every_dtype
@every_format
@pytest.mark.parametrize("groups", [None, 2])
def test_results_and_gradients(groups: int | None, arrange: Callable[..., Tensor], dtype: torch.dtype) -> None:
    x, *others = operands(dtype)
    # The convolution's result is rounded on the way.
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 4e-3}.get(dtype)
    reference = partial(theirs, num_groups=groups)
    output, *_ = check(partial(ours, num_groups=groups), arrange(x), *others, reference=reference, tolerance=tolerance)
    assert output.stride() == arrange(x).stride()


def test_the_epilogue_finds_the_statistics_of_a_transposed_layer_with_a_bias() -> None:
    x, f, b = channels_last(random(8, 64, 16, 16).half()), random(64, 64, 1, 1).half(), random(64).half()
    updated, exact = ([torch.zeros(64, device=DEVICE), torch.ones(64, device=DEVICE)] for _ in range(2))
    y = warpweft.conv_norm(x, f, b, transposed=True, running_mean=updated[0], running_var=updated[1], momentum=0.25)
    assert all("conv_hopper_stats" in layer.kernels for layer in warpweft.stats().layers), warpweft.stats()
    warpweft.disable()
    convolved = functional.conv_transpose2d(x.double(), f.double(), b.double()).float()
    for actual, expected in zip(
        [y, *updated], [functional.batch_norm(convolved, *exact, None, None, True, 0.25), *exact], strict=True
    ):
        assert_close(actual, expected, 2e-3)


def test_second_derivatives() -> None:
    shapes = (2, 2, 3), (2, 2, 2), (2,), (2,)
    leaves = [random(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradgradcheck(
        lambda x, f, b, w: warpweft.conv_norm(x, f, b, num_groups=1, weight=w, activation="tanh"),
        leaves,
        fast_mode=True,
    )


def test_it_compiles_without_a_graph_break() -> None:
    check(torch.compile(ours, fullgraph=True, backend="aot_eager"), *operands(), reference=theirs)


def test_the_operator_passes_opcheck() -> None:
    x, f, w, b, r = operands(torch.float16)
    options = [0, 1, 1, 0, 0, 0, *[1] * 6, 0, 0]
    arguments = x, f, None, w, b, r, torch.zeros_like(w), torch.ones_like(w), options, None, None, 1e-5, 0.1, False
    torch.library.opcheck(torch.ops.warpweft.conv_norm.default, arguments)


def test_the_benchmark_flag_tunes() -> None:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        warpweft.conv_norm(random(1, 2, 4), random(2, 2, 1))
    assert [layer.kernels.endswith(", tuned") for layer in warpweft.stats().layers] == [True, True]


def test_bad_arguments_are_explained() -> None:
    x, f, w, _, r = operands()
    for options, error, message in (
        ({"num_groups": 3}, RuntimeError, "there are 3 groups"),
        ({"conv_bias": w[:4]}, RuntimeError, r"the bias is \[4\], but must be \[8\]"),
        ({"residual": r}, RuntimeError, r"the residual is \[2, 8, 6, 8\], but must be \[2, 8, 4, 6\]"),
        ({"output_padding": 1}, ValueError, "only a transposed convolution"),
        ({"running_mean": w}, RuntimeError, "they go together"),
    ):
        with pytest.raises(error, match=message):
            warpweft.conv_norm(x, f, **options)
    assert counts() == (0, 0)
