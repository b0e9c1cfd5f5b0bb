"""Finding the runs of steps that one fused call can compute, with the results and the effects that PyTorch's have.

The graph is not functional: nodes overwrite tensors, and switch autocast and gradients on and off.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor import config
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .._conv import _is_channels_last
from .steps import Activation, BatchNorm, Conv, GroupNorm, Identity, Residual, Step, read, value

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
# The fused calls have no rules for `torch.func` or for forward-mode derivatives, whose regions start with these.
_TRANSFORMS = "_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level"
_PRODUCTS = operator.mul, operator.imul, torch.mul, "mul", "mul_"
# The activations whose derivative a data gradient's epilogue can apply.
_PIECEWISE_LINEAR = "relu", "relu6", "leaky_relu"
# Fusing a batch normalisation in evaluation mode saves a pass over the result. Below this size that takes less time
# than folding its vectors takes the host, unless that is in a CUDA graph or shared among many layers.
LEAST_FOLDED_BYTES = 4 << 20
LEAST_FOLDED_LAYERS = 12
# The same for adding two gradients in a data gradient's epilogue, which takes a call of its own.
LEAST_FORWARDED_BYTES = 16 << 20


@dataclass(frozen=True)
class Chain:
    """A convolution, a normalisation or both, and steps that each take the one before. It runs at the last."""

    steps: list[Step]
    channels_last: bool
    folds_early: bool = False
    """Whether it has a batch normalisation whose scale and bias can be computed as the graph starts."""

    @property
    def last(self) -> Node:
        return self.steps[-1].node

    @property
    def is_lone_conv(self) -> bool:
        return isinstance(self.steps[0], Conv) and all(isinstance(step, Identity) for step in self.steps[1:])

    @property
    def normalizes(self) -> bool:
        return any(map(_is_normalized_by_own_statistics, self.steps))

    @property
    def is_moved(self) -> bool:
        """Whether its result is channels-last, and PyTorch's is not."""
        return self.channels_last and packed_format(value(self.last)) is False

    def can_take_result_of(self, other: "Chain") -> bool:
        """Whether nothing overwrites that before this one runs, so that it needs no copy in PyTorch's format."""
        return _are_untouched(_storages([other.last]), set(), other.last, self.last)

    def hands_over_to(self, other: "Chain") -> bool:
        """Whether the `other` chain's data gradient can go on through this one's activation."""
        first, last = other.steps[0], [step for step in self.steps if not isinstance(step, Identity)][-1]
        if (
            self.normalizes
            or other.normalizes
            or not isinstance(last, Activation)
            or last.name not in _PIECEWISE_LINEAR
        ):
            return False
        # Only a slope that is not negative leaves the input's sign to the output.
        has_sign = last.slope is None or (not isinstance(last.slope, Node) and last.slope >= 0)
        operands = [it for step in other.steps for it in tree_leaves((step.node.args, step.node.kwargs))]
        is_only_use = len(self.last.users) == 1 and first.input is self.last and operands.count(self.last) == 1
        result = value(self.last)
        return has_sign and is_only_use and result.requires_grad and result.dtype == value(first.node).dtype

    def forwards_input_to(self, other: "Chain") -> bool:
        """Whether the `other` chain, which ends later, can take this one's input from it, as a shortcut does."""
        conv, input = self.steps[0], value(self.steps[0].input)
        if not isinstance(conv, Conv) or not self.normalizes or not input.requires_grad:
            return False
        stride, _, _, transposed, _, _ = conv.geometry
        nodes = {step.node for step in other.steps}
        return (
            set(stride) == {1}
            and not transposed
            and [user in nodes for user in conv.input.users if user is not conv.node] == [True]
            and input.dtype == value(conv.node).dtype
            and packed_format(input) in (False, self.channels_last)
            and value(conv.node).requires_grad
            and not statically_known_true(input.numel() * input.itemsize < LEAST_FORWARDED_BYTES)
            and _are_untouched(_storages([conv.input]), set(), self.last, other.last)
        )


def find_chains(graph: Graph, device_type: str) -> list[Chain]:
    """The longest chain from each layer on that type of device. No node is in two."""
    if any(map(_rules_out_fusion, graph.nodes)):
        return []
    chains = _longest_chains(graph, device_type, folds_small=True)
    shared = [chain for chain in chains if chain.folds_early and not value(chain.last).requires_grad]
    if (
        any(chain.folds_early for chain in chains)
        and len(shared) < LEAST_FOLDED_LAYERS
        and not config.triton.cudagraphs
    ):
        chains = _longest_chains(graph, device_type, folds_small=False)
    return _joined(chains)


