"""Rewriting Dynamo's graph, so that a layer and what follows it become one call of a fused operator.

`steps` reads single nodes, `chains` finds the runs of them that are safe to fuse, and `calls` takes their place.
"""

from typing import Any

from torch.fx import Graph

from . import calls
from .chains import Chain, find_chains
from .steps import Activation, BatchNorm, Conv, GroupNorm, Residual


def fuse(graph: Graph, device_type: str, source_hash: str) -> None:
    """Fuses the layers on one type of device. The `source_hash` stands for the new calls in the keys of caches."""
    chains = find_chains(graph, device_type)
    # If anything is fused, so is each lone convolution. Inductor would otherwise move that to channels-last, and
    # transpose its operands for each fused neighbour.
    if all(chain.is_lone_conv for chain in chains):
        return
    # Last first: a chain's operands are then still the nodes that its steps name, and are replaced in its call later.
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for chain in sorted(chains, key=lambda chain: positions[chain.last], reverse=True):
        with graph.inserting_after(chain.last):
            function = calls.conv if isinstance(chain.steps[0], Conv) else calls.norm
            call = graph.call_function(function, kwargs=_arguments(chain))
        # Without the last two, a graph that calls a function from outside PyTorch is not cached.
        call.meta = chain.last.meta | {"is_wrapped": True, "user_cache_hash": source_hash}
        chain.last.replace_all_uses_with(call)
        for step in reversed(chain.steps):
            graph.erase_node(step.node)


def _arguments(chain: Chain) -> dict[str, Any]:
    """The keywords of the function in `calls` that computes a chain."""
    arguments: dict[str, Any] = {"channels_last": chain.channels_last}
    for step in chain.steps:
        match step:
            case Conv():
                arguments |= {"input": step.input, "weight": step.weight, "bias": step.bias, "geometry": step.geometry}
            case BatchNorm(training=False):
                arguments["batch_norm"] = step.running_mean, step.running_var, step.weight, step.bias, step.eps
            case BatchNorm():
                arguments |= {"input": step.input, "weight": step.weight, "bias": step.bias, "eps": step.eps}
                arguments |= {"running": (step.running_mean, step.running_var), "momentum": step.momentum}
            case GroupNorm():
                arguments |= {"input": step.input, "weight": step.weight, "bias": step.bias, "eps": step.eps}
                arguments["groups"] = step.groups
            case Residual():
                arguments |= {"residual": step.residual, "residual_last": "activation" in arguments}
            case Activation():
                arguments |= {"activation": step.name, "slope": step.slope}
    return arguments
