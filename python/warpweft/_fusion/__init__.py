"""Rewriting Dynamo's graph, so that a layer and what follows it become one call of a fused operator.

`steps` reads single nodes, `chains` finds the runs of them that are safe to fuse, and `calls` takes their place.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from . import calls
from .chains import Chain, find_chains
from .steps import Activation, BatchNorm, Conv, GroupNorm, Residual, value


def fuse(graph: Graph, device_type: str, source_hash: str) -> None:
    """Fuses the layers on one type of device. The `source_hash` stands for the new calls in the keys of caches."""
    chains = find_chains(graph, device_type)
    # If anything is fused, so is each lone convolution. Inductor would otherwise move that to channels-last, and
    # transpose its operands for each fused neighbour.
    if all(chain.is_lone_conv for chain in chains):
        return

    def insert(function: Callable[..., object], /, **arguments: object) -> Node:
        call = graph.call_function(function, kwargs=arguments)
        # Without these, a graph that calls a function from outside PyTorch is not cached.
        call.meta = {"is_wrapped": True, "user_cache_hash": source_hash}
        return call

    def fold(folded: list[Chain], before: Node) -> None:
        for dtype in dict.fromkeys(map(_sum_dtype, folded)):
            alike = [chain for chain in folded if _sum_dtype(chain) == dtype]
            with graph.inserting_before(before):
                terms = insert(calls.fold, layers=[added[chain.last].pop("foldable") for chain in alike], dtype=dtype)
                for index, name in enumerate(["scale", "bias"] * len(alike)):
                    added[alike[index // 2].last][name] = graph.call_function(operator.getitem, (terms, index))

    added = _additions(chains)
    start = next(node for node in graph.nodes if node.op != "placeholder")
    fold([chain for chain in chains if chain.folds_early], start)
    # Last first: a chain's operands are then still the nodes that its steps name, and are replaced in its call later.
    positions = {node: position for position, node in enumerate(graph.nodes)}
    ordered = sorted(chains, key=lambda chain: positions[chain.last], reverse=True)
    shortcuts, placed = _shortcuts(ordered), {}
    for chain in ordered:
        fold([chain] if "foldable" in added[chain.last] else [], chain.last)
        arguments = _arguments(chain) | added[chain.last]
        with graph.inserting_before(chain.last):
            if chain.last in shortcuts:
                placed[chain.last] = call = insert(calls.norm, **arguments, forwards_input=True)
                result, forwarded = (graph.call_function(operator.getitem, (call, index)) for index in range(2))
                placed[shortcuts[chain.last]].replace_input_with(arguments["input"], forwarded)
            else:
                placed[chain.last] = result = insert(calls.norm if chain.normalizes else calls.conv, **arguments)
        result.meta = chain.last.meta | result.meta
        chain.last.replace_all_uses_with(result)
        for step in reversed(chain.steps):
            graph.erase_node(step.node)


def _shortcuts(last_first: list[Chain]) -> dict[Node, Node]:
    """By the last node of each chain that forwards its input, that of the chain that takes it."""
    shortcuts: dict[Node, Node] = {}
    later: dict[Node, Chain] = {}
    for chain in last_first:
        for other in (later[user] for user in chain.steps[0].input.users if user in later):
            if chain.forwards_input_to(other):
                shortcuts[chain.last] = other.last
        later |= {step.node: chain for step in chain.steps}
    return shortcuts


def _sum_dtype(chain: Chain) -> torch.dtype:
    return torch.promote_types(value(chain.last).dtype, torch.float32)


def _additions(chains: list[Chain]) -> dict[Node, dict[str, Any]]:
    """By each chain's last node, what it has to fold, and the keywords that join its backward pass to a neighbour's."""
    added: dict[Node, dict[str, Any]] = {chain.last: {} for chain in chains}
    by_last = {chain.last: chain for chain in chains}
    for chain in chains:
        conv = chain.steps[0]
        for step in chain.steps[1:]:
            if isinstance(conv, Conv) and isinstance(step, BatchNorm) and step.training is False:
                norm = step.running_mean, step.running_var, step.weight, step.bias, step.eps
                added[chain.last]["foldable"] = conv.bias, *norm
    for chain in chains:
        if (earlier := by_last.get(chain.steps[0].input)) is not None and earlier.hands_over_to(chain):
            own = _arguments(earlier)
            bias = None if "foldable" in added[earlier.last] else own["bias"]
            added[earlier.last]["hands_over"] = True
            added[chain.last]["earlier"] = own["activation"], own["slope"], bias
    return added


def _arguments(chain: Chain) -> dict[str, Any]:
    """The keywords of the function in `calls` that computes a chain, but for its `_additions`."""
    arguments: dict[str, Any] = {"input": chain.steps[0].input, "channels_last": chain.channels_last}
    for step in chain.steps:
        match step:
            case Conv() if chain.normalizes:
                arguments["convolution"] = step.weight, step.bias, step.geometry
            case Conv():
                arguments |= {"weight": step.weight, "bias": step.bias, "geometry": step.geometry}
            case BatchNorm(training=True):
                arguments |= {"weight": step.weight, "bias": step.bias, "eps": step.eps}
                arguments |= {"running": (step.running_mean, step.running_var), "momentum": step.momentum}
            case GroupNorm():
                arguments |= {"weight": step.weight, "bias": step.bias, "eps": step.eps, "groups": step.groups}
            case Residual():
                arguments |= {"residual": step.residual, "residual_last": "activation" in arguments}
            case Activation():
                arguments |= {"activation": step.name, "slope": step.slope}
    return arguments
