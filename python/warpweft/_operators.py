"""Connects the native library to the PyTorch of this process, which defines the operators of `torch.ops.warpweft`."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import torch

from . import _native
from ._imports import AfterImport

_OLDEST = "2.10"

# What autograd carries from an operator's forward pass to its backward one. It takes any attribute.
Context: TypeAlias = Any


def _load() -> None:
    version = str(torch.__version__)
    # Only the first two numbers count, as a nightly build of a release sorts before it.
    if [int(part) for part in version.split(".")[:2]] < [int(part) for part in _OLDEST.split(".")]:
        raise ImportError(f"warpweft needs PyTorch {_OLDEST} or later, but this is {version}")
    try:
        _native.load(torch._C.__file__)
    except ImportError as error:
        raise ImportError(f"warpweft {_native.VERSION} does not support PyTorch {version}: {error}") from None


_load()
operators = torch.ops.warpweft
_library = torch.library.Library("warpweft", "FRAGMENT")


def define(name: str, signature: str, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    """Adds an operator whose kernel is in Python. Inductor's code calls that directly, as the operator's `kernel`."""
    _library.define(name + signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpweft::{name}", fake, lib=_library)
    getattr(operators, name).kernel = kernel


def _declare_to_inductor() -> None:
    """Tells Inductor to call each operator as it is.

    It would find that out at an operator's first call, but then it prints the operands for its log, with all that they
    were computed from. Each residual connection before the call doubles the time that this takes.
    """
    # These functions are private. Should they change, programs must still be able to import Inductor.
    with suppress(ImportError, AttributeError, TypeError):
        from torch._inductor import lowering
        from torch._library.utils import get_layout_constraint_tag

        for name in torch._C._dispatch_get_all_op_names():
            namespace, _, rest = name.partition("::")
            if namespace == "warpweft":
                packet, _, overload = rest.partition(".")
                operator = getattr(getattr(operators, packet), overload or "default")
                lowering.make_fallback(operator, lowering.tag_to_layout_constraint(get_layout_constraint_tag(operator)))
                if "kernel" in vars(operator.overloadpacket):
                    lowering.lowerings[operator] = _calling_kernel(lowering.lowerings[operator], operator)


def _calling_kernel(lower: Callable[..., object], operator: torch._ops.OpOverload) -> Callable[..., object]:
    """The same lowering, whose code skips the dispatcher. That would take about as long as a launch does."""
    from torch._inductor.virtualized import V

    name = f"torch.ops.{operator.overloadpacket}.kernel"

    @functools.wraps(lower)
    def lower_directly(*arguments: object, **keywords: object) -> object:
        known = len(V.graph.operations)
        results = lower(*arguments, **keywords)
        for operation in V.graph.operations[known:]:
            # Code in C++ finds the operator by this name.
            if getattr(operation, "op_overload", None) is operator and not V.graph.cpp_wrapper:
                operation.python_kernel_name = name
        return results

    return lower_directly


# To be requested once all operators are defined.
inductor_declaration = AfterImport("torch._inductor.lowering", _declare_to_inductor)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the type that autocast, if it is on, gives the operands of a matrix product."""
    kind = tensor.device.type
    is_eligible = kind != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_eligible and torch.is_autocast_enabled(kind) else tensor
