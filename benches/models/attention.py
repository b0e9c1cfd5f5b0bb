"""Races fused attention: on graphs against PyG's operations, and on masks against FlexAttention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch_geometric.utils import softmax

import patterns
from checks import WrongResultError
from report import Outcome, Standing, note
from timing import Graph, operand_sets, race

HEADS, DTYPE = 8, torch.bfloat16
DEPTHS = {"graph": (16,), "mask": (64, 128)}
# How far a result may be from f32's, as a fraction of its norm. A peer may sum in bf16, and need only be roughly right.
OUR_ERROR, PEER_ERROR = 0.01, 0.25
# FlexAttention's sizes of blocks. Only `max-autotune` has backward kernels for the smaller.
FLEX_BLOCKS, FLEX_MODE = (128, 64), "max-autotune-no-cudagraphs"

# From Q, K and V to the output. All are heads x rows x depth, in any order in memory.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Q, K, V and the output's gradient.
Operands = Sequence[Tensor]


@dataclass(frozen=True)
class Problem:
    """A pattern in each contender's form."""

    suite: str
    name: str
    ours: Any
    """A `warpweft.Pattern`."""
    rows: Tensor
    columns: Tensor
    peers: dict[str, Attend]

    def operands(self, depth: int) -> Operands:
        """A random set. A graph's heads lie side by side, as PyG has them."""
        height, width = self.ours.shape
        made = (torch.randn(rows, HEADS, depth, device=self.rows.device) for rows in (height, width, width, height))
        by_head = [each.to(DTYPE).transpose(0, 1) for each in made]
        return by_head if self.suite == "graph" else [each.contiguous() for each in by_head]


