"""What the host spends: on each call, and on the first step of a process."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, product
from pathlib import Path

import torch
from torch.nn import functional

import zoo
from recorder import BACKWARD
from report import Outcome, Standing, note
from shapes import Layer, read_layers
from sides import PEER, REFERENCE, Side
from step import Step, build
from timing import WallClock, race
from workers import Crash, Turn, isolate

LAYERS = Path(__file__).resolve().parents[1] / "peers/conv_shapes.csv"
LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}
# Their launches fit in the driver's queue, so the host never waits for the GPU.
CALLS_IN_A_TIMING = 50
CALL_ROUNDS = 31
# The peer takes far longer over a size that it has not met.
NEW_LENGTH_ROUNDS = 3
# Its channels, its first length, and one that it never reaches.
AUDIO = 128, 1000, 2000
FIRST_STEP_MODEL, FIRST_STEP_LAYOUT, FIRST_STEP_ROUNDS = "resnet50", "nhwc", 3


class Enqueued:
    """A call, timed until it returns and not until the GPU has run it."""

    def __init__(self, call: Callable[[], object], side: Side) -> None:
        self._call, self._side = call, side
        with side.counted():
            call()

    def time_us(self) -> float:
        with self._side.active():
            self._call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS_IN_A_TIMING):
                self._call()
            return (time.perf_counter() - start) * 1e6 / CALLS_IN_A_TIMING


def race_calls(ours: Side, device: str = "cuda") -> Iterator[Outcome]:
    """The host's time for dense and depthwise layers at batch 1, which is where it counts, and for new lengths."""
    layers = [layer for layer in read_layers(LAYERS) if layer.suite in ("batch1", "depthwise")]
    for layer, layout in product((layer for layer in layers if len(layer.conv.stride) == 2), LAYOUTS):
        for direction, call in _calls(layer, layout, device).items():
            peer_us, ours_us = race([Enqueued(call, side) for side in (PEER, ours)], most_rounds=CALL_ROUNDS)
            labels = {"name": layer.name, "layout": layout, "pass": direction}
            yield _outcome(labels, f"{layout} {direction}", peer_us, ours_us, ours)
    # Nobody would tune on every call.
    call, sides = _audio_of_new_lengths(device), (REFERENCE, replace(ours, tunes=False))
    peer_us, ours_us = race([Enqueued(call, side) for side in sides], most_rounds=NEW_LENGTH_ROUNDS)
    yield _outcome({"name": "audio", "layout": "nchw", "pass": "forward"}, "new lengths", peer_us, ours_us, sides[1])


def _audio_of_new_lengths(device: str) -> Callable[[], object]:
    """A 1-D layer whose input is one sample longer on each call."""
    channels, shortest, longest = AUDIO
    samples, w = (
        torch.randn(*shape, dtype=torch.bfloat16, device=device)
        for shape in ([channels * longest], [channels, channels, 3])
    )
    lengths = count(shortest)
    return lambda: functional.conv1d(samples[: channels * next(lengths)].view(1, channels, -1), w)


def _calls(layer: Layer, layout: str, device: str) -> dict[str, Callable[[], object]]:
    """At batch 1, and without a bias, for which the peer would pay another launch."""
    conv = layer.conv
    x, w, dy = (
        torch.randn(*shape, dtype=torch.bfloat16, device=device).contiguous(memory_format=LAYOUTS[layout])
        for shape in ([1, *conv.input[1:]], conv.filter, [1, *layer.output[1:]])
    )
    window = conv.stride, conv.padding, conv.dilation
    return {
        "forward": partial(functional.conv2d, x, w, None, *window, conv.groups),
        "backward": partial(BACKWARD, dy, x, w, None, *window, False, [0, 0], conv.groups, [True, True, False]),
    }


def race_first_steps(ours: Side, rounds: int = FIRST_STEP_ROUNDS) -> Iterator[Outcome]:
    """Each step has a new process. The median leaves out the one that read the libraries from the disk."""
    times: dict[Side, list[float]] = {PEER: [], ours: []}
    sides = list(times) * rounds
    for side, result in isolate(first_step, sides, len(sides)):
        if isinstance(result, Crash):
            raise RuntimeError(f"the process of a first step ended with status {result.status}")
        note(f"{'ours' if side.is_ours else 'cuDNN'}: {result / 1e6:.2f} s")
        times[side].append(result)
    peer_us, ours_us = map(statistics.median, times.values())
    yield _outcome({"model": FIRST_STEP_MODEL, "layout": FIRST_STEP_LAYOUT}, "first step", peer_us, ours_us, ours)


def first_step(side: Side, turn: Turn, device: str = "cuda") -> Iterator[float]:
    """The microseconds from a model on the GPU to its first gradients, with no cache of the driver's or of tuning."""
    model = zoo.RACED[FIRST_STEP_MODEL]
    os.environ |= {"CUDA_CACHE_DISABLE": "1", "WARPWEFT_TUNING_CACHE": ""}
    network = build(model)
    with turn:
        step = Step(model, network, FIRST_STEP_LAYOUT, device)

        def enable_and_step() -> None:
            with side.active():
                step()

        time_us = WallClock([enable_and_step], is_warm=True).time_us()
        with side.counted():
            step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    yield time_us


def _outcome(labels: dict[str, str], group: str, peer_us: float, ours_us: float, ours: Side) -> Outcome:
    times = {"peer_us": f"{peer_us:.2f}", "ours_us": f"{ours_us:.2f}"}
    row = labels | times | {"tuned": "yes" if ours.tunes else "", "card": torch.cuda.get_device_name()}
    return Outcome(Standing("all", group, next(iter(labels.values()))), [row], peer_us / ours_us)
