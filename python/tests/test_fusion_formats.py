"""The memory format of a compiled model's fused calls, and what their results cost to keep."""

from collections.abc import Callable

import pytest
import torch
import warpweft
from compiling import SHAPE, Block, compare, conv, without_codegen
from support import DEVICE, HAS_GPU, counts, random
from torch import Tensor, nn
from torch.nn import functional
from warpweft._fusion import chains

pytestmark = pytest.mark.usefixtures("nothing_compiled", "any_size_is_folded")


def formats() -> set[str]:
    """Those of the convolutions that have run, in any pass."""
    layers = [layer.description for layer in warpweft.stats().layers if " * " in layer.description]
    return {"last" if "channels last" in layer else "first" for layer in layers}


def stack(count: int, rank: int = 2, channels: int = 8) -> nn.Module:
    layer, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    triples = [(layer(channels, channels, 3, padding=1), norm(channels), nn.Tanh()) for _ in range(count)]
    return nn.Sequential(*(each for triple in triples for each in triple))


def around(between: Callable[[Block, Tensor], Tensor]) -> Block:
    return Block(lambda m, x: m.second(between(m, m.first(x))), first=stack(3), second=stack(3), conv=conv())


@pytest.mark.parametrize(
    ("count", "shape", "dtype", "mode", "expected"),
    [
        (3, SHAPE, torch.float32, "train", "last"),
        (3, SHAPE, torch.float32, "frozen", "last"),
        (3, (2, 8, 3, 3, 3), torch.float32, "inference", "last"),
        (3, (2, 8, 3, 3, 3), torch.float32, "train", "last" if HAS_GPU else "first"),
        (3, (2, 8, 9), torch.float32, "inference", "last"),
        (3, (2, 8, 9), torch.float32, "train", "first"),
        (2, SHAPE, torch.float32, "train", "first"),
        (3, (2, 6, 5, 5), torch.float32, "train", "first"),
        (3, SHAPE, torch.float64, "train", "first"),
    ],
    ids=["train", "frozen", "3d", "3d in training", "1d", "1d in training", "too few layers", "odd channels", "f64"],
)
def test_layers_move_to_channels_last_where_that_pays(
    count: int, shape: tuple[int, ...], dtype: torch.dtype, mode: str, expected: str
) -> None:
    block = Block(lambda m, x: m.layers(x), layers=stack(count, len(shape) - 2, shape[1])).to(dtype)
    assert sum(compare(block, random(*shape, dtype=dtype), mode).values()) == count
    assert formats() == {expected}


def test_training_without_cudnn_stays_contiguous(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    compare(Block(lambda m, x: m.layers(x), layers=stack(3)))
    assert formats() == {"first"}


def overwritten_through_a_view(m: Block, y: Tensor) -> Tensor:
    y = m.conv(y)
    y[0].mul_(3)
    return y


def overwritten_between_two_users(m: Block, y: Tensor) -> Tensor:
    y = m.conv(y)
    before = functional.conv2d(y, m.conv.weight, padding=1).sin()
    y.add_(1)
    return before * m.conv(y)


BETWEEN = {
    "view": lambda m, y: y + y.view(2, -1).softmax(1).view_as(y),
    "strides": lambda m, y: y * y.as_strided([5], [1]),
    "chunks": lambda m, y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "overwritten through a view": overwritten_through_a_view,
    "overwritten between two users": overwritten_between_two_users,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_other_nodes_see_the_models_own_format(name: str) -> None:
    compare(around(BETWEEN[name]), mode="inference")
    assert formats() == {"last"}


ENDS = {
    "one channel": lambda m, y: functional.pixel_unshuffle(m.to_one(y).sigmoid(), 2),
    "one pixel": lambda m, y: functional.interpolate(m.conv(y.mean((2, 3), keepdim=True)).tanh(), size=3),
    "pooled to one pixel": lambda m, y: functional.interpolate(functional.max_pool2d(y, 4), size=3),
    "pooled over channels": lambda m, y: functional.max_pool3d(y, (2, 1, 1)),
}


@pytest.mark.parametrize("name", ENDS)
def test_what_follows_a_moved_result_is_contiguous(name: str) -> None:
    layers = {"first": stack(4), "conv": conv(1), "to_one": conv(1, (8, 1))}
    compare(Block(lambda m, x: ENDS[name](m, m.first(x)), **layers), random(2, 8, 4, 4))
    assert "last" in formats()


def test_a_layer_between_two_changes_of_rank_stays() -> None:
    def between(m: Block, y: Tensor) -> Tensor:
        return m.conv(y.flatten(2).softmax(2).view(SHAPE)).relu().flatten(2).softmax(2).view(SHAPE)

    compare(around(between), mode="inference")
    assert formats() == {"first", "last"}


@pytest.mark.parametrize("autocasts", [False, True], ids=["f32", "autocast"])
def test_inductor_gives_gradients_the_formats_of_their_tensors(
    monkeypatch: pytest.MonkeyPatch, autocasts: bool
) -> None:
    monkeypatch.setattr(chains, "LEAST_FORWARDED_BYTES", 0)
    last = nn.Sequential(conv(1), conv(groups=8))
    block = Block(lambda m, x: m.last(m.branch(y := m.first(x).sin()) + y), first=stack(1), branch=stack(2), last=last)
    compiled, x = torch.compile(block, fullgraph=True), random(2, 8, 6, 6).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
        compare(block, x.detach(), compiled=compiled, tolerance=1e-1 if autocasts else 1e-4)
        gradients = torch.autograd.grad(compiled(x).square().sum(), leaves := [x, *block.parameters()])
    assert formats() == {"last"}
    assert [it.stride() for it in gradients] == [it.stride() for it in leaves]
    assert not any(layer.kernels.startswith("a copy") for layer in warpweft.stats().layers)


def test_moved_layers_serve_all_sizes_and_follow_the_switch() -> None:
    block = around(lambda m, y: functional.max_pool2d(y, 2))
    compiled = torch.compile(block, backend=without_codegen, fullgraph=True, dynamic=True)
    compare(block, random(3, 8, 6, 7), compiled=compiled, tolerance=1e-4)
    assert formats() == {"last"}
    warpweft.disable()
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(block, random(2, 8, 8, 5), compiled=compiled, tolerance=1e-4)
    assert counts() == (0, 0)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.MaxPool2d(3, 2, 1), (2, 8, 6, 6)),
        (lambda y: torch.max_pool2d(y, (2, 3), dilation=2, ceil_mode=True), (2, 8, 6, 6)),
        (nn.MaxPool3d(2), (2, 8, 4, 4, 4)),
    ],
    ids=["2d", "dilated", "3d"],
)
def test_training_does_not_keep_a_result_for_max_pooling(pool: Callable[[Tensor], Tensor], shape: tuple[int]) -> None:
    block, x = Block(lambda m, x: pool(m.gn(x).tanh()), gn=nn.GroupNorm(2, 8)), random(*shape)
    compiled = torch.compile(block, fullgraph=True)
    assert compare(block, x, compiled=compiled) == {"norm: Tanh": 1}
    output = compiled(x.requires_grad_())
    images = [saved for saved in output.grad_fn.saved_tensors if saved.shape == shape]
    assert [image.data_ptr() for image in images] == [x.data_ptr()]
