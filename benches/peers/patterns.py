"""The sparse patterns of the race: Matrix Market files, and generated graphs, weights and masks."""

import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from binding import Csr, Handle, Memory

DEPTHS = {"graph": (32, 128), "pruned": (256, 2048), "mask": (64, 128)}
# Files of the Deep Learning Matrix Collection hold pruned weights. Any other is taken for a graph.
PRUNED_PREFIX = "dlmc"
TOKENS = 16384

# A shape, and each entry's row and column.
Positions = tuple[Sequence[int], torch.Tensor, torch.Tensor]


class Pattern:
    """CSR on the GPU, with 32-bit indices, sorted and without duplicates."""

    def __init__(self, suite: str, name: str, positions: Positions) -> None:
        (self.height, self.width), rows, columns = positions
        self.suite, self.name = suite, name
        self.flat = torch.unique(rows.long() * self.width + columns)
        """Each entry's place in the dense matrix."""
        self.entries = len(self.flat)
        self.rows, self.columns = (self.flat // self.width).int(), (self.flat % self.width).int()
        every_row = torch.arange(self.height + 1, dtype=torch.int32, device="cuda")
        self.offsets = torch.searchsorted(self.rows, every_row).int()
        self.csr = Csr(self.height, self.width, self.offsets.data_ptr(), self.columns.data_ptr(), self.entries)

    def validated(self, device: Handle, memory: Memory = Memory.DEVICE) -> Handle:
        """Our form of it. It is new each time, so that no case finds the analysis of another."""
        return replace(self.csr, memory=memory).validate(device, torch.cuda.current_stream().cuda_stream)

    @cached_property
    def transposed(self) -> tuple["Pattern", torch.Tensor]:
        """The transpose, and the position here of each of its entries."""
        transpose = Pattern(self.suite, self.name, ((self.width, self.height), self.columns, self.rows))
        return transpose, torch.argsort(self.columns, stable=True)


@dataclass(frozen=True)
class Source:
    """A pattern that is yet to be built."""

    suite: str
    name: str
    positions: Callable[[], Positions]

    def build(self) -> Pattern:
        pattern = Pattern(self.suite, self.name, self.positions())
        if pattern.entries == 0:
            raise ValueError(f"the pattern {self.name} has no entries")
        return pattern

    def depths(self, wanted: Sequence[int] | None) -> Sequence[int]:
        """Those of its suite or, of the wanted ones, all that do not belong only to other suites."""
        own, listed = DEPTHS[self.suite], {depth for depths in DEPTHS.values() for depth in depths}
        return [depth for depth in wanted or own if depth in own or depth not in listed]


def sources(folder: Path) -> list[Source]:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    files = [
        Source(
            "pruned" if path.name.startswith(PRUNED_PREFIX) else "graph", path.name.split(".")[0], partial(_read, path)
        )
        for path in sorted(folder.glob("*.mtx.gz"))
    ]
    return [
        *files,
        Source("graph", "rmat18", partial(_rmat, 18, 30_000_000)),
        Source("graph", "rmat21", partial(_rmat, 21, 20_000_000)),
        Source("pruned", "random_4096_90", partial(_random_blocks, 4096, 1, 0.1)),
        Source("mask", "causal_window_1024", partial(_causal_window, 1024)),
        Source("mask", "window_256_global_32", partial(_window_and_global, 256, 32)),
        Source("mask", "blocks_64", partial(_random_blocks, TOKENS, 64, 0.05)),
    ]


def _read(path: Path) -> Positions:
    # Convolution's race runs without SciPy.
    import scipy.io
    import scipy.sparse

    try:
        with gzip.open(path) as file:
            matrix = scipy.sparse.coo_array(scipy.io.mmread(file, spmatrix=False))
    except (OSError, EOFError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return matrix.shape, torch.from_numpy(matrix.row).cuda(), torch.from_numpy(matrix.col).cuda()


def _rmat(scale: int, edges: int) -> Positions:
    """A power-law graph. Each edge picks a quadrant at each level, with Graph500's odds. Nodes are then shuffled."""
    torch.manual_seed(scale)
    quadrant_ends = torch.tensor([0.57, 0.76, 0.95], device="cuda")
    rows, columns = torch.zeros(2, edges, dtype=torch.int64, device="cuda")
    for _ in range(scale):
        quadrant = torch.bucketize(torch.rand(edges, device="cuda"), quadrant_ends, right=True)
        rows, columns = 2 * rows + quadrant // 2, 2 * columns + quadrant % 2
    shuffled = torch.randperm(2**scale, device="cuda")
    return (2**scale, 2**scale), shuffled[rows], shuffled[columns]


def _random_blocks(side: int, block: int, density: float) -> Positions:
    torch.manual_seed(0)
    kept = torch.rand(side // block, side // block, device="cuda") < density
    return _where(kept.repeat_interleave(block, 0).repeat_interleave(block, 1))


def _causal_window(length: int) -> Positions:
    return _where(_all_pairs().tril_().triu_(1 - length))


def _window_and_global(reach: int, global_tokens: int) -> Positions:
    mask = _all_pairs().tril_(reach).triu_(-reach)
    mask[:global_tokens] = mask[:, :global_tokens] = True
    return _where(mask)


def _all_pairs() -> torch.Tensor:
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool, device="cuda")


def _where(mask: torch.Tensor) -> Positions:
    rows, columns = mask.nonzero(as_tuple=True)
    return mask.shape, rows, columns
