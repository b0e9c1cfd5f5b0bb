"""Fused cases: relu(convolution + bias + residual). The peer is the best of cuDNN's graphs and torch.compile."""

import gc
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

import binding
from accuracy import poison
from binding import Activation, Epilogue, Handle, Layout, Precision, Queue, Terms
from case import PeerError
from conv import Convolution, Peer
from report import note
from shapes import Layer
from timing import Graph, Timed, WallClock

# The suites of `conv_shapes.csv` that are raced unless others are named.
SUITES = ("dense", "batch1", "grouped", "depthwise")
# A peer may round more often than we do, and so err by this many times our tolerance. TF32 for f32 errs by more.
PEER_TOLERANCES = 10
# Of the peers, which may be dozens, the race is for this many. One timing of each chooses them.
FINALISTS = 3
FINALIST_FACTOR = 1.15

# A way to compute a case from an input, a filter, the epilogue's terms and a place for the output, which it may ignore.
FusedPeer = Callable[[Sequence[torch.Tensor]], torch.Tensor]


class AgainstGraphs(Convolution):
    """A forward pass with an epilogue, which has many peers. `prepare_peers` lists them."""

    def __init__(self, layer: Layer, mode: str) -> None:
        # Any bias is the epilogue's, and not the convolution's.
        super().__init__(replace(layer, has_bias=False), mode, "forward")
        self._peers: dict[str, FusedPeer] = {}

    @abstractmethod
    def _tensors(self, index: int) -> list[torch.Tensor]:
        """What a peer takes of one set."""

    def _graph_peers(self, tensors: Sequence[torch.Tensor], allows_tensor_cores: bool) -> dict[str, FusedPeer]:
        # Races without a peer run without cuDNN's frontend.
        from cudnn_graph import FusedGraph

        graph = FusedGraph(self._conv, tensors, allows_tensor_cores)
        return {f"cuDNN graph {name}": partial(graph.run, i) for name, i in graph.build_plans(str(self)).items()}

    def peers(self) -> Mapping[str, Timed]:
        self._configure_cudnn()
        sets = [self._tensors(index) for index in range(len(self.results))]
        hopeful = self.screen(self._peers, self._try)
        graphs = {name: Graph([partial(peer, each) for each in sets]) for name, peer in hopeful.items()}
        times = sorted((graph.time_us(), name) for name, graph in graphs.items())
        note(f"{self}: " + ", ".join(f"{name} {us:.1f} us" for us, name in times))
        return {name: graphs[name] for us, name in times[:FINALISTS] if us <= FINALIST_FACTOR * times[0][0]}

    def describe_peer(self, name: str, peer: Timed) -> dict[str, str]:
        assert isinstance(peer, Graph)
        return {"peer": name, "peer_kernels": " ".join(peer.kernels())}

    def _try(self, peer: FusedPeer) -> float:
        """Checks a peer, and returns the rough microseconds of a call."""
        tensors, expected = self._tensors(0), self.expected
        poison(self.results[0])
        result = peer(tensors)
        if not (error := expected.error(result)) <= PEER_TOLERANCES * self.tolerance.norm:
            raise PeerError(f"its result is wrong, by {error:.1e}")
        if not result.is_contiguous(memory_format=self._memory_format(result.dim())):
            raise PeerError(f"its result has the strides {result.stride()}")
        return WallClock([partial(peer, tensors)], is_warm=True).rough_us()


class Fused(AgainstGraphs):
    """A layer's forward pass with a bias, a residual and ReLU."""

    def __init__(self, layer: Layer, mode: str) -> None:
        super().__init__(layer, mode)
        self._elements += math.prod(layer.output)
        self._epilogue = Epilogue(Terms.BIAS | Terms.RESIDUAL, Activation.RELU)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        x, w, bias, residual, y = (tensor.data_ptr() for tensor in self._tensors(index))
        binding.conv_run(plan, x, w, y, queue, bias, residual, Activation.RELU)

    def prepare_peers(self) -> None:
        layer = self._layer
        shapes = layer.conv.input, layer.conv.filter, self._bias_shape, layer.output
        tensors = [self._empty(shape) for shape in shapes]
        is_exact_f32 = self._mode.dtype.itemsize >= 4 and self._mode.precision != Precision.TF32
        self._peers = self._graph_peers(tensors, allows_tensor_cores=not is_exact_f32)
        convolutions = self._ways(*tensors[:2])
        if self._mode.layout == Layout.CHANNELS_FIRST:
            convolutions["cuDNN in NHWC"] = self._through_channels_last
        for name, convolve in convolutions.items():
            try:
                self._peers[f"torch.compile on {name}"] = _compile(convolve, tensors)
            except RuntimeError as error:
                note(f"{self}: torch.compile on {name} is left out: {error}")
        # The compiler leaves cycles that refer to this case, and would keep its operands alive after the race.
        gc.collect()

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        exact, magnitudes = super()._reference()
        _, _, bias, residual, _ = self._tensors(0)
        return exact.add_(bias).add_(residual).relu_(), magnitudes.add_(bias.abs()).add_(residual.abs())

    def _tensors(self, index: int) -> list[torch.Tensor]:
        (x, w, y), (bias, residuals) = self._operands[index], self._addends
        return [x, w, bias, residuals[index], y]

    @property
    def _bias_shape(self) -> list[int]:
        return [1, self._layer.output[1], *[1] * len(self._conv.stride)]

    @cached_property
    def _addends(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The bias, and each set's residual. They are as large as the convolution, so that losing one shows."""
        scale = math.sqrt(math.prod(self._conv.filter) / self._layer.output[1])
        residuals = [self._random(self._layer.output).mul_(scale) for _ in self._operands]
        return self._random(self._bias_shape).mul_(scale), residuals


def _compile(convolve: Peer, tensors: Sequence[torch.Tensor]) -> FusedPeer:
    """Compiles with Inductor, torch.compile's back end. Called directly, it launches nothing until the first run."""
    from torch._inductor import compile as inductor
    from torch._inductor import config
    from torch.fx.experimental.proxy_tensor import make_fx

    def layer(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        # The residual comes first, as a sum takes the layout of its first term.
        return torch.relu(residual + (convolve(x, w, residual) + bias))

    # Each core has a process already. The convolution's layout is not left to a heuristic, since both are raced.
    config.compile_threads, config.layout_optimization = 1, False
    with torch.no_grad():
        compiled = inductor(make_fx(layer, tracing_mode="fake")(*tensors), list(tensors))
    return lambda operands: compiled(*operands[:4])
