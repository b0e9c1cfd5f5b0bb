"""The functions that take the place of chains. Autograd traces them, so they never run on real tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _activations, _conv, _conv_norm, _norm
from .._operators import Context, autocast, operators
from .formats import to_channels_last, to_contiguous
from .steps import Window

# PyTorch's own backward passes of these read their output. After any other activation, a model may overwrite that.
_KEEP_OUTPUT = "relu", "sigmoid", "tanh"
# A convolution's bias, and the running mean and variance, the weight, the bias and ε of the normalisation after it.
Foldable: TypeAlias = tuple[Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None, float]
# An activation, its slope, and any bias before it.
Earlier: TypeAlias = tuple[_activations.Name, float | None, Tensor | None]
# From so many layers on, concatenating each kind of their vectors takes fewer launches than folding them one by one.
LEAST_CONCATENATED_LAYERS = 6


def conv(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: _conv.Geometry,
    channels_last: bool,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    hands_over: bool = False,
    earlier: Earlier | None = None,
) -> Tensor:
    """A convolution, any `fold` as its scale and bias, and what follows them.

    One that `hands_over` gets the gradient of its activation's input in place of its output's. The next convolution,
    whose `earlier` layer it is, computes that and, unless this one has a scale, its bias's gradient.
    """
    input, weight = _image(autocast(input), channels_last), _filter(weight, channels_last)
    residual = None if residual is None else _image(residual, channels_last)
    if bias is not None and scale is None:
        bias = autocast(bias)
    tensors = input, weight, bias, residual, scale
    keeps_input = activation is not None and (residual_last or activation not in _KEEP_OUTPUT) and not hands_over
    saves = keeps_input and _conv._is_trained(tensors)
    options = _conv._Options.packable(geometry, activation, slope, residual_last, saves, channels_last)
    earlier_activation, earlier_slope, earlier_bias = earlier or (None, None, None)
    through = _conv._Options.packable(
        geometry, earlier_activation, earlier_slope, False, False, _conv._is_channels_last(input)
    )
    output: Tensor = _Conv.apply(*tensors, *options, hands_over, through, earlier_bias)[0]
    return output


def _image(tensor: Tensor, channels_last: bool) -> Tensor:
    """A call's input or residual. Inductor can make it channels-last in the kernel that computes it."""
    return to_channels_last(tensor) if channels_last else tensor


def _filter(weight: Tensor, channels_last: bool) -> Tensor:
    """A weight after autocast. The call repacks it faster than Inductor, unless that has a cast or a gradient to do."""
    cast = autocast(weight)
    return _image(cast, channels_last and weight.dim() > 3 and (cast is not weight or _conv._is_trained([weight])))


def fold(layers: Sequence[Foldable], dtype: torch.dtype) -> list[Tensor]:
    """Each layer's scale and bias in turn.

    Several layers have one ε, and their vectors of each kind have one type and need no gradient.
    """
    if len(layers) < LEAST_CONCATENATED_LAYERS:
        return [term for layer in layers for term in _folded(layer, dtype)]
    *kinds, eps = zip(*layers, strict=True)
    together: Any = (
        *(None if vectors[0] is None else operators.concatenate.default(vectors) for vectors in kinds),
        eps[0],
    )
    sizes = [mean.size(0) for _, mean, *_ in layers]
    # Inductor stores what `as_strided` reads, where it would compute each layer's part in a launch of its own.
    terms = (term.as_strided(term.shape, [1]).split(sizes) for term in _folded(together, dtype))
    return [term for pair in zip(*terms, strict=True) for term in pair]


