"""How a tensor is held in 8 bits, which follows from its range in calibration."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from .._conv import _channels_last, _is_channels_last
from .chains import Chain, aten

_MAX_POOLS = aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default


class Format(NamedTuple):
    """An element `q` of this type stands for `scale * (q - zero_point)`."""

    dtype: torch.dtype
    scale: float
    zero_point: int


def largest(dtype: torch.dtype) -> float:
    return float((torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max)


def quantized(tensor: Tensor, dtype: torch.dtype, scale: float | Tensor, zero_point: int) -> Tensor:
    """The nearest values of a format, with channels last."""
    scaled = tensor.float() / scale
    scaled = scaled if dtype.is_floating_point else scaled.round() + zero_point
    narrow = scaled.clamp(0 if dtype == torch.uint8 else -largest(dtype), largest(dtype)).to(dtype)
    return _channels_last(narrow)


def dequantized(tensor: Tensor, scale: float, zero_point: int, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """What a tensor with channels last stands for."""
    floats = ((tensor.float() - zero_point) * scale).to(dtype)
    return floats if channels_last else floats.contiguous()


class Calibration(Interpreter):  # type: ignore[misc, unused-ignore]
    """Runs a graph, and watches what its chains read and give."""

    def __init__(self, module: GraphModule, chains: list[Chain]) -> None:
        super().__init__(module)
        self.wanted, self.signed = _wanted_in_8_bits(chains)
        self.ranges = dict.fromkeys(self.wanted, (0.0, 0.0))
        """The least and the greatest value of each, widened to include zero."""
        self.channels_last = dict.fromkeys((chain.last for chain in chains), False)
        """Whether each result was. The graph's fake tensors may have other strides than PyTorch's kernels give."""

    def run_node(self, n: Node) -> Any:  # noqa: ANN401
        result = super().run_node(n)
        if n in self.channels_last:
            self.channels_last[n] = _is_channels_last(result)
        if n in self.ranges and result.numel():
            least, most = map(float, result.aminmax())
            if not math.isfinite(most - least):
                raise ValueError(f"the tensor {n.name} is not finite in calibration")
            self.ranges[n] = min(least, self.ranges[n][0]), max(most, self.ranges[n][1])
        return result


def _wanted_in_8_bits(chains: list[Chain]) -> tuple[set[Node], set[Node]]:
    """The nodes that chains read in 8 bits, and those among them that must be signed."""
    wanted = {chain.input for chain in chains}
    # Rounding commutes with a maximum, so it may as well come first.
    wanted |= {
        chain.last for chain in chains if all(it.target in _MAX_POOLS and it in wanted for it in chain.last.users)
    }
    # A residual has the type of the result that it is added to. One that comes last has its zero point too, as no bias
    # follows that could make up for another.
    signed: set[Node] = set()
    for chain in reversed(chains):
        if chain.last in wanted and chain.residual is not None:
            wanted.add(chain.residual)
            if chain.residual_last or chain.last in signed:
                signed |= {chain.last, chain.residual}
    return wanted, signed


def choose_formats(chains: list[Chain], calibration: Calibration, dtype: torch.dtype) -> dict[Node, Format]:
    """The format of each node that is wanted in 8 bits."""
    wanted, signed = calibration.wanted, calibration.signed
    formats: dict[Node, Format] = {}

    def natural(node: Node) -> torch.dtype:
        return torch.uint8 if dtype == torch.int8 and calibration.ranges[node][0] == 0 else dtype

    def settle(node: Node, dtype: torch.dtype) -> torch.dtype:
        """Gives a node this type unless it has one, and returns its type."""
        least, most = calibration.ranges[node]
        dtype = torch.int8 if dtype == torch.uint8 and node in signed else dtype
        zero_point = 128 if dtype == torch.uint8 and least < 0 else 0
        scale = (max(most, -least) or 1.0) / (largest(dtype) - zero_point)
        return formats.setdefault(node, Format(dtype, scale, zero_point)).dtype

    # An input's zero point costs a launch, so inputs choose their types, and a mere residual follows its sum.
    for chain in chains:
        settle(chain.input, natural(chain.input))
        if chain.last in wanted and chain.residual is not None:
            settle(chain.last, settle(chain.residual, natural(chain.last)))
    for node in wanted:
        settle(node, natural(node))
    return formats
