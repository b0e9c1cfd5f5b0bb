"""`warpweft.conv`."""

from functools import partial

import pytest
import torch
import warpweft
from support import DEVICE, channels_last, check, counts, every_dtype, random
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

NAMESAKES = ["relu", "silu", "gelu", "leaky_relu", "elu", "relu6", "hardswish", "sigmoid", "tanh"]
ACTIVATIONS = {name: getattr(functional, name) for name in NAMESAKES} | {
    None: lambda x: x,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def fused(x: Tensor, w: Tensor, bias: Tensor, residual: Tensor, activation: str | None = "relu") -> Tensor:
    return warpweft.conv(x, w, bias, padding=1, alpha=0.25, residual=residual, beta=-2, activation=activation)


def unfused(x: Tensor, w: Tensor, bias: Tensor, residual: Tensor, activation: str | None = "relu") -> Tensor:
    return ACTIVATIONS[activation](0.25 * functional.conv2d(x, w, padding=1) - 2 * residual + bias[:, None, None])


def operands(dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [random(*shape, dtype=dtype) for shape in [(2, 4, 5, 5), (8, 4, 3, 3), (8,), (2, 8, 5, 5)]]


@every_activation
@every_dtype
def test_the_whole_epilogue(activation: str | None, dtype: torch.dtype) -> None:
    check(partial(fused, activation=activation), *operands(dtype), reference=partial(unfused, activation=activation))


def test_it_is_one_call_in_the_inputs_layout_whatever_the_residuals() -> None:
    x, *others = operands()
    assert fused(channels_last(x), *others).is_contiguous(memory_format=torch.channels_last)
    assert counts() == (1, 0)
    check(fused, channels_last(x), *others, reference=unfused)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_transposed_layer(rank: int) -> None:
    options = {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2, "dilation": 2}
    reference = partial(getattr(functional, f"conv_transpose{rank}d"), **options)
    x, w = channels_last(random(1, 4, *[3] * rank)), random(4, 3, *[2] * rank)
    check(partial(warpweft.conv, transposed=True, **options), x, w, random(6), reference=reference)


@every_activation
def test_numerical_gradients(activation: str | None) -> None:
    leaves = [operand.requires_grad_() for operand in operands(torch.float64)]
    assert gradcheck(partial(fused, activation=activation), leaves, fast_mode=True)
    assert gradgradcheck(partial(fused, activation=activation), leaves, fast_mode=True)


@pytest.mark.parametrize(("activation", "is_last"), [(0, False), (1, True), (2, False), (3, True)])
def test_opcheck(activation: int, is_last: bool) -> None:
    x, w, bias, residual = (operand.requires_grad_() for operand in operands())
    tensors = (x, w, bias, residual, random(8).requires_grad_()) if activation else (x, w, None, None, None)
    epilogue = 0.5, 2.0, activation, None, activation == 2, activation > 1, False
    arguments = *tensors, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [], 0, *epilogue, is_last
    assert set(torch.library.opcheck(torch.ops.warpweft.conv.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("has_bias", [False, True])
def test_opcheck_of_the_activations_gradient(has_bias: bool) -> None:
    arguments = random(2, 8, 5).half(), random(2, 8, 5).half(), 4, 0.5, True, has_bias, True, has_bias
    assert set(torch.library.opcheck(torch.ops.warpweft.activation_gradient.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("activation", "slope"), [("leaky_relu", 0.25), ("elu", -0.5)])
def test_a_scale_a_bias_for_each_image_and_the_residual_last(transposed: bool, activation: str, slope: float) -> None:
    def ours(x: Tensor, w: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        terms = {"alpha": 0.5, "scale": scale, "residual": residual, "beta": 2, "residual_last": True}
        return warpweft.conv(x, w, bias, 1, 1, 1, 2, transposed=transposed, activation=activation, slope=slope, **terms)

    def theirs(x: Tensor, w: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        convolved = (functional.conv_transpose1d if transposed else functional.conv1d)(x, w, padding=1, groups=2)
        return ACTIVATIONS[activation](0.5 * scale[:, None] * convolved + bias[..., None], slope) + 2 * residual

    shapes = [(2, 4, 5), (4, 3, 3) if transposed else (6, 2, 3), (6,), (2, 6), (2, 6, 5)]
    check(ours, *(random(*shape) for shape in shapes), reference=theirs)
    assert gradgradcheck(ours, [random(*shape).double().requires_grad_() for shape in shapes], fast_mode=True)


@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_16_bit_operands_take_terms_and_give_results_in_f32(out_dtype: torch.dtype | None) -> None:
    # The sums are exact, and the terms need more bits than the operands have.
    x, w = (torch.ones(*shape, dtype=torch.bfloat16, device=DEVICE) for shape in [(1, 1, 259), (1, 1, 3)])
    scale, bias = (torch.tensor([value], device=DEVICE, requires_grad=True) for value in (257.0, -770.0))
    y = warpweft.conv(x, w, bias, scale=scale, activation="relu", out_dtype=out_dtype)
    assert y.dtype == (out_dtype or torch.bfloat16)
    assert y.eq(1).all()
    y.sum().backward()
    assert (bias.grad.dtype, bias.grad.item()) == (torch.float32, 257)
    assert scale.grad.item() == pytest.approx(771, rel=2**-7)


def test_it_compiles_without_a_break() -> None:
    x, *others = operands()
    check(torch.compile(fused, backend="aot_eager", fullgraph=True), channels_last(x), *others, reference=unfused)


def test_autocast() -> None:
    with torch.autocast(DEVICE, torch.bfloat16):
        assert fused(*operands()).dtype == torch.bfloat16
        assert fused(*operands(torch.float64)).dtype == torch.float64


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "mish"}, ValueError, "the activation is 'mish'"),
        ({"activation": "relu", "slope": 0.5}, ValueError, "the slope is 0.5"),
        ({"out_dtype": torch.float64}, ValueError, "out_dtype is torch.float64"),
        ({"scale": random(7)}, RuntimeError, r"the scale is \[7\], but must be \[8\]"),
        ({"bias": random(3, 8)}, RuntimeError, r"the bias is \[3, 8\], but must be \[2, 8\]"),
        ({"output_padding": 1}, ValueError, "only a transposed convolution"),
        ({"padding_mode": "edge"}, ValueError, "the padding mode is 'edge'"),
        ({"padding": [(1, 2, 3)]}, ValueError, "one number or a pair"),
        ({"padding": [(1, 2)] * 3}, RuntimeError, "there are 2 spatial axes"),
        ({"padding": 5, "padding_mode": "reflect"}, RuntimeError, "must be less than the input's size of 5"),
        ({"padding": -3}, RuntimeError, "removes more than the input's 5 elements"),
        ({"stride": 0}, RuntimeError, "the stride along spatial axis 0 is 0"),
        ({"padding": (1, 1, 1)}, RuntimeError, "there are 2 spatial axes"),
        ({"groups": 2}, RuntimeError, "takes 4 channels"),
        ({"bias": random(7)}, RuntimeError, r"the bias is \[7\], but must be \[8\]"),
        ({"residual": random(2, 8, 5, 5)}, RuntimeError, r"must be \[2, 8, 3, 3\]"),
        ({"residual": random(2, 8, 3, 3).half()}, RuntimeError, "the residual is not f32"),
    ],
)
def test_errors_name_their_cause(changes: dict[str, object], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        warpweft.conv(*operands()[:2], **changes)


def test_cpu_tensors_need_the_emulator() -> None:
    with warpweft.enable(), pytest.raises(RuntimeError, match="CPU tensors need the emulator"):
        warpweft.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 2))


def test_a_scale_past_f16s_range_gives_a_finite_gradient() -> None:
    x = torch.full((1, 1, 4), 1e-3, dtype=torch.float16, device=DEVICE, requires_grad=True)
    weight, scale = x.new_ones(1, 1, 1), torch.tensor([1e5], device=DEVICE)
    warpweft.conv(x, weight, scale=scale).backward(x.detach())
    torch.testing.assert_close(x.grad, torch.full_like(x, 100), rtol=2e-3, atol=0)
