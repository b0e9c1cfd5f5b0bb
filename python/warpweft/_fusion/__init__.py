"""Rewriting Dynamo's graph, so that a layer and what follows it become one call of a fused operator.

`steps` reads single nodes, `chains` finds the runs of them that are safe to fuse, `formats` moves those to
channels last, and `calls` takes their place.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from . import calls
from .chains import Chain, find_chains
from .formats import moved_to_channels_last, to_contiguous
from .steps import Activation, BatchNorm, Conv, GroupNorm, MaxPool, Residual, read, value


def fuse(graph: Graph, device_type: str, source_hash: str) -> None:
    """Fuses the layers on one type of device. The `source_hash` stands for the new calls in the keys of caches."""
    chains = find_chains(graph, device_type)
    # If anything is fused, so is each lone convolution. Inductor would otherwise move that to channels-last, and
    # transpose its operands for each fused neighbour.
    if all(chain.is_lone_conv for chain in chains):
        return
    chains = moved_to_channels_last(chains)

    def insert(function: Callable[..., object], /, **arguments: object) -> Node:
        call = graph.call_function(function, kwargs=arguments)
        # Without these, a graph that calls a function from outside PyTorch is not cached.
        call.meta = {"is_wrapped": True, "user_cache_hash": source_hash}
        return call

    def fold(folded: list[Chain], before: Node) -> None:
        groups = defaultdict(list)
        for chain in folded:
            *vectors, eps = added[chain.last]["foldable"]
            types = [vector and (value(vector).dtype, value(vector).device) for vector in vectors]
            # Folded with others, a layer that is trained would make them all need gradients.
            is_trained = value(chain.last).requires_grad and any(it and value(it).requires_grad for it in vectors)
            groups[(_sum_dtype(chain), eps, is_trained and chain.last, *types)].append(chain)
        for (dtype, *_), alike in groups.items():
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
    shortcuts, takers, placed = _shortcuts(ordered), _takers(chains), {}
    # Inductor stores no input of its own pooling, but a fused call's result would stay until the backward pass.
    after = [(read(user), chain.is_moved) for chain in chains for user in chain.last.users]
    pools = [
        (step, is_moved) for step, is_moved in after if isinstance(step, MaxPool) and value(step.node).requires_grad
    ]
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
            for taker in takers[chain.last]:
                placed[taker].replace_input_with(chain.last, result)
            if chain.is_moved and chain.last.users:
                result = insert(to_contiguous, tensor=result)
        _replace(chain.last, result)
        for step in reversed(chain.steps[:-1]):
            graph.erase_node(step.node)
    for pool, is_moved in pools:
        with graph.inserting_before(pool.node):
            (input,) = pool.node.all_input_nodes
            _replace(pool.node, insert(calls.max_pool, input=input, window=pool.window, is_moved=is_moved))


def _replace(node: Node, call: Node) -> None:
    call.meta = node.meta | call.meta
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)


def _takers(chains: list[Chain]) -> dict[Node, set[Node]]:
    """By each chain's last node, those of the chains that take its result as it is, in whichever format."""
    owners = {step.node: chain for chain in chains for step in chain.steps}
    return {
        chain.last: {
            owners[user].last for user in chain.last.users if user in owners and owners[user].can_take_result_of(chain)
        }
        for chain in chains
    }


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
