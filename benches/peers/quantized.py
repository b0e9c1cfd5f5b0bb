"""Cases of 8-bit operands, whose scaled result has their type. The peer is the best plan of cuDNN's graph interface."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

import binding
from binding import Epilogue, Handle, Queue, Terms
from fused import AgainstGraphs
from shapes import Layer

# The standard deviation of the operands and of the result. An int8 saturates at four times this.
DEVIATION = 32.0


class Quantized(AgainstGraphs):
    """A layer's forward pass, times one scale."""

    def __init__(self, layer: Layer, mode: str) -> None:
        super().__init__(layer, mode)
        self._epilogue = Epilogue(Terms.ALPHA)
        phases = math.prod(layer.conv.stride) if layer.conv.transposed else 1
        self._alpha = 1 / (DEVIATION * math.sqrt(math.prod(layer.conv.filter) / layer.output[1] / phases))

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        x, w, y = (tensor.data_ptr() for tensor in self._operands[index])
        binding.conv_run(plan, x, w, y, queue, alpha=self._alpha)

    def prepare_peers(self) -> None:
        x, w, y = (self._empty(shape) for shape in (self._conv.input, self._conv.filter, self._layer.output))
        scale = x.new_empty([1] * x.dim(), dtype=torch.float32)
        self._peers = self._graph_peers([x, w, scale, y], allows_tensor_cores=True)

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        exact, magnitudes = super()._reference()
        return self._saturated(exact.mul_(self._alpha)), magnitudes.mul_(self._alpha)

    def _tensors(self, index: int) -> list[torch.Tensor]:
        x, w, y = self._operands[index]
        return [x, w, self._scale, y]

    @cached_property
    def _scale(self) -> torch.Tensor:
        x = self._operands[0][0]
        return x.new_full([1] * x.dim(), self._alpha, dtype=torch.float32)

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        empty = self._empty(shape)
        return empty.copy_(self._saturated(torch.empty_like(empty, dtype=torch.float16).normal_(std=DEVIATION)))

    def _saturated(self, values: torch.Tensor) -> torch.Tensor:
        dtype = self._mode.dtype
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return values.clamp_(limits.min, limits.max)
