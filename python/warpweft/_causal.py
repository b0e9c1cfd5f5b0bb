"""Causal convolution with state: the functions, and their operators' shapes and gradients."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from ._operators import Context, autocast, operators

# The axes of a result from the outermost in. The operators take an index into these.
_ORDERS = ((0, 1, 2), (0, 2, 1), (1, 0, 2))
_CHANNELS_FIRST, _CHANNELS_LAST, _CHANNELS_OUTERMOST = range(3)


class _Layer(NamedTuple):
    """The arguments that all three operators start with."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    offsets: Tensor | None
    dilation: int
    silu: bool
    order: int

    def history(self) -> int:
        width: int = self.weight.size(-1)
        return (width - 1) * self.dilation

    def new_output(self) -> Tensor:
        return _empty(self.input, self.input.shape, self.order)

    def new_state(self, is_wanted: bool) -> Tensor:
        if not is_wanted:
            return self.input.new_empty(0)
        sequences = self.input.size(0) if self.offsets is None else self.offsets.size(0) - 1
        order = _CHANNELS_LAST if self.order == _CHANNELS_LAST else _CHANNELS_FIRST
        return _empty(self.input, [sequences, self.input.size(1), self.history()], order)


_FIELDS = len(_Layer._fields)


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    offsets: Tensor | None = None,
    dilation: int = 1,
    activation: Literal["silu", "swish"] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A depthwise convolution of batch x channels x length, in which an output depends on no later input.

    The weight is channels x width, or channels x 1 x width. A state holds the (width - 1) * dilation inputs before a
    sequence, or its last ones, as sequences x channels x those. With `offsets`, the batch is one row of sequences end
    to end, of which number i is `offsets[i]:offsets[i + 1]`. It returns the output and, if asked, the final state.
    """
    layer = _layer(input, weight, bias, offsets, dilation, activation)
    initial_state = None if initial_state is None else autocast(initial_state)
    results: tuple[Tensor, Tensor] = operators.causal_conv.default(*layer, initial_state, return_final_state)
    return results if return_final_state else results[0]


def causal_conv1d_update(
    input: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    offsets: Tensor | None = None,
    dilation: int = 1,
    activation: Literal["silu", "swish"] | None = None,
) -> Tensor:
    """`causal_conv1d` for inference, which goes on from a `state` and updates it in place. It has no gradient.

    The input may be batch x channels, for one position. The state is slots x channels x positions, of which only the
    last (width - 1) * dilation are read and written. `slots` gives each sequence its own. One whose slot does not
    exist, such as -1, starts from zeros and stores nothing. One whose `has_initial_state` is false starts from zeros.
    """
    with torch.no_grad():
        layer = _layer(input.unsqueeze(2) if input.dim() == 2 else input, weight, bias, offsets, dilation, activation)
        spare = state.size(-1) - layer.history()
        state = state[..., spare:] if spare > 0 else state
        initial_slots = slots = _indices("slots", slots)
        if has_initial_state is not None:
            own = torch.arange(has_initial_state.size(0), device=input.device) if slots is None else slots
            initial_slots = _indices("slots", torch.where(has_initial_state, own, -1))
        output: Tensor = operators.causal_conv_update.default(*layer, state, initial_slots, slots)
        if not torch.compiler.is_compiling():
            # So autograd notices if it has saved this state.
            torch.autograd.graph.increment_version(state)
        return output.squeeze(2) if input.dim() == 2 else output


def _layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None, dilation: int, activation: str | None
) -> _Layer:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"the activation is {activation!r}, but must be None, 'silu' or 'swish'")
    if input.dim() != 3:
        raise ValueError(f"the input is {list(input.shape)}, but must be batch x channels x length")
    input, weight = autocast(input), weight.squeeze(1) if weight.dim() == 3 else weight
    # The kernels read f32 weights beside a 16-bit input, so autocast need not copy those.
    weight = weight if weight.dtype == torch.float32 else autocast(weight)
    bias = None if bias is None else bias.to(weight.dtype)
    if input.size(2) > 1 and input.stride(1) < input.stride(2):
        order = _CHANNELS_LAST
    else:
        order = _CHANNELS_OUTERMOST if input.size(0) > 1 and input.stride(0) < input.stride(1) else _CHANNELS_FIRST
    return _Layer(input, weight, bias, _indices("offsets", offsets), dilation, activation is not None, order)


def _indices(name: str, indices: Tensor | None) -> Tensor | None:
    if indices is not None and indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"the {name} are {indices.dtype}, but must be int32 or int64")
    return None if indices is None else indices.to(torch.int32).contiguous()


def _empty(like: Tensor, shape: Sequence[int], order: int) -> Tensor:
    # Each order is its own inverse.
    axes = _ORDERS[order]
    return like.new_empty([shape[axis] for axis in axes]).permute(axes)


def _forward_fake(*arguments: object) -> tuple[Tensor, Tensor]:
    layer, has_final_state = _Layer._make(arguments[:_FIELDS]), arguments[-1]
    return layer.new_output(), layer.new_state(bool(has_final_state))


def _backward_fake(*arguments: object) -> tuple[Tensor, ...]:
    layer, initial_state = _Layer._make(arguments[:_FIELDS]), arguments[_FIELDS]
    of_weight = layer.weight.new_empty(layer.weight.shape)
    of_bias = layer.weight.new_empty(0 if layer.bias is None else layer.bias.size(0))
    return layer.new_output(), of_weight, of_bias, layer.new_state(initial_state is not None)


def _update_fake(*arguments: object) -> Tensor:
    return _Layer._make(arguments[:_FIELDS]).new_output()


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], inputs[_FIELDS])
    ctx.options, ctx.has_final_state = inputs[4:_FIELDS], inputs[-1]


def _backward(ctx: Context, of_output: Tensor, of_final_state: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, initial_state = ctx.saved_tensors
    *gradients, of_state = operators.causal_conv_backward.default(
        *tensors, *ctx.options, initial_state, of_output, of_final_state if ctx.has_final_state else None
    )
    every = *gradients, *[None] * (_FIELDS - 3), of_state, None
    return tuple(
        gradient if is_wanted else None for gradient, is_wanted in zip(every, ctx.needs_input_grad, strict=True)
    )


def _no_second_derivative(ctx: Context, *gradients: Tensor) -> NoReturn:
    raise RuntimeError("warpweft: causal_conv1d has no second derivative")


torch.library.register_fake("warpweft::causal_conv", _forward_fake)
torch.library.register_fake("warpweft::causal_conv_backward", _backward_fake)
torch.library.register_fake("warpweft::causal_conv_update", _update_fake)
torch.library.register_autograd("warpweft::causal_conv", _backward, setup_context=_save)
torch.library.register_autograd("warpweft::causal_conv_backward", _no_second_derivative)
