"""The race of blocks, on a tiny model and with the real package on its emulator."""

import io
import unittest
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from itertools import cycle
from unittest import mock

import torch
from torch import nn

import blocks
import zoo
from report import Outcome
from sides import Side

OURS = Side(is_ours=True, tunes=False, emulates="emulated:sm_90")


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))


class Timed:
    """For `timing.Graph`. The peer takes 3 µs, and we take 2."""

    times = cycle([3, 2])

    def __init__(self, calls: list[Callable[[], object]], is_warm: bool, least_calls: int) -> None:
        self._us = next(self.times)

    def time_us(self) -> float:
        return self._us


class Blocks(unittest.TestCase):
    def setUp(self) -> None:
        self.log = self.enterContext(redirect_stderr(io.StringIO()))
        self.enterContext(mock.patch.multiple(blocks, Graph=Timed, operand_sets=lambda _: 1))
        self.enterContext(mock.patch.object(torch, "compile", lambda function, **_: function))

    def race(self) -> list[Outcome]:
        return list(blocks.race_blocks(blocks.blocks_of(zoo.Model(network, 2, (3, 9, 9)), "nhwc", "cpu"), OURS))

    def test_the_total_counts_each_block_as_often_as_the_model_has_it(self) -> None:
        rows = [[row[key] for key in ("layer", "count", "peer_us", "ours_us")] for it in self.race() for row in it.rows]
        expected = [
            ["2x3x9x9 * 8x3x3x3 stride 2", "1", "3.0", "2.0"],
            ["2x8x4x4 * 8x8x1x1 stride 1", "2", "3.0", "2.0"],
            ["all", "1", "9.0", "6.0"],
        ]
        self.assertEqual(rows, expected, self.log.getvalue())

    def test_the_models_input_gets_no_gradient(self) -> None:
        for index, block in enumerate(blocks.blocks_of(zoo.Model(network, 2, (3, 9, 9)), "nchw", "cpu")):
            results = block.both(partial(block.forward, blocks._pytorchs), block.operands())
            self.assertEqual("input's gradient" in results, index > 0)

    def test_a_wrong_block_gets_no_row_and_leaves_no_total(self) -> None:
        right = blocks._ours
        with mock.patch.object(blocks, "_ours", lambda *operands: right(*operands) * 1.1):
            self.assertEqual([(it.rows, it.failures) for it in self.race()], [([], 1)] * 2)
        self.assertIn("output errs", self.log.getvalue())
