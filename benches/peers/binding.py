"""warpweft's C interface, through ctypes. It deals in addresses, and knows nothing of any array library."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path


class DType(IntEnum):
    BF16 = 1
    F16 = 2
    F32 = 3
    F64 = 4


class Layout(IntEnum):
    CHANNELS_FIRST = 0
    CHANNELS_LAST = 1


class Algorithm(IntEnum):
    DIRECT = 1
    IMPLICIT_GEMM = 2


class WarpweftError(Exception):
    """A call into the library failed."""


class RawCandidate(ctypes.Structure):
    """`ww_candidate`."""

    _fields_ = (
        ("struct_size", c_uint32),
        ("algorithm", c_int32),
        ("description", c_char_p),
        ("workspace_bytes", c_size_t),
        ("estimated_us", c_double),
        ("measured_us", c_double),
    )


SIZES, NEW_HANDLE = POINTER(c_size_t), POINTER(c_void_p)
# The parameters of the functions that return a status.
PARAMETERS: dict[str, list[type]] = {
    "ww_device_create_cuda": [c_size_t, NEW_HANDLE],
    "ww_device_create_emulated": [c_uint32, c_uint32, NEW_HANDLE],
    "ww_conv_create": [SIZES, SIZES, c_size_t, NEW_HANDLE],
    "ww_conv_set_stride": [c_void_p, SIZES, c_size_t],
    "ww_conv_set_dilation": [c_void_p, SIZES, c_size_t],
    "ww_conv_set_padding": [c_void_p, SIZES, SIZES, c_size_t],
    "ww_conv_set_groups": [c_void_p, c_size_t],
    "ww_conv_set_layout": [c_void_p, c_int32],
    "ww_conv_rank_forward": [c_void_p, c_int32, c_void_p, NEW_HANDLE],
    "ww_conv_forward": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "ww_ranking_get_count": [c_void_p, SIZES],
    "ww_ranking_get_candidate": [c_void_p, c_size_t, POINTER(RawCandidate)],
    "ww_ranking_tune": [c_void_p, c_double],
    "ww_ranking_plan": [c_void_p, c_size_t, NEW_HANDLE],
}


class Library:
    """The loaded shared library."""

    def __init__(self, path: Path) -> None:
        self.raw = ctypes.CDLL(str(path.absolute()))
        self.raw.ww_last_error.restype = c_char_p
        for name, parameters in PARAMETERS.items():
            getattr(self.raw, name).argtypes = parameters

    def call(self, function: str, *arguments: object) -> None:
        if getattr(self.raw, function)(*arguments) != 0:
            raise WarpweftError(self.raw.ww_last_error().decode())


class Handle:
    """An object of the library, which is destroyed with this one. ctypes passes it as its pointer."""

    def __init__(self, library: Library, kind: str, constructor: str, *arguments: object) -> None:
        self.library = library
        self._as_parameter_ = c_void_p()
        library.call(constructor, *arguments, byref(self._as_parameter_))
        weakref.finalize(self, getattr(library.raw, f"ww_{kind}_destroy"), self._as_parameter_)

    def call(self, function: str, *arguments: object) -> None:
        self.library.call(function, self, *arguments)


def cuda_device(library: Library, ordinal: int) -> Handle:
    return Handle(library, "device", "ww_device_create_cuda", ordinal)


def emulated_device(library: Library, major: int, minor: int) -> Handle:
    return Handle(library, "device", "ww_device_create_emulated", major, minor)


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem."""

    index: int
    description: str
    algorithm: Algorithm
    estimated_us: float
    workspace_bytes: int


class Ranking:
    """The ways to run one problem, best first."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def candidates(self) -> list[Candidate]:
        count = c_size_t()
        self._handle.call("ww_ranking_get_count", byref(count))
        return [self._candidate(index) for index in range(count.value)]

    def tune(self, budget_seconds: float) -> None:
        """Reorders the candidates by timing them, so those listed before are out of date."""
        self._handle.call("ww_ranking_tune", budget_seconds)

    def plan(self, candidate: Candidate) -> Handle:
        return Handle(self._handle.library, "plan", "ww_ranking_plan", self._handle, candidate.index)

    def _candidate(self, index: int) -> Candidate:
        raw = RawCandidate(struct_size=ctypes.sizeof(RawCandidate))
        self._handle.call("ww_ranking_get_candidate", index, byref(raw))
        return Candidate(
            index, raw.description.decode(), Algorithm(raw.algorithm), raw.estimated_us, raw.workspace_bytes
        )


@dataclass(frozen=True)
class Conv:
    """A convolution. Shapes are in logical order."""

    input: Sequence[int]
    filter: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def rank_forward(self, device: Handle, dtype: DType, layout: Layout) -> Ranking:
        if len(self.input) != len(self.filter):
            raise ValueError(f"the input {self.input} and the filter {self.filter} differ in their number of axes")
        library = device.library
        conv = Handle(library, "conv", "ww_conv_create", _sizes(self.input), _sizes(self.filter), len(self.input))
        conv.call("ww_conv_set_stride", _sizes(self.stride), len(self.stride))
        conv.call("ww_conv_set_dilation", _sizes(self.dilation), len(self.dilation))
        conv.call("ww_conv_set_padding", _sizes(self.padding), _sizes(self.padding), len(self.padding))
        conv.call("ww_conv_set_groups", self.groups)
        conv.call("ww_conv_set_layout", layout)
        return Ranking(Handle(library, "ranking", "ww_conv_rank_forward", conv, dtype, device))


@dataclass(frozen=True)
class Queue:
    """Where a run goes: a `CUstream`, and the scratch memory that it may use."""

    stream: int = 0
    workspace: int = 0
    workspace_bytes: int = 0


def conv_forward(plan: Handle, x: int, w: int, y: int, queue: Queue) -> None:
    plan.call("ww_conv_forward", x, w, y, None, queue.workspace, queue.workspace_bytes, queue.stream)


def _sizes(values: Sequence[int]) -> ctypes.Array[c_size_t]:
    return (c_size_t * len(values))(*values)
