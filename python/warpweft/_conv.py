"""Convolution with a fused epilogue: the function, and its operators' shapes and gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from . import _activations
from ._operators import Context, autocast, operators

# The operators take indices into this.
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
# The last arguments of `torch.convolution`.
Geometry: TypeAlias = tuple[list[int], list[int], list[int], bool, list[int], int]


class _Options(NamedTuple):
    """The operator's arguments after its five tensors."""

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
    slope: float | None
    is_residual_last: bool
    # Whether the operator's second result is the activation's input. Otherwise it is empty.
    saves_pre_activation: bool
    is_output_f32: bool
    channels_last: bool

    @property
    def geometry(self) -> Geometry:
        """Those that PyTorch's convolution operators take too."""
        return self[:6]

    @property
    def layer(self) -> tuple[object, ...]:
        """Those that `conv_gradient` takes too."""
        return *self.geometry, self.sides, self.padding_mode, self.channels_last

    @property
    def packed(self) -> list[int]:
        """The operator of compiled graphs takes this list and the slope. The other options do not vary there."""
        epilogue = self.activation, self.is_residual_last, self.saves_pre_activation, self.channels_last
        lists = *self.stride, *self.padding, *self.dilation, *self.output_padding
        return [int(each) for each in (self.transposed, self.groups, *epilogue, *lists)]

    @staticmethod
    def packable(
        geometry: Geometry,
        activation: str | None,
        slope: float | None,
        is_residual_last: bool,
        saves: bool,
        channels_last: bool,
    ) -> "_Options":
        """With the defaults of all that is not `packed`."""
        epilogue = 1.0, 1.0, _activations.index(activation, slope), slope, is_residual_last, saves, False
        return _Options._make((*geometry, [], 0, *epilogue, channels_last))

    @staticmethod
    def unpacked(packed: list[int], slope: float | None) -> "_Options":
        transposed, groups, activation, is_residual_last, saves, channels_last, *lists = packed
        rank = len(lists) // 4
        stride, padding, dilation, output_padding = (lists[i * rank : (i + 1) * rank] for i in range(4))
        geometry = stride, padding, dilation, bool(transposed), output_padding, groups
        flags = bool(is_residual_last), bool(saves), bool(channels_last)
        return _Options.packable(geometry, _activations.NAMES[activation], slope, *flags)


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
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    beta: float = 1.0,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `activation(alpha * scale * convolution + beta * residual + bias)`, with no extra pass over memory.

    The input has a batch, channels and one to three spatial axes, and the other positional arguments are those of
    `torch.nn.functional.conv2d`. The residual has the result's shape. The result is channels-last if the input or the
    weight is. Gradients are calls of PyTorch's operators, so they run on warpweft while it is enabled.

    The scale has a value for each output channel, and the bias those or a row of them for each image. Either may be
    float32 with 16-bit operands, and so may `out_dtype`. With `residual_last`, the residual is added after the
    activation. `slope` is leaky ReLU's negative slope or ELU's alpha, and defaults to PyTorch's.

    An axis's padding may be a pair `(before, after)`, and a negative amount crops the input. The modes are those of
    `torch.nn.Conv2d`. PyTorch's operators have no such padding, so its gradients always run on warpweft.
    """
    function = _activations.index(activation, slope)
    geometry = _geometry(input, stride, padding, dilation, groups, padding_mode, transposed, output_padding)
    input, weight = autocast(input), autocast(weight)
    is_output_f32 = out_dtype == torch.float32 and input.dtype.itemsize == 2
    if out_dtype not in (None, input.dtype) and not is_output_f32:
        raise ValueError(f"out_dtype is {out_dtype}, but must be the input's {input.dtype} or, for 16 bits, float32")
    convert = Tensor.float if is_output_f32 else autocast
    bias, residual = (None if tensor is None else convert(tensor) for tensor in (bias, residual))
    tensors = input, weight, bias, residual, scale if scale is None or scale.dtype == torch.float32 else convert(scale)
    is_residual_last = residual_last and residual is not None and activation is not None
    saves = _is_trained(tensors) and (is_residual_last or not _activations.follows_from_output(activation, slope))
    channels_last = _is_channels_last(input) or _is_channels_last(weight)
    epilogue = alpha, beta, function, slope, is_residual_last, saves, is_output_f32
    output: Tensor = operators.conv.default(*tensors, *geometry, *epilogue, channels_last)[0]
    return output


def _geometry(
    input: Tensor,
    stride: int | Sequence[int],
    padding: int | Sequence[int | tuple[int, int]],
    dilation: int | Sequence[int],
    groups: int,
    padding_mode: str,
    transposed: bool,
    output_padding: int | Sequence[int],
) -> tuple[list[int], list[int], list[int], bool, list[int], int, list[int], int]:
    """The first eight of the `_Options`."""
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"the padding mode is {padding_mode!r}, but must be one of {_PADDING_MODES}")
    rank = input.dim() - 2
    strides, dilations, output_paddings = (_by_axis(sizes, rank) for sizes in (stride, dilation, output_padding))
    paddings, sides = _paddings_and_sides(padding, padding_mode, rank)
    _check_output_padding(output_paddings, transposed)
    return strides, paddings, dilations, transposed, output_paddings, groups, sides, _PADDING_MODES.index(padding_mode)


def _by_axis(sizes: int | Sequence[int], rank: int) -> list[int]:
    each = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return each * rank if len(each) == 1 else each


def _check_output_padding(output_padding: list[int], transposed: bool) -> None:
    if not transposed and any(output_padding):
        raise ValueError(f"the output padding is {output_padding}, but only a transposed convolution has any")


def _is_trained(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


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


def _channels_last(tensor: Tensor) -> Tensor:
    """As `contiguous` in that format, but for any rank."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _fake(input: Tensor, weight: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    options = _Options._make(arguments[3:])
    shape = _output_shape(input, weight, options.geometry, options.sides)
    nothing = input.new_empty(0, dtype=torch.float32 if options.is_output_f32 else None)
    output = _empty(nothing, shape, options.channels_last)
    return output, _empty(nothing, shape, options.channels_last) if options.saves_pre_activation else nothing


