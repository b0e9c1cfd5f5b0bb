"""Layers that stand in for PyTorch Geometric's `TransformerConv` and `GATConv`, and load their weights.

They take PyG's arguments and do not need it. An edge index has sources in its first row and targets in its second. Its
pattern is made at the first call, and kept for as long as that tensor lives and is not changed. With
`trusted=True` no index is checked, and a CUDA graph that captures a layer takes the edges that each replay finds.
"""

from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._attention import attention, softmax
from ._graph import Graph, graph_of
from ._sparse import sddmm, spmm

__all__ = ["GATConv", "TransformerConv"]

# The output and, if they were asked for, the edges with their weights as edges x heads.
_Result: TypeAlias = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]
_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "mul": "prod"}


class _MultiHead(nn.Module):  # type: ignore[misc]
    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, heads: int, concat: bool, trusted: bool
    ) -> None:
        super().__init__()
        self.trusted = trusted
        self.in_channels, self.out_channels, self.heads, self.concat = in_channels, out_channels, heads, concat

    def _split(self, features: Tensor) -> Tensor:
        """Nodes' or edges' features as heads x those x channels, without a copy."""
        return features.view(-1, self.heads, self.out_channels).transpose(0, 1)

    def _join(self, heads: Tensor) -> Tensor:
        return heads.transpose(0, 1).flatten(1) if self.concat else heads.mean(0)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"


class TransformerConv(_MultiHead):
    """The graph transformer of Shi et al. (2021): dot-product attention of each node to its in-neighbours."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        *,
        trusted: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, trusted)
        self.beta, self.dropout, self.edge_dim, self.root_weight = beta and root_weight, dropout, edge_dim, root_weight
        (of_sources, of_targets), width = _pair(in_channels), heads * out_channels
        self.lin_key = nn.Linear(of_sources, width, bias)
        self.lin_query = nn.Linear(of_targets, width, bias)
        self.lin_value = nn.Linear(of_sources, width, bias)
        self.lin_edge = None if edge_dim is None else nn.Linear(edge_dim, width, False)
        self.lin_skip = nn.Linear(of_targets, width if concat else out_channels, bias)
        self.lin_beta = nn.Linear(3 * self.lin_skip.out_features, 1, False) if self.beta else None

    def reset_parameters(self) -> None:
        """Draws all weights anew."""
        for linear in self.children():
            linear.reset_parameters()

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> _Result:
        """`x` is the nodes' features, or those of the sources and of the targets."""
        if (edge_attr is None) != (self.lin_edge is None):
            raise ValueError(f"the layer's edge_dim is {self.edge_dim}, and it takes edge_attr only if it has one")
        sources, targets = x if isinstance(x, tuple | list) else (x, x)
        pattern = graph_of(edge_index, len(targets), len(sources), trusted=self.trusted).pattern
        query = self._split(self.lin_query(targets))
        key, value = self._split(self.lin_key(sources)), self._split(self.lin_value(sources))

        if edge_attr is None and not return_attention_weights:
            out = attention(pattern, query, key, value, dropout=self.dropout if self.training else 0.0)
        else:
            # Both cases need weights that have a gradient, which fused attention does not keep.
            scores, edges = sddmm(pattern, query, key), None
            if self.lin_edge is not None:
                edges = self._split(self.lin_edge(edge_attr))
                scores = scores + (query[:, edge_index[1]] * edges).sum(-1)
            weights = softmax(pattern, scores * self.out_channels**-0.5)
            kept = functional.dropout(weights, self.dropout, self.training)
            out = spmm(pattern, kept, value)
            if edges is not None:
                out = out.index_add(1, edge_index[1], (kept[..., None] * edges).to(out.dtype))

        out = self._join(out)
        if self.lin_beta is not None:
            skip = self.lin_skip(targets)
            gate = self.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
            out = gate * skip + (1 - gate) * out
        elif self.root_weight:
            out = out + self.lin_skip(targets)
        return (out, (edge_index, weights.T)) if return_attention_weights else out


