"""Convolution with a fused epilogue: the function, and its operators' shapes and gradients."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._operators import Context, autocast, operators

# The operators take indices into these.
_ACTIVATIONS = (None, "relu", "silu", "gelu")
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Options(NamedTuple):
    """The operator's arguments after its four tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    # The padding before and after each axis in turn, if PyTorch's operators cannot describe it. `padding` is then 0.
    sides: list[int]
    padding_mode: int
    alpha: float
    beta: float
    activation: int
    channels_last: bool

    @property
    def geometry(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """Those that PyTorch's convolution operators take too."""
        return self[:6]

    @property
    def layer(self) -> tuple[object, ...]:
        """Those that `conv_gradient` takes too."""
        return *self.geometry, self.sides, self.padding_mode, self.channels_last


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    alpha: float = 1.0,
    residual: Tensor | None = None,
    beta: float = 1.0,
    activation: Literal["relu", "silu", "gelu"] | None = None,
) -> Tensor:
    """Computes `activation(alpha * convolution + beta * residual + bias)`, with no extra pass over memory.

    The input has a batch, channels and one to three spatial axes, and the other positional arguments are those of
    `torch.nn.functional.conv2d`. The residual has the result's shape. The result is channels-last if the input or the
    weight is. Gradients are calls of PyTorch's operators, so they run on warpweft while it is enabled.

    An axis's padding may be a pair `(before, after)`, and a negative amount crops the input. The modes are those of
    `torch.nn.Conv2d`. PyTorch's operators have no such padding, so its gradients always run on warpweft.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation is {activation!r}, but must be one of {_ACTIVATIONS}")
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"the padding mode is {padding_mode!r}, but must be one of {_PADDING_MODES}")
    rank = input.dim() - 2
    strides, dilations, output_paddings = (
        [value] * rank if isinstance(value, int) else list(value) for value in (stride, dilation, output_padding)
    )
    paddings, sides = _paddings_and_sides(padding, padding_mode, rank)
    if not transposed and any(output_paddings):
        raise ValueError(f"the output padding is {output_padding}, but only a transposed convolution has any")
    tensors = [None if tensor is None else autocast(tensor) for tensor in (input, weight, bias, residual)]
    geometry = (
        strides,
        paddings,
        dilations,
        transposed,
        output_paddings,
        groups,
        sides,
        _PADDING_MODES.index(padding_mode),
    )
    channels_last = _is_channels_last(input) or _is_channels_last(weight)
    output: Tensor = operators.conv.default(
        *tensors, *geometry, alpha, beta, _ACTIVATIONS.index(activation), channels_last
    )
    return output


def _paddings_and_sides(
    padding: int | Sequence[int | tuple[int, int]], mode: str, rank: int
) -> tuple[list[int], list[int]]:
    """The padding of each axis if PyTorch's operators take it, and otherwise zeros and that of each side."""
    if mode == "zeros" and isinstance(padding, int) and padding >= 0:
        return [padding] * rank, []
    each = [padding] if isinstance(padding, int) else padding
    pairs = [axis if isinstance(axis, (tuple, list)) else (axis, axis) for axis in each]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"the padding is {padding}, but each axis must have one number or a pair (before, after)")
    pairs = pairs * rank if len(pairs) == 1 else pairs
    if mode == "zeros" and all(0 <= before == after for before, after in pairs):
        return [before for before, _ in pairs], []
    return [0] * rank, [amount for pair in pairs for amount in pair]


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 2 and tensor.stride(1) == 1 and tensor.size(1) > 1 and not tensor.is_contiguous()


def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *arguments: object) -> Tensor:
    options = _Options._make(arguments)
    added = [before + after for before, after in zip(options.sides[::2], options.sides[1::2], strict=True)]
    if added and not options.transposed:
        input = input.new_empty(_resized(input.shape, added))
    shape = list(torch.convolution(input, weight, bias, *options.geometry).shape)
    if added and options.transposed:
        shape = _resized(shape, [-amount for amount in added])
    return _empty(input, shape, options.channels_last)


