"""What `torch.compile` fuses while warpweft is enabled, and what it must leave alone, against PyTorch in eager mode."""

from collections.abc import Callable, Iterator
from functools import partial

import pytest
import torch
import warpweft
from compiling import SHAPE, Block, compare, conv, fused_calls, small, without_codegen
from support import DEVICE, HAS_GPU, TARGET, channels_last, counts, random
from torch import Tensor, nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.fx import GraphModule
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from warpweft._fusion import chains

pytestmark = pytest.mark.usefixtures("nothing_compiled", "any_size_is_folded")
every_mode = pytest.mark.parametrize("mode", ["train", "frozen", "inference"])


def resnet(m: Block, x: Tensor) -> Tensor:
    out = m.branch(x)
    out += m.shortcut(x)
    return functional.relu(out, inplace=True)


def basic_block() -> Block:
    branch = nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU(inplace=True), conv(), nn.BatchNorm2d(8))
    return Block(resnet, branch=branch, shortcut=nn.Identity())


def bottleneck_block() -> Block:
    reduce = conv(1, (8, 4)), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    middle = conv(3, (4, 4), stride=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    shortcut = nn.Sequential(conv(1, (8, 16), stride=2), nn.BatchNorm2d(16))
    return Block(
        resnet, branch=nn.Sequential(*reduce, *middle, conv(1, (4, 16)), nn.BatchNorm2d(16)), shortcut=shortcut
    )


def mobilenet_block() -> Block:
    expand = conv(1, (8, 16)), nn.BatchNorm2d(16), nn.ReLU6(inplace=True)
    depthwise = conv(3, (16, 16), groups=16), nn.BatchNorm2d(16), nn.Hardswish()
    branch = nn.Sequential(*expand, *depthwise, conv(1, (16, 8)), nn.BatchNorm2d(8))
    return Block(lambda m, x: x + m.branch(x), branch=branch)


def diffusion_block() -> Block:
    first = nn.GroupNorm(2, 8), nn.SiLU(), conv(bias=True)
    second = nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.0), conv(bias=True)
    return Block(lambda m, x: x + m.branch(x), branch=nn.Sequential(*first, *second))


# A block, its layers, and its fused calls in training mode and in evaluation mode.
BLOCKS = {
    "basic": (
        basic_block,
        2,
        {"norm: Relu": 1, "norm: residual + Relu": 1},
        {"conv: scale + Relu": 1, "conv: scale + residual + Relu": 1},
    ),
    "bottleneck": (
        bottleneck_block,
        4,
        {"norm: Relu": 2, "norm: residual + Relu": 1},
        {"conv: scale + Relu": 2, "conv: scale": 1, "conv: scale + residual + Relu": 1},
    ),
    "mobilenet": (
        mobilenet_block,
        3,
        {"norm: Relu6": 1, "norm: Hardswish": 1, "norm: residual": 1},
        {"conv: scale + Relu6": 1, "conv: scale + Hardswish": 1, "conv: scale + residual": 1},
    ),
    "diffusion": (diffusion_block, 2, *[{"norm: Silu": 2, "conv: residual": 1}] * 2),
}


@every_mode
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_fused(name: str, mode: str) -> None:
    make, convolutions, in_training, in_evaluation = BLOCKS[name]
    assert compare(make(), mode=mode) == (in_training if mode == "train" else in_evaluation)
    forward = convolutions * (2 if mode == "train" or name == "diffusion" else 1)
    # A data gradient that goes through an activation is a call of its own.
    backward = 0 if mode == "inference" else forward + len(activations_in_data_gradients())
    assert counts() == (forward + backward, 0)


@pytest.mark.parametrize(
    ("name", "mode", "layout"),
    [("basic", "train", Tensor.contiguous), ("bottleneck", "inference", channels_last)],
    ids=["train", "inference"],
)
def test_inductor_compiles_a_fused_block(name: str, mode: str, layout: Callable[[Tensor], Tensor]) -> None:
    block, calls = BLOCKS[name][0](), BLOCKS[name][2 if mode == "train" else 3]
    compiled = torch.compile(block, fullgraph=True)
    for _ in range(2):
        assert compare(block, layout(random(*SHAPE)), mode, compiled) == calls


