"""`warpweft.causal_conv1d` and `warpweft.causal_conv1d_update`."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import warpweft
from support import DEVICE, assert_close, channels_last, check, every_dtype, needs_gpu, random
from torch import Tensor
from torch.nn import functional
from warpweft import causal_conv1d, causal_conv1d_update

OFFSETS = [0, 1, 1, 12, 14, 37]
LAYOUTS = {
    "first": lambda x: x,
    "last": channels_last,
    "Mamba-1": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "Mamba-2": lambda x: channels_last(torch.cat([x, x, x], 1))[:, x.size(1) : 2 * x.size(1)],
}


def indices(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def plain(x: Tensor, w: Tensor, bias: Tensor, state: Tensor, dilation: int = 1) -> Tensor:
    """The output followed by the final state, by PyTorch's own operators."""
    extended = torch.cat([state, x], 2)
    if x.size(2) == 0:
        return extended
    output = functional.conv1d(extended, w.unsqueeze(1), bias, dilation=dilation, groups=x.size(1))
    return torch.cat([functional.silu(output), extended[..., x.size(2) :]], 2)


def ours(x: Tensor, w: Tensor, bias: Tensor, state: Tensor, dilation: int = 1) -> Tensor:
    options = {"dilation": dilation, "activation": "silu", "return_final_state": True}
    return torch.cat(causal_conv1d(x, w, bias, initial_state=state, **options), 2)


