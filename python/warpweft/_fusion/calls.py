"""The functions that take the place of chains. Autograd traces them, so they never run on real tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _activations, _conv, _conv_norm, _norm
from .._operators import Context, autocast, operators

# PyTorch's own backward passes of these read their output. After any other activation, a model may overwrite that.
_KEEP_OUTPUT = "relu", "sigmoid", "tanh"
# A convolution's bias, and the running mean and variance, the weight, the bias and ε of the normalisation after it.
Foldable: TypeAlias = tuple[Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None, float]
# An activation, its slope, and any bias before it.
Earlier: TypeAlias = tuple[_activations.Name, float | None, Tensor | None]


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
    input, weight = autocast(input), autocast(weight)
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


def fold(layers: Sequence[Foldable], dtype: torch.dtype) -> list[Tensor]:
    """Each layer's scale and bias in turn. Inductor computes the operands of a `foreach` call in one launch."""
    terms = [term for layer in layers for term in _folded(*layer, dtype)]
    return list(torch._foreach_mul(terms, 1.0)) if len(layers) > 1 else terms


def _folded(
    conv_bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The scale and the bias that stand for a convolution's bias and a batch normalisation in evaluation mode."""
    scale = (variance.to(dtype) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.to(dtype)
    shift = scale * (-mean.to(dtype) if conv_bias is None else conv_bias.to(dtype) - mean.to(dtype))
    return scale, shift if bias is None else shift + bias.to(dtype)


class _Conv(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """`register_autograd` would add a call of Python to each run of the compiled graph."""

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
    residual = None if residual is None else residual.clone()
    if convolution is not None:
        conv = _conv._Options.packable(convolution[2], activation, slope, residual_last, False, channels_last)
        tensors = input, *convolution[:2], weight, bias, residual, *running
        both = _conv_norm._Options(conv, groups, eps, momentum, falls_back=True)
        results = _conv_norm._conv_norm(tensors, both, forwards_input)
        return results if forwards_input else results[0]
    options = _norm._Options(groups, True, eps, _activations.index(activation, slope), slope, channels_last)
    return _norm._norm(input, weight, bias, residual, *running, options, momentum, residual_last, falls_back=True)
