"""Finding the convolutions of an exported graph, each with what its epilogue can compute of the nodes after it."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._activations import Name

aten = torch.ops.aten
# The operators that are to be decomposed into `aten.convolution`.
CONVOLUTIONS = [
    *(getattr(getattr(aten, f"conv{rank}d"), overload) for rank in (1, 2, 3) for overload in ("default", "padding")),
    *(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
]
# With more products than this, a sum of uint8 times int8 could overflow.
_MAX_TERMS = (2**31 - 1) // (255 * 128)
# Each activation's name, by its operator and the arguments after the input.
_ACTIVATIONS: dict[tuple[object, ...], Name] = {
    (aten.relu.default,): "relu",
    (aten.relu6.default,): "relu6",
    (aten.hardtanh.default, 0, 6): "relu6",
    (aten.silu.default,): "silu",
    (aten.gelu.default,): "gelu",
    (aten.gelu.default, "tanh"): "gelu_tanh",
    (aten.hardswish.default,): "hardswish",
    (aten.sigmoid.default,): "sigmoid",
    (aten.tanh.default,): "tanh",
}
_SLOPED: dict[object, Name] = {aten.leaky_relu.default: "leaky_relu", aten.elu.default: "elu"}


def value(node: Node) -> Tensor:
    """The fake tensor that tells a node's type, shape and strides."""
    tensor: Tensor = node.meta["val"]
    return tensor


@dataclass
class Chain:
    """Nodes that end at `last`, and compute `activation(scale * convolution + bias + residual)`."""

    input: Node
    weight: Tensor
    geometry: tuple[Any, ...]
    """The last arguments of `torch.convolution`."""
    scale: Tensor
    bias: Tensor
    last: Node
    residual: Node | None = None
    residual_last: bool = False
    activation: Name | None = None
    slope: float | None = None


def find_chains(module: GraphModule) -> list[Chain]:
    """The longest chain from each convolution with constant weights, in the order in which they end."""
    chains: dict[Node, Chain] = {}
    taken: set[Node] = set()
    for node in module.graph.find_nodes(op="call_function", target=aten.convolution.default):
        if (chain := _start(module, node)) is None:
            continue
        while len(chain.last.users) == 1 and (user := next(iter(chain.last.users))) not in taken:
            if not (_fold(module, chain, user) or _add_residual(chain, user) or _activate(chain, user)):
                break
            taken.add(user)
        chains[chain.last] = chain
    return [chains[node] for node in module.graph.nodes if node in chains]


def _constants(module: GraphModule, nodes: list[Any]) -> list[Any] | None:
    """The parameters or buffers that these nodes are, in float32, if they all are such or `None`."""
    if any(node is not None and node.op != "get_attr" for node in nodes):
        return None
    return [node and operator.attrgetter(node.target)(module).float() for node in nodes]


def _start(module: GraphModule, node: Node) -> Chain | None:
    arguments: tuple[Any, ...] = node.args
    constants, geometry = _constants(module, [*arguments[1:3]]), arguments[3:]
    if constants is None or value(node).dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    (weight, bias), channels = constants, int(value(node).size(1))
    # Sizes that are computed at run time are nodes.
    has_fixed_geometry = all(isinstance(it, int) for sizes in geometry if isinstance(sizes, list) for it in sizes)
    if not has_fixed_geometry or not 0 < weight.numel() <= _MAX_TERMS * channels:
        return None
    bias = weight.new_zeros(channels) if bias is None else bias
    # Dynamo does not trace the graph's own kind of list.
    geometry = tuple(tuple(it) if isinstance(it, list) else it for it in geometry)
    return Chain(arguments[0], weight, geometry, weight.new_ones(channels), bias, node)


def _fold(module: GraphModule, chain: Chain, node: Node) -> bool:
    """Extends the chain by a batch normalisation in evaluation mode."""
    if node.target != aten._native_batch_norm_legit_no_training.default or chain.residual or chain.activation:
        return False
    arguments: tuple[Any, ...] = node.args
    constants, results = _constants(module, [*arguments[1:5]]), list(node.users)
    if constants is None or len(results) != 1 or results[0].args != (node, 0):
        return False
    weight, bias, mean, variance = constants
    factor = (variance + arguments[6]).rsqrt() * (1 if weight is None else weight)
    chain.scale, chain.bias = chain.scale * factor, (chain.bias - mean) * factor + (0 if bias is None else bias)
    chain.last = results[0]
    return True


def _add_residual(chain: Chain, node: Node) -> bool:
    others = [operand for operand in node.args if isinstance(operand, Node) and operand is not chain.last]
    if node.target != aten.add.Tensor or node.kwargs or len(others) != 1 or chain.residual:
        return False
    own, other = value(chain.last), value(others[0])
    is_alike = isinstance(other, Tensor) and (other.dtype, other.dim()) == (own.dtype, own.dim())
    if not is_alike or not statically_known_true(sym_eq(tuple(own.shape), tuple(other.shape))):
        return False
    chain.residual, chain.residual_last, chain.last = others[0], chain.activation is not None, node
    return True


def _activate(chain: Chain, node: Node) -> bool:
    options: tuple[Any, ...] = *node.args[1:], *node.kwargs.values()
    if chain.activation or not all(isinstance(option, (int, float, str)) for option in options):
        return False
    if node.target in _SLOPED and len(options) < 2:
        chain.activation, chain.slope = _SLOPED[node.target], float(options[0]) if options else None
    else:
        chain.activation = _ACTIVATIONS.get((node.target, *options))
    chain.last = node if chain.activation else chain.last
    return chain.activation is not None
