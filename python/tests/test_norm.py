"""Batch and group normalisation: the overrides of PyTorch's, and warpweft's own with an activation and a residual."""

import copy
from collections.abc import Callable
from functools import partial

import pytest
import torch
import warpweft
from support import DEVICE, assert_close, channels_last, check, counts, every_dtype, needs_gpu, pytorch, random
from torch import Tensor, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

SHAPE = 3, 8, 5, 4
FORMATS = {"contiguous": Tensor.contiguous, "channels last": channels_last}
every_format = pytest.mark.parametrize("arrange", FORMATS.values(), ids=FORMATS)
every_mode = pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])


def operands(dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
    return random(*SHAPE, dtype=dtype) + 1, random(SHAPE[1], dtype=dtype), random(SHAPE[1], dtype=dtype)


def running(like: Tensor) -> tuple[Tensor, Tensor]:
    steps = torch.arange(SHAPE[1], device=like.device) / 8
    return steps.to(like.dtype), (steps + 1).to(like.dtype)


def batch(function: Callable[..., Tensor], training: bool) -> Callable[..., Tensor]:
    return lambda x, w, b, **options: function(x, *running(w), w, b, training, **options)


def group(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, w, b, **options: function(x, 2, w, b, **options)


def through_cudnn(x: Tensor, mean: Tensor, variance: Tensor, w: Tensor, b: Tensor, training: bool) -> Tensor:
    return torch.cudnn_batch_norm(x, w, b, mean, variance, training, 0.1, 1e-5)[0]


# warpweft's function, and PyTorch's.
KINDS = {
    "training": (batch(warpweft.batch_norm, True), batch(functional.batch_norm, True)),
    "inference": (batch(warpweft.batch_norm, False), batch(functional.batch_norm, False)),
    "group": (group(warpweft.group_norm), group(functional.group_norm)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@every_dtype
@every_format
def test_pytorchs_functions_run_on_warpweft(kind: str, dtype: torch.dtype, arrange: Callable[..., Tensor]) -> None:
    x, w, b = operands(dtype)
    # In 16 bits, PyTorch's group normalisation rounds the statistics that it saves.
    tolerance = 3e-2 if kind == "group" and dtype.itemsize == 2 else None
    y, dx, *_ = check(KINDS[kind][1], arrange(x), w, b, tolerance=tolerance)
    assert y.stride() == (x if kind == "group" else arrange(x)).stride()
    assert kind == "group" or dx.stride() == y.stride()


@every_mode
@every_format
def test_cudnns_operators_run_on_warpweft(training: bool, arrange: Callable[..., Tensor]) -> None:
    x, w, b = operands()
    y, *_ = check(batch(through_cudnn, training), arrange(x), w, b, reference=batch(functional.batch_norm, training))
    assert y.stride() == arrange(x).stride()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 0, 0],
        lambda x: x.flatten(2).mT.contiguous().mT,
        lambda x: x[..., ::2],
        lambda x: x.unsqueeze(3).unsqueeze(2),
        lambda x: x[:1].expand(SHAPE),
        lambda x: torch.cat([x, x], 1)[:, 8:],
        lambda x: channels_last(torch.cat([x, x], 1))[:, 8:],
        lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(SHAPE),
    ],
)
def test_any_rank_and_strides(view: Callable[..., Tensor]) -> None:
    x, w, b = operands(torch.float64)
    for ours, theirs in KINDS.values():
        check(lambda x, *rest, it=theirs: it(view(x), *rest), x, w, b)
        check(lambda x, *rest, it=ours: it(view(x), *rest), x, w, b, reference=lambda x, *r, it=theirs: it(view(x), *r))
    normalise = KINDS["training"][1]
    with pytorch():
        # cuDNN takes up to five axes. Otherwise CUDA's native kernels are the model, and they keep the input's order.
        has_cudnn = x.is_cuda and view(x).dim() <= 5
        expected = normalise(view(x), w, b) if has_cudnn else torch.empty_like(view(x))
    assert normalise(view(x), w, b).stride()[:2] == expected.stride()[:2]


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_a_module_keeps_its_running_statistics_as_pytorch_does(options: dict[str, object]) -> None:
    ours, inputs = nn.BatchNorm2d(8, **options).to(DEVICE), [random(*SHAPE, dtype=torch.float16) + 2 for _ in range(3)]
    theirs = copy.deepcopy(ours).cpu().double()
    results = [ours.train(step < 2)(x) for step, x in enumerate(inputs)]
    assert counts() == (3, 0)
    with pytorch():
        expected = [theirs.train(step < 2)(x.cpu().double()) for step, x in enumerate(inputs)]
    for actual, exact in zip([*results, *list(ours.buffers())[:2]], [*expected, *theirs.buffers()], strict=False):
        assert_close(actual, exact)


@every_kind
@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
def test_numerical_gradients(kind: str, checker: Callable[..., bool]) -> None:
    leaves = [it.requires_grad_() for it in (*operands(torch.float64), random(*SHAPE, dtype=torch.float64))]
    ours, theirs = KINDS[kind]
    assert checker(theirs, leaves[:3], fast_mode=True)
    for options in {"activation": "relu"}, {"activation": "silu"}, {"activation": "tanh", "residual_last": True}:
        assert checker(lambda x, w, b, r, it=options: ours(x, w, b, residual=r, **it), leaves, fast_mode=True)
    assert counts()[0] > 0 == counts()[1]


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, torch.clone),
        ({"activation": "leaky_relu", "slope": 0.2}, partial(functional.leaky_relu, negative_slope=0.2)),
        ({"activation": "gelu_tanh"}, partial(functional.gelu, approximate="tanh")),
        *(
            ({"activation": name}, getattr(functional, name))
            for name in ("relu", "silu", "gelu", "elu", "relu6", "hardswish", "sigmoid", "tanh")
        ),
    ],
)
@every_kind
def test_activations_and_residuals(kind: str, options: dict[str, object], function: Callable[..., Tensor]) -> None:
    (x, w, b), (ours, theirs) = operands(), KINDS[kind]
    y, dx, *_ = check(partial(ours, **options), channels_last(x), w, b, reference=lambda *it: function(theirs(*it)))
    assert y.stride() == dx.stride() == channels_last(x).stride()
    for is_last, reference in (
        (False, lambda x, w, b, r: function(theirs(x, w, b) + r)),
        (True, lambda x, w, b, r: function(theirs(x, w, b)) + r),
    ):
        fused = partial(ours, residual_last=is_last, **options)
        check(lambda x, w, b, r, it=fused: it(x, w, b, residual=r), x, w, b, random(*SHAPE), reference=reference)


