"""warpweft's C interface, through ctypes. It deals in addresses, and knows nothing of any array library."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from pathlib import Path


class DType(IntEnum):
    BF16 = 1
    F16 = 2
    F32 = 3
    F64 = 4
    E4M3 = 5
    E5M2 = 6
    I8 = 7
    U8 = 8
    I32 = 9


class Layout(IntEnum):
    CHANNELS_FIRST = 0
    CHANNELS_LAST = 1


class Activation(IntEnum):
    IDENTITY = 0
    RELU = 1
    SILU = 2
    GELU = 3
    LEAKY_RELU = 4
    ELU = 5
    RELU6 = 6
    HARDSWISH = 7
    GELU_TANH = 8
    SIGMOID = 9
    TANH = 10


class Algorithm(IntEnum):
    DIRECT = 1
    IMPLICIT_GEMM = 2
    GATHER = 3
    TILES = 4
    WINOGRAD = 5


class Operand(IntEnum):
    INPUT = 0
    FILTER = 1
    OUTPUT = 2
    A = 3
    B = 4
    VALUES = 5
    DENSE = 6
    STATE = 7
    INPUT_GRADIENT = 8
    RESIDUAL = 9
    OUTPUT_GRADIENT = 10


class Pass(IntEnum):
    FORWARD = 0
    DATA = 1
    FILTER = 2
    BACKWARD = 3


class Index(IntEnum):
    I32 = 1
    U32 = 2
    I64 = 3
    U64 = 4


class Memory(IntEnum):
    HOST = 1
    DEVICE = 2
    DEVICE_TRUSTED = 3


class Precision(IntEnum):
    FULL = 0
    STRICT = 1
    TF32 = 2


class Tier(IntEnum):
    SM70 = 70
    SM75 = 75
    SM80 = 80
    SM90A = 90


class Terms(IntFlag):
    """`WW_EPILOGUE_*`: what an epilogue has besides its activation."""

    ALPHA = 1
    RESIDUAL = 2
    BIAS = 4
    SCALE = 8
    BIAS_PER_IMAGE = 16
    RESIDUAL_LAST = 32
    PRE_ACTIVATION = 64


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


class RawEpilogue(ctypes.Structure):
    """`ww_epilogue`."""

    _fields_ = (
        ("struct_size", c_uint32),
        ("activation", c_int32),
        ("alpha", c_double),
        ("beta", c_double),
        ("residual", c_void_p),
        ("bias", c_void_p),
        ("scale", c_void_p),
        ("pre_activation", c_void_p),
        ("slope", c_void_p),
        ("bias_dtype", c_int32),
        ("scale_dtype", c_int32),
        ("is_bias_per_image", c_uint32),
        ("is_residual_last", c_uint32),
        ("output_scale", c_double),
        ("amax", c_void_p),
        ("filter_zero_points", c_void_p),
    )


SIZES, NEW_HANDLE = POINTER(c_size_t), POINTER(c_void_p)
# The parameters of the functions that return a status.
PARAMETERS: dict[str, list[type]] = {
    "ww_device_create_cuda": [c_size_t, NEW_HANDLE],
    "ww_device_create_emulated": [c_uint32, c_uint32, NEW_HANDLE],
    "ww_device_limit_tier": [c_void_p, c_int32],
    "ww_conv_create": [SIZES, SIZES, c_size_t, NEW_HANDLE],
    "ww_conv_set_stride": [c_void_p, SIZES, c_size_t],
    "ww_conv_set_dilation": [c_void_p, SIZES, c_size_t],
    "ww_conv_set_padding": [c_void_p, SIZES, SIZES, c_size_t],
    "ww_conv_set_groups": [c_void_p, c_size_t],
    "ww_conv_set_transposed": [c_void_p],
    "ww_conv_set_layout": [c_void_p, c_int32],
    "ww_conv_set_precision": [c_void_p, c_int32],
    "ww_conv_set_epilogue": [c_void_p, c_uint32, c_int32],
    "ww_conv_rank": [c_void_p, c_int32, c_int32, c_int32, c_void_p, NEW_HANDLE],
    "ww_conv_run": [c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "ww_pattern_create_csr": [
        *(c_void_p, c_size_t, c_size_t),
        *(c_void_p, c_void_p, c_size_t, c_int32, c_int32),
        *(c_void_p, NEW_HANDLE),
    ],
    "ww_sddmm_create": [c_void_p, c_size_t, NEW_HANDLE],
    "ww_sddmm_set_batches": [c_void_p, c_size_t],
    "ww_sddmm_set_memory_strides": [c_void_p, c_int32, SIZES, c_size_t],
    "ww_sddmm_set_precision": [c_void_p, c_int32],
    "ww_sddmm_set_algorithm": [c_void_p, c_int32],
    "ww_sddmm_rank": [c_void_p, c_int32, c_int32, c_void_p, NEW_HANDLE],
    "ww_sddmm_create_gradient": [c_void_p, c_int32, NEW_HANDLE],
    "ww_sddmm_run": [*[c_void_p] * 5, c_double, c_double, c_void_p, c_size_t, c_void_p],
    "ww_spmm_plan": [c_void_p, c_int32, c_int32, c_void_p, NEW_HANDLE],
    "ww_spmm_run": [*[c_void_p] * 4, c_double, c_double, c_void_p, c_size_t, c_void_p],
    "ww_plan_get_workspace_bytes": [c_void_p, SIZES],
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
            if self.has(name):
                getattr(self.raw, name).argtypes = parameters

    def has(self, function: str) -> bool:
        """An older release, which may be a race's baseline, lacks some."""
        return hasattr(self.raw, function)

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
    algorithm: Algorithm | None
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

    def plan(self, index: int) -> Handle:
        return Handle(self._handle.library, "plan", "ww_ranking_plan", self._handle, index)

    def _candidate(self, index: int) -> Candidate:
        raw = RawCandidate(struct_size=ctypes.sizeof(RawCandidate))
        self._handle.call("ww_ranking_get_candidate", index, byref(raw))
        return Candidate(
            index, raw.description.decode(), Algorithm(raw.algorithm), raw.estimated_us, raw.workspace_bytes
        )


