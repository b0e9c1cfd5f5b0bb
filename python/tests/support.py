"""What the tests share. They run on the GPU if PyTorch has one, and otherwise on the emulator."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pytest
import torch
import warpweft
from torch import Tensor

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TARGET = "cuda" if HAS_GPU else "emulated:sm_90"
# Those of docs/precision.md hold for many outputs. These leave room for a few.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@contextmanager
def pytorch() -> Iterator[None]:
    """PyTorch's own convolution, within a test that has warpweft enabled."""
    # Leaving the block restores what was enabled before it.
    with warpweft.enable(TARGET):
        warpweft.disable()
        yield


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def counts() -> tuple[int, int]:
    """The calls that ran, and those that fell back."""
    stats = warpweft.stats()
    return stats.ran, stats.fell_back


def assert_close(actual: Tensor, exact: Tensor, tolerance: float | None = None) -> None:
    """Compares the norm of the error with that of the exact result."""
    assert actual.shape == exact.shape
    error, norm = (actual.detach().cpu().double() - exact.cpu()).norm(), exact.double().norm().cpu()
    assert error <= (tolerance or TOLERANCES[actual.dtype]) * norm


def with_gradients(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The result, and then each operand's gradient. The result's gradient is small integers, exact in every type."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*leaves)
    gradient = (torch.arange(result.numel(), device=result.device) % 5 + 1).view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, gradient)]


def check(
    function: Callable[..., Tensor],
    *operands: Tensor,
    reference: Callable[..., Tensor] | None = None,
    tolerance: float | None = None,
) -> list[Tensor]:
    """Checks a result and all gradients against PyTorch in f64 on the CPU, and that warpweft computed them."""
    with pytorch():
        exact = with_gradients(reference or function, [operand.cpu().double() for operand in operands])
    ran, fell_back = counts()
    results = with_gradients(function, operands)
    assert counts()[0] >= ran + 2
    assert counts()[1] == fell_back, warpweft.stats()
    for actual, expected in zip(results, exact, strict=True):
        assert_close(actual, expected, tolerance)
    return results


def python(*arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs a new interpreter."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
