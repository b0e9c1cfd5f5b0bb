"""Post-training quantization of a model's convolutions.

`chains` finds each convolution and what can be fused into it, `formats` chooses how tensors are held in 8 bits, and
`layer` is the module that takes a chain's place.
"""

from collections.abc import Iterable
from itertools import chain as concatenate

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map, tree_map_only

from .chains import CONVOLUTIONS, Chain, find_chains, value
from .formats import Calibration, Format, choose_formats, dequantized, quantized
from .layer import QuantizedConv

_DTYPES = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2


def quantize(
    model: torch.nn.Module, batches: Iterable[Tensor | tuple[object, ...]], dtype: torch.dtype = torch.int8
) -> torch.nn.Module:
    """Returns a module for inference that computes what `model` does, with its convolutions in 8 bits.

    The model is in evaluation mode, and `torch.export` can trace it. Each batch is its argument, or a tuple of them.
    The batches give each tensor's range, so they should be like the data to come. `dtype` is `torch.int8`,
    `torch.float8_e4m3fn` or `torch.float8_e5m2`.

    Each convolution takes in any batch normalisation, residual and activation that follow it, and hands the next one
    its result in 8 bits. Everything else runs as before, on parameters that it shares with the model.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype}, but must be one of {_DTYPES}")
    if any(module.training for module in model.modules()):
        raise ValueError("the model is in training mode: call its eval() first")
    arguments = (batch if isinstance(batch, tuple) else (batch,) for batch in batches)
    if (first := next(arguments, None)) is None:
        raise ValueError("there are no batches to calibrate with")

    with torch.no_grad():
        module = _exported(model, first)
        chains = find_chains(module)
        calibration = Calibration(module, chains)
        for batch in concatenate([first], arguments):
            calibration.run(*batch)
        _replace(module, chains, calibration, dtype)
    return module


def _exported(model: torch.nn.Module, example: tuple[object, ...]) -> GraphModule:
    """The model as a graph that overwrites nothing, for all sizes that it does not tell from the example's."""
    sizes = tree_map(lambda it: [torch.export.Dim.AUTO] * it.dim() if isinstance(it, Tensor) else None, example)
    # The graph would insist on any gaps that a slice of a larger batch has.
    example = tree_map_only(Tensor, Tensor.clone, example)
    decompositions = torch.export.default_decompositions()
    program = torch.export.export(model, example, dynamic_shapes=sizes)
    module: GraphModule = program.run_decompositions({it: decompositions[it] for it in CONVOLUTIONS}).module()
    return module


def _replace(module: GraphModule, chains: list[Chain], calibration: Calibration, dtype: torch.dtype) -> None:
    """Replaces the chains. Those whose results are wanted in 8 bits give them so."""
    formats, narrow = choose_formats(chains, calibration, dtype), calibration.wanted
    graph = module.graph
    # For nodes of the old graph: the new ones that give their values in 8 bits, and as floats.
    in_8_bits: dict[Node, Node] = {}
    as_floats: dict[Node, Node] = {}

    def narrowed(node: Node) -> Node:
        if node not in in_8_bits:
            in_8_bits[node] = graph.call_function(quantized, (as_floats.get(node, node), *formats[node]))
        return in_8_bits[node]

    for number, chain in enumerate(chains):
        last, residual, channels_last = chain.last, chain.residual, calibration.channels_last[chain.last]
        output = formats[last] if last in narrow else Format(value(last).dtype, 1.0, 0)
        of_residual = formats[residual] if residual is not None and last in narrow else output
        name = f"quantized_conv_{number}"
        module.add_submodule(
            name, QuantizedConv(chain, dtype, formats[chain.input], of_residual, output, channels_last)
        )
        with graph.inserting_before(last):
            if residual is not None:
                residual = narrowed(residual) if last in narrow else as_floats.get(residual, residual)
            as_floats[last] = graph.call_module(name, (narrowed(chain.input), residual))
            if last in narrow:
                in_8_bits[last], like = as_floats[last], (value(last).dtype, channels_last)
                as_floats[last] = graph.call_function(dequantized, (in_8_bits[last], *output[1:], *like))
        last.replace_all_uses_with(as_floats[last])

    graph.eliminate_dead_code()
    module.delete_all_unused_submodules()
    module.recompile()
