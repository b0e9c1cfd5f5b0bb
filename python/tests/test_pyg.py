"""`warpweft.pyg`, against PyTorch Geometric's own layers on a directed graph."""

import gc
import re
import weakref
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch_geometric.nn
from support import DEVICE, assert_close, python, random
from torch import Tensor
from warpweft import pyg
from warpweft._graph import graph_of


def edges(sources: int = 30, targets: int = 30) -> Tensor:
    """With a hub, loops, repeats, and a last node that nothing points to."""
    index = torch.stack([torch.randint(sources, (150,)), torch.randint(targets - 1, (150,))])
    index[1, :60], index[:, -2:] = 2, 5
    return index.to(DEVICE)


def compare(name: str, channels: object, x: object, index: Tensor, edge_attr: Tensor | None, **options: object) -> None:
    """Checks the outputs, the weights and every parameter's gradient, with and without the weights."""
    theirs = getattr(torch_geometric.nn, name)(channels, 8, **options).to(DEVICE)
    ours = getattr(pyg, name)(channels, 8, **options).to(DEVICE)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours.load_state_dict(theirs.state_dict())
    for has_weights in None, True:
        results = []
        for layer in theirs.eval(), ours.eval():
            layer.zero_grad()
            result = layer(x, index, edge_attr, return_attention_weights=has_weights)
            tensors = [result[0], result[1][0].float(), result[1][1]] if has_weights else [result]
            sum(tensor.sin().sum() for tensor in tensors).backward()
            gradients = [it.grad.flatten() for _, it in sorted(layer.named_parameters()) if it.grad is not None]
            results.append([*tensors, torch.cat(gradients)])
        for expected, actual in zip(*results, strict=True):
            assert_close(actual, expected.detach(), 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"heads": 3, "beta": True, "dropout": 0.5}, {"heads": 2, "concat": False, "edge_dim": 5, "bias": False}],
    ids=str,
)
def test_transformer_conv(options: dict[str, object]) -> None:
    edge_attr = random(150, 5) if "edge_dim" in options else None
    compare("TransformerConv", 6, random(30, 6), edges(), edge_attr, **options)
    compare(
        "TransformerConv",
        (6, 4),
        (random(30, 6), random(20, 4)),
        edges(30, 20),
        edge_attr,
        **options,
        root_weight=False,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 3, "residual": True, "negative_slope": 0.5, "dropout": 0.5},
        {"heads": 2, "concat": False, "add_self_loops": False, "bias": False, "edge_dim": 5},
        *({"heads": 2, "edge_dim": 5, "fill_value": fill} for fill in ("mean", "max", "mul", 0.5)),
    ],
    ids=str,
)
def test_gat_conv(options: dict[str, object]) -> None:
    edge_attr = random(150, 5) if "edge_dim" in options else None
    compare("GATConv", 6, random(30, 6), edges(), edge_attr, **options)
    compare("GATConv", 6, (random(30, 6), None), edges(), edge_attr, **options)
    compare("GATConv", (6, 4), (random(30, 6), random(20, 4)), edges(30, 20), edge_attr, **options)


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_pattern_lasts_as_long_as_its_edge_index_is_unchanged(is_inference: bool) -> None:
    with torch.inference_mode(is_inference):
        index = edges()
    first = graph_of(index, 30, 30).pattern
    assert graph_of(index, 30, 30).pattern is first
    with torch.inference_mode(is_inference):
        index[0, -1] = 1
    second = weakref.ref(graph_of(index, 30, 30).pattern)
    assert second() not in (first, None)
    del index
    gc.collect()
    assert second() is None


@pytest.mark.parametrize("layer", [pyg.GATConv, pyg.TransformerConv])
def test_a_trusted_layer_checks_no_index(layer: type[torch.nn.Module]) -> None:
    checked, trusted = layer(6, 8, heads=2).to(DEVICE), layer(6, 8, heads=2, trusted=True).to(DEVICE)
    trusted.load_state_dict(checked.state_dict())
    x, index = random(30, 6), edges()
    torch.testing.assert_close(trusted(x, index), checked(x, index))
    index[0, 0] = 30
    assert trusted(x, index).isfinite().all()
    with pytest.raises(RuntimeError, match="has column 30"):
        checked(x, index)


@pytest.mark.parametrize("layer", [pyg.GATConv, pyg.TransformerConv])
def test_a_layer_runs_in_inference_mode_under_autocast_and_compiled(layer: type[torch.nn.Module]) -> None:
    model, x, index = layer(6, 8, heads=2).to(DEVICE), random(30, 6), edges()
    with torch.inference_mode():
        expected = model(x, index)
        assert torch.equal(model(x, index.clone()), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(model(x, index), expected, 3e-2)
    result = torch.compile(model, backend="aot_eager")(x, index)
    assert_close(result, expected)
    result.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pyg.GATConv(-1, 8), "not lazy"),
        (lambda: pyg.GATConv(6, 8, fill_value="median"), "the fill value is 'median'"),
        (lambda: pyg.GATConv(6, 8).to(DEVICE)(random(30, 6), edges().T), "two rows"),
        (lambda: pyg.TransformerConv(6, 8)(random(30, 6), edges(), random(150, 5)), "edge_dim is None"),
    ],
)
def test_errors_name_their_cause(call: Callable[[], object], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        call()


def test_the_example_learns() -> None:
    finished = python(Path(__file__).parents[1] / "examples/train_graph.py", "--nodes=200", "--steps=20")
    assert finished.returncode == 0, finished.stderr
    assert float(re.findall(r"accuracy (\S+)", finished.stdout)[0]) > 0.85
