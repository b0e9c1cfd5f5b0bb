"""Convolution cases. The peer is autotuned cuDNN through PyTorch, or PyTorch's own kernel where that is faster."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial

import torch

import accuracy
import binding
from binding import DType, Epilogue, Handle, Layout, Pass, Precision, Queue, Ranking, Terms
from case import Case
from shapes import Layer
from timing import Graph, Timed, operand_sets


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
    "f16-nhwc": Mode(torch.float16, Layout.CHANNELS_LAST, accuracy.F16),
    "f16-nchw": Mode(torch.float16, Layout.CHANNELS_FIRST, accuracy.F16),
    "f32-nhwc": Mode(torch.float32, Layout.CHANNELS_LAST, accuracy.F32),
    "strict-nchw": Mode(torch.float32, Layout.CHANNELS_FIRST, accuracy.F32, Precision.STRICT),
    "f64-nchw": Mode(torch.float64, Layout.CHANNELS_FIRST, accuracy.F64),
    "e4m3-nhwc": Mode(torch.float8_e4m3fn, Layout.CHANNELS_LAST, accuracy.E4M3),
    "i8-nhwc": Mode(torch.int8, Layout.CHANNELS_LAST, accuracy.I8),
}
DEFAULT_MODES = ("bf16-nhwc", "bf16-nchw", "tf32-nchw", "f32-nchw")
DTYPES = {torch.bfloat16: DType.BF16, torch.float16: DType.F16, torch.float32: DType.F32, torch.float64: DType.F64}
DTYPES |= {torch.float8_e4m3fn: DType.E4M3, torch.int8: DType.I8}
# Which of the input, the filter and the output lie in the places of a run: the two that it reads, and its result.
PLACES = {Pass.FORWARD: (0, 1, 2), Pass.DATA: (2, 1, 0), Pass.FILTER: (0, 2, 1)}
PASSES = {direction.name.lower(): direction for direction in PLACES}
# A way to compute a pass from an input, a filter and the output's gradient.
Peer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Convolution(Case):
    """One pass of a layer. Each set of operands is an input, a filter and the output's gradient."""

    def __init__(self, layer: Layer, mode: str, direction: str) -> None:
        """It leaves the GPU alone: the operands are made when they are first used."""
        self.labels = {"suite": layer.suite, "name": layer.name, "mode": mode, "pass": direction}
        self._layer, self._conv, self._mode, self._pass = layer, layer.conv, MODES[mode], PASSES[direction]
        self.tolerance = self._mode.tolerance
        self._elements = layer.elements
        self._has_bias = layer.has_bias and self._pass == Pass.FORWARD
        self._epilogue = Epilogue(Terms.BIAS) if self._has_bias else None

    @property
    def results(self) -> list[torch.Tensor]:
        # Of the tensor that a pass does not read, the peer needs only the shape and the strides.
        return [operands[PLACES[self._pass][2]] for operands in self._operands]

    def rank(self, device: Handle) -> Ranking:
        mode = self._mode
        return self._conv.rank(self._pass, device, DTYPES[mode.dtype], mode.layout, mode.precision, self._epilogue)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        first, second, result = (self._operands[index][place].data_ptr() for place in PLACES[self._pass])
        binding.conv_run(plan, first, second, result, queue, None if self._bias is None else self._bias.data_ptr())

    def problem(self) -> str:
        # Names come and go as files of shapes are edited.
        return " ".join(map(str, (*astuple(self._conv), self._has_bias, self.labels["mode"], self.labels["pass"])))

    def usage(self) -> dict[str, str]:
        return {} if self._layer.count is None else {"count": str(self._layer.count)}

    def peers(self) -> Mapping[str, Timed]:
        self._configure_cudnn()
        ways = self._ways(*self._operands[0][:2])
        return {name: Graph([partial(way, *each) for each in self._operands]) for name, way in ways.items()}

    @cached_property
    def _operands(self) -> list[list[torch.Tensor]]:
        shapes = self._conv.input, self._conv.filter, self._layer.output
        sets = range(operand_sets(self._elements * self._mode.dtype.itemsize))
        return [[self._random(shape) for shape in shapes] for _ in sets]

    @cached_property
    def _bias(self) -> torch.Tensor | None:
        return self._random([self._layer.output[1]]) if self._has_bias else None

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        torch.backends.cudnn.benchmark = False
        wide = [operand.to(torch.float64, copy=True) for operand in self._operands[0]]
        bias = None if self._bias is None else self._bias.double()
        exact = self._compute(bias, *wide)
        return exact, self._compute(None if bias is None else bias.abs(), *(operand.abs_() for operand in wide))

    def _configure_cudnn(self) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = self._mode.precision == Precision.TF32

    def _ways(self, x: torch.Tensor, w: torch.Tensor) -> dict[str, Peer]:
        """The ways through PyTorch. It sends most channels-first depthwise layers to a kernel of its own."""
        default = partial(self._compute, self._bias)
        if "Cudnn" in str(torch._C._select_conv_backend(x, w, None, *self._geometry(), None)):
            return {"cuDNN": default}
        ways: dict[str, Peer] = {"PyTorch": default, "cuDNN": self._force_cudnn}
        if self._mode.layout == Layout.CHANNELS_FIRST:
            ways["cuDNN in NHWC"] = self._through_channels_last
        return ways

    def _geometry(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], bool, list[int], int]:
        """What `torch.convolution` takes after its tensors."""
        conv = self._conv
        return conv.stride, conv.padding, conv.dilation, conv.transposed, [0] * len(conv.stride), conv.groups

    def _compute(self, bias: torch.Tensor | None, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        if self._pass == Pass.FORWARD:
            return torch.convolution(x, w, bias, *self._geometry())
        wanted = [self._pass == Pass.DATA, self._pass == Pass.FILTER, False]
        gradients: Sequence[torch.Tensor] = torch.ops.aten.convolution_backward(
            dy, x, w, None, *self._geometry(), wanted
        )
        return gradients[wanted.index(True)]

    def _force_cudnn(self, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        """An ordinary layer's pass, as that of the transposed layer from dy to x, which PyTorch leaves to cuDNN."""
        conv = self._conv
        axes = zip(x.shape[2:], w.shape[2:], conv.stride, conv.padding, conv.dilation, strict=True)
        leftovers = [(size + 2 * pad - (taps - 1) * gap - 1) % stride for size, taps, stride, pad, gap in axes]
        geometry = conv.stride, conv.padding, conv.dilation, True, leftovers, conv.groups
        if self._pass == Pass.DATA:
            return torch.convolution(dy, w, None, *geometry)
        wanted = [self._pass == Pass.FORWARD, self._pass == Pass.FILTER, False]
        result: torch.Tensor = torch.ops.aten.convolution_backward(x, dy, w, None, *geometry, wanted)[
            wanted.index(True)
        ]
        return result if self._bias is None else result.add_(self._bias.view(-1, *[1] * len(leftovers)))

    def _through_channels_last(self, *operands: torch.Tensor) -> torch.Tensor:
        """With the transposes of the two operands that the pass reads, and of its result."""
        order, unread = _channels_last(len(self._conv.input)), PLACES[self._pass][2]
        moved = [
            torch.empty_like(operand, memory_format=order)
            if place == unread
            else operand.contiguous(memory_format=order)
            for place, operand in enumerate(operands)
        ]
        return self._compute(self._bias, *moved).contiguous()

    def _random(self, shape: Sequence[int]) -> torch.Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        return self._empty(shape).normal_()

    def _empty(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._mode.dtype, device="cuda", memory_format=self._memory_format(len(shape)))

    def _memory_format(self, axes: int) -> torch.memory_format:
        is_last = self._mode.layout == Layout.CHANNELS_LAST and axes > 1
        return _channels_last(axes) if is_last else torch.contiguous_format


def _channels_last(axes: int) -> torch.memory_format:
    return torch.channels_last if axes == 4 else torch.channels_last_3d
