"""`warpweft.Pattern`, `warpweft.sddmm` and `warpweft.spmm`."""

import copy
import gc
import pickle
from collections.abc import Callable
from functools import partial

import pytest
import torch
import warpweft
from support import DEVICE, assert_close, check, every_dtype, needs_gpu, random
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck
from warpweft import Pattern, sddmm, spmm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

# A 5x7 matrix, unsorted, with an empty row and a repeated entry.
EDGES = torch.tensor([[4, 0, 1, 1, 4, 0, 2, 4], [6, 0, 3, 2, 1, 5, 2, 6]])


def graph() -> Pattern:
    return Pattern.from_edge_index(EDGES.to(DEVICE), (5, 7))


def gathered(a: Tensor, b: Tensor) -> Tensor:
    return (a[..., EDGES[0], :] * b[..., EDGES[1], :]).sum(-1)


def scattered(values: Tensor, dense: Tensor, transposed: bool = False) -> Tensor:
    targets, sources = EDGES.flip(0) if transposed else EDGES
    zeros = dense.new_zeros(*dense.shape[:-2], 7 if transposed else 5, dense.size(-1))
    return zeros.index_add(-2, targets, values[..., None] * dense[..., sources, :])


def attend(pattern: Pattern, queries: Tensor, keys: Tensor) -> Tensor:
    return spmm(pattern, sddmm(pattern, queries, keys).tanh(), keys)


@every_dtype
@pytest.mark.parametrize("batch", [(), (3,)])
def test_products_and_their_gradients(dtype: torch.dtype, batch: tuple[int, ...]) -> None:
    a, b, values = (random(*batch, *shape, dtype=dtype) for shape in [(5, 16), (7, 16), (8,)])
    check(partial(sddmm, graph()), a, b, reference=gathered)
    check(partial(spmm, graph()), values, b, reference=scattered)
    check(partial(spmm, graph(), transposed=True), values, a, reference=partial(scattered, transposed=True))


def test_views() -> None:
    heads, shared = random(5, 3, 9)[..., 1:].transpose(0, 1), random(8, 7).T.expand(3, 7, 8)
    check(partial(sddmm, graph()), heads, shared, reference=gathered)
    check(partial(spmm, graph()), random(8, 3).T, shared, reference=scattered)
    check(lambda a, b: sddmm(graph(), a, b).sum(), heads, shared, reference=lambda a, b: gathered(a, b).sum())


def with_int32(matrix: Tensor) -> Tensor:
    csr = matrix.to_sparse_csr()
    return torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape)


@pytest.mark.parametrize(
    "convert", [Tensor.to_sparse_csr, Tensor.to_sparse_coo, lambda it: it.to_sparse_bsr((2, 3)), with_int32]
)
@pytest.mark.parametrize("density", [0, 0.2])
def test_entries_follow_a_sparse_tensors_values(convert: Callable[[Tensor], Tensor], density: float) -> None:
    matrix, dense = random(8, 12) * (torch.rand(8, 12, device=DEVICE) < density), random(12, 4)
    sparse = convert(matrix)
    pattern, values = Pattern(sparse), sparse.values().flatten()
    assert (pattern.shape, len(pattern), pattern.device) == ((8, 12), len(values), matrix.device)
    assert_close(spmm(pattern, values, dense), matrix.double() @ dense.double())


def test_numerical_gradients() -> None:
    leaves = [random(rows, 3, dtype=torch.float64).requires_grad_() for rows in (5, 7)]
    assert gradcheck(partial(attend, graph()), leaves, fast_mode=True)
    assert gradgradcheck(partial(attend, graph()), leaves, fast_mode=True)