@every_kind
def test_f32_parameters_go_with_a_16_bit_input(kind: str) -> None:
    (x, w, b), (ours, theirs) = operands(), KINDS[kind]
    results = check(partial(ours, activation="relu"), x.bfloat16(), w, b, reference=lambda *it: theirs(*it).relu())
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 2


@every_format
@pytest.mark.parametrize("groups", [None, 4])
def test_the_operators_pass_opcheck(groups: int | None, arrange: Callable[..., Tensor]) -> None:
    (x, w, b), operators = operands(), torch.ops.warpweft
    x, statistics = arrange(x.half()), (None, None) if groups else running(w)
    options = groups, True, 1e-5, 1, None, arrange is channels_last
    arguments = x, w, b, *statistics, *options, 0.1, x.flip(0), False
    torch.library.opcheck(operators.norm.default, arguments)
    y, *saved = operators.norm.default(*arguments)
    torch.library.opcheck(operators.norm_backward.default, (x, w, None, None, None, *options, x.flip(0), *saved, y))


def test_a_block_compiles_without_a_graph_break() -> None:
    def block(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        y = warpweft.batch_norm(x, mean, variance, w, b, True, activation="relu", residual=x)
        return warpweft.group_norm(y, 2, w, activation="silu")

    def reference(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return functional.silu(functional.group_norm((functional.batch_norm(x, *exact, w, b, True) + x).relu(), 2, w))

    x, w, b = operands()
    compiled, updated, exact = torch.compile(block, fullgraph=True), running(w), running(w.cpu().double())
    check(lambda *tensors: compiled(*tensors, *updated), channels_last(x), w, b, reference=reference)
    for actual, expected in zip(updated, exact, strict=True):
        assert_close(actual, expected)


@needs_gpu
def test_a_graph_replays_both_passes() -> None:
    x, w, b = (it.requires_grad_() for it in operands())
    statistics, stream, graph = running(w), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(functional.batch_norm(x, *statistics, w, b, True).square().sum(), (x, w, b))

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    graph.replay()
    assert all(map(torch.equal, replayed, expected))


def test_the_benchmark_flag_tunes() -> None:
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        check(KINDS["training"][1], *operands())
    assert [layer.kernels.endswith(", tuned") for layer in warpweft.stats().layers] == [True, True]


def test_what_warpweft_declines_falls_back() -> None:
    def results() -> list[Tensor]:
        spaced, plane = torch.ones(2, 8, 2, device=DEVICE)[..., 0], SHAPE[2] * SHAPE[3]
        y, *_ = torch.native_batch_norm(x, w, b, *spaced, True, 0.1, 1e-5)
        z, *saved = torch.native_group_norm(x.view(3, 8 * plane), w, b, 3, 8, plane, 2, 1e-5)
        of_z = torch.ops.aten.native_group_norm_backward(z, x.view(3, -1), *saved, w, 3, 8, plane, 2, [True] * 3)
        # PyTorch's kernels take statistics of any length that is enough.
        _, mean, inverse = torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)
        saved = mean.repeat(2), inverse.repeat(2)
        of_y = torch.ops.aten.native_batch_norm_backward(y, x, w, None, None, *saved, True, 1e-5, [True] * 3)
        return [y, spaced, z, *of_z, *of_y]

    x, w, b = operands()
    ours = results()
    assert counts() == (1, 4), warpweft.stats()
    with pytorch():
        torch.testing.assert_close(ours, results(), rtol=1e-4, atol=1e-4)


def test_bad_arguments_are_explained() -> None:
    x, w, b = operands()
    for call, error, message in (
        (lambda: warpweft.group_norm(x, 3), RuntimeError, "there are 3 groups, but their number must divide the 8"),
        (lambda: warpweft.group_norm(x, 2, w[:4]), RuntimeError, r"the weight is \[4\], but must be \[8\]"),
        (lambda: warpweft.group_norm(x, 2, w, b.double()), RuntimeError, "the bias is not f32"),
        (lambda: warpweft.group_norm(x, 2, residual=x[:1]), RuntimeError, r"the residual is \[1, 8, 5, 4\]"),
        (lambda: warpweft.group_norm(x, 2, activation="mish"), ValueError, "the activation is 'mish'"),
        (lambda: warpweft.group_norm(x, 2, activation="relu", slope=0.1), ValueError, "'relu', which has none"),
        (lambda: warpweft.group_norm(w, 2), ValueError, r"the input is \[8\]"),
        (lambda: warpweft.batch_norm(x, None, None), RuntimeError, "the running mean is null"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert counts() == (0, 0)
