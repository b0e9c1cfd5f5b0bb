"""Faster convolution, SDDMM and SpMM for PyTorch on NVIDIA GPUs.

After `warpweft.enable()`, every convolution on CUDA tensors runs on warpweft's kernels, with its gradients.
"""

from . import _fallback as _fallback  # It defines operators, which code from Inductor's caches calls by name.
from . import _native, _operators
from ._attention import attention, softmax
from ._causal import causal_conv1d, causal_conv1d_update
from ._conv import conv
from ._conv_norm import conv_norm
from ._norm import batch_norm, group_norm
from ._pattern import Pattern
from ._quantize import quantize
from ._quantized_conv import quantized_conv
from ._sparse import sddmm, spmm
from ._stats import Fallback, Layer, Stats, reset_stats, stats
from ._switch import Enabled, disable, enable

_operators.inductor_declaration.request()

__version__: str = _native.VERSION
__all__ = [
    "Enabled",
    "Fallback",
    "Layer",
    "Pattern",
    "Stats",
    "attention",
    "batch_norm",
    "causal_conv1d",
    "causal_conv1d_update",
    "conv",
    "conv_norm",
    "disable",
    "enable",
    "group_norm",
    "quantize",
    "quantized_conv",
    "reset_stats",
    "sddmm",
    "softmax",
    "spmm",
    "stats",
]
