"""A convolution and the normalisation of its result in one call: the function, and its shapes and gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _activations, _conv, _norm
from ._operators import Context, autocast, operators


class _Options(NamedTuple):
    """The activation and the residual of `conv` are those that follow the normalisation."""

    conv: _conv._Options
    groups: int | None
    eps: float
    momentum: float
    # Whether PyTorch computes what warpweft declines.
    falls_back: bool

    def norm(self) -> _norm._Options:
        return _norm._Options(
            self.groups, True, self.eps, self.conv.activation, self.conv.slope, self.conv.channels_last
        )

    @staticmethod
    def unpacked(packed: list[int], slope: float | None, *others: Any) -> "_Options":  # noqa: ANN401
        """From the operator's arguments after its tensors."""
        return _Options(_conv._Options.unpacked(packed, slope), *others)


def conv_norm(
    input: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    num_groups: int | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    residual: Tensor | None = None,
    residual_last: bool = False,
) -> Tensor:
    """Computes `activation(norm(convolution) + residual)`. Where it is faster, the convolution finds the statistics.

    The positional arguments are those of `torch.nn.functional.conv2d`, for one to three spatial axes. With `num_groups`
    the normalisation is `group_norm`, and otherwise `batch_norm` in training mode, whose other arguments these are. The
    result is channels-last if the input or the convolution's weight is.
    """
    strides, paddings, dilations, output_paddings = (
        _conv._by_axis(sizes, input.dim() - 2) for sizes in (stride, padding, dilation, output_padding)
    )
    _conv._check_output_padding(output_paddings, transposed)
    geometry = strides, paddings, dilations, transposed, output_paddings, groups
    channels_last = _conv._is_channels_last(input) or _conv._is_channels_last(conv_weight)
    conv = _conv._Options.packable(geometry, activation, slope, residual_last, False, channels_last)
    tensors = input, conv_weight, conv_bias, weight, bias, residual, running_mean, running_var
    return _conv_norm(tensors, _Options(conv, num_groups, eps, momentum, falls_back=False))[0]


def _conv_norm(tensors: Sequence[Any], options: _Options, forwards_input: bool = False) -> list[Tensor]:
    """The output and, if it `forwards_input`, a copy of that. The `tensors` are the operator's, before autocast.

    The data gradient's epilogue adds the copy's gradient, which needs an ordinary convolution of stride 1.
    """
    input, conv_weight, conv_bias = (None if it is None else autocast(it) for it in tensors[:3])
    weight, bias, residual, *running = tensors[3:]
    residual = None if residual is None or input is None else residual.to(input.dtype)
    operands = input, conv_weight, conv_bias, weight, bias, residual, *running
    output, _, *forwarded = _ConvNorm.apply(*operands, options, forwards_input)
    return [output, *forwarded]


class _ConvNorm(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """The convolution's result is an output too, as a second derivative goes through it."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
        *tensors, options, forwards_input = arguments
        input, conv_weight, _, weight, bias, residual, running_mean, running_var = tensors
        operator = operators.conv_norm
        if options.falls_back:
            is_stateless = running_mean is None and running_var is None
            operator = operators.stateless_conv_norm_or_fallback if is_stateless else operators.conv_norm_or_fallback
        output, convolved, *statistics = operator.default(
            *tensors, options.conv.packed, options.conv.slope, *options[1:]
        )
        extra = _norm._extra(options.norm(), output, residual, options.conv.is_residual_last)
        ctx.options = options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, conv_weight, convolved, weight, bias, None, None, *statistics, extra)
        # Inductor drops the copy.
        return (output, convolved, input.clone()) if forwards_input else (output, convolved)

    @staticmethod
    def backward(
        ctx: Context, of_output: Tensor | None, of_convolved: Tensor | None, of_copy: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        options, (input, conv_weight, *of_norm), wanted = ctx.options, ctx.saved_tensors, ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(wanted)
        if of_output is not None:
            own, *gradients[3:6] = _norm._gradients(of_norm, options.norm(), of_output, options.falls_back)
            of_convolved = own if of_convolved is None else of_convolved + own
        if of_convolved is not None:
            of_convolved = of_convolved.to(input.dtype)
            apart = [wanted[0] and of_copy is None, *wanted[1:3]]
            gradients[:3] = _conv._convolution_backward(of_convolved, input, conv_weight, options.conv, apart)
        if of_copy is not None:
            gradients[0] = _plus_data_gradient(of_copy, of_convolved, conv_weight, options.conv)
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True))


def _plus_data_gradient(term: Tensor, gradient: Tensor | None, weight: Tensor, conv: _conv._Options) -> Tensor:
    """At stride 1, a data gradient is the transposed convolution, whose residual the `term` can be."""
    if gradient is None:
        return term
    transposed = conv._replace(transposed=True, activation=0, is_residual_last=False).packed
    total: Tensor = operators.conv_or_fallback.default(gradient, weight, None, term, None, transposed, None)[0]
    return total


def _fake(input: Tensor, conv_weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    options = _Options.unpacked(*arguments[6:])
    convolved, _ = _conv._fake(input, conv_weight, None, None, None, *options.conv)
    output, *statistics = _norm._forward_fake(convolved, None, None, None, None, *options.norm())
    return output, convolved, *statistics


torch.library.register_fake("warpweft::conv_norm", _fake)
