"""The fused operators that compiled graphs call, which fall back to PyTorch's operators whenever the override would.

`warpweft::conv_or_fallback` and its like have the shapes and the gradients of the operators that they are named for,
and their arguments, but for a convolution's packed options. The choice is made on each call, as a graph outlives
`enable` and serves many sizes.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _activations, _conv, _conv_norm, _norm, _operators, _switch

aten = torch.ops.aten
# A result that a call does not have is `None`, as even an empty tensor takes the host microseconds.
_Results: TypeAlias = Sequence[Tensor | None]


def _define(name: str, fake: Callable[..., object], unfused: Callable[..., _Results], stateless: bool = False) -> None:
    """The `stateless` variant of an operator is for calls that give it nothing to overwrite, and its schema says so."""
    attempt = getattr(torch.ops.warpweft_attempt, name).default

    def kernel(first: Tensor, *others: object) -> _Results:
        if _switch.is_enabled_for(first):
            results: _Results = attempt(first, *others)
            if results[0] is not None:
                return results
        return unfused(first, *others)

    own_name, signature = f"{name}_or_fallback", _signature(attempt)
    if stateless:
        own_name, signature = f"stateless_{own_name}", re.sub(r"\(\w!\)", "", signature)
    _operators.define(own_name, signature, kernel, fake)


def _signature(operator: torch._ops.OpOverload) -> str:
    return str(operator._schema).removeprefix(operator.name())


def _fake_conv(*arguments: Any) -> _Results:  # noqa: ANN401
    *tensors, packed, slope = arguments
    options = _conv._Options.unpacked(packed, slope)
    output, saved = _conv._fake(*tensors, *options)
    return output, saved if options.saves_pre_activation else None


def _unfused_conv(input: Tensor, weight: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    bias, residual, scale, packed, slope = arguments
    options = _conv._Options.unpacked(packed, slope)
    affine = _affine(torch.convolution(input, weight, None, *options.geometry), scale, bias)
    output, argument = _activated(affine, residual, options.is_residual_last, options.activation, options.slope)
    saved = _packed(argument, input, options.channels_last) if options.saves_pre_activation else None
    return _packed(output, input, options.channels_last), saved


def _unfused_norm(input: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    """Fusion gives it only layers that normalise by their input's own statistics."""
    weight, bias, running_mean, running_var, *rest, momentum, residual, residual_last = arguments
    options = _norm._Options._make(rest)
    if options.groups is None:
        parameters = weight, bias, running_mean, running_var
        normalized, *statistics = aten.native_batch_norm(input, *parameters, True, momentum, options.eps)
    else:
        operands = _widened(input.contiguous(), weight, bias)
        normalized, *statistics = aten.native_group_norm(*operands, *_group_sizes(input, options.groups), options.eps)
    output, _ = _activated(normalized, residual, residual_last, options.activation, options.slope)
    return _packed(output, input, options.channels_last), *_widened(*statistics)


