"""Turning the override of PyTorch's convolution and normalisation on and off."""

import functools
import warnings

import torch

from . import _native


class Enabled:
    """What `enable` returns. As a context manager, it restores the state from before that call on exit."""

    def __init__(self, previous: str | None) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _native.select(self._previous)


def enable(device: str = "cuda") -> Enabled:
    """Runs convolution and batch and group normalisation on warpweft, with gradients, in all threads, until `disable`.

    With "cuda", that holds for the tensors of every GPU, and changes nothing where there is none. With a name like
    "emulated:sm_90" or "emulated:rtx4090" it holds for CPU tensors instead, on an emulator of that GPU, which is slow
    and meant for tests.

    No other thread may be in one of those operations while the device changes.
    """
    _spend_override_warning("CUDA" if device == "cuda" else "CPU")
    return Enabled(_native.select(device))


def disable() -> None:
    """Gives those operations back to PyTorch. No other thread may be in one meanwhile."""
    _native.select(None)


@functools.cache
def _spend_override_warning(key: str) -> None:
    """PyTorch warns of the first kernel that replaces another. Only if Python registers it can that be filtered."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The registration ends with the library, which nothing keeps.
        torch.library.Library("aten", "IMPL").impl("native_batch_norm", torch.library.fallthrough_kernel, key)