def by_edge(rows: Tensor, columns: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention as PyG's `TransformerConv` computes it."""
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    scores = (query[rows] * key[columns]).sum(-1) * query.size(-1) ** -0.5
    weights = softmax(scores, rows, num_nodes=len(query))
    return torch.zeros_like(query).index_add(0, rows, value[columns] * weights[..., None]).transpose(0, 1)


def of_graph(name: str, shape: Sequence[int], rows: Tensor, columns: Tensor) -> Problem:
    rows, columns = rows.long(), columns.long()
    ours = import_module("warpweft").Pattern.from_edge_index(torch.stack([rows, columns]), shape)
    ways = {"PyG": by_edge, "PyG compiled": torch.compile(by_edge, fullgraph=True, dynamic=False)}
    return Problem("graph", name, ours, rows, columns, {way: partial(ways[way], rows, columns) for way in ways})


def of_window(name: str, tokens: int, device: str, before: int, after: int, global_tokens: int) -> Problem:
    def allows(_batch: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        in_window = (row - column <= before) & (column - row <= after)
        return in_window | (row < global_tokens) | (column < global_tokens) if global_tokens else in_window

    mask = import_module("warpweft").Pattern.mask
    return _of_mask(name, mask(tokens, window=(before, after), global_tokens=global_tokens, device=device), allows)


def of_blocks(name: str, tokens: int, device: str, side: int, density: float) -> Problem:
    torch.manual_seed(0)
    kept = torch.rand(tokens // side, tokens // side, device=device) < density
    matrix = kept.repeat_interleave(side, 0).repeat_interleave(side, 1).to(DTYPE).to_sparse_bsr((side, side))
    ours = import_module("warpweft").Pattern(matrix)
    return _of_mask(name, ours, lambda _batch, _head, row, column: kept[row // side, column // side])


def _of_mask(name: str, ours: Any, allows: Callable[[Any, Any, Tensor, Tensor], Tensor]) -> Problem:  # noqa: ANN401
    def flex(block: int) -> Attend:
        mask = create_block_mask(allows, None, None, *ours.shape, device=ours.device, BLOCK_SIZE=block)
        run = partial(torch.compile(flex_attention, dynamic=False, mode=FLEX_MODE), block_mask=mask)
        return lambda query, key, value: run(query[None], key[None], value[None])[0]

    places = torch.arange(ours.shape[0], device=ours.device)
    rows, columns = allows(None, None, places[:, None], places[None]).nonzero(as_tuple=True)
    return Problem("mask", name, ours, rows, columns, {f"FlexAttention {block}": flex(block) for block in FLEX_BLOCKS})


def makers(sources: Sequence[patterns.Source]) -> list[Callable[[], Problem]]:
    """One for each graph and mask among the patterns of the race against cuSPARSE."""

    def of_source(source: patterns.Source) -> Problem:
        pattern = source.build()
        return of_graph(source.name, (pattern.height, pattern.width), pattern.rows, pattern.columns)

    masks: dict[str, Callable[[str, int, str], Problem]] = {
        "causal_window_1024": partial(of_window, before=1023, after=0, global_tokens=0),
        "window_256_global_32": partial(of_window, before=256, after=256, global_tokens=32),
        "blocks_64": partial(of_blocks, side=64, density=0.05),
    }
    return [
        partial(of_source, source)
        if source.suite == "graph"
        else partial(masks[source.name], source.name, patterns.TOKENS, "cuda")
        for source in sources
    ]


def race_attention(problems: Sequence[Callable[[], Problem]]) -> Iterator[Outcome]:
    for make in problems:
        problem = make()
        for depth in DEPTHS[problem.suite]:
            # Each case compiles anew, and would soon pass the limit of recompilations.
            torch.compiler.reset()
            try:
                yield from _race_case(problem, depth)
            except (WrongResultError, RuntimeError) as error:
                note(f"{problem.name} {depth}: FAILED: {error}")
                yield Outcome(Standing(problem.suite, problem.suite, problem.name), failures=1)
            torch.cuda.empty_cache()


@dataclass(frozen=True)
class _Entry:
    """A contender's graphs of the forward pass and of both passes, and the memory that both take."""

    graphs: tuple[Graph, Graph]
    peak_bytes: int


def _race_case(problem: Problem, depth: int) -> Iterator[Outcome]:
    warpweft, name = import_module("warpweft"), f"{problem.name} {depth}"
    sets = [problem.operands(depth) for _ in range(operand_sets(8 * HEADS * depth * sum(problem.ours.shape)))]
    # The last head alone is checked, as a reference has several tensors with a row for each entry.
    reference = _both(partial(by_edge, problem.rows, problem.columns), [each[-1:].float() for each in sets[0]])
    ours, peers = _enter(partial(warpweft.attention, problem.ours), sets, reference, OUR_ERROR), {}
    for peer, attend in problem.peers.items():
        try:
            peers[peer] = _enter(attend, sets, reference, PEER_ERROR)
        except (WrongResultError, RuntimeError) as error:
            note(f"{name}: {peer} is left out: {str(error).splitlines()[0]}")
    if not peers:
        raise RuntimeError("no peer takes this case")

    def products(query: Tensor, key: Tensor, value: Tensor) -> object:
        return warpweft.spmm(problem.ours, warpweft.sddmm(problem.ours, query, key), value)

    unfused = Graph([partial(products, *each[:3]) for each in sets], least_calls=2)
    products_us, *times = race([unfused, *(graph for entry in (ours, *peers.values()) for graph in entry.graphs)])
    forward, both = times[0::2], times[1::2]
    passes = {"forward": forward, "backward": [total - first for total, first in zip(both, forward, strict=True)]}
    for direction, (ours_us, *peer_times) in (passes | {"both": both}).items():
        peer_us, peer = min(zip(peer_times, peers, strict=True))
        row = {"suite": problem.suite, "name": problem.name, "depth": str(depth), "pass": direction, "peer": peer}
        row |= {"peer_us": f"{peer_us:.2f}", "ours_us": f"{ours_us:.2f}", "products_us": f"{products_us:.2f}"}
        row |= {"peer_mib": f"{peers[peer].peak_bytes / 2**20:.1f}", "ours_mib": f"{ours.peak_bytes / 2**20:.1f}"}
        note(f"{name} {direction}: {peer_us / ours_us:.2f}x, {peer} {peer_us:.1f} us, ours {ours_us:.1f} us")
        standing = Standing(problem.suite, f"{problem.suite} {direction}", name, counts_overall=False)
        yield Outcome(standing, [row], peer_us / ours_us)


def _enter(attend: Attend, sets: Sequence[Operands], reference: Sequence[Tensor], tolerance: float) -> _Entry:
    for what, result, exact in zip(("the output", "dQ", "dK", "dV"), _both(attend, sets[0]), reference, strict=True):
        error = float(torch.linalg.vector_norm(result[-1:] - exact) / torch.linalg.vector_norm(exact))
        # It is written so that a NaN fails.
        if not error <= tolerance:
            raise WrongResultError(f"{what} errs by {error:.1e} of its norm")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _both(attend, sets[0])
    peak_bytes = torch.cuda.max_memory_allocated() - before
    forward, both = (Graph([partial(run, attend, each) for each in sets], least_calls=2) for run in (_forward, _both))
    return _Entry((forward, both), peak_bytes)


def _forward(attend: Attend, operands: Operands) -> Tensor:
    """The forward pass of training, which keeps what the backward one needs."""
    return attend(*(each.detach().requires_grad_() for each in operands[:3])).detach()


def _both(attend: Attend, operands: Operands) -> list[Tensor]:
    """The output and the three gradients."""
    inputs = [each.detach().requires_grad_() for each in operands[:3]]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, operands[3])]