def _unfused_conv_norm(input: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    """Each of the two may still run on warpweft."""
    conv_weight, conv_bias, weight, bias, residual, running_mean, running_var, *rest = arguments
    options = _conv_norm._Options.unpacked(*rest)
    convolved = torch.convolution(input, conv_weight, conv_bias, *options.conv.geometry)
    convolved = _packed(convolved, input, options.conv.channels_last)
    layer = convolved, weight, bias, running_mean, running_var, *options.norm(), options.momentum
    output, *statistics = torch.ops.warpweft.norm_or_fallback.default(*layer, residual, options.conv.is_residual_last)
    return output, convolved, *statistics


def _fake_pre_activation_gradient(_: Tensor, input: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    _, packed, slope, has_bias = arguments
    result = _conv._empty(input, input.shape, _conv._Options.unpacked(packed, slope).channels_last)
    return result, input.new_empty(input.size(1)) if has_bias else None


def _unfused_pre_activation_gradient(gradient: Tensor, input: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    weight, packed, slope, has_bias = arguments
    options = _conv._Options.unpacked(packed, slope)
    of_input = aten.convolution_backward(gradient, input, weight, None, *options.geometry, [True, False, False])[0]
    name = str(_activations.NAMES[options.activation])
    result = _activations.differentiable_backward(of_input, input, name, slope, True)
    of_bias = result.sum([0, *range(2, result.dim())]) if has_bias else None
    return _packed(result, input, options.channels_last), of_bias


def _unfused_norm_backward(input: Tensor, *arguments: Any) -> _Results:  # noqa: ANN401
    weight, bias, _, _, *rest, gradient, mean, inverse_deviation, extra = arguments
    options, statistics = _norm._Options._make(rest), (mean, inverse_deviation)
    x, gradient, factors = _widened(input.contiguous(), gradient.contiguous(), weight)
    name = _activations.NAMES[options.activation]
    if name == "relu" and extra is not None:
        gradient = gradient.where(extra > 0, 0.0).contiguous()
    elif name is not None:
        # Its leading axes are those of the statistics.
        grouped = x.view(x.size(0), mean.size(-1), -1)
        normalized = ((grouped - mean[..., None]) * inverse_deviation[..., None]).view_as(x)
        argument = _affine(normalized, weight, bias) + (0 if extra is None else extra)
        gradient = _activations.differentiable_backward(gradient, argument, name, options.slope, False).contiguous()

    # PyTorch's kernels give the bias's gradient only if there is a weight.
    factors, wanted = x.new_ones(x.size(1)) if factors is None else factors, [True] * 3
    if options.groups is None:
        layer = factors, None, None, *statistics, True, options.eps
        of_input, *of_parameters = aten.native_batch_norm_backward(gradient, x, *layer, wanted)
    else:
        sizes = _group_sizes(x, options.groups)
        of_input, *of_parameters = aten.native_group_norm_backward(gradient, x, *statistics, factors, *sizes, wanted)
    of_weight, of_bias = (
        None if parameter is None else own.to(parameter.dtype)
        for parameter, own in zip((weight, bias), of_parameters, strict=True)
    )
    of_residual = None if extra is None else _packed(gradient, input, options.channels_last)
    return _packed(of_input, input, options.channels_last), of_weight, of_bias, of_residual


def _affine(tensor: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """The tensor times a factor, and plus a term, for each channel."""
    shape = -1, *[1] * (tensor.dim() - 2)
    tensor = tensor if scale is None else tensor * scale.view(shape)
    return tensor if bias is None else tensor + bias.view(shape)


def _activated(
    tensor: Tensor, residual: Tensor | None, is_residual_last: bool, activation: int, slope: float | None
) -> tuple[Tensor, Tensor]:
    """The tensor after any residual and activation, and the activation's input."""
    argument = tensor if residual is None or is_residual_last else tensor + residual
    output = _activations.apply(_activations.NAMES[activation], argument, slope)
    return output + residual if residual is not None and is_residual_last else output, argument


def _packed(values: Tensor, like: Tensor, channels_last: bool) -> Tensor:
    """A copy with the type and the strides that the compiled graph expects."""
    return _conv._empty(like, values.shape, channels_last).copy_(values)


def _widened(*tensors: Tensor | None) -> list[Any]:
    """The tensors in at least f32, which is the type of the saved statistics."""
    return [None if it is None else it.to(torch.promote_types(it.dtype, torch.float32)) for it in tensors]


def _group_sizes(input: Tensor, groups: int) -> tuple[int, int, int, int]:
    return input.size(0), input.size(1), input.shape[2:].numel(), groups


_define("conv", _fake_conv, _unfused_conv)
_define("pre_activation_gradient", _fake_pre_activation_gradient, _unfused_pre_activation_gradient)
# `torch.cond` fails on an operator that may overwrite an argument, even if that is `None`.
for _is_stateless in False, True:
    _define("norm", _norm._forward_fake, _unfused_norm, _is_stateless)
    _define("conv_norm", _conv_norm._fake, _unfused_conv_norm, _is_stateless)
_define("norm_backward", _norm._backward_fake, _unfused_norm_backward)
# Inductor would turn `torch.cat` into a launch for each vector.
_operators.define("concatenate", "(Tensor[] vectors) -> Tensor", torch.cat, torch.cat)
# PyTorch's own, for calls whose operands Inductor must leave as they are.
_backward = aten.convolution_backward.default
_operators.define("convolution_backward", _signature(_backward), _backward, _backward)
