"""Convolution of 8-bit tensors, for inference."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import _activations, _conv
from ._operators import operators

# The operator takes indices into this.
RESULTS = (
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8),
    *(torch.int32, torch.bfloat16, torch.float16, torch.float32),
)


def quantized_conv(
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
    input_zero_point: int = 0,
    weight_zero_point: int | Tensor = 0,
    alpha: float = 1.0,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    beta: float = 1.0,
    residual_last: bool = False,
    activation: _activations.Name | None = None,
    slope: float | None = None,
    out_dtype: torch.dtype | None = None,
    output_scale: float = 1.0,
    output_zero_point: int = 0,
    amax: Tensor | None = None,
) -> Tensor:
    """Computes what `conv` does, of operands that are both int8 or uint8, or both float8_e4m3fn or float8_e5m2.

    Integers are multiplied less their zero points. The weight's may be a tensor of its type, with one for each output
    channel. The scale and the bias are float32. An int32 bias is added to the sums of integers, before any scale.

    The result is divided by `output_scale`, rounded and saturated to `out_dtype`, and takes `output_zero_point`. That
    type is either 8-bit one of the operands' kind, bfloat16, float16, float32 or, for integers, int32, which holds
    exact sums. The default is int32 or float32. The residual has the result's type and zero point.

    `amax` is a float32 tensor without axes, which is raised to the largest magnitude before `output_scale`. There are
    no gradients.
    """
    out_dtype = out_dtype or (torch.float32 if input.is_floating_point() else torch.int32)
    if out_dtype not in RESULTS:
        raise ValueError(f"out_dtype is {out_dtype}, but must be one of {RESULTS}")
    by_channel, shared = (weight_zero_point, 0) if isinstance(weight_zero_point, Tensor) else (None, weight_zero_point)
    is_residual_last = residual_last and residual is not None and activation is not None
    output: Tensor = operators.quantized_conv.default(
        *(input, weight, bias, residual, scale, by_channel, amax),
        *_conv._geometry(input, stride, padding, dilation, groups, padding_mode, transposed, output_padding),
        *(alpha, beta, _activations.index(activation, slope), slope, is_residual_last),
        *([input_zero_point, shared, output_zero_point], output_scale, RESULTS.index(out_dtype)),
        _conv._is_channels_last(input) or _conv._is_channels_last(weight),
    )[0]
    return output


def _fake(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    geometry, sides, (result, channels_last) = arguments[5:11], arguments[11], arguments[-2:]
    shape = _conv._output_shape(input.float(), weight.float(), geometry, sides)
    return _conv._empty(input.new_empty(0, dtype=RESULTS[result]), shape, channels_last), input.new_empty(
        0, dtype=torch.uint8
    )


torch.library.register_fake("warpweft::quantized_conv", _fake)