def _resized(shape: Sequence[int], changes: Sequence[int]) -> list[int]:
    """A shape whose spatial axes have changed by so much."""
    return [*shape[:2], *(size + change for size, change in zip(shape[2:], changes, strict=True))]


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    outer, channels, *spatial = shape
    return like.new_empty([outer, *spatial, channels]).movedim(-1, 1) if channels_last else like.new_empty(shape)


def _save(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    input, weight, bias, residual, *arguments = inputs
    ctx.options = _Options._make(arguments)
    # ReLU's derivative follows from its output. The other activations need their input, which is computed again.
    activation = _ACTIVATIONS[ctx.options.activation]
    extra = () if activation is None else (output,) if activation == "relu" else (bias, residual)
    ctx.save_for_backward(input, weight, *extra)


def _before_activation(gradient: Tensor, saved: Sequence[Tensor], options: _Options) -> Tensor:
    """The gradient of the activation's input, given that of its output."""
    activation = _ACTIVATIONS[options.activation]
    result: Tensor = gradient
    if activation == "relu":
        result = torch.ops.aten.threshold_backward(gradient, saved[2], 0)
    elif activation is not None:
        linear = operators.conv.default(*saved, *options._replace(activation=0))
        if activation == "gelu":
            result = torch.ops.aten.gelu_backward(gradient, linear)
        elif torch.is_grad_enabled():
            # `silu_backward` has no derivative of its own.
            sigmoid = linear.sigmoid()
            result = gradient * sigmoid * (1 + linear * (1 - sigmoid))
        else:
            result = torch.ops.aten.silu_backward(gradient, linear)
    return result


def _backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    options, saved = ctx.options, ctx.saved_tensors
    gradient = _before_activation(gradient, saved, options)
    *wanted, wants_residual = ctx.needs_input_grad[:4]
    of_input = of_weight = of_bias = None
    if options.sides:
        of_input, of_weight = (
            operators.conv_gradient.default(gradient, *saved[:2], *options.layer, is_of_weight) if is_wanted else None
            for is_wanted, is_of_weight in zip(wanted[:2], (False, True), strict=True)
        )
        of_bias = gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None
    elif any(wanted):
        of_input, of_weight, of_bias = torch.ops.aten.convolution_backward(
            gradient, saved[0], saved[1], [gradient.size(1)], *options.geometry, wanted
        )
    return (
        _scaled(of_input, options.alpha) if wanted[0] else None,
        _scaled(of_weight, options.alpha) if wanted[1] else None,
        of_bias if wanted[2] else None,
        _scaled(gradient, options.beta) if wants_residual else None,
        *[None] * len(options),
    )


def _scaled(tensor: Tensor | None, factor: float) -> Tensor | None:
    return tensor if tensor is None or factor == 1 else tensor * factor


def _fake_gradient(gradient: Tensor, input: Tensor, weight: Tensor, *arguments: object) -> Tensor:
    *_, channels_last, is_of_weight = arguments
    return _empty(gradient, (weight if is_of_weight else input).shape, bool(channels_last))


def _save_for_gradient(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    *ctx.layer, ctx.is_of_weight = inputs[3:]


def _backward_of_gradient(ctx: Context, outer: Tensor) -> tuple[Tensor | None, ...]:
    """Each of a layer's three passes is linear in both of its operands, so its gradients are the other two passes."""
    gradient, *operands = ctx.saved_tensors
    own, other = (1, 0) if ctx.is_of_weight else (0, 1)
    operands[own] = outer
    *geometry, channels_last = ctx.layer
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        results[0] = operators.conv.default(*operands, None, None, *geometry, 1.0, 0.0, 0, channels_last)
    if ctx.needs_input_grad[1 + other]:
        results[1 + other] = operators.conv_gradient.default(gradient, *operands, *ctx.layer, not ctx.is_of_weight)
    return tuple(results)


torch.library.register_fake("warpweft::conv_gradient", _fake_gradient)
torch.library.register_autograd("warpweft::conv_gradient", _backward_of_gradient, setup_context=_save_for_gradient)
torch.library.register_fake("warpweft::conv", _fake)
torch.library.register_autograd("warpweft::conv", _backward, setup_context=_save)