def _output_shape(input: Tensor, weight: Tensor, geometry: Sequence[Any], sides: list[int]) -> list[int]:
    """That of a layer on fake tensors."""
    added, transposed = [before + after for before, after in zip(sides[::2], sides[1::2], strict=True)], geometry[3]
    if added and not transposed:
        input = input.new_empty(_resized(input.shape, added))
    shape = list(torch.convolution(input, weight, None, *geometry).shape)
    return _resized(shape, [-amount for amount in added]) if added and transposed else shape


def _resized(shape: Sequence[int], changes: Sequence[int]) -> list[int]:
    """A shape whose spatial axes have changed by so much."""
    return [*shape[:2], *(size + change for size, change in zip(shape[2:], changes, strict=True))]


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    outer, channels, *spatial = shape
    return like.new_empty([outer, *spatial, channels]).movedim(-1, 1) if channels_last else like.new_empty(shape)


def _save(
    ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor | None], leaves_activation_to_inductor: bool = False
) -> None:
    input, weight, bias, _, scale, *arguments = inputs
    ctx.options = options = _Options._make(arguments)
    ctx.bias_dtype, ctx.is_bias_per_image = (None, False) if bias is None else (bias.dtype, bias.dim() == 2)
    ctx.leaves_activation_to_inductor = leaves_activation_to_inductor
    ctx.set_materialize_grads(False)
    if not options.saves_pre_activation and output[1] is not None:
        ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(input, weight, scale, output[options.saves_pre_activation] if options.activation else None)


