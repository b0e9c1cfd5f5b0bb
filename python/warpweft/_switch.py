"""Turning the override of PyTorch's convolution and normalisation, and their fusion, on and off."""

import functools
import warnings
from typing import NamedTuple

import torch

from . import _native
from ._imports import AfterImport


class _State(NamedTuple):
    device: str | None = None
    fuses: bool = False


_state = _State()


class Enabled:
    """What `enable` returns. As a context manager, it restores the state from before that call on exit."""

    def __init__(self, previous: _State) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _select(self._previous)


def enable(device: str = "cuda", *, fuse: bool = True) -> Enabled:
    """Runs convolution and batch and group normalisation on warpweft, with gradients, in all threads, until `disable`.

    With "cuda", that holds for the tensors of every GPU, and changes nothing where there is none. With a name like
    "emulated:sm_90" or "emulated:rtx4090" it holds for CPU tensors instead, on an emulator of that GPU, which is slow
    and meant for tests.

    With `fuse`, whatever `torch.compile` compiles meanwhile computes each of those layers, and a residual and an
    activation that follow it, in one call.

    No other thread may be in one of those operations while the device changes.
    """
    _spend_override_warning("CUDA" if device == "cuda" else "CPU")
    previous = _state
    _select(_State(device, fuse))
    return Enabled(previous)


def disable() -> None:
    """Gives those operations back to PyTorch. No other thread may be in one meanwhile."""
    _select(_State())


def device_type() -> str | None:
    """That of the tensors for which warpweft is enabled."""
    return _state.device if _state.device in (None, "cuda") else "cpu"


def is_enabled_for(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on such a device."""
    return tensor.is_cuda if _state.device == "cuda" else _state.device is not None and tensor.is_cpu


def _select(state: _State) -> None:
    global _state
    _native.select(state.device)
    _state = state
    _fusion_update.request()


def _update_fusion() -> None:
    from . import _inductor

    _inductor.select(device_type() if _state.fuses else None)


# Importing Inductor takes a second or more, which a program that compiles nothing should not pay.
_fusion_update = AfterImport("torch._inductor.config", _update_fusion)


@functools.cache
def _spend_override_warning(key: str) -> None:
    """PyTorch warns of the first kernel that replaces another. Only if Python registers it can that be filtered."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The registration ends with the library, which nothing keeps.
        torch.library.Library("aten", "IMPL").impl("native_batch_norm", torch.library.fallthrough_kernel, key)
