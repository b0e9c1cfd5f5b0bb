"""Softmax over a pattern's rows, and fused attention: the functions, and their operators' shapes and gradients."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn, overload

import torch
from torch import Tensor

from ._operators import Context, autocast, operators
from ._pattern import Pattern


class _Layer(NamedTuple):
    """The arguments that both of attention's operators start with."""

    handle: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    seed: Tensor | None
    scale: float | None
    negative_slope: float | None
    dropout: float
    side_by_side: bool

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return _empty(self.query, shape, self.side_by_side, dtype)


_FIELDS, _TENSORS = len(_Layer._fields), 6


def softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """The softmax of the scores within each row of the pattern. Their last axis has one for each entry.

    A score of -inf has the weight 0, even if all of its row's are.
    """
    if scores.dim() == 0:
        raise ValueError("the scores have no axis, but must have one of entries")
    batches = _with_one_leading_axis(scores, 1)
    weights: Tensor = operators.softmax.default(pattern._handle, batches, _is_side_by_side(batches))
    return weights.view(scores.shape)


@overload
def attention(
    pattern: Pattern,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float | None = ...,
    negative_slope: float | None = ...,
    dropout: float = ...,
    return_weights: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(
    pattern: Pattern,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = ...,
    *,
    scale: float | None = ...,
    negative_slope: float | None = ...,
    dropout: float = ...,
    return_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    pattern: Pattern,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    negative_slope: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * query @ key.mT + bias) @ value` at the pattern's entries, keeping nothing for any entry.

    The query is rows x depth, and the key and the value are columns x depth. All may have leading axes of batches and
    then heads, of which the key and the value may have fewer. The bias is broadcast to the query's leading axes and one
    of entries. With a `negative_slope` the score is GAT's, `leaky_relu(scale * (query + key) + bias)`, on a query and a
    key of depth 1. It returns the output and, if asked, the weights after dropout, in f32 and without a gradient.

    A stack has a pattern for each index of the key's first few leading axes. The bias and the weights lack those axes.
    """
    if not 2 <= query.dim() == key.dim() == value.dim() or not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        shapes = [list(operand.shape) for operand in (query, key, value)]
        raise ValueError(f"the query, key and value are {shapes}, but must be matrices with the same axes of batches")
    leading, by_entry = query.shape[:-2], (*_axes_that_share(pattern, query, key), pattern._entries)
    query, key, value = (_with_one_leading_axis(autocast(operand), 2) for operand in (query, key, value))
    if bias is not None:
        # The kernels read an f32 bias beside 16-bit operands, so autocast need not copy that.
        bias = bias if bias.dtype == torch.float32 else autocast(bias)
        bias = _with_one_leading_axis(bias.expand(by_entry), 1)
    # A seed on the device is drawn anew whenever a CUDA graph is replayed.
    seed = torch.randint(2**63 - 1, (1,), device=query.device) if dropout else None
    options = scale, negative_slope, dropout, _is_side_by_side(value if value.size(0) > 1 else query)
    entries = pattern._entries if return_weights else None
    output, _, weights = operators.attention.default(
        pattern._handle, query, key, value, bias, seed, *options, entries, pattern._parts
    )
    result: Tensor = output.view(*leading, *output.shape[1:])
    return (result, weights.view(by_entry)) if return_weights else result


def _axes_that_share(pattern: Pattern, query: Tensor, key: Tensor) -> Sequence[int]:
    """The query's leading axes along which the pattern stays the same."""
    for axes in range(key.dim() - 1):
        if math.prod(key.shape[:axes]) == pattern._parts:
            group = math.prod(query.shape[:axes]) // pattern._parts
            return query.shape[axes:-2] if group == 1 else (group,)
    raise ValueError(
        f"the stack has {pattern._parts} patterns, but must have one for each index of the first few of the key's "
        f"leading axes, {list(key.shape[:-2])}"
    )


def _with_one_leading_axis(tensor: Tensor, trailing: int) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-trailing]), *tensor.shape[-trailing:])


def _is_side_by_side(tensor: Tensor) -> bool:
    return bool(tensor.size(0) > 1 and 0 < tensor.stride(0) < tensor.stride(1))


def _empty(like: Tensor, shape: Sequence[int], side_by_side: bool, dtype: torch.dtype | None = None) -> Tensor:
    heads, rows, *depth = shape
    if side_by_side:
        return like.new_empty([rows, heads, *depth], dtype=dtype).transpose(0, 1)
    return like.new_empty(shape, dtype=dtype)


def _softmax_fake(handle: Tensor, input: Tensor, side_by_side: bool, gradient: Tensor | None = None) -> Tensor:
    return _empty(input, input.shape, side_by_side)


def _save_weights(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.side_by_side = inputs[2]


def _softmax_backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return None, operators.softmax_backward.default(*ctx.saved_tensors, ctx.side_by_side, gradient), None


def _forward_fake(*arguments: int) -> tuple[Tensor, ...]:
    layer, (entries, parts) = _Layer._make(arguments[:_FIELDS]), arguments[_FIELDS:]
    heads, rows, _ = layer.query.shape
    log_sum_exp = layer.query.new_empty([rows, heads], dtype=torch.float32)
    weights = layer.empty(*((0, 0) if entries is None else (heads // parts, entries)), dtype=torch.float32)
    return layer.empty(heads, rows, layer.value.size(2)), log_sum_exp, weights


def _backward_fake(*arguments: object) -> tuple[Tensor, ...]:
    layer, has_bias_gradient = _Layer._make(arguments[:_FIELDS]), arguments[-1]
    bias = layer.query if layer.bias is None else layer.bias
    of_bias = layer.empty(*(bias.shape if has_bias_gradient else (0, 0)), dtype=bias.dtype)
    return *(layer.empty(*operand.shape) for operand in (layer.query, layer.key, layer.value)), of_bias


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output[:2])
    ctx.options = inputs[_TENSORS:_FIELDS]
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd would fill a tensor of zeros for each of those.
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, of_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if of_output is None:
        return (None,) * (_FIELDS + 2)
    *tensors, output, log_sum_exp = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    gradients = operators.attention_backward.default(*tensors, *ctx.options, output, log_sum_exp, of_output, wanted[4])
    every = None, *gradients, *[None] * (_FIELDS - 3)
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(every, wanted, strict=True))


def _no_second_derivative(ctx: Context, *gradients: Tensor) -> NoReturn:
    raise RuntimeError("warpweft: softmax and attention have no second derivative")


torch.library.register_fake("warpweft::softmax", _softmax_fake)
torch.library.register_fake("warpweft::softmax_backward", _softmax_fake)
torch.library.register_fake("warpweft::attention", _forward_fake)
torch.library.register_fake("warpweft::attention_backward", _backward_fake)
torch.library.register_autograd("warpweft::softmax", _softmax_backward, setup_context=_save_weights)
torch.library.register_autograd("warpweft::attention", _backward, setup_context=_save)
torch.library.register_autograd("warpweft::softmax_backward", _no_second_derivative)
torch.library.register_autograd("warpweft::attention_backward", _no_second_derivative)