class GATConv(_MultiHead):
    """The graph attention layer of Veličković et al. (2018), whose score is additive."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        trusted: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, trusted)
        if isinstance(fill_value, str) and fill_value not in _REDUCTIONS:
            raise ValueError(f"the fill value is {fill_value!r}, but must be a number or one of {list(_REDUCTIONS)}")
        self.negative_slope, self.dropout, self.add_self_loops = negative_slope, dropout, add_self_loops
        self.edge_dim, self.fill_value, self.residual = edge_dim, fill_value, residual
        (of_sources, of_targets), width = _pair(in_channels), heads * out_channels
        is_shared, joined = isinstance(in_channels, int), width if concat else out_channels
        self.lin = nn.Linear(of_sources, width, False) if is_shared else None
        self.lin_src = None if is_shared else nn.Linear(of_sources, width, False)
        self.lin_dst = None if is_shared else nn.Linear(of_targets, width, False)
        self.lin_edge = None if edge_dim is None else nn.Linear(edge_dim, width, False)
        self.res = nn.Linear(of_targets, joined, False) if residual else None
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_edge = None if edge_dim is None else nn.Parameter(torch.empty(1, heads, out_channels))
        self.bias = nn.Parameter(torch.empty(joined)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws all weights anew from Glorot's distribution, and zeroes the bias."""
        for parameter in self.parameters():
            if parameter is self.bias:
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter.detach().flatten(0, -2))

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> _Result:
        """`x` is the nodes' features, or those of the sources and of the targets. `size` is their numbers."""
        sources, targets = x if isinstance(x, tuple | list) else (x, x)
        for_sources, for_targets = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        assert for_sources is not None and for_targets is not None
        value = self._split(for_sources(sources))
        key = _score(value, self.att_src)
        if targets is None:
            query = key.new_zeros(self.heads, len(sources) if size is None else size[1], 1)
        elif targets is sources and self.lin is not None:
            query = _score(value, self.att_dst)
        else:
            query = _score(self._split(for_targets(targets)), self.att_dst)
        counts = query.size(1), key.size(1)
        graph = graph_of(edge_index, *counts, min(counts) if self.add_self_loops else None, self.trusted)
        edges = edge_index if graph.looped is None else graph.looped
        bias = None
        if edge_attr is not None and self.lin_edge is not None:
            features = self._with_loops(edge_attr.view(len(edge_attr), self.edge_dim), graph)
            bias = _score(self._split(self.lin_edge(features)), self.att_edge).squeeze(2)

        if return_attention_weights:
            # These weights have a gradient, which those of fused attention have not.
            scores = query[:, edges[1], 0] + key[:, edges[0], 0] + (0 if bias is None else bias)
            weights = softmax(graph.pattern, functional.leaky_relu(scores, self.negative_slope))
            weights = functional.dropout(weights, self.dropout, self.training)
            out = spmm(graph.pattern, weights, value)
        else:
            dropout = self.dropout if self.training else 0.0
            out = attention(graph.pattern, query, key, value, bias, negative_slope=self.negative_slope, dropout=dropout)

        out = self._join(out)
        if self.res is not None and targets is not None:
            out = out + self.res(targets)
        if self.bias is not None:
            out = out + self.bias
        return (out, (edges, weights.T)) if return_attention_weights else out

    def _with_loops(self, features: Tensor, graph: Graph) -> Tensor:
        """The features of the graph's edges. A loop has the fill value, or a reduction over its node's edges."""
        if graph.looped is None or graph.kept is None:
            return features
        features, count = features[graph.kept], len(graph.kept)
        loops = graph.looped.size(1) - count
        if not isinstance(self.fill_value, str):
            return torch.cat([features, features.new_zeros(loops, features.size(1)) + self.fill_value])
        reduction, targets = _REDUCTIONS[self.fill_value], graph.looped[1, :count, None].long().expand_as(features)
        start = features.new_full((graph.pattern.shape[0], features.size(1)), 1 if reduction == "prod" else 0)
        return torch.cat([features, start.scatter_reduce(0, targets, features, reduction, include_self=False)[:loops]])


def _pair(channels: int | tuple[int, int]) -> tuple[int, int]:
    pair = (channels, channels) if isinstance(channels, int) else channels
    if min(pair) < 1:
        raise ValueError(f"in_channels is {channels}, but must be positive: these layers are not lazy")
    return pair


def _score(features: Tensor, vector: Tensor) -> Tensor:
    """The dot product of heads x nodes x channels with each head's vector, with the heads of a node side by side."""
    return (features.transpose(0, 1) * vector).sum(-1, keepdim=True).transpose(0, 1)
