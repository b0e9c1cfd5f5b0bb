"""The nodes of Dynamo's graph that can be fused, in whichever way the model spells them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .._activations import Name
from .._conv import Geometry, _by_axis

# A number, or the node that computes it in a graph with dynamic shapes.
Number: TypeAlias = float | Node
# A pooling's size, stride, padding and dilation, and whether it rounds its result's size up.
Window: TypeAlias = tuple[list[int], list[int], list[int], list[int], bool]


def value(node: Node) -> Tensor:
    """The fake tensor that tells a node's type, shape, strides and storage."""
    tensor: Tensor = node.meta["example_value"]
    return tensor


@dataclass(frozen=True)
class Step:
    """A node whose one effect is its result, except that it may overwrite its input or update running statistics."""

    node: Node
    input: Node


@dataclass(frozen=True)
class Conv(Step):
    weight: Node
    bias: Node | None
    geometry: Geometry


@dataclass(frozen=True)
class BatchNorm(Step):
    running_mean: Node | None
    running_var: Node | None
    weight: Node | None = None
    bias: Node | None = None
    training: bool = False
    momentum: Number = 0.1
    eps: Number = 1e-5


@dataclass(frozen=True)
class GroupNorm(Step):
    groups: int
    weight: Node | None
    bias: Node | None
    eps: Number


@dataclass(frozen=True)
class Residual(Step):
    residual: Node


@dataclass(frozen=True)
class Activation(Step):
    name: Name
    slope: Number | None = None


@dataclass(frozen=True)
class Identity(Step):
    """Dropout that drops nothing."""


@dataclass(frozen=True)
class MaxPool(Step):
    """It is in no chain, but may follow one."""

    window: Window


def read(node: Node) -> Step | None:
    """The step that a node is, if any. A sum's input is its first operand."""
    reader = _READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    if reader is None or "out" in node.kwargs:
        return None
    try:
        step = reader(node, *node.args, **node.kwargs)
    except TypeError:
        # The call has an argument that its reader does not know.
        return None
    return step if step is not None and isinstance(step.input, Node) else None


# Each reader takes the node, and then the arguments of the function that it reads, under PyTorch's names.
_Sizes: TypeAlias = int | Sequence[int]


def _conv(
    node: Node,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    output_padding: _Sizes | None = None,
) -> Conv | None:
    if "example_value" not in weight.meta:
        return None
    taps = value(weight).shape[2:]
    strides, dilations, output_paddings = (_by_axis(it, len(taps)) for it in (stride, dilation, output_padding or 0))
    if padding == "same":
        totals = [spacing * (size - 1) for spacing, size in zip(dilations, taps, strict=True)]
        if not all(isinstance(total, int) and total % 2 == 0 for total in totals):
            return None
        padding = [total // 2 for total in totals]
    paddings = _by_axis(0 if isinstance(padding, str) else padding, len(taps))
    if not all(isinstance(it, int) for it in (*strides, *paddings, *dilations, *output_paddings, groups)):
        return None
    geometry = strides, paddings, dilations, output_padding is not None, output_paddings, groups
    return Conv(node, input, weight, bias, geometry)


def _conv_transpose(
    node: Node,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> Conv | None:
    return _conv(node, input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)


def _group_norm(
    node: Node, input: Node, num_groups: int, weight: Node | None = None, bias: Node | None = None, eps: Number = 1e-5
) -> GroupNorm | None:
    return GroupNorm(node, input, num_groups, weight, bias, eps) if isinstance(num_groups, int) else None


def _sum(node: Node, input: Node, other: object) -> Residual | None:
    return Residual(node, input, other) if isinstance(other, Node) else None


def _plain(name: Name, node: Node, input: Node, inplace: bool = False) -> Activation:
    return Activation(node, input, name)


def _leaky_relu(node: Node, input: Node, negative_slope: Number | None = None, inplace: bool = False) -> Activation:
    return Activation(node, input, "leaky_relu", negative_slope)


def _elu(node: Node, input: Node, alpha: Number | None = None, inplace: bool = False) -> Activation:
    return Activation(node, input, "elu", alpha)


def _gelu(node: Node, input: Node, approximate: str = "none") -> Activation:
    return Activation(node, input, "gelu_tanh" if approximate == "tanh" else "gelu")


def _hardtanh(
    node: Node, input: Node, min_val: Number = -1.0, max_val: Number = 1.0, inplace: bool = False
) -> Activation | None:
    """`nn.ReLU6` calls it."""
    return Activation(node, input, "relu6") if (min_val, max_val) == (0, 6) else None


def _dropout(node: Node, input: Node, p: Number = 0.5, training: bool = True, inplace: bool = False) -> Identity | None:
    return Identity(node, input) if p == 0 or not training else None


def _max_pool(
    rank: int,
    node: Node,
    input: Node,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> MaxPool | None:
    sizes, strides, paddings, dilations = (
        _by_axis(it, rank) for it in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if return_indices or not all(isinstance(it, int) for it in (*sizes, *strides, *paddings, *dilations)):
        return None
    is_batched, is_autocast = value(input).dim() == rank + 2, value(input).dtype != value(node).dtype
    window = sizes, strides, paddings, dilations, ceil_mode
    return MaxPool(node, input, window) if is_batched and not is_autocast else None


_Reader: TypeAlias = Callable[..., Step | None]
# Each reader, and the targets of its nodes: functions, and the names of methods.
_TARGETS: dict[_Reader, list[object]] = {
    _conv: [torch.conv1d, torch.conv2d, torch.conv3d],
    _conv_transpose: [torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d],
    BatchNorm: [functional.batch_norm],
    _group_norm: [functional.group_norm],
    _sum: [operator.add, operator.iadd, torch.add, "add", "add_"],
    partial(_plain, "relu"): [functional.relu, torch.relu, torch.relu_, "relu", "relu_"],
    partial(_plain, "sigmoid"): [functional.sigmoid, torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_"],
    partial(_plain, "tanh"): [functional.tanh, torch.tanh, torch.tanh_, "tanh", "tanh_"],
    partial(_plain, "relu6"): [functional.relu6],
    partial(_plain, "silu"): [functional.silu],
    partial(_plain, "hardswish"): [functional.hardswish],
    _leaky_relu: [functional.leaky_relu, functional.leaky_relu_],
    _elu: [functional.elu],
    _gelu: [functional.gelu],
    _hardtanh: [functional.hardtanh],
    _dropout: [functional.dropout],
    partial(_max_pool, 2): [functional.max_pool2d, torch.max_pool2d],
    partial(_max_pool, 3): [functional.max_pool3d, torch.max_pool3d],
}
_READERS = {target: reader for reader, targets in _TARGETS.items() for target in targets}
