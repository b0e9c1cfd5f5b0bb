"""Threads, streams, CUDA graphs, tracing and compiling."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import warpweft
from support import (
    DEVICE,
    HAS_GPU,
    TARGET,
    assert_close,
    channels_last,
    check,
    counts,
    needs_gpu,
    python,
    pytorch,
    random,
    with_gradients,
)
from torch import Tensor, nn
from torch.nn import functional


def block(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    hidden = functional.conv2d(x, w, bias, stride=2, padding=1).tanh()
    return functional.conv_transpose2d(hidden, w, stride=2)


def operands(size: int = 6) -> list[Tensor]:
    return [random(2, 8, size, size), random(8, 8, 3, 3) / 8, random(8)]


def test_threads_on_their_own_streams_get_the_same_bits() -> None:
    inputs = operands(7)

    def work(_: int) -> list[Tensor]:
        with torch.cuda.stream(torch.cuda.Stream()) if HAS_GPU else nullcontext():
            return [result.cpu() for result in with_gradients(block, inputs)]

    if HAS_GPU:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    assert counts() == (32, 0)
    torch.testing.assert_close(results, [[it.cpu() for it in check(block, *inputs)]] * 8, rtol=0, atol=0)


@needs_gpu
def test_work_follows_the_current_stream() -> None:
    x, w = torch.zeros(1, 8, 6, 6, device=DEVICE), torch.ones(8, 8, 1, 1, device=DEVICE)
    functional.conv2d(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert functional.conv2d(x.fill_(1), w).eq(8).all()


@needs_gpu
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_graph_captures_even_a_first_call(is_tuned: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_tuned)
    inputs, graph = operands(11), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(block, inputs)
    for tensor, values in zip(inputs, operands(11), strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(results, check(block, *inputs), rtol=0, atol=0)


@needs_gpu
def test_a_graph_captures_the_first_call_of_a_process() -> None:
    program = """if True:
        import torch, warpweft
        x, graph = torch.ones(8, 8, 3, 3, device="cuda"), torch.cuda.CUDAGraph()
        with warpweft.enable(), torch.cuda.graph(graph):
            y = torch.conv2d(x, x)
        graph.replay()
        print(y.unique().item(), warpweft.stats().ran)"""
    finished = python("-c", program)
    assert finished.stdout == "72.0 1\n", finished.stderr


@needs_gpu
def test_memory_comes_from_pytorchs_allocator() -> None:
    x, w = random(32, 64, 56, 56, dtype=torch.half), random(64, 64, 3, 3, dtype=torch.half)
    with_gradients(functional.conv2d, [x, w])
    allocated = torch.cuda.memory_allocated()
    output = functional.conv2d(x, w)
    assert output.nbytes <= torch.cuda.memory_allocated() - allocated < 2 * output.nbytes
    del output
    assert torch.cuda.memory_allocated() == allocated


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one() -> None:
    assert all(result.device.index == 1 for result in check(block, *(tensor.to(1) for tensor in operands())))
    assert torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_trace_records_the_convolutions_and_runs_them_on_warpweft() -> None:
    check(torch.jit.trace(block, operands()), *operands(), reference=block)


@pytest.mark.parametrize("layout", [Tensor.contiguous, channels_last])
def test_inductor_accepts_the_results_strides(layout: Callable[[Tensor], Tensor]) -> None:
    x, w, bias = operands()
    warpweft.enable(TARGET, fuse=False)
    check(torch.compile(block, fullgraph=True), layout(x), layout(w), bias, reference=block)


def test_inductor_compiles_the_functions() -> None:
    pattern = warpweft.Pattern(torch.ones(2, 2, device=DEVICE).to_sparse())

    def model(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        nodes = warpweft.conv(x, w, bias, activation="silu").flatten(1) / 8
        return warpweft.spmm(pattern, warpweft.sddmm(pattern, nodes, nodes), nodes)

    def reference(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        nodes = functional.silu(functional.conv2d(x, w, bias)).flatten(1) / 8
        return nodes @ nodes.T @ nodes

    x, w, bias = operands()
    check(torch.compile(model, fullgraph=True), channels_last(x), w, bias, reference=reference)


def test_a_small_network_trains_to_the_same_loss() -> None:
    def losses() -> Tensor:
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1, groups=8)
        model = nn.Sequential(*layers, nn.ConvTranspose2d(8, 2, 2, 2)).to(DEVICE)
        optimizer, x, history = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9), random(2, 2, 6, 6), []
        for _ in range(30):
            optimizer.zero_grad()
            history.append(functional.mse_loss(model(x), x))
            history[-1].backward()
            optimizer.step()
        return torch.stack(history).detach()

    ours = losses()
    assert warpweft.stats().ran == 30 * 8
    assert ours[-1] < ours[0] / 3
    with pytorch():
        assert_close(ours, losses(), 1e-3)
