"""The pattern of a PyG edge index, which is made once and shared by all layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._pattern import Pattern


class Graph(NamedTuple):
    """Edges whose targets are a pattern's rows."""

    pattern: Pattern
    looped: Tensor | None
    """The edge index with one loop at each node in place of its own loops, if those were asked for."""
    kept: Tensor | None
    """The positions of the edges that were no loops, which come first in that index."""


# For each live edge index: its version, and its graphs by their shapes, loops and trust.
_known = WeakIdKeyDictionary()


def _graph_of(edge_index: Tensor, targets: int, sources: int, loops: int | None = None, trusted: bool = False) -> Graph:
    """The graph of an edge index, with a loop at each of the first `loops` nodes if that is a number."""
    if edge_index.layout != torch.strided or edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"the edge index is {list(edge_index.shape)}, but must be a dense tensor of two rows")
    if trusted and _is_capturing(edge_index):
        # Each replay may find other edges in the tensor.
        return _make(edge_index, targets, sources, loops, trusted)
    if edge_index not in _known or _has_changed(edge_index, _known[edge_index][0]):
        # A tensor that was made in inference mode has no version, so a copy stands for that.
        _known[edge_index] = edge_index.clone() if edge_index.is_inference() else edge_index._version, {}
    graphs: dict[tuple[int, int, int | None, bool], Graph] = _known[edge_index][1]
    key = targets, sources, loops, trusted
    if key not in graphs:
        graphs[key] = _make(edge_index, *key)
    return graphs[key]


def _make(edges: Tensor, targets: int, sources: int, loops: int | None, trusted: bool) -> Graph:
    # Autograd may later save these tensors.
    with torch.inference_mode(False):
        kept = None
        if loops is not None:
            if _is_capturing(edges):
                raise RuntimeError("adding self-loops waits for the GPU, so a graph cannot capture it")
            kept = (edges[0] != edges[1]).nonzero().squeeze(1)
            nodes = torch.arange(loops, dtype=edges.dtype, device=edges.device)
            edges = torch.cat([edges[:, kept], nodes.expand(2, -1)], dim=1)
        pattern = Pattern.from_edge_index(edges.flip(0), (targets, sources), trusted=trusted)
    return Graph(pattern, None if loops is None else edges, kept)


def _is_capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _has_changed(edge_index: Tensor, version: int | Tensor) -> bool:
    if isinstance(version, int):
        return bool(edge_index._version != version)
    # Comparing waits for the GPU, which would spoil a graph's capture.
    return not _is_capturing(edge_index) and not torch.equal(edge_index, version)


graph_of = torch.compiler.disable(_graph_of)
