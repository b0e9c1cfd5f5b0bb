"""Sparse patterns, and when their memory is freed."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from . import _native
from ._operators import operators


class Pattern:
    """The positions of a sparse matrix's entries, on one device, with the plans that have been made for them.

    Making one checks every index and waits for the GPU, as its first products do. With `trusted` indices nothing
    waits, so a CUDA graph can capture it all, and wrong ones give unspecified results. It holds nothing of the tensors
    that it was made from.
    """

    def __init__(self, matrix: Tensor, *, trusted: bool = False) -> None:
        """The pattern of a sparse CSR, COO or BSR matrix, whose entries are in the order of its flattened values."""
        layouts = torch.sparse_csr, torch.sparse_coo, torch.sparse_bsr
        if matrix.layout not in layouts:
            raise ValueError(f"the matrix has the layout {matrix.layout}, but must have one of {layouts}")
        if matrix.dim() != 2 or matrix.sparse_dim() != 2:
            raise ValueError(f"the matrix is {list(matrix.shape)}, but must have two sparse axes and no others")
        if matrix.layout == torch.sparse_coo:
            rows, columns = matrix._indices()
            self._import(rows, columns, matrix.shape, None, trusted)
        else:
            block = matrix.values().shape[1:] if matrix.layout == torch.sparse_bsr else (1, 1)
            self._import(matrix.crow_indices(), matrix.col_indices(), matrix.shape, block, trusted)

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, shape: int | Sequence[int], *, trusted: bool = False) -> "Pattern":
        """A graph's pattern: entry `e` is in row `edge_index[0, e]` and column `edge_index[1, e]`.

        `shape` is the number of nodes, or of rows and of columns. Edges may repeat, and come in any order.
        """
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise ValueError(f"the edge index is {list(edge_index.shape)}, but must have two rows")
        pattern = cls.__new__(cls)
        pattern._import(edge_index[0], edge_index[1], _pair(shape), None, trusted)
        return pattern

    @classmethod
    def mask(
        cls,
        shape: int | Sequence[int],
        *,
        causal: bool = False,
        window: int | Sequence[int] | None = None,
        global_tokens: int | Sequence[int] = 0,
        offset: int = 0,
        device: torch.device | str | None = None,
    ) -> "Pattern":
        """The pattern of a causal or sliding-window mask, whose entries attention never lists. They count row by row.

        Row `i` is the query at position `i + offset`, and column `j` the key at position `j`. The `window` has so many
        keys before and after a query's own, and the first `global_tokens` queries and keys are exempt from it. If the
        mask is `causal`, no query attends to a later key. One number stands for both of a pair.
        """
        like, sides = torch.empty(0, device=device), None if window is None else _pair(window)
        number = operators.make_mask.default(like, _pair(shape), causal, sides, _pair(global_tokens), offset)
        pattern = cls.__new__(cls)
        pattern._adopt(number, _pair(shape), like.device)
        return pattern

    @classmethod
    def stack(cls, patterns: Sequence["Pattern"]) -> "Pattern":
        """One pattern for each batch or head, which only attention takes. It has the entries of each in turn."""
        number = _native.stack_patterns([int(pattern._handle) for pattern in patterns])
        stack = cls.__new__(cls)
        stack._adopt(number, patterns[0].shape, patterns[0].device, len(patterns))
        return stack

    def _import(
        self, rows: Tensor, columns: Tensor, shape: Sequence[int], block: Sequence[int] | None, trusted: bool
    ) -> None:
        number = operators.import_pattern.default(rows.contiguous(), columns.contiguous(), shape, block, trusted)
        self._adopt(number, shape, columns.device)

    def _adopt(self, number: int, shape: Sequence[int], device: torch.device, parts: int = 1) -> None:
        self._shape = shape[0], shape[1]
        self._parts = parts
        self._entries = _native.count_entries(number)
        self._device = device
        # Operators take the pattern as this tensor. Autograd saves it, so the pattern lives as long as its storage.
        with torch.inference_mode(False):
            self._handle = torch.tensor([number], device="cpu")
        weakref.finalize(self._handle.untyped_storage(), _release, number, self._device).atexit = False

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns of the matrix."""
        return self._shape

    @property
    def device(self) -> torch.device:
        """Where the operands of its products must be."""
        return self._device

    def __len__(self) -> int:
        """The number of entries."""
        return self._entries

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, entries={len(self)}, device='{self.device}')"

    def __deepcopy__(self, memo: object) -> "Pattern":
        # It never changes, and a copy of its handle would not keep it alive.
        return self

    def __copy__(self) -> "Pattern":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a Pattern exists only in its process: pickle its indices instead")


def _pair(sizes: int | Sequence[int]) -> Sequence[int]:
    return (sizes, sizes) if isinstance(sizes, int) else sizes


# The numbers of patterns that nothing refers to any more.
_unused: deque[int] = deque()


def _release(number: int, device: torch.device) -> None:
    """Frees a pattern once its products have ended. That would spoil a graph's capture, so it is then put off."""
    if device.type != "cuda":
        _native.release_pattern(number)
        return
    _unused.append(number)
    with suppress(IndexError):
        while not torch.cuda.is_current_stream_capturing():
            _native.release_pattern(_unused.popleft())