class OnlyPlan:
    """Stands for the ranking of an operation that has one way to run."""

    def __init__(self, plan: Handle, description: str) -> None:
        self._plan, self._description = plan, description

    def candidates(self) -> list[Candidate]:
        return [Candidate(0, self._description, None, math.nan, workspace_bytes(self._plan))]

    def plan(self, index: int) -> Handle:
        return [self._plan][index]


Choices = Ranking | OnlyPlan


def workspace_bytes(plan: Handle) -> int:
    size = c_size_t()
    plan.call("ww_plan_get_workspace_bytes", byref(size))
    return size.value


@dataclass(frozen=True)
class Epilogue:
    """What the runs of a plan will fuse into their output."""

    terms: Terms
    activation: Activation = Activation.IDENTITY


@dataclass(frozen=True)
class Conv:
    """A convolution. Shapes are in logical order."""

    input: Sequence[int]
    filter: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    transposed: bool = False

    def rank(
        self,
        direction: Pass,
        device: Handle,
        dtype: DType,
        layout: Layout,
        precision: Precision = Precision.FULL,
        epilogue: Epilogue | None = None,
    ) -> Ranking:
        if len(self.input) != len(self.filter):
            raise ValueError(f"the input {self.input} and the filter {self.filter} differ in their number of axes")
        library = device.library
        conv = Handle(library, "conv", "ww_conv_create", _sizes(self.input), _sizes(self.filter), len(self.input))
        conv.call("ww_conv_set_stride", _sizes(self.stride), len(self.stride))
        conv.call("ww_conv_set_dilation", _sizes(self.dilation), len(self.dilation))
        conv.call("ww_conv_set_padding", _sizes(self.padding), _sizes(self.padding), len(self.padding))
        conv.call("ww_conv_set_groups", self.groups)
        if self.transposed:
            conv.call("ww_conv_set_transposed")
        conv.call("ww_conv_set_layout", layout)
        conv.call("ww_conv_set_precision", precision)
        # A plan that names no epilogue still runs any.
        if epilogue and library.has("ww_conv_set_epilogue"):
            conv.call("ww_conv_set_epilogue", epilogue.terms, epilogue.activation)
        return Ranking(Handle(library, "ranking", "ww_conv_rank", conv, direction, dtype, dtype, device))


