"""Convolution cases. The peer is cuDNN, autotuned, through PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

import accuracy
import binding
from binding import DType, Handle, Layout, Pass, Precision, Queue, Ranking
from case import Case
from shapes import Layer
from timing import Graph, operand_sets


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype
    layout: Layout
    tolerance: accuracy.Tolerance
    precision: Precision = Precision.FULL


MODES = {
    "bf16-nhwc": Mode(torch.bfloat16, Layout.CHANNELS_LAST, accuracy.BF16),
    "bf16-nchw": Mode(torch.bfloat16, Layout.CHANNELS_FIRST, accuracy.BF16),
    "tf32-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.TF32, Precision.TF32),
    "f32-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.F32),
    "f32-nhwc": Mode(torch.float32, Layout.CHANNELS_LAST, accuracy.F32),
    "strict-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.F32, Precision.STRICT),
    "f64-nchw": Mode(torch.float64, Layout.CHANNELS_FIRST, accuracy.F64),
}
DEFAULT_MODES = ("bf16-nhwc", "bf16-nchw", "tf32-nchw", "f32-nchw")
DTYPES = {torch.bfloat16: DType.BF16, torch.float32: DType.F32, torch.float64: DType.F64}
PASSES = {direction.name.lower(): direction for direction in Pass}
# Which of the input, the filter and the output lie in the places of a run: the two that it reads, and its result.
PLACES = {Pass.FORWARD: (0, 1, 2), Pass.DATA: (2, 1, 0), Pass.FILTER: (0, 2, 1)}


class Convolution(Case):
    """One pass of a layer. Each set of operands is an input, a filter and the output's gradient."""

    def __init__(self, layer: Layer, mode: str, direction: str, judged: bool = True) -> None:
        self.labels = {"suite": layer.suite, "name": layer.name, "mode": mode, "pass": direction}
        self._conv, self._mode, self._pass = layer.conv, MODES[mode], PASSES[direction]
        shapes = layer.conv.input, layer.conv.filter, layer.output
        sets = range(operand_sets(layer.elements * self._mode.dtype.itemsize))
        self._operands = [[self._random(shape) for shape in shapes] for _ in sets]
        # Of the tensor that a pass does not read, the peer needs only the shape and the strides.
        self.results = [operands[PLACES[self._pass][2]] for operands in self._operands]
        if not judged:
            return

        torch.backends.cudnn.benchmark = False
        wide = [operand.to(torch.float64, copy=True) for operand in self._operands[0]]
        exact = self._compute(*wide)
        magnitudes = self._compute(*(operand.abs_() for operand in wide))
        self.expected = accuracy.Expected(exact, magnitudes, self.results[0], self._mode.tolerance)

    def rank(self, device: Handle) -> Ranking:
        return self._conv.rank(self._pass, device, DTYPES[self._mode.dtype], self._mode.layout, self._mode.precision)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        first, second, result = (self._operands[index][place].data_ptr() for place in PLACES[self._pass])
        binding.conv_run(plan, first, second, result, queue)

    def peers(self) -> dict[str, Graph]:
        return {"cuDNN": Graph([partial(self._run_peer, index) for index in range(len(self.results))])}

    def _run_peer(self, index: int) -> torch.Tensor:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = self._mode.precision == Precision.TF32
        return self._compute(*self._operands[index])

    def _compute(self, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        conv = self._conv
        no_output_padding = [0] * len(conv.stride)
        geometry = conv.stride, conv.padding, conv.dilation, False, no_output_padding, conv.groups
        if self._pass == Pass.FORWARD:
            return torch.convolution(x, w, None, *geometry)
        wanted = [self._pass == Pass.DATA, self._pass == Pass.FILTER, False]
        gradients: Sequence[torch.Tensor] = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)
        return gradients[wanted.index(True)]

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        order = torch.contiguous_format
        if self._mode.layout == Layout.CHANNELS_LAST:
            order = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        return torch.empty(shape, dtype=self._mode.dtype, device="cuda", memory_format=order).normal_()
