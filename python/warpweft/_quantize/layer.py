"""The module that computes a chain in 8 bits."""

import torch
from torch import Tensor

from .. import _activations
from .._operators import operators
from .._quantized_conv import RESULTS
from .chains import Chain
from .formats import Format, largest, quantized


class QuantizedConv(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Its weight has a scale for each output channel, and no zero point."""

    def __init__(
        self, chain: Chain, dtype: torch.dtype, input: Format, residual: Format, output: Format, channels_last: bool
    ) -> None:
        super().__init__()
        weight, weight_scale = _quantized_weight(chain, dtype)
        # Where it commutes with the activation, the output's scale goes into the other terms and so costs nothing.
        unit = output.scale if chain.activation in (None, "relu", "leaky_relu") else 1.0
        beta, zero_point = residual.scale / unit, output.zero_point
        bias, output_scale = chain.bias / unit, output.scale / unit
        # The operator takes the output's zero point from the residual. The bias makes up for any other.
        excess = 0 if chain.residual is None else zero_point - residual.zero_point
        self.register_buffer("weight", weight)
        self.register_buffer("scale", chain.scale * weight_scale * (input.scale / unit))
        self.register_buffer("bias", bias + beta * excess)
        self.options = (
            *(*chain.geometry, [], 0),
            *(1.0, beta, _activations.index(chain.activation, chain.slope), chain.slope, chain.residual_last),
            *([input.zero_point, 0, zero_point], output_scale, RESULTS.index(output.dtype)),
            output.dtype.itemsize == 1 or channels_last,
        )

    def forward(self, input: Tensor, residual: Tensor | None) -> Tensor:
        tensors = input, self.weight, self.bias, residual, self.scale, None, None
        output: Tensor = operators.quantized_conv.default(*tensors, *self.options)[0]
        return output


def _quantized_weight(chain: Chain, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weight in 8 bits, and each output channel's scale."""
    _, _, _, transposed, _, groups = chain.geometry
    grouped = chain.weight.unflatten(0, (groups, -1))
    magnitudes = grouped.abs().amax([1 if transposed else 2, *range(3, grouped.dim())], keepdim=True)
    scales = torch.where(magnitudes > 0, magnitudes / largest(dtype), 1.0)
    return quantized((grouped / scales).flatten(0, 1), dtype, 1.0, 0), scales.flatten()
