#!/usr/bin/env python3
"""Races PyTorch with warpweft enabled against PyTorch on autotuned cuDNN, and our attention against its peers.

Writes CSV, a row as soon as it is measured. Progress and a summary go to standard error. The exit status is 1 if a
result is wrong or a run fails, and 2 for bad usage.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "peers"))

import blocks
import convergence
import latency
import patterns
import steps
import zoo
from compare import chosen, count, regex
from report import Outcome, Ratios, Report, Standing, Table, appending, note
from sides import Side
from workers import Crash, isolate


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--out", type=Path, metavar="FILE", help="append the rows to it (default: standard output)")
    shared.add_argument("--tune", action="store_true", help="leave cudnn.benchmark on for us too, so that we tune")
    races = parser.add_subparsers(dest="race", required=True)

    add = races.add_parser("steps", parents=[shared], help="whole steps of models, checked").add_argument
    add("--model", nargs="+", action="extend", choices=zoo.RACED, help="default: all")
    add("--layout", nargs="+", action="extend", choices=latency.LAYOUTS, help="default: all that a model has")
    add("--execution", nargs="+", action="extend", choices=steps.EXECUTIONS, help="default: all")
    add("--jobs", type=count, metavar="N", help="processes that compile at once (default: one a core)")
    add = races.add_parser("blocks", parents=[shared], help="ResNet-50's layers with batch norm and ReLU").add_argument
    add("--layout", choices=blocks.FORMATS, default="nhwc", help="default: nhwc")
    races.add_parser("calls", parents=[shared], help="the host's time for a call")
    add = races.add_parser("first-step", parents=[shared], help="ResNet-50's first step in a new process").add_argument
    add("--rounds", type=count, default=latency.FIRST_STEP_ROUNDS, metavar="N", help="processes for each side")
    races.add_parser("loss", parents=[shared], help="whether a small network trains to the same loss")
    add = races.add_parser("attention", parents=[shared], help="attention, against PyG and FlexAttention").add_argument
    add("--patterns", type=Path, required=True, metavar="DIR", help="graphs as .mtx.gz files, besides generated ones")
    add("--suite", nargs="+", action="extend", choices=("graph", "mask"), help="default: both")
    add("--name", type=regex, default="", metavar="REGEX", help="only patterns whose name it finds")
    return parser


def step_jobs(options: argparse.Namespace, ours: Side) -> list[steps.Job]:
    executions = [each for each in steps.EXECUTIONS if each in (options.execution or steps.EXECUTIONS)]
    return [
        steps.Job(name, layout, executions, ours)
        for name in dict.fromkeys(options.model or zoo.RACED)
        for layout in zoo.RACED[name].layouts
        if not options.layout or layout in options.layout
    ]


def race_steps(jobs: list[steps.Job], processes: int | None) -> Iterator[Outcome]:
    for job, result in isolate(steps.work, jobs, processes or os.cpu_count() or 1):
        if isinstance(result, Crash):
            note(f"{job}: FAILED: its process ended with status {result.status}")
            yield Outcome(Standing(job.model, job.model, job.layout), failures=1)
        else:
            yield result


def outcomes(options: argparse.Namespace) -> Iterator[Outcome]:
    """Nothing runs until the first is asked for."""
    ours = Side(is_ours=True, tunes=options.tune)
    if options.race == "first-step":
        return latency.race_first_steps(ours, options.rounds)
    if options.race == "blocks":
        return blocks.race_blocks(blocks.blocks_of(zoo.RACED[blocks.MODEL], options.layout, "cuda"), ours)
    if options.race == "attention":
        # Only this race needs PyG.
        import attention

        sources = chosen(patterns.sources(options.patterns), options, "pattern", attention.DEPTHS)
        return attention.race_attention(attention.makers(sources))
    if options.race != "steps":
        return {"calls": latency.race_calls, "loss": convergence.train_both}[options.race](ours)
    if jobs := step_jobs(options, ours):
        return race_steps(jobs, options.jobs)
    raise ValueError("none of those models has that layout")


def run(options: argparse.Namespace) -> int:
    """Returns the number of failures."""
    coming = outcomes(options)
    if not find_spec("warpweft"):
        raise ValueError("warpweft is not installed: run `pip install ./python`")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    note(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    with appending(options.out) if options.out else nullcontext(Table(sys.stdout)) as table:
        report = Report(table, Ratios("The peer's time divided by ours"))
        for outcome in coming:
            report.add(outcome)
    for line in report.ratios.summary():
        note(line)
    return report.failures


def main() -> None:
    try:
        failures = run(command_line().parse_args())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if failures:
        sys.exit(f"error: {failures} runs failed or were wrong, and the figures leave them out")


if __name__ == "__main__":
    main()