def _longest_chains(graph: Graph, device_type: str, folds_small: bool) -> list[Chain]:
    """If it `folds_small`, a batch normalisation of any size joins its convolution, provided that it folds early."""
    layers = [step for step in map(read, graph.nodes) if step is not None and _starts_chain(step, device_type)]
    chains: dict[Node, Chain] = {}
    taken: set[Node] = set()
    early = _early_operands(graph)
    # Convolutions go first, as a normalisation's result depends on whether one of them reads it.
    for layer in sorted(layers, key=lambda layer: not isinstance(layer, Conv)):
        steps = _follow(layer, taken, early if folds_small else {})
        while steps and (channels_last := _result_format(steps, chains)) is None:
            steps.pop()
        if steps and not _would_keep_more(steps, chains):
            chains[layer.node] = Chain(steps, bool(channels_last), _folds_early(steps, early))
            taken.update(step.node for step in steps)
    return list(chains.values())


def _joined(chains: list[Chain]) -> list[Chain]:
    """The same chains, with each lone convolution at the head of the normalisation that alone reads it.

    One call holds the convolution's input until both results exist. That is free only if training keeps it anyway.
    """
    joined = {chain.last: chain for chain in chains}
    for norm in filter(lambda chain: chain.normalizes, chains):
        conv = joined.get(norm.steps[0].input)
        if (
            conv is None
            or not conv.is_lone_conv
            or not value(conv.last).requires_grad
            or len(conv.last.users) > 1
            or conv.channels_last != norm.channels_last
        ):
            continue
        steps = [*conv.steps, *norm.steps]
        if all(_can_wait(steps[:count], steps[count].node) for count in range(len(conv.steps), len(steps))):
            del joined[conv.last]
            joined[norm.last] = Chain(steps, norm.channels_last)
    return list(joined.values())


def _would_keep_more(steps: list[Step], chains: dict[Node, Chain]) -> bool:
    """Whether training would keep a normalisation's result only for a product, as in squeeze-and-excitation.

    Unfused, Inductor computes that result again in the backward pass, and never stores it.
    """
    last = steps[-1].node
    is_factor = any(user.target in _PRODUCTS for user in last.users) and not any(user in chains for user in last.users)
    return not isinstance(steps[0], Conv) and value(last).requires_grad and is_factor


def _early_operands(graph: Graph) -> dict[Node, bool]:
    """Whether each convolution's and batch normalisation's vectors are there, and final, as the graph starts."""
    early: dict[Node, bool] = {}
    overwritten: set[StorageWeakRef] = set()
    for node in graph.nodes:
        if isinstance(step := read(node), (Conv, BatchNorm)):
            others = (step.input, step.weight) if isinstance(step, Conv) else (step.input,)
            vectors = [it for it in node.all_input_nodes if it not in others]
            early[node] = all(it.op == "placeholder" for it in vectors) and not _storages(vectors) & overwritten
        if (operands := _may_overwrite(node)) is None:
            break
        overwritten |= _storages(operands)
    return early


def _folds_early(steps: list[Step], early: dict[Node, bool]) -> bool:
    layers = [step for step in steps if isinstance(step, (Conv, BatchNorm))]
    return len(layers) == 2 and all(early.get(step.node) for step in layers)


def _rules_out_fusion(node: Node) -> bool:
    """Whether it starts a transform, or changes a tensor's shape in place and so leaves earlier nodes' values wrong."""
    if node.op not in ("call_function", "call_method"):
        return False
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    operator = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("_") else None
    overloads = [getattr(operator, overload) for overload in operator.overloads()] if operator is not None else []
    return name in _TRANSFORMS or any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _starts_chain(step: Step, device_type: str) -> bool:
    if not isinstance(step, (Conv, BatchNorm, GroupNorm)) or not _has_plain_tensors(step):
        return False
    if value(step.node).device.type != device_type:
        return False
    if isinstance(step, Conv):
        return bool(value(step.input).dim() == value(step.weight).dim())
    # In evaluation mode batch normalisation is pointwise, and Inductor fuses it with its neighbours.
    return _is_normalized_by_own_statistics(step)


def _is_normalized_by_own_statistics(step: Step) -> bool:
    return isinstance(step, GroupNorm) or (isinstance(step, BatchNorm) and step.training is True)


def _has_plain_tensors(step: Step) -> bool:
    """Whether its result and all its operands are plain, floating, not empty, and on one device."""
    tensors = [it for it in _values([step.node, *step.node.all_input_nodes]) if not isinstance(it, torch.SymFloat)]
    return all(
        _is_plain(it)
        and it.device == tensors[0].device
        and it.dtype in _DTYPES
        and not has_free_unbacked_symbols(it)
        and guard_or_false(it.numel() > 0)
        for it in tensors
    )


def _follow(layer: Step, taken: set[Node], early: dict[Node, bool]) -> list[Step]:
    """The layer and the steps that can be fused into it, short of any node that is `taken`.

    A small batch normalisation is among them only if it and the layer are `early`.
    """
    steps = [layer]
    while len((last := steps[-1].node).users) == 1:
        (user,) = last.users
        step = None if user in taken else read(user)
        if isinstance(step, Residual) and step.input is not last and not _overwrites_input(step):
            step = replace(step, input=step.residual, residual=step.input)
        if step is None or step.input is not last or not _can_follow(steps, step, early) or not _can_wait(steps, user):
            break
        steps.append(step)
    return steps


