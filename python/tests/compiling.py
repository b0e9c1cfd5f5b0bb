"""Small blocks, and the comparison of a compiled step with PyTorch's in eager mode."""

import copy
from collections import Counter
from collections.abc import Callable

import torch
import warpweft
from support import DEVICE, assert_close, pytorch, random
from torch import Tensor, nn
from torch._dynamo.backends.debugging import aot_eager
from torch._inductor import config
from torch.fx import GraphModule

SHAPE = 2, 8, 5, 5


def without_codegen(graph: GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
    """Inductor's hook and autograd's tracing, without the seconds that compiling C++ takes."""
    if config.pre_grad_custom_pass:
        config.pre_grad_custom_pass(graph.graph)
        graph.graph.lint()
        graph.recompile()
    return aot_eager(graph, inputs)


def conv(taps: int = 3, channels: tuple[int, int] = (8, 8), bias: bool = False, **options: int) -> nn.Module:
    return nn.Conv2d(*channels, taps, padding=taps // 2, bias=bias, **options)


class Block(nn.Module):
    """A function of an input and of layers, whose normalisations are given parameters and statistics at random."""

    def __init__(self, function: Callable[..., Tensor], **layers: nn.Module) -> None:
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        for tensor in self.state_dict().values():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5)
        self.to(DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self, x)


def small(function: Callable[..., Tensor]) -> Block:
    return Block(function, conv=conv(1, bias=True), bn=nn.BatchNorm2d(8), gn=nn.GroupNorm(2, 8))


def step(model: Callable[[Tensor], Tensor], block: Block, x: Tensor, mode: str) -> list[Tensor]:
    """The output, the gradients unless the mode is inference, and the buffers. Only training updates those."""
    block.train(mode == "train")
    leaves = [x.clone().requires_grad_(mode != "inference"), *block.parameters()]
    with torch.inference_mode(mode == "inference"):
        output = model(leaves[0])
    results = [output]
    if mode != "inference":
        gradient = torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)
        of_input, *others = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
        # They count together, as that of a bias before a normalisation is nothing but rounding.
        results += [of_input, torch.cat([it.flatten() for it in others])]
    return [*results, *block.buffers()]


def fused_calls() -> dict[str, int]:
    """How many forward calls ran on warpweft with fused terms, by the layer's kind and those terms."""
    calls = Counter()
    for description, _, runs in warpweft.stats().layers:
        layer, _, terms = description.partition(", fused with ")
        if terms and layer.startswith("forward"):
            calls[f"{'norm' if 'norm' in layer else 'conv'}: {terms}"] += runs
    return dict(calls)


def compare(
    block: Block,
    x: Tensor | None = None,
    mode: str = "train",
    compiled: Callable[[Tensor], Tensor] | None = None,
    tolerance: float = 2e-5,
) -> dict[str, int]:
    """Checks a compiled step against PyTorch's, with its types and strides, and returns the fused calls."""
    x, reference = random(*SHAPE) if x is None else x, copy.deepcopy(block)
    with pytorch():
        expected = step(reference, reference, x, mode)
    warpweft.reset_stats()
    model = torch.compile(block, backend=without_codegen, fullgraph=True) if compiled is None else compiled
    results = step(model, block, x, mode)
    assert results[0].stride() == expected[0].stride()
    for actual, exact in zip(results, expected, strict=True):
        assert actual.dtype == exact.dtype
        assert_close(actual, exact.detach(), tolerance)
    return fused_calls()