def operands(
    batch: int = 2,
    length: int = 37,
    width: int = 4,
    dilation: int = 1,
    slots: int = 2,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    shapes = (batch, 8, length), (8, width), (8,), (slots, 8, (width - 1) * dilation)
    return [random(*shape, dtype=dtype) for shape in shapes]


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_matches_autograd(dtype: torch.dtype, layout: str) -> None:
    x, *others = operands(dtype=dtype)
    x = LAYOUTS[layout](x)
    check(ours, x, *others, reference=plain)
    assert causal_conv1d(x, others[0]).stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_odd_length_and_a_broadcast_gradient_get_vectors(layout: str) -> None:
    x, w, *_ = operands(length=4001, dtype=torch.bfloat16)
    causal_conv1d(LAYOUTS[layout](x).requires_grad_(), w, activation="silu").sum().backward()
    kernels = [layer.kernels for layer in warpweft.stats().layers]
    assert [it.startswith(("conv_causal_ncl", "conv_causal_nlc")) for it in kernels] == [True, True], kernels


@pytest.mark.parametrize(("length", "width", "dilation"), [(1, 4, 1), (2, 4, 1), (30, 7, 3), (5, 3, 9), (9, 1, 1)])
def test_any_length_width_and_dilation(length: int, width: int, dilation: int) -> None:
    functions = [partial(function, dilation=dilation) for function in (ours, plain)]
    check(functions[0], *operands(2, length, width, dilation), reference=functions[1])


@pytest.mark.parametrize("layout", ["first", "last"])
def test_packed_sequences_are_apart(layout: str) -> None:
    def packed(x: Tensor, w: Tensor, bias: Tensor, state: Tensor) -> Tensor:
        options = {"offsets": indices(OFFSETS).long(), "activation": "swish", "return_final_state": True}
        output, final = causal_conv1d(x, w.unsqueeze(1), bias, initial_state=state, **options)
        return torch.cat([output.flatten(), final.flatten()])

    def apart(x: Tensor, w: Tensor, bias: Tensor, state: Tensor) -> Tensor:
        each = [plain(x[..., a:b], w, bias, state[i : i + 1]) for i, (a, b) in enumerate(pairwise(OFFSETS))]
        output, final = torch.cat([it[..., :-3] for it in each], 2), torch.cat([it[..., -3:] for it in each])
        return torch.cat([output.flatten(), final.flatten()])

    x, *others = operands(batch=1, slots=5)
    check(packed, LAYOUTS[layout](x), *others, reference=apart)


def test_a_prompt_and_steps_continue_in_their_slots() -> None:
    x, w, bias, earlier = operands(length=12)
    # As Mamba's, it has one position more than is needed.
    cache = channels_last(random(5, 8, 4))
    cache[3, :, 1:] = earlier[1]
    before, slots = cache.clone(), indices([1, 3])
    update = partial(causal_conv1d_update, state=cache, weight=w, bias=bias, activation="silu")

    prompts = torch.cat([x[0, :, :9], x[1, :, :9]], 1).unsqueeze(0)
    prompts = update(prompts, slots=slots, offsets=indices([0, 9, 18]), has_initial_state=slots == 3)
    padded = torch.cat([x, x[:1]])
    steps = [update(padded[..., at], slots=indices([1, 3, -1]))[:2, :, None] for at in range(9, 12)]

    earlier[0] = 0
    actual = torch.cat([torch.cat(prompts.chunk(2, 2)), *steps, cache[slots, :, 1:]], 2)
    assert_close(actual, plain(*(it.cpu().double() for it in (x, w, bias, earlier))))
    assert torch.equal(cache[::2], before[::2])


@pytest.mark.parametrize("order", range(3))
def test_opcheck(order: int) -> None:
    x, w, bias, state = operands(batch=1 if order else 2, length=14)
    offsets = indices([0, 5, 14]) if order else None
    leaves = [it.clone().requires_grad_() for it in (x, w, bias, state)]
    optional = (bias, state) if order else (None, None)
    layer, ops = (x, w, optional[0], offsets, 1, True, order), torch.ops.warpweft
    for operator, arguments in [
        (ops.causal_conv, (*leaves[:3], *layer[3:], leaves[3] if order else None, order == 1)),
        (ops.causal_conv_backward, (*layer, optional[1], x, optional[1])),
        (ops.causal_conv_update, (*layer, state, indices([0, -1]), None)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_both_compile_without_a_break() -> None:
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    x, w, bias, state = operands()
    check(compiled(ours), channels_last(x), w, bias, state, reference=plain)
    expected = ours(x, w, bias, state)
    assert torch.equal(
        torch.cat([compiled(causal_conv1d_update)(x, state, w, bias, activation="silu"), state], 2), expected
    )


def test_autocast_keeps_the_weights_in_f32() -> None:
    with torch.autocast(DEVICE, torch.bfloat16):
        output, _, of_weight, *_ = check(ours, *operands(), reference=plain, tolerance=1e-2)
    assert (output.dtype, of_weight.dtype) == (torch.bfloat16, torch.float32)
    assert not torch.equal(of_weight, of_weight.bfloat16().float())


def test_empty_tensors_are_legal() -> None:
    x, w, bias, state = (it.requires_grad_() for it in operands(length=0))
    result = ours(x, w, bias, state)
    result.sum().backward()
    assert torch.equal(result, state)
    assert not w.grad.any()
    assert state.grad.eq(1).all()


def test_bad_arguments_are_explained() -> None:
    x, w, bias, state = operands()
    for call, cause in [
        (lambda: causal_conv1d(x, w, activation="relu"), "the activation is 'relu'"),
        (lambda: causal_conv1d(x, w[:3]), r"the weight is \[3, 4\], but must be \[8, 4\]"),
        (lambda: causal_conv1d(x, w.half()), "the filter is f16 and the input f32"),
        (lambda: causal_conv1d(x, w, dilation=-1), "the dilation is -1"),
        (lambda: causal_conv1d(x, w, initial_state=state[:1]), r"the initial state is \[1, 8, 3\]"),
        (lambda: causal_conv1d(x, w, offsets=indices([0, 37])), "the batch is 2"),
        (lambda: causal_conv1d_update(x, state[:1], w), "has 1 slots for 2 sequences"),
        (lambda: causal_conv1d_update(x, state, w, slots=indices([0])), r"the slots are \[1\], but must be \[2\]"),
        (lambda: causal_conv1d_update(x, state, w, slots=bias), "must be int32 or int64"),
        (lambda: causal_conv1d_update(x, state[:1].expand(2, 8, 3), w), "must step over all axes"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            call()

    output = causal_conv1d(x.requires_grad_(), w, initial_state=state, activation="silu")
    (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()
    causal_conv1d_update(x, state, w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@needs_gpu
def test_a_captured_step_reads_its_slots_anew() -> None:
    x, w, bias, state = operands(length=1, slots=4)
    slots, graph, expected = indices([0, 1]), torch.cuda.CUDAGraph(), state.clone()
    exact = causal_conv1d_update(x, expected, w, bias, slots=indices([3, -1]))
    with torch.cuda.graph(graph):
        output = causal_conv1d_update(x, state, w, bias, slots=slots)
    slots.copy_(indices([3, -1]))
    graph.replay()
    assert torch.equal(output, exact)
    assert torch.equal(state, expected)
