"""The race of attention, on small patterns and with the real package on its emulator."""

import io
import unittest
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import torch
import warpweft

import attention
import patterns


class Timed:
    """For `timing.Graph`. Each takes a microsecond more than the one that was made before it."""

    times = count(1)

    def __init__(self, calls: list[Callable[[], object]], least_calls: int) -> None:
        calls[0]()
        self._us = next(self.times)

    def time_us(self) -> float:
        return self._us


class Attention(unittest.TestCase):
    def setUp(self) -> None:
        self.enterContext(warpweft.enable(device="emulated:sm_90"))
        self.log = self.enterContext(redirect_stderr(io.StringIO()))
        answers = {"memory_allocated": 1 << 20, "max_memory_allocated": 3 << 20}
        for name in ("empty_cache", "reset_peak_memory_stats", *answers):
            self.enterContext(mock.patch.object(torch.cuda, name, return_value=answers.get(name)))
        depths = {"graph": (8,), "mask": (16,)}
        self.enterContext(mock.patch.multiple(attention, Graph=Timed, HEADS=2, DEPTHS=depths, operand_sets=lambda _: 1))
        Timed.times = count(1)

    def test_the_fastest_right_peer_counts_in_each_pass(self) -> None:
        torch.manual_seed(0)
        problem = attention.of_graph("small", (9, 7), torch.randint(9, (40,)), torch.randint(7, (40,)))
        peers = {"wrong": lambda query, key, value: query + key.sum() + value.sum(), "PyG": problem.peers["PyG"]}
        outcomes = list(attention.race_attention([partial(replace, problem, peers=peers)]))
        rows = [
            [row[column] for column in ("pass", "peer", "peer_us", "ours_us")] for it in outcomes for row in it.rows
        ]
        expected = [("forward", "3.00", "1.00"), ("backward", "1.00", "1.00"), ("both", "4.00", "2.00")]
        self.assertEqual(rows, [[direction, "PyG", *times] for direction, *times in expected])
        self.assertIn("wrong is left out: the output errs", self.log.getvalue())

    def test_a_mask_is_the_same_for_every_contender(self) -> None:
        for problem in (
            attention.of_window("window", 128, "cpu", 9, 2, 3),
            attention.of_blocks("blocks", 128, "cpu", 16, 0.3),
        ):
            self.assertEqual(len(problem.ours), len(problem.rows))
            query, key, value, _ = (each.float() for each in problem.operands(16))
            expected = attention.by_edge(problem.rows, problem.columns, query, key, value)
            torch.testing.assert_close(warpweft.attention(problem.ours, query, key, value), expected, atol=1e-4, rtol=0)
            with torch.compiler.set_stance("force_eager"):
                torch.testing.assert_close(
                    problem.peers["FlexAttention 64"](query, key, value), expected, atol=1e-4, rtol=0
                )

    def test_each_mask_of_the_race_against_cusparse_has_a_maker(self) -> None:
        sources = [source for source in patterns.sources(Path(__file__).parent) if source.suite == "mask"]
        self.assertEqual(len(attention.makers(sources)), 3)
