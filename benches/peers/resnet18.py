#!/usr/bin/env python3
"""Checks the logits that the candle adapter's `resnet18` example saved against PyTorch's, on the same input."""

import argparse
import json
import sys
from pathlib import Path

import numpy
import torch
from torch.nn import functional

TOLERANCE = 1e-4


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """The f32 tensors of a safetensors file."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: torch.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]], dtype=torch.float32
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if entry.get("dtype") == "F32"
    }


def resnet18(weights: dict[str, torch.Tensor], image: torch.Tensor) -> torch.Tensor:
    def layer(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        taps = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, taps, None, stride, taps.shape[-1] // 2), *statistics)

    x = functional.max_pool2d(layer(image, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        residual = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        inner = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        x = (layer(inner, f"{block}.conv2", f"{block}.bn2", 1) + residual).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("saved", type=Path, help="the file that the example wrote with --save")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    weights = {name: tensor.to(device) for name, tensor in read_weights(options.weights).items()}
    image, logits = (torch.from_numpy(numpy.load(options.saved)[name]).to(device) for name in ("image", "logits"))
    expected = resnet18(weights, image)
    error = float((logits - expected).norm() / expected.norm())
    print(f"The logits differ from PyTorch's on {device} by {error:.1e} of their norm.")
    sys.exit(0 if error <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
