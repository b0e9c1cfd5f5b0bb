"""SDDMM cases and their gradients. The peer is the fastest of several ways through cuSPARSE and PyTorch."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from ctypes import addressof, c_int32
from dataclasses import dataclass
from functools import cached_property, partial

import torch

import accuracy
import binding
import cusparse
from binding import (
    Algorithm,
    Candidate,
    Choices,
    Csr,
    DType,
    Handle,
    Memory,
    OnlyPlan,
    Operand,
    Precision,
    Queue,
    Sddmm,
)
from case import Case, PeerError, current_queue, watchdog
from cusparse import Product
from patterns import Pattern
from report import Standing
from timing import Graph, Timed, WallClock, operand_sets, race


@dataclass(frozen=True)
class Type:
    ours: DType
    tensor: torch.dtype
    peer: torch.dtype
    tolerance: accuracy.Tolerance


DTYPES = {
    "f32": Type(DType.F32, torch.float32, torch.float32, accuracy.F32),
    "f16": Type(DType.F16, torch.float16, torch.float16, accuracy.F16),
    # cuSPARSE's SDDMM has no bf16 for CSR.
    "bf16": Type(DType.BF16, torch.bfloat16, torch.float16, accuracy.BF16),
}
# The share of a matrix's entries from which a dense product is worth trying.
DENSE_PEER_DENSITY = 0.005
# A peer is only asked to compute the right thing, however it rounds.
PEER_ERROR = 0.1
# Each head's values begin at a multiple of this.
HEAD_ALIGNMENT = 128
FLOAT64_CHUNK_ELEMENTS = 1 << 25

Call = Callable[[], object]
# Two inputs and a result. Dense ones are rows x heads x depth, and values are heads x entries.
Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
# Prepares a call, untimed.
Peer = Callable[[Operands], Call]


@dataclass(frozen=True)
class Settings:
    heads: int
    precision: Precision
    labels_pass: bool


class SparseCase(Case):
    """What the three passes share."""

    direction: str

    def __init__(self, pattern: Pattern, depth: int, dtype: str, settings: Settings) -> None:
        self.labels = {"suite": pattern.suite, "name": pattern.name, "depth": str(depth), "dtype": dtype}
        if settings.labels_pass:
            self.labels["pass"] = self.direction
        self._pattern, self._depth, self._type, self._settings = pattern, depth, DTYPES[dtype], settings
        self._head_stride = math.ceil(pattern.entries / HEAD_ALIGNMENT) * HEAD_ALIGNMENT
        self._ranking_seconds = math.nan

        elements = settings.heads * ((pattern.height + pattern.width) * depth + pattern.entries)
        sets = range(operand_sets(elements * self._type.tensor.itemsize + pattern.entries * pattern.columns.itemsize))
        self._sets = [self._operands(self._type.tensor) for _ in sets]
        rounds_operands = dtype == "f32" and settings.precision == Precision.TF32 and self.direction == "forward"
        self.tolerance = accuracy.TF32 if rounds_operands else self._type.tolerance

    @property
    def results(self) -> list[torch.Tensor]:
        return [result for _, _, result in self._sets]

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        exact, magnitudes = torch.zeros(2, *self.results[0].shape, dtype=torch.float64, device="cuda")
        step = max(FLOAT64_CHUNK_ELEMENTS // (self._settings.heads * self._depth), 1)
        for start in range(0, self._pattern.entries, step):
            self._add_exactly(slice(start, start + step), exact, magnitudes)
        return exact, magnitudes

    @abstractmethod
    def _operands(self, dtype: torch.dtype) -> Operands:
        """A random set."""

    @abstractmethod
    def _add_exactly(self, entries: slice, exact: torch.Tensor, magnitudes: torch.Tensor) -> None:
        """Adds these entries' products, on the first set and in float64, and their magnitudes."""

    @abstractmethod
    def _peers(self) -> Iterator[tuple[str, Peer]]:
        """Every way that is worth trying, by name."""

    def standing(self) -> Standing:
        """A type that is raced against another one's peer is summed up apart."""
        labels, is_even = self.labels, self._type.peer == self._type.tensor
        group = f"{labels['suite']} {self.direction}" + ("" if is_even else f" {labels['dtype']}")
        return Standing(labels["suite"], group, f"{labels['name']} {labels['depth']} {labels['dtype']}", is_even)

    def peers(self) -> Mapping[str, Timed]:
        sets = self._peer_sets()
        hopeful = self.screen(dict(self._peers()), lambda peer: self._try(peer, sets[0]))
        return {name: Graph([peer(each) for each in sets]) for name, peer in hopeful.items()}

    def _try(self, peer: Peer, operands: Operands) -> float:
        """Checks a peer, and returns the rough microseconds of a call."""
        operands[2].zero_()
        clock = WallClock([peer(operands)])
        if not (error := self.expected.error(operands[2])) <= PEER_ERROR:
            raise PeerError(f"its result is wrong, by {error:.1e}")
        return clock.rough_us()

    def _peer_sets(self) -> list[Operands]:
        if self._type.peer == self._type.tensor:
            return self._sets
        sets = [self._operands(self._type.peer) for _ in self._sets]
        for theirs, ours in zip(sets[0], self._sets[0], strict=True):
            theirs.copy_(ours)
        return sets

    def _by_heads(self, name: str, prepare: Callable[[Operands], Call]) -> Iterator[tuple[str, Peer]]:
        """With several heads, cuSPARSE may take them as a batch, or in a call each."""

        def singly(operands: Operands) -> Call:
            first, second, result = (tensor.split(1, dim=tensor.dim() - 2) for tensor in operands)
            calls = [prepare(head) for head in zip(first, second, result, strict=True)]
            return lambda: [call() for call in calls]

        yield name, prepare
        if self._settings.heads > 1:
            yield f"{name} head by head", singly

    def _dense_peers(self, prepare: Peer) -> Iterator[tuple[str, Peer]]:
        """A dense product, for one head of a pattern that is dense enough."""
        pattern = self._pattern
        if self._settings.heads == 1 and pattern.entries > DENSE_PEER_DENSITY * pattern.height * pattern.width:
            torch.backends.cuda.matmul.allow_tf32 = self._settings.precision == Precision.TF32
            yield "dense", prepare

    def _describe(self, pattern: Handle) -> Sddmm:
        sddmm = Sddmm(pattern, self._depth, self._settings.heads, self._head_stride)
        sddmm.set_precision(self._settings.precision)
        return sddmm

    def _dense(self, rows: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(rows, self._settings.heads, self._depth, dtype=dtype, device="cuda")

    def _values(self, dtype: torch.dtype) -> torch.Tensor:
        padded = torch.randn(self._settings.heads, self._head_stride, dtype=dtype, device="cuda")
        return padded[:, : self._pattern.entries]

    def _addresses(self, index: int) -> tuple[int, int, int]:
        first, second, result = self._sets[index]
        return first.data_ptr(), second.data_ptr(), result.data_ptr()


class Forward(SparseCase):
    """The values, from A and B."""

    direction = "forward"

    def rank(self, device: Handle) -> Choices:
        sddmm = self._describe(self._pattern.validated(device))
        torch.cuda.synchronize()
        start = time.perf_counter()
        ranking = sddmm.rank(device, self._type.ours)
        self._ranking_seconds = time.perf_counter() - start
        return ranking

    def planning(self, ranking: Choices) -> dict[str, str]:
        """The kernels are loaded by now, so this is the analysis and the tables."""
        start = time.perf_counter()
        _plan = ranking.plan(0)
        return _plan_column(self._ranking_seconds + time.perf_counter() - start)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        binding.sddmm_run(plan, *self._addresses(index), queue)

    def _operands(self, dtype: torch.dtype) -> Operands:
        return self._dense(self._pattern.height, dtype), self._dense(self._pattern.width, dtype), self._values(dtype)

    def _add_exactly(self, entries: slice, exact: torch.Tensor, magnitudes: torch.Tensor) -> None:
        a, b, _ = self._sets[0]
        products = a.index_select(0, self._pattern.rows[entries]).double()
        products *= b.index_select(0, self._pattern.columns[entries])
        exact[:, entries] += products.sum(2).T
        magnitudes[:, entries] += products.abs_().sum(2).T

    def _peers(self) -> Iterator[tuple[str, Peer]]:
        yield from self._by_heads("cuSPARSE", lambda operands: self._cusparse(operands).preprocessed())
        yield from self._dense_peers(self._dense_and_gather)

    def _cusparse(self, operands: Operands) -> Product:
        (a, b, values), pattern = operands, self._pattern
        result = cusparse.csr(pattern.width, pattern.offsets, pattern.columns, values)
        return Product("SDDMM", cusparse.dense(a), cusparse.dense(b, transposed=True), result, cusparse.SDDMM_ALGORITHM)

    def _dense_and_gather(self, operands: Operands) -> Call:
        a, b, values, places = operands[0][:, 0], operands[1][:, 0], operands[2][0], self._pattern.flat
        return lambda: torch.take(a @ b.T, places, out=values)


class Once(Forward):
    """A pattern that is used once. Each side's time is all that it does from CSR on the device to the values."""

    _memory = Memory.DEVICE

    def rank(self, device: Handle) -> Choices:
        self._device = device
        return self._rank_gathers()

    def planning(self, ranking: Choices) -> dict[str, str]:
        """This part of our time is validation and planning."""
        clock = WallClock([lambda: self._rank_gathers().plan(0)])
        return _plan_column(race([clock])[0] / 1e6)

    def ours(self, ranking: Choices, candidate: Candidate, workspace: torch.Tensor) -> tuple[Timed, accuracy.Verdict]:
        def run(index: int) -> Handle:
            plan = self._rank_gathers().plan(candidate.index)
            self.run_ours(plan, index, current_queue(workspace))
            return plan

        with watchdog(f"{self}: {candidate.description}"):
            self.results[0].fill_(math.nan)
            clock = WallClock([partial(run, index) for index in range(len(self._sets))])
            return clock, self.expected.judge(self.results[0])

    def peers(self) -> Mapping[str, Timed]:
        def run(operands: Operands, preprocesses: bool) -> Product:
            product = self._cusparse(operands)
            (product.preprocessed() if preprocesses else product)()
            return product

        sets, ways = self._peer_sets(), {"cuSPARSE": False, "preprocessed cuSPARSE": True}
        return {name: WallClock([partial(run, each, way) for each in sets]) for name, way in ways.items()}

    def _rank_gathers(self) -> Choices:
        sddmm = Sddmm(self._pattern.validated(self._device, self._memory), self._depth)
        sddmm.set_algorithm(Algorithm.GATHER)
        return sddmm.rank(self._device, self._type.ours)


class OnceTrusted(Once):
    """The same, for a caller who vouches for the indices, as cuSPARSE's always does."""

    _memory = Memory.DEVICE_TRUSTED


class GradientOfA(SparseCase):
    """G B, from the values' gradient G, and B."""

    direction = "grad-a"
    _operand = Operand.A

    def rank(self, device: Handle) -> Choices:
        # A pattern of one entry loads the kernels, which is not part of planning's time.
        offsets, columns = (c_int32 * 2)(0, 1), c_int32(0)
        single = Csr(1, 1, addressof(offsets), addressof(columns), 1, Memory.HOST).validate(device)
        self._describe(single).plan_gradient(self._operand, device, self._type.ours)

        sddmm = self._describe(self._pattern.validated(device))
        torch.cuda.synchronize()
        start = time.perf_counter()
        plan = sddmm.plan_gradient(self._operand, device, self._type.ours)
        self._ranking_seconds = time.perf_counter() - start
        return OnlyPlan(plan, "spmm")

    def planning(self, ranking: Choices) -> dict[str, str]:
        return _plan_column(self._ranking_seconds)

    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        binding.spmm_run(plan, *self._addresses(index), queue)

    def _sides(self) -> list[tuple[int, torch.Tensor]]:
        """The rows of the output and of the dense input, and each entry's row in them."""
        return [(self._pattern.height, self._pattern.rows), (self._pattern.width, self._pattern.columns)]

    def _operands(self, dtype: torch.dtype) -> Operands:
        (outputs, _), (inputs, _) = self._sides()
        return self._values(dtype), self._dense(inputs, dtype), self._dense(outputs, dtype)

    def _add_exactly(self, entries: slice, exact: torch.Tensor, magnitudes: torch.Tensor) -> None:
        (values, dense, _), ((_, outputs), (_, inputs)) = self._sets[0], self._sides()
        products = dense.index_select(0, inputs[entries]).double()
        products *= values[:, entries].T[:, :, None]
        exact.index_add_(0, outputs[entries], products)
        magnitudes.index_add_(0, outputs[entries], products.abs_())

    def _peers(self) -> Iterator[tuple[str, Peer]]:
        for name, algorithm in cusparse.SPMM_ALGORITHMS.items():
            yield from self._by_heads(f"cuSPARSE {name}", partial(_spmm, self._pattern, algorithm, False))
        yield from self._dense_peers(self._dense_product)

    def _dense_product(self, operands: Operands) -> Call:
        """The matrix is filled in beforehand, as a pruned layer would keep its weights."""
        (values, dense, output), pattern = operands, self._pattern
        matrix = values.new_zeros(pattern.height, pattern.width).put_(pattern.flat, values[0])
        matrix = matrix.T if self._operand == Operand.B else matrix
        return lambda: torch.mm(matrix, dense[:, 0], out=output[:, 0])


class GradientOfB(GradientOfA):
    """G's transpose times A."""

    direction = "grad-b"
    _operand = Operand.B

    def _sides(self) -> list[tuple[int, torch.Tensor]]:
        return super()._sides()[::-1]

    def _peers(self) -> Iterator[tuple[str, Peer]]:
        for name, algorithm in cusparse.SPMM_ALGORITHMS.items():
            yield from self._by_heads(f"cuSPARSE {name} on a transposed copy", partial(self._permuting, algorithm))
            if name != "ALG3":  # It has no transposed form.
                yield from self._by_heads(
                    f"cuSPARSE {name} transposing", partial(_spmm, self._pattern, algorithm, True)
                )
        yield from self._dense_peers(self._dense_product)

    @cached_property
    def _order(self) -> torch.Tensor:
        return self._pattern.transposed[1].int()

    def _permuting(self, algorithm: int, operands: Operands) -> Call:
        """The pattern is transposed beforehand, but a training step has new values, which it must put in that order."""
        (values, dense, output), order = operands, self._order
        permuted = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device="cuda").zero_()
        product = _spmm(self._pattern.transposed[0], algorithm, False, (permuted, dense, output))

        def run() -> None:
            for given, wanted in zip(values, permuted, strict=True):
                torch.index_select(given, 0, order, out=wanted)
            product()

        return run


def _spmm(pattern: Pattern, algorithm: int, transposes: bool, operands: Operands) -> Call:
    values, dense, output = operands
    sparse = cusparse.csr(pattern.width, pattern.offsets, pattern.columns, values)
    return Product("SpMM", sparse, cusparse.dense(dense), cusparse.dense(output), algorithm, transposes).preprocessed()


def _plan_column(seconds: float) -> dict[str, str]:
    return {"plan_us": f"{seconds * 1e6:.0f}"}


PASSES: dict[str, Callable[[Pattern, int, str, Settings], Case]] = {
    kind.direction: kind for kind in (Forward, GradientOfA, GradientOfB)
}