@pytest.mark.parametrize("mode", ["train", "frozen"])
def test_autocast_and_channels_last(mode: str) -> None:
    block = small(lambda m, x: (m.bn(m.conv(x)) + x.bfloat16()).tanh()).to(memory_format=torch.channels_last)
    with torch.autocast(DEVICE, torch.bfloat16):
        calls = compare(block, channels_last(random(*SHAPE)), mode, tolerance=3e-2)
    assert calls == {"norm: residual + Tanh" if mode == "train" else "conv: scale + residual + Tanh": 1}


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_one_graph_serves_all_sizes(mode: str) -> None:
    block = small(lambda m, x: functional.leaky_relu(m.bn(m.conv(x)) + x, 0.2))
    compiled, calls = torch.compile(block, backend=without_codegen, fullgraph=True, dynamic=True), []
    for stance, shape in ("default", (3, 8, 5, 6)), ("fail_on_recompile", (2, 8, 7, 4)):
        with torch.compiler.set_stance(stance):
            calls.append(compare(block, random(*shape), mode, compiled))
    assert calls == [{("norm: " if mode == "train" else "conv: scale + ") + "residual + LeakyRelu": 1}] * 2


ACTIVATIONS = [
    ("Relu", Tensor.relu_),
    ("Relu6", functional.relu6),
    ("LeakyRelu", nn.LeakyReLU(-0.3)),
    ("Elu", nn.ELU(0.5, inplace=True)),
    ("Gelu", nn.GELU()),
    ("GeluTanh", nn.GELU("tanh")),
    ("Sigmoid", nn.Sigmoid()),
    ("Tanh", torch.tanh),
]


@pytest.mark.parametrize(("name", "function"), ACTIVATIONS, ids=[name for name, _ in ACTIVATIONS])
def test_each_activation_before_and_after_a_residual(name: str, function: Callable[[Tensor], Tensor]) -> None:
    block = small(lambda m, x: function(m.gn(function(m.conv(x)) + x).add_(x)))
    assert compare(block) == {f"conv: residual + {name}": 1, f"norm: residual + {name}": 1}


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (partial(nn.Conv1d, 4, 6, 3, padding="same", dilation=2), partial(nn.BatchNorm1d, affine=False), (2, 4, 7)),
        (partial(nn.ConvTranspose2d, 4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d, (2, 4, 3, 3)),
        (partial(nn.Conv3d, 4, 6, 2, padding="valid"), nn.BatchNorm3d, (2, 4, 3, 3, 3)),
        (partial(nn.Conv2d, 4, 6, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d, (2, 4, 3, 3)),
    ],
    ids=["same", "transposed", "3d", "reflect"],
)
def test_each_kind_of_convolution(layer: partial, norm: Callable[[int], nn.Module], shape: tuple[int, ...]) -> None:
    block = Block(lambda m, x: m.bn(m.conv(x)).relu(), conv=layer(), bn=norm(6))
    assert compare(block, random(*shape), "frozen") == {"conv: scale + Relu": 1}


@pytest.mark.parametrize(("least_bytes", "calls"), [(1600, {"conv: scale + Relu": 1}), (1601, {})])
def test_a_small_layers_late_batch_norm_is_left_to_inductor(
    monkeypatch: pytest.MonkeyPatch, least_bytes: int, calls: dict[str, int]
) -> None:
    def function(m: Block, x: Tensor) -> Tensor:
        m.bn.running_var.mul_(2)
        return m.bn(m.conv(x)).relu()

    monkeypatch.setattr(chains, "LEAST_FOLDED_BYTES", least_bytes)
    with config.patch({"triton.cudagraphs": True}):
        assert compare(small(function), mode="inference") == calls


