"""The race of whole steps, and its checks."""

import math
import unittest
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from without_gpu import OURS, TINY, WithoutGpu

import checks
import steps
from report import Outcome
from sides import PEER, Side
from step import Results, Step, build


def race(model: str, executions: Sequence[str], layout: str = "nhwc", ours: Side = OURS) -> list[Outcome]:
    return list(steps.work(steps.Job(model, layout, executions, ours, "cpu"), nullcontext()))


def spoil_one_element(result: torch.Tensor) -> torch.Tensor:
    result = result.clone()
    result[(0,) * result.dim()] += result.abs().max() / 10
    return result


class Race(WithoutGpu):
    def test_each_execution_gets_a_row(self) -> None:
        for model, layout, calls in (("tiny", "nhwc", "6"), ("tiny", "nchw", "6"), ("tiny_inference", "nhwc", "3")):
            outcomes = race(model, ["eager", "graph"], layout)
            rows = [row for outcome in outcomes for row in outcome.rows]
            self.assertEqual([row["execution"] for row in rows], ["eager", "graph"], self.log.getvalue())
            for row, outcome in zip(rows, outcomes, strict=True):
                self.assertEqual((row["ran"], row["fell_back"], row["ours_mib"]), (calls, "0", "2"))
                self.assertAlmostEqual(outcome.ratio, float(row["peer_us"]) / float(row["ours_us"]), places=2)
                self.assertTrue(0 < float(row["ours_error"]) < 0.05)

    def test_a_wrong_convolution_ends_the_job(self) -> None:
        for result in ("output", "data", "filter", "bias"):
            for fault in (spoil_one_element, lambda each: each * 1.01, lambda each: each * math.nan):
                self.warpweft.faults = {result: fault}
                with self.subTest(result), self.assertRaisesRegex(checks.WrongResultError, "aten.convolution"):
                    race("tiny", ["eager"])

    def test_a_wrong_step_gets_no_row_and_the_race_goes_on(self) -> None:
        self.warpweft.faults = {"filter": lambda each: each.flip(-1)}
        with mock.patch.object(checks, "check_convolutions"):
            outcomes = race("tiny", ["eager", "graph"])
        self.assertEqual([(each.rows, each.ratio, each.failures) for each in outcomes], [([], None, 1)] * 2)
        self.assertIn("graph: WRONG: gradient of 0.weight", self.log.getvalue())

    def test_a_side_that_runs_the_other_library_fails(self) -> None:
        step = Step(TINY["tiny"], build(TINY["tiny"]), "nchw", "cpu")
        with self.assertRaisesRegex(RuntimeError, "was disabled"), self.warpweft.enable(), PEER.counted():
            step()
        self.warpweft.enable = nullcontext
        with self.assertRaisesRegex(RuntimeError, "was enabled"), OURS.counted():
            step()

    def test_both_passes_compile_without_running(self) -> None:
        from torch._dynamo.backends.debugging import aot_eager

        # Inductor needs a C++ compiler and a minute.
        self.enterContext(mock.patch("torch._inductor.compile", lambda graph, inputs, _: aot_eager(graph, inputs)))
        self.addCleanup(torch.compiler.reset)
        step = Step(TINY["tiny"], build(TINY["tiny"]), "nhwc", "cpu")
        reference = checks.Reference(step)
        with OURS.active():
            compiled = step.compile()
        self.assertEqual(self.warpweft.stats().ran, 0)
        [row] = steps.hold(steps.Job("tiny", "nhwc", [], OURS), "compiled", compiled, reference).rows
        self.assertEqual(row["ran"], "6")


@unittest.skipUnless(find_spec("warpweft"), "the package is not installed")
class Emulated(WithoutGpu):
    def package(self) -> object:
        return import_module("warpweft")

    def test_the_package_passes_the_checks(self) -> None:
        self.enterContext(mock.patch.object(steps, "STEPS_IN_A_TIMING", 1))
        [outcome] = race("tiny", ["eager"], ours=replace(OURS, emulates="emulated:sm_90"))
        # Three convolutions and a batch normalisation, forward and backward.
        self.assertEqual([(row["ran"], row["fell_back"]) for row in outcome.rows], [("8", "0")], self.log.getvalue())

    def test_only_our_side_of_the_fused_race_is_fused(self) -> None:
        self.enterContext(mock.patch.object(steps, "STEPS_IN_A_TIMING", 1))
        # The tiny model's batch normalisation is otherwise too small to be worth fusing.
        self.enterContext(mock.patch("warpweft._fusion.chains.LEAST_FOLDED_BYTES", 0))
        self.addCleanup(torch.compiler.reset)
        self.warpweft.reset_stats()
        [outcome] = race("tiny_inference", ["fused"], ours=replace(OURS, emulates="emulated:sm_90"))
        self.assertEqual(
            [(row["execution"], row["ran"]) for row in outcome.rows], [("fused", "3")], self.log.getvalue()
        )
        self.assertIn("fused with scale + Silu", str(self.warpweft.stats()))


class Judging(unittest.TestCase):
    def test_errors_are_relative_and_vectors_count_together(self) -> None:
        reference = {"w": torch.full((2, 2), 2.0), "scale": torch.tensor([3.0, 4.0]), "bias": torch.zeros(1)}
        results = reference | {"w": torch.full((2, 2), 3.0), "bias": torch.ones(1)}
        self.assertEqual(checks.errors([(results, reference)]), {"w": 0.5, "the vectors' gradient": 0.2})

    def test_a_batch_counts_by_the_size_of_its_results(self) -> None:
        def batch(exact: float, error: float) -> tuple[Results, Results]:
            return {"w": torch.full((1, 1), exact + error)}, {"w": torch.full((1, 1), exact)}

        self.assertEqual(checks.errors([batch(0.0, 3.0), batch(100.0, 4.0)]), {"w": 0.05})

    def test_an_error_may_be_twice_the_peers_or_twice_its_median(self) -> None:
        peer = {"a": 0.3, "b": 0.1, "c": 0.0}
        checks.check_step({"a": 0.6, "b": 0.2, "c": 0.2}, peer)
        for wrong in ({"a": 0.65}, {"c": 0.25}, {"b": math.nan}):
            with self.subTest(wrong), self.assertRaisesRegex(checks.WrongResultError, f"^{min(wrong)} errs"):
                checks.check_step(peer | wrong, peer)

    def test_a_step_that_is_noise_proves_nothing(self) -> None:
        for peer in ({"a": 0.1, "b": 1.0, "c": 1.0}, {"a": 0.1, "b": 0.1, "c": math.inf}):
            with self.subTest(peer), self.assertRaisesRegex(checks.WrongResultError, "too far"):
                checks.check_step(peer, peer)
