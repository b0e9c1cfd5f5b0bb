"""The padding of `warpweft.conv`, against `pad` and then a convolution."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
import warpweft
from support import channels_last, check, every_dtype, random
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

Pairs = list[tuple[int, int]]
every_mode = pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])


def padded(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, padding: Pairs, padding_mode: str, **options: object
) -> Tensor:
    amounts = [amount for pair in reversed(padding) for amount in pair]
    x = functional.pad(x, amounts, "constant" if padding_mode == "zeros" else padding_mode)
    return getattr(functional, f"conv{x.dim() - 2}d")(x, w, bias, **options)


def compare(*operands: Tensor, function: Callable[..., Tensor] = warpweft.conv, **options: object) -> None:
    check(partial(function, **options), *operands, reference=partial(padded, **options))


@every_mode
@pytest.mark.parametrize("padding", [[(-2, 3)], [(2, 1), (1, -1)], [(1, 1), (-1, 2), (0, 2)]], ids=len)
def test_each_mode_and_rank(mode: str, padding: Pairs) -> None:
    rank = len(padding)
    x, w = random(2, 4, *[7, 5, 4][:rank]), random(6, 2, *[3, 2, 2][:rank])
    compare(x, w, random(6), padding=padding, padding_mode=mode, groups=2, stride=[2, 1, 2][:rank])
    compare(channels_last(x), w, padding=padding, padding_mode=mode, groups=2, dilation=2)


@every_dtype
def test_each_type(dtype: torch.dtype) -> None:
    x, w = random(2, 8, 6, 6, dtype=dtype), random(8, 8, 3, 3, dtype=dtype)
    compare(x, w, random(8, dtype=dtype), padding=[(1, 1), (1, 1)], padding_mode="reflect")


def test_one_amount_serves_all_axes() -> None:
    layer, x = torch.nn.Conv2d(2, 2, 3, padding=2, padding_mode="circular"), random(1, 2, 4, 4)
    result = warpweft.conv(x, layer.to(x.device).weight, layer.bias, padding=2, padding_mode="circular")
    torch.testing.assert_close(result, layer(x))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_uneven_padding_trims_a_transposed_layer(is_compiled: bool) -> None:
    def ours(x: Tensor, w: Tensor) -> Tensor:
        return warpweft.conv(x, w, stride=2, padding=[(2, 1)], transposed=True)

    def theirs(x: Tensor, w: Tensor) -> Tensor:
        return functional.conv_transpose1d(x, w, stride=2)[..., 2:-1]

    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    check(function, random(2, 3, 5), random(3, 2, 4), reference=theirs)


def test_numerical_gradients_with_an_epilogue() -> None:
    leaves = [random(*shape, dtype=torch.float64).requires_grad_() for shape in [(2, 2, 5, 4), (3, 2, 3, 3), (3,)]]
    function = partial(warpweft.conv, padding=[(-1, 2), 1], padding_mode="reflect", alpha=0.5, activation="silu")
    assert gradcheck(function, leaves, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("is_of_weight", [False, True])
def test_opcheck(is_of_weight: bool) -> None:
    tensors = [random(*shape).requires_grad_() for shape in [(2, 3, 4), (2, 2, 5), (3, 2, 3)]]
    arguments = *tensors, [1], [0], [1], False, [0], 1, [-1, 2], 1, True, is_of_weight
    assert set(torch.library.opcheck(torch.ops.warpweft.conv_gradient.default, arguments).values()) == {"SUCCESS"}


def test_it_compiles_without_a_break() -> None:
    compiled = torch.compile(warpweft.conv, backend="aot_eager", fullgraph=True)
    x, w = channels_last(random(2, 4, 5, 5)), random(4, 4, 3, 3)
    compare(x, w, random(4), function=compiled, padding=[(1, -1), (2, 2)], padding_mode="replicate")