def test_in_a_cuda_graph_batch_norms_of_any_size_fold(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(chains, "LEAST_FOLDED_BYTES", 1 << 40)
    assert compare(bottleneck_block(), mode="inference") == {}
    torch.compiler.reset()
    with config.patch({"triton.cudagraphs": True}):
        assert compare(bottleneck_block(), mode="inference") == BLOCKS["bottleneck"][3]


def pointwise_layers(count: int, bias: Callable[[int], bool] = lambda _: False) -> Block:
    """Each has its own number of channels."""
    pairs = [(conv(1, (8 + i, 9 + i), bias(i)), nn.BatchNorm2d(9 + i)) for i in range(count)]
    return Block(lambda m, x: m.layers(x), layers=nn.Sequential(*(layer for pair in pairs for layer in pair)))


@pytest.mark.parametrize(
    ("count", "mode", "calls"), [(12, "inference", {"conv: scale": 12}), (11, "inference", {}), (12, "frozen", {})]
)
def test_small_batch_norms_fold_in_inference_if_they_are_many(
    monkeypatch: pytest.MonkeyPatch, count: int, mode: str, calls: dict[str, int]
) -> None:
    monkeypatch.setattr(chains, "LEAST_FOLDED_BYTES", 1 << 40)
    assert compare(pointwise_layers(count), mode=mode) == calls


def test_layers_that_are_alike_fold_together() -> None:
    block = pointwise_layers(14, bias=lambda index: index % 2 == 0)
    block.layers[1].eps = 0.5
    compiled = torch.compile(block, fullgraph=True)
    calls, (forward, *_) = run_and_get_code(compare, block, mode="inference", compiled=compiled)
    assert calls == {"conv: scale": 14}
    # Six layers have five kinds of vector, and seven have four. Every layer's terms are views of what those give.
    assert forward.count("concatenate.kernel(") == 9
    assert forward.count("reinterpret_tensor(") >= 2 * 13


def test_folding_gives_no_gradient_to_layers_that_get_none() -> None:
    layers = {"frozen": pointwise_layers(6), "detached": pointwise_layers(6), "trained": pointwise_layers(6)}
    block = Block(lambda m, x: (m.frozen(x), m.detached(x).detach() + m.trained(x)), **layers).eval()
    block.frozen.requires_grad_(False)
    features, output = torch.compile(block, backend=without_codegen, fullgraph=True)(random(*SHAPE))
    assert fused_calls() == {"conv: scale": 17, "conv: scale + residual": 1}
    assert not features.requires_grad
    output.sum().backward()
    assert all((it.grad is not None) == name.startswith("trained") for name, it in block.named_parameters())


def test_in_training_a_normalisation_runs_in_one_call_with_the_convolution_that_it_alone_reads() -> None:
    def shared(m: Block, x: Tensor) -> Tensor:
        return m.bn(y := m.conv(x)).relu() + y.sin()

    for function, mode, is_joined in (
        (lambda m, x: m.bn(m.conv(x)).relu(), "train", True),
        (lambda m, x: m.gn(m.conv(x)), "train", True),
        (lambda m, x: m.gn(m.conv(x)), "inference", False),
        (shared, "train", False),
    ):
        compare(small(function), mode=mode)
        forward = [layer.kernels for layer in warpweft.stats().layers if layer.description.startswith("forward")]
        assert ["; then norm" in kernels for kernels in forward] == [is_joined] * 2


@pytest.mark.parametrize(("mode", "calls"), [("train", {}), ("inference", {"norm: Silu": 1})])
def test_training_does_not_keep_a_normalisations_result_for_a_product(mode: str, calls: dict[str, int]) -> None:
    block = small(lambda m, x: (y := functional.silu(m.gn(x))) * y.mean((2, 3), keepdim=True).sigmoid())
    assert compare(block, mode=mode) == calls


@pytest.mark.parametrize("backend", [without_codegen, "inductor"], ids=["traced", "inductor"])
@pytest.mark.parametrize("name", ["basic", "bottleneck"])
def test_a_data_gradient_adds_the_shortcuts_gradient(
    monkeypatch: pytest.MonkeyPatch, name: str, backend: Callable[..., object] | str
) -> None:
    monkeypatch.setattr(chains, "LEAST_FORWARDED_BYTES", 0)
    block, x = BLOCKS[name][0](), channels_last(random(*SHAPE))
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    assert compare(block, x, compiled=compiled) == BLOCKS[name][2] | {"conv: residual": 1}
    warpweft.disable()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compare(block, x, compiled=compiled) == {}


def two_layers(between: Callable[..., Tensor], after: Callable[..., Tensor] = lambda y, _: y) -> Block:
    def function(m: Block, x: Tensor) -> Tensor:
        return after(m.second(y := between(m, m.first(x), x)), y)

    return Block(function, first=conv(bias=True), bn=nn.BatchNorm2d(8), second=conv(stride=1, bias=True))


def activations_in_data_gradients() -> list[str]:
    return [
        it.description.partition(", through ")[2] for it in warpweft.stats().layers if ", through " in it.description
    ]


# What lies between two convolutions, what follows the second, and the activation that its data gradient goes through.
HANDOVERS = {
    "relu": (lambda m, y, x: y.relu_(), lambda z, y: z, ["Relu"]),
    "residual": (lambda m, y, x: functional.relu6(3 * x + y), lambda z, y: z.tanh(), ["Relu6"]),
    "frozen batch norm": (lambda m, y, x: functional.leaky_relu(m.bn(y), 0.2), lambda z, y: z, ["LeakyRelu"]),
    "negative slope": (lambda m, y, x: functional.leaky_relu(y, -0.2), lambda z, y: z, []),
    "curved": (lambda m, y, x: functional.silu(y), lambda z, y: z, []),
    "residual last": (lambda m, y, x: y.relu() + x, lambda z, y: z, []),
    "also the residual": (lambda m, y, x: y.relu(), lambda z, y: z + y, []),
}


@pytest.mark.parametrize("name", HANDOVERS)
def test_a_data_gradient_goes_through_the_activation_before(name: str) -> None:
    *functions, activations = HANDOVERS[name]
    compare(two_layers(*functions), mode="frozen")
    assert activations_in_data_gradients() == activations


def test_a_data_gradient_through_an_activation_compiles_and_follows_the_switch() -> None:
    block = two_layers(*HANDOVERS["relu"][:2])
    compiled = torch.compile(block, fullgraph=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        compare(block, channels_last(random(*SHAPE)), compiled=compiled, tolerance=1e-1)
        assert activations_in_data_gradients() == ["Relu"]
        warpweft.disable()
        with torch.compiler.set_stance("fail_on_recompile"):
            compare(block, channels_last(random(*SHAPE)), compiled=compiled, tolerance=1e-1)
    assert counts() == (0, 0)


def test_a_convolution_with_a_normalisation_follows_the_switch() -> None:
    block = basic_block()
    compiled = torch.compile(block, backend=without_codegen)
    compare(block, compiled=compiled)
    warpweft.disable()
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(block, compiled=compiled)
    assert counts() == (0, 0)


def second_user(m: Block, x: Tensor) -> Tensor:
    y = m.conv(x)
    return y.relu() * y


def overwritten_in_a_statement(m: Block, x: Tensor) -> Tensor:
    y = m.bn(x)
    y.relu_()
    return y


def added_into_the_residual(m: Block, x: Tensor) -> Tensor:
    total = x * 2
    alias = total[:]
    total += m.conv(x)
    return total * alias


def input_overwritten_meanwhile(m: Block, x: Tensor) -> Tensor:
    x = x.detach().clone()
    alias = x[0]
    y = functional.conv2d(x, m.conv.weight.detach())
    alias.zero_()
    return y.relu() + m.conv(x * 2).square()


def statistics_updated_meanwhile(m: Block, x: Tensor) -> Tensor:
    first, second = m.bn(x), m.bn(x.exp())
    return first.relu() * second


def gradients_off_meanwhile(m: Block, x: Tensor) -> Tensor:
    with torch.no_grad():
        y = m.conv(x)
    return y.relu() * x


def autocast_ends_meanwhile(m: Block, x: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        y = functional.conv2d(x.detach().round(), torch.ones_like(m.conv.weight))
    return y.relu() * x


def reshaped_in_place(m: Block, x: Tensor) -> Tensor:
    return functional.elu(m.conv(x)).unsqueeze_(0)


UNFUSED = {
    "second user": second_user,
    "overwritten in a statement": overwritten_in_a_statement,
    "added into the residual": added_into_the_residual,
    "input overwritten meanwhile": input_overwritten_meanwhile,
    "statistics updated meanwhile": statistics_updated_meanwhile,
    "gradients off meanwhile": gradients_off_meanwhile,
    "autocast ends meanwhile": autocast_ends_meanwhile,
    "reshaped in place": reshaped_in_place,
    "added to itself": lambda m, x: (y := m.conv(x)) + y,
    "broadcast residual": lambda m, x: m.conv(x) + x[:1],
    "wider residual": lambda m, x: m.conv(x) + x.double(),
    "narrower residual": lambda m, x: m.bn(x) + x.detach().half(),
    "scaled residual": lambda m, x: torch.add(m.conv(x), x, alpha=2),
    "transposed residual": lambda m, x: x.mT + m.conv(x),
    "other bounds": lambda m, x: functional.hardtanh(m.conv(x), 0, 1),
    "no batch": lambda m, x: m.conv(x[0]).relu(),
    "empty batch": lambda m, x: torch.cat([m.bn(x[:0]).relu(), x]),
    "vmap": lambda m, x: torch.vmap(lambda it: m.conv(x).relu() * it)(x),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_would_change_a_result_is_not_fused(name: str) -> None:
    assert compare(small(UNFUSED[name])) == {}


def test_another_device_is_left_alone() -> None:
    block, graphs = small(lambda m, x: m.bn(m.conv(x)).relu()).cpu(), []

    def backend(graph: GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        graphs.append(graph)
        return without_codegen(graph, inputs)

    with warpweft.enable("cuda"):
        torch.compile(block, backend=backend)(torch.randn(SHAPE))
    assert "batch_norm" in graphs[0].code
    assert "warpweft" not in graphs[0].code


def test_a_result_and_a_residual_may_be_overwritten_later() -> None:
    def function(m: Block, x: Tensor) -> Tensor:
        residual = functional.leaky_relu(m.conv(x)).mul_(2)
        return functional.silu(m.bn(x) + residual) - residual.mul_(3)

    assert compare(small(function)) == {"conv: LeakyRelu": 1, "norm: residual + Silu": 1}


def test_a_checkpoint_recomputes_the_fused_calls() -> None:
    block = small(lambda m, x: checkpoint(lambda x: m.conv(functional.silu(m.gn(x))).relu(), x, use_reentrant=False))
    assert compare(block, compiled=torch.compile(block, fullgraph=True)) == {"norm: Silu": 2, "conv: Relu": 2}


def test_a_checkpoint_updates_the_running_statistics_once() -> None:
    def function(m: Block, x: Tensor) -> Tensor:
        # In eager mode, a checkpoint would update them twice.
        call = partial(checkpoint, use_reentrant=False) if torch.compiler.is_compiling() else lambda f, x: f(x)
        return call(lambda x: m.bn(x).relu().square(), x)

    block = small(function)
    assert "norm: Relu" in compare(block, compiled=torch.compile(block, fullgraph=True))


def test_the_branches_of_a_condition_are_fused() -> None:
    block = small(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.conv(x).relu(), lambda x: m.gn(x).tanh(), (x,)))
    compiled, x = torch.compile(block, fullgraph=True), random(*SHAPE).abs()
    assert [compare(block, it, "inference", compiled) for it in (x, -x)] == [{"conv: Relu": 1}, {"norm: Tanh": 1}]


@pytest.fixture
def group_norm_as_on_a_gpu() -> Iterator[None]:
    """Under autocast it gives a contiguous result in f32."""

    def kernel(x: Tensor, *arguments: object) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(x.float().contiguous(), *arguments)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("group_norm", kernel, "AutocastCPU")
        yield


@pytest.mark.usefixtures("group_norm_as_on_a_gpu")
@pytest.mark.parametrize("feeds_conv", [True, False])
def test_group_norm_keeps_its_inputs_type_and_format_only_for_a_convolution(feeds_conv: bool) -> None:
    block = small(lambda m, x: (m.conv if feeds_conv else torch.exp)(functional.silu(m.gn(x))))
    with torch.autocast(DEVICE, torch.bfloat16):
        calls = compare(block, channels_last(random(*SHAPE, dtype=torch.bfloat16)), tolerance=3e-2)
    assert calls == ({"norm: Silu": 1} if feeds_conv else {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_code_follows_the_switch(dtype: torch.dtype) -> None:
    def function(m: Block, x: Tensor) -> Tensor:
        y = functional.silu(m.conv(x)) + x
        return functional.gelu(m.gn((m.bn(y) + x).relu()) + y)

    block, x = small(function).to(dtype), channels_last(random(*SHAPE, dtype=dtype))
    compiled, tolerance = torch.compile(block, backend=without_codegen), 2e-5 if dtype == torch.float32 else 1e-1
    assert "conv: residual + Silu" in compare(block, x, "train", compiled, tolerance)
    warpweft.disable()
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(block, x, "train", compiled, tolerance)
    assert counts() == (0, 0)


def test_a_plan_that_is_too_slow_falls_back() -> None:
    # On a weaker GPU, a smaller layer takes the millisecond from which a plan counts as slow.
    warpweft.enable(TARGET if HAS_GPU else "emulated:t4")
    block = Block(lambda m, x: m.bn(m.conv(x)).relu(), conv=conv(31, groups=8), bn=nn.BatchNorm2d(8)).double()
    assert compare(block, random(8 if HAS_GPU else 1, 8, 170, 170, dtype=torch.float64), "inference") == {}
    assert counts() == (0, 1)
    assert "general kernel" in warpweft.stats().fallbacks[0].reason


def test_operands_of_two_types_raise_pytorchs_error() -> None:
    block = Block(lambda m, x: m.conv(x).relu(), conv=conv())
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        torch.compile(block, backend=without_codegen)(random(*SHAPE, dtype=torch.float64))


def test_running_statistics_with_gaps_fall_back(monkeypatch: pytest.MonkeyPatch) -> None:
    # With cuDNN, PyTorch updates a contiguous copy of such statistics, and drops it.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    block = small(lambda m, x: m.bn(x).relu())
    block.bn.running_mean = torch.zeros(16, device=DEVICE)[::2]
    assert compare(block) == {}
    assert [fallback.reason for fallback in warpweft.stats().fallbacks] == ["the running statistics must be contiguous"]
