"""Batch and group normalisation with an activation and a residual: the functions, and their shapes and gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _activations
from ._conv import _empty, _is_channels_last
from ._operators import Context, operators


class _Options(NamedTuple):
    """The arguments of both operators that follow the running statistics."""

    groups: int | None
    training: bool
    eps: float
    activation: int
    slope: float | None
    channels_last: bool


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    residual: Tensor | None = None,
    residual_last: bool = False,
) -> Tensor:
    """Computes `activation(batch_norm(input) + residual)`, with no extra pass over memory.

    The positional arguments are those of `torch.nn.functional.batch_norm`. With `residual_last`, the residual is added
    after the activation. `slope` is that of leaky ReLU or ELU. The result has the input's type, and is channels-last if
    the input is.
    """
    function = _activations.index(activation, slope)
    options = _Options(None, training, eps, function, slope, _is_channels_last(input))
    return _norm(input, weight, bias, residual, running_mean, running_var, options, momentum, residual_last)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    residual: Tensor | None = None,
    residual_last: bool = False,
) -> Tensor:
    """Computes `activation(group_norm(input) + residual)`, with no extra pass over memory.

    The positional arguments are those of `torch.nn.functional.group_norm`, and the others those of `batch_norm`.
    Unlike PyTorch's on a GPU, the result stays channels-last, and keeps the input's type under autocast.
    """
    function = _activations.index(activation, slope)
    options = _Options(num_groups, True, eps, function, slope, _is_channels_last(input))
    return _norm(input, weight, bias, residual, None, None, options, 0.0, residual_last)


def _norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    options: _Options,
    momentum: float,
    residual_last: bool,
    falls_back: bool = False,
) -> Tensor:
    """If it `falls_back`, PyTorch computes what warpweft declines."""
    if input.dim() < 2:
        raise ValueError(f"the input is {list(input.shape)}, but must be batch x channels x any spatial axes")
    residual = None if residual is None else residual.to(input.dtype)
    tensors = input, weight, bias, residual, running_mean, running_var
    output: Tensor = _Norm.apply(*tensors, momentum, residual_last, falls_back, *options)
    return output


class _Norm(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """`register_autograd` takes no operator that writes its arguments, as this one does the running statistics."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:  # noqa: ANN401
        input, weight, bias, residual, running_mean, running_var, momentum, residual_last, ctx.falls_back, *rest = (
            arguments
        )
        options = ctx.options = _Options(*rest)
        operator = operators.norm
        if ctx.falls_back:
            is_stateless = running_mean is None and running_var is None
            operator = operators.stateless_norm_or_fallback if is_stateless else operators.norm_or_fallback
        output: Tensor
        output, *saved = operator.default(
            input, weight, bias, running_mean, running_var, *options, momentum, residual, residual_last
        )
        running = (None, None) if options.training else (running_mean, running_var)
        ctx.save_for_backward(input, weight, bias, *running, *saved, _extra(options, output, residual, residual_last))
        return output

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        every = _gradients(ctx.saved_tensors, ctx.options, gradient, ctx.falls_back)
        wanted = [every[index] if ctx.needs_input_grad[index] else None for index in range(4)]
        return *wanted, *[None] * (5 + len(_Options._fields))


def _extra(options: _Options, output: Tensor, residual: Tensor | None, residual_last: bool) -> Tensor | None:
    """What the backward pass needs if an activation follows a residual."""
    activation = _activations.NAMES[options.activation]
    if residual is None or residual_last or activation is None:
        return None
    # ReLU's derivative follows from its output, which the next layer keeps anyway.
    return output if activation == "relu" else residual


def _gradients(saved: Sequence[Any], options: _Options, gradient: Tensor, falls_back: bool) -> list[Any]:
    """Those of the input, the weight, the bias and the residual, given what `_Norm` saves."""
    *layer, mean, inverse_deviation, extra = saved
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        *gradients, of_residual = _differentiable_gradients(layer, options, gradient, extra)
    else:
        operator = operators.norm_backward_or_fallback if falls_back else operators.norm_backward
        *gradients, of_residual = operator.default(*layer, *options, gradient, mean, inverse_deviation, extra)
    return [*gradients, gradient if extra is None else of_residual]


def _differentiable_gradients(
    layer: list[Any], options: _Options, gradient: Tensor, extra: Tensor | None
) -> list[Tensor | None]:
    """What `norm_backward` gives, from PyTorch's operators, which have derivatives of their own."""
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    # These are copies, so that each gets only its own gradient even if it depends on another.
    input, weight, bias, *running = (None if it is None else it.to(dtype, copy=True) for it in layer)
    operands = [it.requires_grad_() for it in (input, weight, bias) if it is not None]
    if options.groups is None:
        normalized = torch.batch_norm(operands[0], weight, bias, *running, options.training, 0.0, options.eps, True)
    else:
        normalized = torch.group_norm(operands[0], options.groups, weight, bias, options.eps)
    activation, gradient = _activations.NAMES[options.activation], gradient.to(dtype)
    if activation == "relu" and extra is not None:
        gradient = gradient.where(extra > 0, 0.0)
    else:
        argument = normalized if extra is None else normalized + extra
        output = _activations.apply(activation, argument, options.slope)
        (gradient,) = torch.autograd.grad(output, argument, gradient, create_graph=True)
    gradients = iter(torch.autograd.grad(normalized, operands, gradient, create_graph=True))
    return [*(None if it is None else next(gradients) for it in (input, weight, bias)), gradient]


def _forward_fake(input: Tensor, *arguments: object) -> tuple[Tensor, ...]:
    options = _Options._make(arguments[4:10])
    shape = [input.size(1)] if options.groups is None else [input.size(0), options.groups]
    saved = (input.new_empty(shape, dtype=torch.promote_types(input.dtype, torch.float32)) for _ in range(2))
    return _empty(input, input.shape, options.channels_last), *saved


def _backward_fake(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *arguments: object
) -> tuple[Tensor | None, ...]:
    channels_last, has_residual = _Options._make(arguments[2:8]).channels_last, arguments[-1] is not None
    of_parameters = (None if it is None else it.new_empty(it.shape) for it in (weight, bias))
    of_residual = _empty(input, input.shape, channels_last) if has_residual else None
    return _empty(input, input.shape, channels_last), *of_parameters, of_residual


torch.library.register_fake("warpweft::norm", _forward_fake)
torch.library.register_fake("warpweft::norm_backward", _backward_fake)
