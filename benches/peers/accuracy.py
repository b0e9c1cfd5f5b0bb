"""Judging a result against one computed in float64, or against another build's."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tolerance:
    """How far a right result may be from the exact one."""

    norm: float
    """For the whole result, as a fraction of its norm."""
    arithmetic: float
    """For each element, as a fraction of the sum of its products' magnitudes, beyond the output's rounding."""


BF16 = Tolerance(norm=2.5e-3, arithmetic=1e-5)
F16 = Tolerance(norm=3.2e-4, arithmetic=1e-5)
TF32 = Tolerance(norm=1e-3, arithmetic=1e-3)
F32 = Tolerance(norm=1e-5, arithmetic=1e-5)
F64 = Tolerance(norm=1e-13, arithmetic=1e-13)
# These are for results in the same 8 bits. The integers' is for values of about ten or more.
E4M3 = Tolerance(norm=3.2e-2, arithmetic=1e-3)
I8 = Tolerance(norm=3.2e-2, arithmetic=1e-6)
# Two right results differ by at most this many times `Tolerance.norm`: in norm, and in an element, against the largest.
AGREEMENT_NORM, AGREEMENT_ELEMENT = 2, 10


@dataclass(frozen=True)
class Verdict:
    error: float
    """The norm of the difference, as a fraction of the exact result's."""
    complaint: str | None
    """What is wrong, if anything."""


def poison(result: torch.Tensor) -> None:
    """Fills it with what a right run leaves nowhere or, if it holds integers, in few places."""
    result.fill_(math.nan if result.is_floating_point() else torch.iinfo(result.dtype).min)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _difference(result: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
    """PyTorch promotes no FP8."""
    return (result.float() if result.itemsize == 1 else result) - wide


def agreement(result: torch.Tensor, other: torch.Tensor, tolerance: Tolerance) -> Verdict:
    """Judges a result against another of the same precision, which costs no float64 run. A NaN fails."""
    other = other.to(_wide(other.dtype))
    difference = _difference(result, other)
    error, peak = (
        float(torch.linalg.vector_norm(difference, order) / torch.linalg.vector_norm(other, order))
        for order in (2, math.inf)
    )
    if error <= AGREEMENT_NORM * tolerance.norm and peak <= AGREEMENT_ELEMENT * tolerance.norm:
        return Verdict(error, None)
    return Verdict(error, f"the results differ by {error:.1e} of their norm, and {peak:.1e} of their largest element")


class Expected:
    """An exact result, and a bound for each element, since a norm would hide one wrong pixel."""

    def __init__(self, exact: torch.Tensor, magnitudes: torch.Tensor, like: torch.Tensor, tolerance: Tolerance) -> None:
        bounds = magnitudes * tolerance.arithmetic
        if like.is_floating_point():
            limits = torch.finfo(like.dtype)
            bounds += exact.abs().clamp_(min=limits.tiny) * (limits.eps / 2)
        else:
            bounds += 0.5
        # float32 is far finer than the other types' tolerances. With the result's strides, comparing is one quick pass.
        self._values = torch.empty_like(like, dtype=_wide(like.dtype)).copy_(exact)
        self._bounds = torch.empty_like(self._values).copy_(bounds)
        self._norm = float(torch.linalg.vector_norm(exact))
        self._tolerance = tolerance

    def error(self, result: torch.Tensor) -> float:
        """The norm of the difference, as a fraction of the exact result's."""
        return float(torch.linalg.vector_norm(_difference(result, self._values))) / self._norm

    def judge(self, result: torch.Tensor) -> Verdict:
        error = self.error(result)
        # Both tests are written so that a NaN fails them.
        within = _difference(result, self._values).abs_() <= self._bounds
        if not bool(within.all()):
            strays = within.numel() - int(within.sum())
            flat = int(within.flatten().to(torch.uint8).argmin())
            first = [int(index) for index in torch.unravel_index(torch.tensor(flat), within.shape)]
            return Verdict(error, f"{strays} of {within.numel()} elements are wrong, the first at {first}")
        if not error <= self._tolerance.norm:
            return Verdict(error, f"the error {error:.1e} exceeds {self._tolerance.norm:.1e}")
        return Verdict(error, None)
