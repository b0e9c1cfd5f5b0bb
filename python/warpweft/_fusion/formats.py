"""Moving a model's layers to channels last, where they are faster, as Inductor would for convolutions that it sees.

Only the fused calls change their format. Every other node gets a copy with the strides that it had. Inductor fuses
those copies into its kernels, so they cost a pass only where an image enters or leaves the graph, or changes its rank.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from .._conv import _channels_last, _is_channels_last
from .._operators import Context
from .chains import Chain, packed_format
from .steps import Conv, value

# Channels last is faster for channels that fill whole accesses of this size, and slower for others.
_VECTOR_BYTES = 16
# Channels first costs a convolution about one transposition, which is half of one for each of its two images.
_IMAGES_PER_TRANSPOSITION = 2


def moved_to_channels_last(chains: list[Chain]) -> list[Chain]:
    """The same chains, with channels last in each region of the graph where that saves more than its border costs."""
    filters = {step.weight for chain in chains for step in chain.steps if isinstance(step, Conv)}
    left = {chain.last: chain for chain in chains if _can_move(chain)}
    moved: set[Node] = set()
    while left:
        region = _region(next(iter(left)), filters)
        members = [left.pop(node) for node in region if node in left]
        border = sum(_hint(value(node).numel()) for node in region if _is_on_border(node, region))
        if sum(map(_gain, members)) > _IMAGES_PER_TRANSPOSITION * border:
            moved.update(chain.last for chain in members)
    return [replace(chain, channels_last=True) if chain.last in moved else chain for chain in chains]


def _can_move(chain: Chain) -> bool:
    """PyTorch gives no convolution channels last in f64."""
    result = value(chain.last)
    ranks = _ranks_with_channels_last_gradients(result.is_cuda) if result.requires_grad else (3, 4, 5)
    return not chain.channels_last and result.dim() in ranks and result.dtype != torch.float64


def _ranks_with_channels_last_gradients(is_cuda: bool) -> tuple[int, ...]:
    """Those for which PyTorch promises a convolution's gradients that format."""
    if not torch.backends.cudnn.enabled:
        return ()
    return (4, 5) if is_cuda else (4,)


def _region(start: Node, filters: set[Node]) -> set[Node]:
    """The nodes of the same rank that are connected to it, other than through a filter."""
    region, pending = {start}, [start]
    while pending:
        node = pending.pop()
        for other in *node.all_input_nodes, *node.users:
            if other not in region and other not in filters and _rank(other) == _rank(start):
                region.add(other)
                pending.append(other)
    return region


def _rank(node: Node) -> int | None:
    """That of its tensor, or of the first of several, as from `chunk`."""
    result = node.meta.get("example_value")
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    return first.dim() if isinstance(first, Tensor) else None


def _is_on_border(node: Node, region: set[Node]) -> bool:
    """Whether it is an image that comes from outside the region, or goes there. Reading its sizes does not count."""
    leaves = any(user not in region and (user.op == "output" or _rank(user) is not None) for user in node.users)
    return isinstance(value(node), Tensor) and (leaves or region.isdisjoint(node.all_input_nodes))


def _gain(chain: Chain) -> int:
    """The elements of its convolution's two images. One whose channels are not whole vectors counts against it."""
    conv = chain.steps[0]
    images = [value(conv.input), value(conv.node)] if isinstance(conv, Conv) else []
    size = value(conv.node).itemsize
    return sum(_hint(it.numel()) * (-1 if _hint(it.size(1)) * size % _VECTOR_BYTES else 1) for it in images)


def _hint(size: int | torch.SymInt) -> int:
    """Its value in the call that is being compiled, or 0 if that depends on data. It adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def to_channels_last(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose gradient goes back to the tensor's format.

    With one channel or one pixel the formats differ only in strides, and a view will do.
    """
    is_ready = (tensor.stride(1) == 1 or tensor.size(1) == 1) and packed_format(tensor) is not False
    return tensor if is_ready else _Move.apply(tensor, True)


def to_contiguous(tensor: Tensor) -> Tensor:
    """A copy of a channels-last tensor, even of one channel or one pixel, as strides decide later formats."""
    copy: Tensor = _Move.apply(tensor, False)
    return copy


class _Move(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Context, tensor: Tensor, channels_last: bool) -> Tensor:
        ctx.was_channels_last = _is_channels_last(tensor)
        return _channels_last(tensor) if channels_last else tensor.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.was_channels_last:
            return _channels_last(gradient), None
        # `contiguous` leaves the strides of axes of size 1, which DistributedDataParallel compares too.
        # Inductor would drop two views in a row.
        packed = gradient.contiguous()
        return packed if packed_format(packed) is False else packed.view(-1)[None].view(packed.shape), None
