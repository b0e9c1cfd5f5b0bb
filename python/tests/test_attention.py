"""`warpweft.softmax` and `warpweft.attention`, against PyTorch's dense masked attention."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
import warpweft
from support import DEVICE, TOLERANCES, assert_close, check, counts, every_dtype, needs_gpu, random
from torch import Tensor
from torch.nn import functional
from warpweft import Pattern, attention, softmax

ROWS, COLUMNS = 9, 60
# Row 0 is long enough to be cut, and row 3 is empty. Entries are in no order.
MASK = (torch.arange(ROWS)[:, None] * torch.arange(COLUMNS) % 7 == 0) & (torch.arange(ROWS)[:, None] != 3)
EDGES = MASK.nonzero()[torch.randperm(int(MASK.sum()), generator=torch.Generator().manual_seed(0))].T
ENTRIES = EDGES.size(1)


def graph() -> Pattern:
    return Pattern.from_edge_index(EDGES.to(DEVICE), (ROWS, COLUMNS))


def spread(values: Tensor, elsewhere: float = -torch.inf) -> Tensor:
    dense = values.new_full((*values.shape[:-1], ROWS, COLUMNS), elsewhere)
    dense[..., EDGES[0], EDGES[1]] = values
    return dense


def dense_softmax(scores: Tensor) -> Tensor:
    return spread(scores, -1e30).softmax(-1)[..., EDGES[0], EDGES[1]]


def masked(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, scale: float | None = None) -> Tensor:
    mask = MASK if bias is None else spread(bias)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=query.dim() > 2)


def operands(*leading: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [random(*leading, rows, 16, dtype=dtype) for rows in (ROWS, COLUMNS, COLUMNS)]


@every_dtype
def test_softmax_and_its_gradient(dtype: torch.dtype) -> None:
    for scores in random(ENTRIES, dtype=dtype), random(2, 3, ENTRIES, dtype=dtype), random(ENTRIES, 3, dtype=dtype).T:
        weights, _ = check(partial(softmax, graph()), scores, reference=dense_softmax)
        assert weights.stride() == scores.stride()
    assert not softmax(graph(), random(ENTRIES, dtype=dtype) - torch.inf).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("leading", [(), (3,), (2, 2)])
def test_attention_and_its_gradients(dtype: torch.dtype, leading: tuple[int, ...]) -> None:
    inputs, tolerance = operands(*leading, dtype=dtype), 2 * TOLERANCES[dtype]
    check(partial(attention, graph()), *inputs, reference=masked, tolerance=tolerance)
    for bias in random(ENTRIES, dtype=dtype), random(*leading, ENTRIES):
        scaled = partial(attention, graph(), scale=0.1)
        check(scaled, *inputs, bias, reference=partial(masked, scale=0.1), tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_masks_from_their_parameters(dtype: torch.dtype) -> None:
    rows, columns, mask = torch.arange(ROWS)[:, None], torch.arange(COLUMNS), partial(Pattern.mask, device=DEVICE)
    ahead, shape = columns - rows, (ROWS, COLUMNS)
    sinks = mask(shape, causal=True, window=(5, 9), global_tokens=(0, 2), offset=40)
    for pattern, allowed in [
        (mask(shape, causal=True), ahead <= 0),
        (mask(shape, window=3, global_tokens=1), (ahead.abs() <= 3) | (rows < 1) | (columns < 1)),
        (sinks, (ahead <= 40) & ((ahead >= 35) | (columns < 2))),
    ]:
        assert len(pattern) == allowed.sum()
        dense, inputs = partial(functional.scaled_dot_product_attention, attn_mask=allowed), operands(2, dtype=dtype)
        check(partial(attention, pattern), *inputs, reference=dense, tolerance=2 * TOLERANCES[dtype])
    assert len(mask(1 << 20, causal=True)) == (1 << 39) + (1 << 19)
    with pytest.raises(RuntimeError, match=r"the window is \[-1, 0\], but must be two sizes"):
        mask(8, window=(-1, 0))


def test_a_pattern_for_each_batch_or_head() -> None:
    causal, lower = Pattern.mask((ROWS, COLUMNS), causal=True, device=DEVICE), torch.ones_like(MASK).tril()
    by_batch, allowed = Pattern.stack([graph(), causal]), torch.stack([MASK, lower])
    dense = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    query, (_, key, value) = random(2, 4, ROWS, 16), operands(2, 2)
    check(partial(attention, by_batch), query, key, value, reference=partial(dense, attn_mask=allowed[:, None]))
    by_head = Pattern.stack([graph(), causal] * 2)
    check(partial(attention, by_head), *operands(2, 2), reference=partial(dense, attn_mask=allowed))

    def biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        second = bias.new_full((4, ROWS, COLUMNS), -torch.inf).masked_scatter(lower, bias[:, ENTRIES:])
        return dense(query, key, value, torch.stack([spread(bias[:, :ENTRIES]), second]))

    check(partial(attention, by_batch), query, key, value, random(4, len(by_batch)), reference=biased)
    compiled = torch.compile(partial(attention, by_batch, return_weights=True), backend="aot_eager", fullgraph=True)
    _, weights = compiled(query.requires_grad_(), key, value)
    torch.testing.assert_close(weights[:, ENTRIES:].sum(1), weights.new_full((4,), ROWS))
    with pytest.raises(ValueError, match=r"the stack has 2 patterns.* leading axes, \[4, 2\]"):
        attention(by_batch, *operands(4, 2))
    with pytest.raises(ValueError, match="a stack has no pattern"):
        Pattern.stack([])


def test_views_and_shared_key_heads() -> None:
    query, (key, value) = random(ROWS, 4, 8).transpose(0, 1), random(COLUMNS, 2, 2, 8).permute(1, 2, 0, 3)
    output, *_ = check(partial(attention, graph()), query, key, value, reference=masked)
    assert output.stride() == query.stride()
    odd = random(2, 5, ROWS).mT, random(COLUMNS, 5).expand(2, -1, -1), random(2, COLUMNS, 4)[..., 1:]
    check(lambda *it: attention(graph(), *it).sum(), *odd, reference=lambda *it: masked(*it).sum())
    check(partial(attention, graph()), random(2, 4, ROWS, 16), *operands(2, 2)[1:], reference=masked)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_a_mask_runs_on_tiles() -> None:
    pattern = Pattern(torch.ones(256, 256, device=DEVICE).tril().to_sparse_csr())
    inputs = [random(32, 256, 64, dtype=torch.bfloat16) for _ in range(3)]
    causal = partial(functional.scaled_dot_product_attention, is_causal=True)
    check(partial(attention, pattern), *inputs, reference=causal, tolerance=2e-2)
    assert str(warpweft.stats()).count("10 tiles") == 2


def test_an_additive_score() -> None:
    def reference(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        scores = functional.leaky_relu(query[:, EDGES[0], 0] + key[:, EDGES[1], 0] + bias, 0.2)
        return spread(dense_softmax(scores), 0) @ value

    inputs = random(2, ROWS, 1), random(2, COLUMNS, 1), random(2, COLUMNS, 8), random(2, ENTRIES)
    check(partial(attention, graph(), negative_slope=0.2), *inputs, reference=reference)


def test_dropout_follows_pytorchs_seed_in_both_passes() -> None:
    def seeded(*inputs: Tensor, return_weights: bool = False) -> Tensor:
        torch.manual_seed(1)
        return attention(graph(), *inputs, dropout=0.25, return_weights=return_weights)

    def reference(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        whole = dense_softmax((query @ key.mT)[:, EDGES[0], EDGES[1]] / 4)
        return spread(whole * (weights.cpu() > 0) / 0.75, 0) @ value

    inputs = [operand.requires_grad_() for operand in operands(4)]
    output, weights = seeded(*inputs, return_weights=True)
    assert not weights.requires_grad
    assert 0.2 < (weights == 0).float().mean() < 0.3
    assert_close(output, spread(weights.cpu().double(), 0) @ inputs[2].detach().cpu().double())
    check(seeded, *inputs, reference=reference)
    assert not torch.equal(attention(graph(), *inputs, dropout=0.25), output)


@pytest.mark.parametrize("side_by_side", [False, True])
def test_opcheck(side_by_side: bool) -> None:
    handle, inputs = graph()._handle, [operand.requires_grad_() for operand in (*operands(2), random(2, ENTRIES))]
    seed = torch.ones(1, dtype=torch.int64, device=DEVICE)
    for operator, *arguments in [
        (torch.ops.warpweft.softmax.default, handle, inputs[3], side_by_side),
        (torch.ops.warpweft.attention.default, handle, *inputs[:3], None, None, None, None, 0.0, side_by_side, None, 1),
        (torch.ops.warpweft.attention.default, handle, *inputs, seed, 0.5, None, 0.5, side_by_side, ENTRIES, 1),
    ]:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_it_compiles_without_a_break_and_follows_autocast() -> None:
    def layer(pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        return attention(pattern, query, key, value, softmax(pattern, bias))

    compiled, inputs = torch.compile(layer, backend="aot_eager", fullgraph=True), [*operands(2), random(ENTRIES)]
    check(partial(compiled, graph()), *inputs, reference=lambda *it: masked(*it[:3], dense_softmax(it[3])))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert layer(graph(), *inputs).dtype == torch.bfloat16


@pytest.mark.parametrize("option", ["scale", "negative_slope", "dropout"])
def test_a_pattern_keeps_only_its_latest_plans(option: str) -> None:
    pattern, x = Pattern.from_edge_index(EDGES.new_zeros(2, 1, device=DEVICE), 1), random(1, 1)
    for step in range(300):
        attention(pattern, x, x, x, **{option: step / 300})
    assert counts() == (300, 0)
    assert sum(layer.runs for layer in warpweft.stats().layers) == 256
    torch.testing.assert_close(attention(pattern, x, x, x, **{option: 0.0}), x)


def test_no_entries_give_zeros() -> None:
    nothing, inputs = Pattern.from_edge_index(EDGES[:, :0].to(DEVICE), (ROWS, COLUMNS)), operands(2)
    output = attention(nothing, *(operand.requires_grad_() for operand in inputs), random(0))
    assert not any(result.any() for result in (output, *torch.autograd.grad(output.sum(), inputs)))
    assert warpweft.softmax(nothing, random(2, 0)).shape == (2, 0)


@needs_gpu
def test_each_replay_of_a_graph_drops_other_weights() -> None:
    pattern, inputs, captured = graph(), operands(2), torch.cuda.CUDAGraph()
    attention(pattern, *inputs, dropout=0.5)
    with torch.cuda.graph(captured):
        output = attention(pattern, *inputs, dropout=0.5)
    captured.replay()
    first = output.clone()
    captured.replay()
    assert not torch.equal(output, first)


def second_derivative() -> None:
    query, key, value = operands()
    output = attention(graph(), query.requires_grad_(), key, value)
    torch.autograd.grad(output.sum(), query, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: softmax(graph(), random(3)),
            RuntimeError,
            rf"scores are \[1, 3\], but the pattern needs \[1, {ENTRIES}",
        ),
        (lambda: softmax(graph(), random()), ValueError, "have no axis"),
        (lambda: attention(graph(), random(ROWS, 16), *operands(2)[1:]), ValueError, "the same axes of batches"),
        (
            lambda: attention(graph(), *reversed(operands())),
            RuntimeError,
            r"query is \[1, 60, 16\].* need \[1, 9, 16\]",
        ),
        (lambda: attention(graph(), random(3, ROWS, 16), *operands(2)[1:]), RuntimeError, "must divide the 3 heads"),
        (lambda: attention(graph(), *operands(dtype=torch.float64)), RuntimeError, "takes bf16, f16 or f32"),
        (lambda: attention(graph(), *operands(), random(ENTRIES).half()), RuntimeError, "the bias is f16"),
        (lambda: attention(graph(), *operands(), negative_slope=0.2), RuntimeError, "must be 1 for an additive score"),
        (lambda: attention(graph(), *operands(), dropout=2), RuntimeError, "dropout is 2"),
        (second_derivative, RuntimeError, "no second derivative"),
    ],
)
def test_errors_name_their_cause(call: Callable[[], object], error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        call()