@dataclass(frozen=True)
class Queue:
    """Where a run goes: a `CUstream`, and the scratch memory that it may use."""

    stream: int = 0
    workspace: int = 0
    workspace_bytes: int = 0


def conv_run(
    plan: Handle,
    x: int,
    w: int,
    result: int,
    queue: Queue,
    bias: int | None = None,
    residual: int | None = None,
    activation: Activation = Activation.IDENTITY,
    alpha: float = 1.0,
) -> None:
    """For a gradient, the output's gradient takes the place of the operand whose gradient it is."""
    epilogue = RawEpilogue(ctypes.sizeof(RawEpilogue), activation, alpha, float(residual is not None), residual, bias)
    plan.call("ww_conv_run", x, w, result, byref(epilogue), queue.workspace, queue.workspace_bytes, queue.stream)


@dataclass(frozen=True)
class Csr:
    """A sparse pattern: the addresses of its 32-bit offsets and columns."""

    height: int
    width: int
    offsets: int
    columns: int
    entries: int
    memory: Memory = Memory.DEVICE

    def validate(self, device: Handle, stream: int = 0) -> Handle:
        arrays = self.offsets, self.columns, self.entries, Index.I32, self.memory
        return Handle(
            device.library, "pattern", "ww_pattern_create_csr", device, self.height, self.width, *arrays, stream
        )


class Sddmm:
    """An SDDMM whose heads lie side by side in each row of A and B, and `head_stride` apart in the values."""

    def __init__(self, pattern: Handle, depth: int, heads: int = 1, head_stride: int = 0) -> None:
        self._handle = Handle(pattern.library, "sddmm", "ww_sddmm_create", pattern, depth)
        if heads > 1:
            self._handle.call("ww_sddmm_set_batches", heads)
            dense = [depth, heads * depth, 1]
            for operand, strides in ((Operand.A, dense), (Operand.B, dense), (Operand.VALUES, [head_stride, 1])):
                self._handle.call("ww_sddmm_set_memory_strides", operand, _sizes(strides), len(strides))

    def set_precision(self, precision: Precision) -> None:
        self._handle.call("ww_sddmm_set_precision", precision)

    def set_algorithm(self, algorithm: Algorithm) -> None:
        self._handle.call("ww_sddmm_set_algorithm", algorithm)

    def rank(self, device: Handle, dtype: DType) -> Ranking:
        return Ranking(Handle(device.library, "ranking", "ww_sddmm_rank", self._handle, dtype, dtype, device))

    def plan_gradient(self, operand: Operand, device: Handle, dtype: DType) -> Handle:
        spmm = Handle(device.library, "spmm", "ww_sddmm_create_gradient", self._handle, operand)
        return Handle(device.library, "plan", "ww_spmm_plan", spmm, dtype, dtype, device)


def sddmm_run(plan: Handle, a: int, b: int, values: int, queue: Queue) -> None:
    plan.call("ww_sddmm_run", a, b, values, None, 1.0, 0.0, queue.workspace, queue.workspace_bytes, queue.stream)


def spmm_run(plan: Handle, values: int, dense: int, output: int, queue: Queue) -> None:
    plan.call("ww_spmm_run", values, dense, output, 1.0, 0.0, queue.workspace, queue.workspace_bytes, queue.stream)


def _sizes(values: Sequence[int]) -> ctypes.Array[c_size_t]:
    return (c_size_t * len(values))(*values)