def test_opcheck() -> None:
    handle, (a, b, values) = graph()._handle, (random(2, *shape).requires_grad_() for shape in [(5, 4), (7, 4), (8,)])
    for operator, *arguments in [
        (torch.ops.warpweft.sddmm.default, handle, a, b, 8),
        (torch.ops.warpweft.spmm.default, handle, values, b, 5, False),
        (torch.ops.warpweft.spmm.default, handle, values, a, 7, True),
    ]:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_it_compiles_without_a_break_and_takes_any_pattern() -> None:
    compiled, a, b = torch.compile(attend, backend="aot_eager", fullgraph=True), random(5, 4), random(7, 4)
    for pattern in graph(), Pattern.from_edge_index(EDGES.to(DEVICE) // 2, (5, 7)):
        assert torch.equal(compiled(pattern, a, b), attend(pattern, a, b))
    check(partial(compiled, graph()), a, b, reference=lambda a, b: scattered(gathered(a, b).tanh(), b))


def test_a_pattern_keeps_only_its_latest_plans() -> None:
    pattern = graph()
    for depth in [*range(1, 301), 1]:
        a, b = random(5, depth), random(7, depth)
        torch.testing.assert_close(
            warpweft.sddmm(pattern, a, b), gathered(a.cpu(), b.cpu()).to(DEVICE), atol=1e-4, rtol=0
        )
    assert len(warpweft.stats().layers) == 256


def test_autocast() -> None:
    with torch.autocast(DEVICE, torch.bfloat16):
        assert attend(graph(), random(5, 4), random(7, 4)).dtype == torch.bfloat16


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_flag_of_matrix_products_chooses_the_precision(precision: str) -> None:
    torch.backends.cuda.matmul.fp32_precision = precision
    pattern, a, b = Pattern(torch.ones(64, 64, device=DEVICE).to_sparse_csr()), random(64, 32), random(64, 32)
    assert_close(sddmm(pattern, a, b), (a.double() @ b.double().T).flatten(), 1e-3 if precision == "tf32" else None)
    assert ("TF32" in warpweft.stats().layers[0].description) == (precision == "tf32")


def test_a_pattern_lives_as_long_as_a_gradient_needs_it() -> None:
    pattern, a, b = graph(), random(5, 4).requires_grad_(), random(7, 4)
    values, stale = sddmm(pattern, a, b), pattern._handle.clone()
    assert copy.deepcopy(pattern) is pattern
    with pytest.raises(TypeError, match="pickle its indices"):
        pickle.dumps(pattern)
    del pattern
    gc.collect()
    values.sum().backward()
    assert_close(a.grad, scattered(torch.ones(8).double(), b.cpu().double()))
    with pytest.raises(RuntimeError, match="there is no pattern"):
        torch.ops.warpweft.sddmm(stale, a, b, 8)


def test_trusted_indices_give_the_same_results() -> None:
    pattern = Pattern.from_edge_index(EDGES.to(DEVICE), (5, 7), trusted=True)
    check(partial(sddmm, pattern), random(5, 16), random(7, 16), reference=gathered)
    matrix, dense = (random(9, 200).relu() * (torch.arange(9, device=DEVICE) % 3)[:, None]), random(200, 4)
    csr = matrix.to_sparse_csr()
    assert_close(spmm(Pattern(csr, trusted=True), csr.values(), dense), matrix.double() @ dense.double())


@needs_gpu
def test_a_graph_captures_a_trusted_pattern_and_keeps_it() -> None:
    edges, a, b = EDGES.to(DEVICE), random(5, 16).requires_grad_(), random(7, 16).requires_grad_()
    captured = torch.cuda.CUDAGraph()

    def step(trusted: bool) -> list[Tensor]:
        output = attend(Pattern.from_edge_index(edges, (5, 7), trusted=trusted), a, b)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), [a, b])]

    with torch.cuda.graph(captured):
        with pytest.raises(RuntimeError, match="trusted=True"):
            Pattern.from_edge_index(edges, (5, 7))
        results, inner = step(True), Pattern.from_edge_index(edges, (5, 7), trusted=True)
    with pytest.raises(RuntimeError, match="made in a graph's capture"):
        attend(inner, a, b)
    del inner
    for _ in range(3):
        edges[0], edges[1] = torch.randint(5, (8,)), torch.randint(7, (8,))
        captured.replay()
        torch.testing.assert_close(results, step(False))


@needs_gpu
def test_a_graph_captures_products_that_have_run_once() -> None:
    pattern, unused, a, b, captured = graph(), graph(), random(5, 16), random(7, 16), torch.cuda.CUDAGraph()
    attend(pattern, a, b)
    with torch.cuda.graph(captured):
        with pytest.raises(RuntimeError, match="run it once before capturing"):
            attend(unused, a, b)
        del unused
        gc.collect()
        result = attend(pattern, a, b)
    a.neg_()
    captured.replay()
    assert torch.equal(result, attend(pattern, a, b))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Pattern(random(2, 2)), ValueError, "has the layout torch.strided"),
        (lambda: Pattern(random(2, 2, 2).to_sparse()), ValueError, "two sparse axes"),
        (lambda: Pattern.from_edge_index(EDGES.T, 7), ValueError, "two rows"),
        (lambda: Pattern.from_edge_index(EDGES.to(DEVICE), 6), RuntimeError, "entry 0 has column 6"),
        (lambda: Pattern.from_edge_index(EDGES.to(DEVICE), -1), RuntimeError, "must be two sizes"),
        (lambda: Pattern.from_edge_index(EDGES.to(DEVICE).float(), 7), RuntimeError, "int32 or int64"),
        (lambda: sddmm(graph(), random(5, 4), random(7, 3)), RuntimeError, r"matrix b is \[7, 3\].* need \[7, 4\]"),
        (lambda: sddmm(graph(), random(5), random(7)), RuntimeError, "must have 2 axes"),
        (lambda: sddmm(graph(), random(5, 4), random(7, 4).half()), RuntimeError, "matrix b is not f32"),
        (lambda: spmm(graph(), random(9), random(7, 4)), RuntimeError, r"values is \[9\]"),
        (lambda: spmm(graph(), random(8), random(7, 4), transposed=True), RuntimeError, r"need \[5, 4\]"),
    ],
)
def test_errors_name_their_cause(call: Callable[[], object], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        call()