def _folded(layer: Foldable, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scale and the bias that stand for a convolution's bias and a batch normalisation in evaluation mode."""
    conv_bias, mean, variance, weight, bias, eps = layer
    scale = (variance.to(dtype) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.to(dtype)
    shift = scale * (-mean.to(dtype) if conv_bias is None else conv_bias.to(dtype) - mean.to(dtype))
    return scale, shift if bias is None else shift + bias.to(dtype)


class _Conv(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """`register_autograd` could not join its backward pass to its neighbours'."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
        *own, hands_over, ctx.through, _ = arguments
        tensors, options = own[:5], _conv._Options._make(own[5:])
        results: tuple[Tensor, Tensor] = operators.conv_or_fallback.default(*tensors, options.packed, options.slope)
        if hands_over:
            # What is not saved gets no gradient here.
            options, tensors[2] = options._replace(activation=0), None if tensors[4] is None else tensors[2]
        _conv._save(ctx, [*tensors, *options], results, leaves_activation_to_inductor=True)
        return results

    @staticmethod
    def backward(ctx: Context, of_output: Tensor | None, of_saved: Tensor | None) -> tuple[Tensor | None, ...]:
        through, wants_bias, of_earlier_bias = ctx.through, ctx.needs_input_grad[-1], None

        def go_through(*arguments: Any) -> Sequence[Tensor | None]:  # noqa: ANN401
            nonlocal of_earlier_bias
            gradient, input, weight, options, (wants_input, *wanted) = arguments
            tensors, of_input = (gradient, input, weight), None
            if wants_input:
                operator = operators.pre_activation_gradient_or_fallback
                of_input, of_earlier_bias = operator.default(*tensors, through.packed, through.slope, wants_bias)
            return of_input, *_conv._convolution_backward(*tensors, options, [False, *wanted])[1:]

        gradients = _conv._backward(ctx, of_output, of_saved, go_through if through.activation else None)
        return *gradients, None, None, of_earlier_bias if wants_bias else None


def norm(
    *,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    channels_last: bool,
    convolution: tuple[Tensor, Tensor | None, _conv.Geometry] | None = None,
    groups: int | None = None,
    running: tuple[Tensor | None, Tensor | None] = (None, None),
    momentum: float = 0.0,
    residual: Tensor | None = None,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    forwards_input: bool = False,
) -> Tensor | list[Tensor]:
    """Group normalisation or, without `groups`, batch normalisation in training mode, and what follows it.

    With the weight, the bias and the geometry of a `convolution`, it normalises that of the input. If it then
    `forwards_input`, it also returns that for its other user, and its data gradient adds that user's.
    """
    # The backward pass may read the residual, which the model is free to overwrite. Inductor drops a needless copy.
    residual = None if residual is None else _image(residual.clone(), channels_last)
    input = _image(input if convolution is None else autocast(input), channels_last)
    if convolution is not None:
        conv = _conv._Options.packable(convolution[2], activation, slope, residual_last, False, channels_last)
        tensors = input, _filter(convolution[0], channels_last), convolution[1], weight, bias, residual, *running
        both = _conv_norm._Options(conv, groups, eps, momentum, falls_back=True)
        results = _conv_norm._conv_norm(tensors, both, forwards_input)
        return results if forwards_input else results[0]
    options = _norm._Options(groups, True, eps, _activations.index(activation, slope), slope, channels_last)
    return _norm._norm(input, weight, bias, residual, *running, options, momentum, residual_last, falls_back=True)


def max_pool(*, input: Tensor, window: Window, is_moved: bool) -> Tensor:
    """PyTorch's keeps its input for the backward pass, which reads only its shape.

    If the layer before `is_moved` to channels last, so are the indices.
    """
    output: Tensor = _MaxPool.apply(_image(input, is_moved), window)
    return to_contiguous(output) if is_moved else output


class _MaxPool(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Context, input: Tensor, window: Window) -> Tensor:
        ctx.name, ctx.window = f"max_pool{len(window[0])}d_with_indices", window
        ctx.shape, ctx.strides = input.shape, input.stride()
        output: Tensor
        output, indices = getattr(torch.ops.aten, ctx.name)(input, *window)
        ctx.save_for_backward(indices)
        return output

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        like_input = gradient.new_empty_strided(ctx.shape, ctx.strides)
        backward = getattr(torch.ops.aten, f"{ctx.name}_backward")
        return backward(gradient, like_input, *ctx.window, *ctx.saved_tensors), None
