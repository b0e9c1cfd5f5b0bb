"""Trains two layers of graph attention to find the communities of a directed graph, of which half is labelled.

It runs on the GPU, or without one on the emulator: python train_graph.py [--layer transformer] [--nodes 100000]
"""

import argparse

import torch
import warpweft
from torch import Tensor
from torch.nn import functional
from warpweft.pyg import GATConv, TransformerConv

COMMUNITIES, FEATURES, DEGREE = 4, 16, 8


def planted_graph(nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and labels. A node's features say little, but most of its edges come from its own community."""
    labels, targets = torch.arange(nodes) % COMMUNITIES, torch.arange(nodes).repeat(DEGREE)
    peers = torch.randint(nodes // COMMUNITIES, targets.shape) * COMMUNITIES + labels[targets]
    sources = torch.where(torch.rand(targets.shape) < 0.9, peers, torch.randint(nodes, targets.shape))
    return torch.randn(nodes, FEATURES) + functional.one_hot(labels, FEATURES), torch.stack([sources, targets]), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", choices=["gat", "transformer"], default="gat")
    parser.add_argument("--nodes", type=int, default=400)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        warpweft.enable("emulated:sm_90")
    torch.manual_seed(0)
    x, edge_index, labels = (tensor.to(device) for tensor in planted_graph(options.nodes))
    layer = GATConv if options.layer == "gat" else TransformerConv
    model = torch.nn.ModuleList([layer(FEATURES, 8, heads=2, dropout=0.1), layer(16, COMMUNITIES)]).to(device)
    optimizer, labelled = torch.optim.Adam(model.parameters(), lr=0.02), options.nodes // 2

    def predict() -> Tensor:
        return model[1](functional.elu(model[0](x, edge_index)), edge_index)

    for step in range(options.steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(predict()[:labelled], labels[:labelled])
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")
    model.eval()
    print(f"accuracy {(predict().argmax(1) == labels)[labelled:].float().mean():.3f} on the unlabelled nodes")


if __name__ == "__main__":
    main()
