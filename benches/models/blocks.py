"""Races convolution, batch normalisation and ReLU, forward and backward, against `torch.compile` on cuDNN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import checks
import zoo
from recorder import Call, Recorder
from report import Outcome, Standing, note
from sides import PEER, REFERENCE, Side
from step import Results
from timing import Graph, operand_sets, race

MODEL, DTYPE = "resnet50", torch.bfloat16
FORMATS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}

# From the input, the filter, the running statistics, the weight and the bias, and the last arguments of
# `torch.convolution`, to the block's output.
Layers = Callable[[Sequence[Tensor], Sequence[Any]], Tensor]


def _pytorchs(operands: Sequence[Tensor], geometry: Sequence[Any]) -> Tensor:
    x, filter_, mean, variance, weight, bias = operands
    y = torch.convolution(x, filter_, None, *geometry)
    return functional.batch_norm(y, mean, variance, weight, bias, training=True).relu()


def _ours(operands: Sequence[Tensor], geometry: Sequence[Any]) -> Tensor:
    (x, filter_, mean, variance, weight, bias), (stride, padding, dilation, *_, groups) = operands, geometry
    norm = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias, "activation": "relu"}
    output: Tensor = import_module("warpweft").conv_norm(x, filter_, None, stride, padding, dilation, groups, **norm)
    return output


@dataclass(frozen=True)
class Block:
    """One of a model's distinct convolutions, with what follows it."""

    convolution: Call
    layout: str
    device: str
    is_first: bool
    """Whether its input is the model's, which needs no gradient."""

    def __str__(self) -> str:
        x, weight, _, stride, *_ = self.convolution.arguments
        return f"{'x'.join(map(str, x.shape))} * {'x'.join(map(str, weight.shape))} stride {stride[0]}"

    def operands(self) -> list[Tensor]:
        """A random input, filter, running mean and variance, weight, bias, and gradient of the output."""
        x, weight, *_ = arguments = self.convolution.arguments
        output = self.convolution.operator(*arguments)
        x, weight, gradient = (
            torch.randn(each.shape, dtype=DTYPE, device=self.device).contiguous(memory_format=FORMATS[self.layout])
            for each in (x, weight, output)
        )
        return [x, weight, *(torch.rand(len(weight), device=self.device) + 0.5 for _ in range(4)), gradient]

    def forward(self, layers: Layers, *operands: Tensor) -> Tensor:
        return layers(operands, self.convolution.arguments[3:])

    def both(self, forward: Callable[..., Tensor], operands: Sequence[Tensor]) -> Results:
        """The output, and the gradients that training needs."""
        *inputs, gradient = (each.detach() for each in operands)
        places = {"filter": 1, "weight": 4, "bias": 5} | ({} if self.is_first else {"input": 0})
        leaves = [inputs[place].requires_grad_() for place in places.values()]
        output = forward(*inputs)
        gradients = zip(places, torch.autograd.grad(output, leaves, gradient), strict=True)
        return {"output": output.detach()} | {f"{name}'s gradient": each for name, each in gradients}


def blocks_of(model: zoo.Model, layout: str, device: str) -> list[Block]:
    with torch.device("meta"), Recorder() as recorder:
        model.call(model.build(), torch.empty(model.batch, *model.sample))
    return [Block(call, layout, device, index == 0) for index, call in enumerate(recorder.calls.values())]


def race_blocks(blocks: Sequence[Block], ours: Side) -> Iterator[Outcome]:
    """A row for each block. If all are right, a last one adds up their times, each as often as the model has it."""
    totals, failures = [0.0, 0.0], 0
    for block in blocks:
        try:
            times = _race_block(block, ours)
        except (checks.WrongResultError, RuntimeError) as error:
            note(f"{block}: FAILED: {error}")
            failures += 1
            yield Outcome(Standing("block", "block", str(block)), failures=1)
            continue
        totals = [total + block.convolution.count * time for total, time in zip(totals, times, strict=True)]
        yield _outcome("block", str(block), block.layout, block.convolution.count, times)
    if not failures:
        yield _outcome("model", "all", blocks[0].layout, 1, totals)


def _race_block(block: Block, ours: Side) -> list[float]:
    """The peer's time and ours."""
    first = block.operands()
    sets = [first, *(block.operands() for _ in range(1, operand_sets(sum(each.nbytes for each in first))))]
    with REFERENCE.active():
        reference = block.both(partial(block.forward, _pytorchs), [each.float() for each in first])
    # Each block compiles anew, and would soon pass the limit of recompilations.
    torch.compiler.reset()
    compiled = torch.compile(partial(block.forward, _pytorchs), fullgraph=True, dynamic=False)
    errors, graphs = [], []
    for side, forward in (PEER, compiled), (ours, partial(block.forward, _ours)):
        with side.counted() as counts:
            errors.append(checks.errors([(block.both(forward, first), reference)]))
            graphs.append(Graph([partial(block.both, forward, each) for each in sets], is_warm=True, least_calls=2))
        if counts["fell_back"]:
            raise RuntimeError("a call fell back to PyTorch")
    checks.check_step(errors[1], errors[0])
    return race(graphs)


def _outcome(group: str, name: str, layout: str, count: int, times: Sequence[float]) -> Outcome:
    peer_us, ours_us = times
    note(f"{name} {layout}: {peer_us / ours_us:.2f}x, torch.compile {peer_us:.1f} us, ours {ours_us:.1f} us")
    row = {
        "layer": name,
        "layout": layout,
        "count": str(count),
        "peer_us": f"{peer_us:.1f}",
        "ours_us": f"{ours_us:.1f}",
    }
    return Outcome(Standing(group, group, name, counts_overall=False), [row], peer_us / ours_us)
