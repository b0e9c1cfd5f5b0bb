"""The activations that an epilogue fuses, and their backward passes."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor
from torch.nn import functional

Name: TypeAlias = Literal[
    "relu", "silu", "gelu", "leaky_relu", "elu", "relu6", "hardswish", "gelu_tanh", "sigmoid", "tanh"
]
# The operators take indices into this.
NAMES: tuple[str | None, ...] = (None, *get_args(Name))
DEFAULT_SLOPES = {"leaky_relu": 0.01, "elu": 1.0}
# PyTorch's own form of each. A second argument is the slope.
_FUNCTIONS: dict[str | None, Callable[..., Tensor]] = {
    None: torch.clone,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def index(name: str | None, slope: float | None) -> int:
    """The number by which the operators know an activation, if it exists and takes any such slope."""
    if name not in NAMES:
        raise ValueError(f"the activation is {name!r}, but must be one of {NAMES}")
    if slope is not None and name not in DEFAULT_SLOPES:
        raise ValueError(f"the slope is {slope}, but the activation is {name!r}, which has none")
    return NAMES.index(name)


def apply(name: str | None, argument: Tensor, slope: float | None) -> Tensor:
    """An activation by PyTorch's own operator."""
    return _FUNCTIONS[name](argument, *([] if slope is None else [slope]))


def follows_from_output(name: str | None, slope: float | None) -> bool:
    """Whether the output tells the derivative, so that the backward pass does not need the input."""
    return name not in ("silu", "gelu", "gelu_tanh", "hardswish") and (slope is None or slope >= 0)


def differentiable_backward(gradient: Tensor, saved: Tensor, name: str, slope: float | None, is_output: bool) -> Tensor:
    """The gradient of an activation's input by PyTorch's operators, which have derivatives of their own."""
    aten, slope = torch.ops.aten, DEFAULT_SLOPES.get(name) if slope is None else slope
    result: Tensor
    match name:
        case "relu":
            result = aten.threshold_backward(gradient, saved, 0)
        case "relu6":
            result = aten.hardtanh_backward(gradient, saved, 0, 6)
        case "leaky_relu":
            result = aten.leaky_relu_backward(gradient, saved, slope, False)
        case "elu":
            result = aten.elu_backward(gradient, slope, 1, 1, is_output, saved)
        case "sigmoid":
            result = aten.sigmoid_backward(gradient, saved if is_output else saved.sigmoid())
        case "tanh":
            result = aten.tanh_backward(gradient, saved if is_output else saved.tanh())
        case "hardswish":
            result = aten.hardswish_backward(gradient, saved)
        case "silu":
            # `silu_backward` has no derivative.
            sigmoid = saved.sigmoid()
            result = gradient * sigmoid * (1 + saved * (1 - sigmoid))
        case _:
            result = aten.gelu_backward(gradient, saved, approximate="tanh" if name == "gelu_tanh" else "none")
    return result
