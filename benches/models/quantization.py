#!/usr/bin/env python3
"""Quantizes one of timm's classifiers, and compares its logits with float32's and its speed with bfloat16's.

Writes CSV with the columns model,dtype,least_cosine,bf16_us,ours_us. Both sides are compiled, run on warpweft with
channels last, and are replayed from a CUDA graph. On the emulator nothing is timed.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

sys.path.append(str(Path(__file__).resolve().parents[1] / "peers"))

from report import Table
from timing import Graph, race

DTYPES = {"e4m3": torch.float8_e4m3fn, "i8": torch.int8}


def photographs(folder: Path, model: nn.Module) -> Tensor:
    """Each one in the folder, cropped and normalised as the model was trained."""
    data, image = import_module("timm.data"), import_module("PIL.Image")
    prepare = data.create_transform(**data.resolve_data_config(model=model))
    return torch.stack([prepare(image.open(path).convert("RGB")) for path in sorted(folder.iterdir())])


def captured(model: Callable[[Tensor], Tensor], batch: Tensor) -> Graph:
    compiled = torch.compile(model, dynamic=False)
    return Graph([lambda: compiled(batch)], least_calls=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("photographs", type=Path, help="a folder of four or more: every other one calibrates, and the rest are judged")
    add("--model", default="resnet50.a1_in1k")
    add("--weights", metavar="FILE", help="default: the pretrained ones, downloaded")
    add("--batch", type=int, default=128, help="for the timing")
    add("--device", default="cuda", help="or an emulated one, as in emulated:sm_90")
    options = parser.parse_args()

    warpweft, table, has_gpu = import_module("warpweft"), Table(sys.stdout), options.device == "cuda"
    weights = {"checkpoint_path": options.weights} if options.weights else {"pretrained": True}
    model = import_module("timm").create_model(options.model, **weights).eval()
    placement = {"device": "cuda" if has_gpu else "cpu", "memory_format": torch.channels_last}
    images, model = photographs(options.photographs, model).to(**placement), model.to(**placement)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    exact, narrow, images = model(images[1::2]), copy.deepcopy(model).bfloat16(), images.bfloat16()
    batch = images[torch.arange(options.batch) % len(images)].to(**placement)

    for name, dtype in DTYPES.items():
        quantized = warpweft.quantize(narrow, [images[::2]], dtype)
        with warpweft.enable(options.device):
            cosine = functional.cosine_similarity(quantized(images[1::2]).float(), exact).min()
            times = [f"{us:.0f}" for us in race([captured(it, batch) for it in (narrow, quantized)])] if has_gpu else []
        row = {"model": options.model, "dtype": name, "least_cosine": f"{cosine:.4f}"}
        table.write(row | dict(zip(("bf16_us", "ours_us"), times or ["", ""], strict=True)))


if __name__ == "__main__":
    main()
