"""The functions that take the place of chains. Autograd traces them, so they never run on real tensors."""

from typing import Any

import torch
from torch import Tensor

from .. import _activations, _conv, _norm
from .._operators import Context, autocast, operators

# PyTorch's own backward passes of these read their output. After any other activation, a model may overwrite that.
_KEEP_OUTPUT = "relu", "sigmoid", "tanh"


def conv(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[list[int], list[int], list[int], bool, list[int], int],
    channels_last: bool,
    batch_norm: tuple[Tensor, Tensor, Tensor | None, Tensor | None, float] | None = None,
    residual: Tensor | None = None,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
) -> Tensor:
    """A convolution, any batch normalisation in evaluation mode, and what follows them."""
    input, weight, scale = autocast(input), autocast(weight), None
    if batch_norm is not None:
        scale, bias = _folded(bias, *batch_norm, torch.promote_types(input.dtype, torch.float32))
    elif bias is not None:
        bias = autocast(bias)
    tensors = input, weight, bias, residual, scale
    keeps_input = activation is not None and (residual_last or activation not in _KEEP_OUTPUT)
    options = _conv._Options(
        *geometry,
        sides=[],
        padding_mode=0,
        alpha=1.0,
        beta=1.0,
        activation=_activations.index(activation, slope),
        slope=slope,
        is_residual_last=residual_last,
        saves_pre_activation=keeps_input and _conv._is_trained(tensors),
        is_output_f32=False,
        channels_last=channels_last,
    )
    output: Tensor = _Conv.apply(*tensors, *options)[0]
    return output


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
        tensors, options = arguments[:5], _conv._Options._make(arguments[5:])
        results: tuple[Tensor, Tensor] = operators.conv_or_fallback.default(*tensors, options.packed, options.slope)
        _conv._save(ctx, arguments, results, leaves_activation_to_inductor=True)
        return results

    backward = staticmethod(_conv._backward)


def norm(
    *,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    channels_last: bool,
    groups: int | None = None,
    running: tuple[Tensor | None, Tensor | None] = (None, None),
    momentum: float = 0.0,
    residual: Tensor | None = None,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
) -> Tensor:
    """Group normalisation or, without `groups`, batch normalisation in training mode, and what follows it."""
    options = _norm._Options(groups, True, eps, _activations.index(activation, slope), slope, channels_last)
    # The backward pass may read the residual, which the model is free to overwrite. Inductor drops a needless copy.
    residual = None if residual is None else residual.clone()
    return _norm._norm(input, weight, bias, residual, *running, options, momentum, residual_last, falls_back=True)
