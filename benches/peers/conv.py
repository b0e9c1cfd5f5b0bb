"""Convolution cases. The peer is cuDNN, autotuned, through PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

import accuracy
import binding
from binding import DType, Handle, Layout, Queue, Ranking
from case import Case
from shapes import Layer
from timing import Graph, operand_sets


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    layout: Layout
    tolerance: accuracy.Tolerance
    allows_tf32: bool = False


MODES = {
    "bf16-nhwc": Mode(torch.bfloat16, Layout.CHANNELS_LAST, accuracy.BF16),
    "bf16-nchw": Mode(torch.bfloat16, Layout.CHANNELS_FIRST, accuracy.BF16),
    "tf32-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.TF32, allows_tf32=True),
    "f32-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.F32),
}
DTYPES = {torch.bfloat16: DType.BF16, torch.float32: DType.F32}


class Forward(Case):
    def __init__(self, layer: Layer, mode: str) -> None:
        self.labels = {"suite": layer.suite, "name": layer.name, "mode": mode, "pass": "forward"}
        self._conv, self._mode = layer.conv, MODES[mode]
        sets = range(operand_sets(layer.elements * self._mode.dtype.itemsize))
        self._operands = [(self._random(layer.conv.input), self._random(layer.conv.filter)) for _ in sets]
        self.results = [self._random(layer.output) for _ in sets]

        torch.backends.cudnn.benchmark = False
        x, w = (operand.double() for operand in self._operands[0])
        exact, magnitudes = self._convolve(x, w), self._convolve(x.abs(), w.abs())
        self.expected = accuracy.Expected(exact, magnitudes, self.results[0], self._mode.tolerance)

    def rank(self, device: Handle) -> Ranking:
        return self._conv.rank_forward(device, DTYPES[self._mode.dtype], self._mode.layout)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        x, w = self._operands[index]
        binding.conv_forward(plan, x.data_ptr(), w.data_ptr(), self.results[index].data_ptr(), queue)

    def peers(self) -> dict[str, Graph]:
        return {"cuDNN": Graph([partial(self._run_peer, index) for index in range(len(self.results))])}

    def _run_peer(self, index: int) -> torch.Tensor:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = self._mode.allows_tf32
        return self._convolve(*self._operands[index])

    def _convolve(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        conv = self._conv
        no_output_padding = [0] * len(conv.stride)
        return torch.convolution(
            x, w, None, conv.stride, conv.padding, conv.dilation, False, no_output_padding, conv.groups
        )

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        order = torch.contiguous_format
        if self._mode.layout == Layout.CHANNELS_LAST:
            order = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        return torch.empty(shape, dtype=self._mode.dtype, device="cuda", memory_format=order).normal_()


PASSES = {"forward": Forward}
