#!/usr/bin/env python3
"""Checks warpweft's results on PyTorch's tensors, and races it against cuDNN.

Writes CSV with the columns suite,name,mode,pass,peer_us,ours_us. Progress and a summary go to standard error.
The exit status is 1 if a result is wrong or a run fails, and 2 for bad usage.
"""

import argparse
import re
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import torch

from binding import Algorithm, Handle, Library, WarpweftError, cuda_device
from contests import CandidateSweep, PeerRace
from conv import MODES, PASSES
from report import Table, note
from shapes import Layer, read_layers

HERE = Path(__file__).resolve().parent
# In a bundle, and in a checkout.
LIBRARIES = (HERE.parent / "lib/libwarpweft_capi.so", HERE.parent.parent / "target/release/libwarpweft_capi.so")
ALGORITHMS = {algorithm.name.lower().replace("_", "-"): algorithm for algorithm in Algorithm}


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", type=Path, metavar="FILE", help="default: the bundle's, or the release build")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where the CSV goes (default: standard output)")
    parser.add_argument("--tune", action="store_true", help="choose our kernel by timing, as the peer does")

    add = parser.add_argument_group("cases (default: all)").add_argument
    add("--shapes", type=Path, default=HERE / "conv_shapes.csv", metavar="FILE", help="default: conv_shapes.csv")
    add("--suite", nargs="+", action="extend")
    add("--name", type=regex, default="", metavar="REGEX", help="only layers whose name it finds")
    add("--mode", nargs="+", action="extend", choices=MODES)
    add("--pass", nargs="+", action="extend", choices=PASSES, dest="passes")

    add = parser.add_argument_group("calibrating the planner").add_argument
    add("--candidates", type=Path, metavar="FILE", help="also check and time every candidate, into this CSV")
    add("--algorithm", choices=ALGORITHMS, default="implicit-gemm", help="only its candidates (default: %(default)s)")
    add("--match", type=regex, default="", metavar="REGEX", help="only candidates whose description it finds")
    add("--first", type=count, metavar="N", help="only the first N of those")
    add("--no-peer", action="store_true", help="skip the race against the peer")
    return parser


def chosen_layers(options: argparse.Namespace) -> list[Layer]:
    layers = read_layers(options.shapes)
    known = {layer.suite for layer in layers}
    suites = set(options.suite or known)
    if unknown := suites - known:
        raise ValueError(f"{options.shapes} has no suite {min(unknown)}, only {', '.join(sorted(known))}")
    layers = [layer for layer in layers if layer.suite in suites and options.name.search(layer.name)]
    if not layers:
        raise ValueError(f"no layer of {options.shapes} passes the filters")
    return layers


def open_device(path: Path | None) -> Handle:
    path = path or next((library for library in LIBRARIES if library.exists()), None)
    if path is None:
        raise ValueError("found no library: run `cargo build --release -p warpweft-capi --features cuda`")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    return cuda_device(Library(path), torch.cuda.current_device())


def open_contests(options: argparse.Namespace, files: ExitStack) -> list[CandidateSweep | PeerRace]:
    """Opens the output files, so it comes after all that can be checked beforehand."""

    def table(path: Path | None) -> Table:
        return Table(files.enter_context(path.open("w", newline="", encoding="utf-8")) if path else sys.stdout)

    contests: list[CandidateSweep | PeerRace] = []
    if options.candidates:
        algorithm = ALGORITHMS[options.algorithm]
        contests.append(CandidateSweep(table(options.candidates), algorithm, options.match, options.first))
    if not options.no_peer:
        contests.append(PeerRace(table(options.out), options.tune))
    return contests


def compare(options: argparse.Namespace) -> int:
    """Returns the number of failures."""
    layers, device = chosen_layers(options), open_device(options.library)
    note(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    torch.manual_seed(0)
    with ExitStack() as files:
        contests = open_contests(options, files)
        for mode, layer, direction in product(options.mode or MODES, layers, options.passes or PASSES):
            case = PASSES[direction](layer, mode)
            for contest in contests:
                try:
                    contest.run(case, case.rank(device))
                except WarpweftError as error:
                    contest.failures += 1
                    note(f"{case}: FAILED: {error}")
    for contest in contests:
        for line in contest.ratios.summary():
            note(line)
    return sum(contest.failures for contest in contests)


def main() -> None:
    parser = command_line()
    options = parser.parse_args()
    if options.no_peer and not options.candidates:
        parser.error("--no-peer leaves nothing to do without --candidates")
    try:
        failures = compare(options)
    except (OSError, ValueError, WarpweftError) as error:
        sys.exit(f"error: {error}")
    if failures:
        sys.exit(f"error: {failures} runs failed or were wrong, and the figures leave them out")


if __name__ == "__main__":
    main()