def _can_follow(steps: list[Step], step: Step, early: dict[Node, bool]) -> bool:
    """Whether the fused operator has a place for one more step."""
    if not _has_plain_tensors(step) or value(step.node).dtype != value(step.input).dtype:
        return False
    kinds = [type(earlier) for earlier in steps if not isinstance(earlier, Identity)]
    match step:
        case BatchNorm():
            is_small = statically_known_true(value(step.node).numel() * value(step.node).itemsize < LEAST_FOLDED_BYTES)
            pays = not is_small or _folds_early([*steps, step], early)
            return kinds == [Conv] and step.training is False and pays
        case Residual():
            own, other = value(step.input), value(step.residual)
            is_alike = isinstance(other, FakeTensor) and other.dtype == own.dtype and _equal(other.shape, own.shape)
            return Residual not in kinds and step.residual is not step.input and is_alike
        case Activation():
            return Activation not in kinds
        case _:
            return isinstance(step, Identity)


def _can_wait(steps: list[Step], until: Node) -> bool:
    """Whether the steps can be put off until a later node, past those in between, with no change to either."""
    own = {step.node for step in steps}
    reads = _storages(operand for step in steps for operand in step.node.all_input_nodes if operand not in own)
    writes = _storages(operand for step in steps for operand in _written(step) if operand not in own)
    return _are_untouched(reads, writes, steps[-1].node, until)


def _are_untouched(reads: set[StorageWeakRef], writes: set[StorageWeakRef], after: Node, until: Node) -> bool:
    """Whether no node between the two overwrites the `reads`, uses the `writes`, or has other effects."""
    node = after.next
    while node is not until:
        overwritten = _may_overwrite(node)
        if overwritten is None or reads & _storages(overwritten) or writes & _storages(node.all_input_nodes):
            return False
        node = node.next
    return True


def _may_overwrite(node: Node) -> list[Node] | None:
    """The operands that any node may overwrite, or `None` if it may have other effects."""
    if node.op in ("placeholder", "get_attr"):
        return []
    operands, results = node.all_input_nodes, _values([node])
    # A call without a result is there for its effect, such as ending autocast.
    if not any(isinstance(it, (torch.Tensor, torch.SymInt, torch.SymFloat)) for it in results):
        return None
    if any(isinstance(it, torch.Tensor) and not _is_plain(it) for it in _values(operands)):
        return None
    if (step := read(node)) is not None:
        return list(_written(step))
    # A tensor's methods and Python's operators return what they overwrite. Other functions need not.
    is_transparent = node.op == "call_method" or getattr(node.target, "__module__", None) == "_operator"
    return [it for it in operands if not is_transparent or _storages([it]) & _storages([node])]


def _written(step: Step) -> Iterator[Node]:
    if _overwrites_input(step):
        yield step.input
    if isinstance(step, BatchNorm) and step.training is not False:
        yield from filter(None, (step.running_mean, step.running_var))


def _overwrites_input(step: Step) -> bool:
    return bool(_storages([step.node]) & _storages([step.input]))


def _storages(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    """What the nodes' tensors are views of."""
    return {StorageWeakRef(it.untyped_storage()) for it in _values(nodes) if _is_plain(it)}


def _values(nodes: Iterable[Node]) -> list[Any]:
    return list(tree_leaves([node.meta.get("example_value") for node in nodes]))


def _is_plain(tensor: object) -> bool:
    """Whether it stands for a dense tensor of no subclass."""
    return isinstance(tensor, FakeTensor) and tensor.layout == torch.strided


def _result_format(steps: list[Step], chains: dict[Node, Chain]) -> bool | None:
    """Whether the fused call's result is channels-last, or `None` if no result of it can stand for PyTorch's."""
    layer, last = steps[0], steps[-1].node
    input, result = value(layer.input), value(last)
    if isinstance(layer, Conv) or (input.dtype, _is_channels_last(input)) == (result.dtype, _is_channels_last(result)):
        return packed_format(result)
    # On a GPU, PyTorch's group normalisation gives a contiguous result, and under autocast an f32 one. The fused one
    # keeps the input's format and type, which will do if its only user is a convolution in that type.
    users = [chains[user].steps[0] for user in last.users if user in chains]
    if len(last.users) != 1 or not users or not isinstance(users[0], Conv) or users[0].input is not last:
        return None
    residuals = [step.residual for step in steps if isinstance(step, Residual)]
    is_one_type = all(value(node).dtype == input.dtype for node in (users[0].node, *residuals))
    return _is_channels_last(input) if is_one_type else None


def packed_format(tensor: torch.Tensor) -> bool | None:
    """Whether its strides are exactly those of channels last, or `None` if they are not contiguous either."""
    if _equal(tensor.stride(), make_contiguous_strides_for(tensor.shape)):
        return False
    moved = tensor.movedim(1, -1)
    return True if _equal(moved.stride(), make_contiguous_strides_for(moved.shape)) else None


def _equal(sizes: Iterable[int], others: Iterable[int]) -> bool:
    """With dynamic shapes, it guards the graph on the answer."""
    return bool(guard_or_false(sym_eq(tuple(sizes), tuple(others))))