def _through_activation(ctx: Context, gradient: Tensor, wants_sums: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of the activation's input, given that of its output, and its channels' sums if they come free."""
    options, saved = ctx.options, ctx.saved_tensors[3]
    name, is_output = _activations.NAMES[options.activation], not options.saves_pre_activation
    if name is None:
        return gradient, None
    if torch.is_grad_enabled() or ctx.leaves_activation_to_inductor:
        return _activations.differentiable_backward(gradient, saved, name, options.slope, is_output), None
    sums = wants_sums, ctx.bias_dtype == torch.float32
    result, of_bias = operators.activation_gradient.default(
        gradient, saved, options.activation, options.slope, is_output, *sums, options.channels_last
    )
    return result, of_bias if wants_sums else None


def _backward(
    ctx: Context,
    of_output: Tensor | None,
    of_saved: Tensor | None,
    convolution_backward: Callable[..., Sequence[Tensor | None]] | None = None,
) -> tuple[Tensor | None, ...]:
    """The saved input of the activation has a gradient only on the way to a second derivative."""
    convolution_backward = convolution_backward or _convolution_backward
    options, (input, weight, scale, _) = ctx.options, ctx.saved_tensors
    wants_input, wants_weight, wants_bias, wants_residual, wants_scale = ctx.needs_input_grad[:5]
    wants_bias = wants_bias and ctx.bias_dtype is not None
    gradient, of_bias = of_saved if options.saves_pre_activation else None, None
    if of_output is not None:
        wants_sums = wants_bias and not ctx.is_bias_per_image and gradient is None
        own, of_bias = _through_activation(ctx, of_output, wants_sums)
        gradient = own if gradient is None else own + gradient
    if gradient is None:
        return (None,) * (5 + len(options))
    is_ordinary_bias = ctx.bias_dtype == input.dtype and not ctx.is_bias_per_image and not options.sides
    if wants_bias and of_bias is None and not is_ordinary_bias:
        pixels = range(2, gradient.dim())
        of_bias = gradient.sum([*pixels] if ctx.is_bias_per_image else [0, *pixels], dtype=ctx.bias_dtype)

    # A scale goes into the weight, and its gradient follows from the weight's, so neither costs a pass over the output.
    factors = None if scale is None else _along_output_channels(scale * options.alpha, weight, options)
    # But f16 lacks the range for a scaled weight, so there the output's gradient is scaled instead.
    scales_gradient = wants_input and scale is not None and input.dtype == torch.float16
    wanted = [wants_input and not scales_gradient, wants_weight or wants_scale, wants_bias and of_bias is None]
    of_input, of_weight, of_ordinary_bias = convolution_backward(
        gradient.to(input.dtype), input, _times(weight, factors) if wanted[0] else weight, options, wanted
    )
    if scales_gradient:
        scaled = gradient * (scale * options.alpha).reshape(-1, *[1] * (gradient.dim() - 2))
        of_input = convolution_backward(scaled.to(input.dtype), input, weight, options, [True, False, False])[0]
    of_scale = None
    if wants_scale and factors is not None and of_weight is not None:
        products = (of_weight.to(scale.dtype) * weight).unflatten(0, (options.groups, -1))
        of_scale = products.sum_to_size(factors.shape).flatten() * options.alpha
    alpha = options.alpha if factors is None else 1
    return (
        _scaled(of_input, alpha) if wants_input else None,
        _scaled(_times(of_weight, factors), alpha) if wants_weight and of_weight is not None else None,
        of_ordinary_bias if wanted[2] else of_bias,
        _scaled(of_output if options.is_residual_last else gradient, options.beta) if wants_residual else None,
        of_scale,
        *[None] * len(options),
    )


def _convolution_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, options: _Options, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients of the input, the weight and the bias. With `sides`, the last must not be wanted."""
    results: Sequence[Tensor | None] = [None] * 3
    if options.sides:
        of = partial(operators.conv_gradient.default, gradient, input, weight, *options.layer)
        results = [of(False) if wanted[0] else None, of(True) if wanted[1] else None, None]
    elif any(wanted):
        # In PyTorch 2.14, Inductor copies both images to the order of the weight's axes, which one channel leaves open.
        is_hidden = options.channels_last and weight.size(1) == 1 and is_fake(weight) and not torch.is_grad_enabled()
        operator = (operators if is_hidden else torch.ops.aten).convolution_backward
        results = operator(gradient, input, weight, [gradient.size(1)], *options.geometry, wanted)
    return results


def _along_output_channels(values: Tensor, weight: Tensor, options: _Options) -> Tensor:
    """A value for each output channel, in the shape that broadcasts over a weight whose groups have an axis."""
    channels = [1, -1] if options.transposed else [-1, 1]
    return values.reshape(options.groups, *channels, *[1] * (weight.dim() - 2))


def _times(weight: Tensor, factors: Tensor | None) -> Tensor:
    """A weight or its gradient, times any factors that `_along_output_channels` has shaped."""
    if factors is None:
        return weight
    return (weight.unflatten(0, (factors.size(0), -1)) * factors).flatten(0, 1).to(weight.dtype)


def _fake_activation_gradient(gradient: Tensor, saved: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    *_, has_bias, is_bias_f32, channels_last = arguments
    of_bias = saved.new_empty(saved.size(1) if has_bias else 0, dtype=torch.float32 if is_bias_f32 else None)
    return _empty(saved, saved.shape, bool(channels_last)), of_bias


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
        plain = 1.0, 0.0, 0, None, False, False, False
        results[0] = operators.conv.default(*operands, None, None, None, *geometry, *plain, channels_last)[0]
    if ctx.needs_input_grad[1 + other]:
        results[1 + other] = operators.conv_gradient.default(gradient, *operands, *ctx.layer, not ctx.is_of_weight)
    return tuple(results)


torch.library.register_fake("warpweft::conv_gradient", _fake_gradient)
torch.library.register_autograd("warpweft::conv_gradient", _backward_of_gradient, setup_context=_save_for_gradient)
torch.library.register_fake("warpweft::activation_gradient", _fake_activation_gradient)
torch.library.register_fake("warpweft::conv", _fake)
torch.library.register_autograd("warpweft::conv", _backward, setup_context=_save)
