#!/usr/bin/env python3
"""Checks warpweft's results on PyTorch's tensors, and races it against cuDNN or, with --patterns, cuSPARSE.

Writes CSV with the columns suite,name,mode,pass,peer_us,ours_us,peer for convolution, to which --fused and 8-bit modes
add peer_kernels, and suite,name,depth,dtype,peer_us,ours_us,plan_us,peer for SDDMM. Progress and a summary go to
standard error. The exit status is 1 if a result is wrong or a run fails, and 2 for bad usage.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import torch

import cliffs
import conv
import fused
import patterns
import sddmm
from binding import Algorithm, Handle, Library, Precision, Tier, WarpweftError, cuda_device
from case import Case, PeerError
from contests import BaselineRace, CandidateSweep, Contest, PeerRace, TuningRace
from peer_times import PeerTimes
from quantized import Quantized
from report import Outcome, Ratios, Report, Table, note
from shapes import Layer, read_layers
from workers import Turn, take_turns

HERE = Path(__file__).resolve().parent
# In a bundle, and in a checkout.
LIBRARIES = (HERE.parent / "lib/libwarpweft_capi.so", HERE.parent.parent / "target/release/libwarpweft_capi.so")
ALGORITHMS = {algorithm.name.lower().replace("_", "-"): algorithm for algorithm in Algorithm}
PRECISIONS = {precision.name.lower(): precision for precision in Precision}
TIERS = {tier.name.lower().replace("sm", "sm_"): tier for tier in Tier}
PASSES = list(dict.fromkeys([*conv.PASSES, *sddmm.PASSES]))
CONV_OPTIONS = ("shapes", "mode", "fused", "jobs", "tune", "neighbours", "peer_times")
SDDMM_OPTIONS = ("depth", "dtype", "precision", "heads", "once", "trusted")
# Cores that compile no peer, so that the process which is timing never waits for one.
SPARE_CORES = 2

# Each makes a case, so that only one is in memory at a time.
Cases = Iterable[Callable[[], Case]]
Item = TypeVar("Item", Layer, patterns.Source)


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
    parser.add_argument("--max-tier", choices=TIERS, help="use no kernel of a higher tier")
    parser.add_argument(
        "--baseline", nargs=2, type=Path, metavar=("LIBRARY", "FILE"), help="also race another build, into this CSV"
    )

    add = parser.add_argument_group("cases (default: all)").add_argument
    add("--suite", nargs="+", action="extend")
    add("--name", type=regex, default="", metavar="REGEX", help="only layers or patterns whose name it finds")
    add("--pass", nargs="+", action="extend", choices=PASSES, dest="passes", help="default: forward")

    add = parser.add_argument_group("convolution").add_argument
    add("--shapes", type=Path, metavar="FILE", help="default: conv_shapes.csv")
    add("--mode", nargs="+", action="extend", choices=conv.MODES, help=f"default: {' '.join(conv.DEFAULT_MODES)}")
    add("--fused", action="store_true", help="forward with a bias, a residual and ReLU, against fusing peers")
    add(
        "--jobs",
        type=count,
        metavar="N",
        help="processes that take turns on the GPU (default: 1; for --fused and 8 bits, by cores)",
    )
    add("--tune", type=Path, metavar="FILE", help="also race our default choice against the tuned one, into this CSV")
    add("--peer-times", type=Path, metavar="FILE", help="reuse this card's peer times from it, and add the missing")
    add("--neighbours", action="store_true", help="instead of racing, time each layer against the shapes around it")

    add = parser.add_argument_group("SDDMM").add_argument
    add("--patterns", type=Path, metavar="DIR", help="race SDDMM, on its .mtx.gz files and on generated patterns")
    add("--depth", nargs="+", action="extend", type=count, help="only these; one that no suite has is run on all")
    add("--dtype", nargs="+", action="extend", choices=sddmm.DTYPES, help="default: f32 and f16")
    add("--precision", choices=PRECISIONS, help="how we may multiply f32 (default: full)")
    add("--heads", type=count, metavar="H", help="that many products, side by side in each row")
    add("--once", action="store_true", help="a pattern used once: the wall time from CSR on the device to results")
    add("--trusted", action="store_true", help="with --once, we leave the indices unchecked, as cuSPARSE does")

    add = parser.add_argument_group("calibrating the planner").add_argument
    add("--candidates", type=Path, metavar="FILE", help="also check and time every candidate, into this CSV")
    add("--algorithm", choices=ALGORITHMS, help="only its candidates (default: implicit-gemm; for SDDMM, all)")
    add("--match", type=regex, default="", metavar="REGEX", help="only candidates whose description it finds")
    add("--first", type=count, metavar="N", help="only the first N of those")
    add("--no-peer", action="store_true", help="skip the race against the peer")
    return parser


def is_quantized(mode: str) -> bool:
    return bool(conv.MODES[mode].dtype.itemsize == 1)


def misuse(options: argparse.Namespace) -> str | None:
    """What is wrong with a combination of options, if anything."""
    clash = "does not go with" if options.patterns else "needs"
    for name in CONV_OPTIONS if options.patterns else SDDMM_OPTIONS:
        if getattr(options, name):
            return f"--{name.replace('_', '-')} {clash} --patterns"
    gradients = set(options.passes or ()) - {"forward"}
    if foreign := gradients.difference(sddmm.PASSES if options.patterns else conv.PASSES):
        return f"--pass {min(foreign)} {clash} --patterns"
    if options.once and (gradients or options.candidates or options.baseline or options.heads):
        return "--once does not go with gradients, --candidates, --baseline or --heads"
    if options.trusted and not options.once:
        return "--trusted needs --once"
    if options.fused and (gradients or options.neighbours):
        return "--fused does not go with gradients or --neighbours"
    if any(map(is_quantized, options.mode or ())):
        if gradients or options.fused or options.neighbours or options.peer_times:
            return "8-bit modes do not go with gradients, --fused, --neighbours or --peer-times"
        if not all(map(is_quantized, options.mode)):
            return "8-bit modes do not go with others, whose rows have fewer columns"
    if options.peer_times and (options.fused or options.neighbours or options.no_peer):
        return "--peer-times does not go with --fused, --neighbours or --no-peer"
    has_own_races = options.candidates or options.tune or options.baseline
    if options.neighbours and has_own_races:
        return "--neighbours does not go with --candidates, --tune or --baseline"
    if options.no_peer and not has_own_races:
        return "--no-peer leaves nothing to do without --candidates, --tune or --baseline"
    return None


def chosen(items: list[Item], options: argparse.Namespace, what: str, default: Iterable[str] = ()) -> list[Item]:
    known = {item.suite for item in items}
    suites = set(options.suite or default or known)
    if unknown := suites - known:
        raise ValueError(f"there is no suite {min(unknown)}, only {', '.join(sorted(known))}")
    items = [item for item in items if item.suite in suites and options.name.search(item.name)]
    if not items:
        raise ValueError(f"no {what} passes the filters")
    return items


def conv_passes(options: argparse.Namespace) -> list[tuple[str, Layer, str]]:
    """The mode, the layer and the pass of each case."""
    shapes = options.shapes or HERE / "conv_shapes.csv"
    suites = fused.SUITES if options.fused and not options.shapes else ()
    layers = chosen(read_layers(shapes), options, f"layer of {shapes}", suites)
    for layer in layers:
        if layer.mode not in ("", *conv.MODES) or layer.direction not in ("", *conv.PASSES):
            raise ValueError(f"{shapes}: {layer.name} has an unknown mode or pass: {layer.mode!r}, {layer.direction!r}")
    cases = product(layers, options.mode or conv.DEFAULT_MODES, options.passes or ["forward"])
    # A layer that names its own mode or pass has only that.
    own = ((layer.mode or mode, layer, layer.direction or direction) for layer, mode, direction in cases)
    return list({(mode, id(layer), direction): (mode, layer, direction) for mode, layer, direction in own}.values())


def conv_cases(options: argparse.Namespace) -> Cases:
    if options.fused:
        return [partial(fused.Fused, layer, mode) for mode, layer, each in conv_passes(options) if each == "forward"]
    return [
        partial(Quantized, layer, mode) if is_quantized(mode) else partial(conv.Convolution, layer, mode, direction)
        for mode, layer, direction in conv_passes(options)
    ]


def sddmm_cases(options: argparse.Namespace) -> Cases:
    sources = [source for source in patterns.sources(options.patterns) if source.depths(options.depth)]
    sources = chosen(sources, options, "pattern")
    passes = options.passes or ["forward"]
    once = sddmm.OnceTrusted if options.trusted else sddmm.Once
    kinds = [once] if options.once else [sddmm.PASSES[direction] for direction in passes]
    settings = sddmm.Settings(options.heads or 1, PRECISIONS[options.precision or "full"], passes != ["forward"])

    def cases() -> Iterator[Callable[[], Case]]:
        for source in sources:
            pattern = source.build()
            for kind, depth, dtype in product(kinds, source.depths(options.depth), options.dtype or ("f32", "f16")):
                yield partial(kind, pattern, depth, dtype, settings)
            # Finished graphs leave memory in PyTorch's cache, where no other allocator can have it.
            torch.cuda.empty_cache()

    return cases()


def open_device(path: Path | None, max_tier: str | None) -> Handle:
    path = path or next((library for library in LIBRARIES if library.exists()), None)
    if path is None:
        raise ValueError("found no library: run `cargo build --release -p warpweft-capi`")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    device = cuda_device(Library(path), torch.cuda.current_device())
    if max_tier:
        device.call("ww_device_limit_tier", TIERS[max_tier])
    return device


def open_table(path: Path | None, files: ExitStack) -> Table:
    return Table(files.enter_context(path.open("w", newline="", encoding="utf-8")) if path else sys.stdout)


def setup(options: argparse.Namespace) -> str:
    """The card and the peer's versions."""
    peer = f"CUDA {torch.version.cuda}" if options.patterns else f"cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {peer}"


def open_contests(options: argparse.Namespace) -> list[tuple[Contest, Path | None]]:
    """The contests that the options ask for, each with the file for its CSV."""
    contests: list[tuple[Contest, Path | None]] = []
    if options.candidates:
        algorithm = ALGORITHMS.get(options.algorithm, None if options.patterns else Algorithm.IMPLICIT_GEMM)
        contests.append((CandidateSweep(algorithm, options.match, options.first), options.candidates))
    if not options.no_peer:
        peer_times = PeerTimes(options.peer_times, setup(options)) if options.peer_times else None
        contests.append((PeerRace(peer_times), options.out))
    if options.baseline:
        library, file = options.baseline
        contests.append((BaselineRace(open_device(library, options.max_tier)), file))
    if options.tune:
        contests.append((TuningRace(), options.tune))
    return contests


class Referee:
    """Holds every contest on one case after another. It launches kernels only in its turn."""

    def __init__(self, options: argparse.Namespace, turn: Turn) -> None:
        self._device = open_device(options.library, options.max_tier)
        self._contests = [contest for contest, _ in open_contests(options)]
        self._has_peer, self._shares_gpu, self._turn = not options.no_peer, job_count(options) > 1, turn
        torch.manual_seed(0)

    def __call__(self, make: Callable[[], Case]) -> list[Outcome]:
        case = make()
        if self._has_peer:
            case.prepare_peers()
        with self._turn:
            outcomes = self._hold(case)
            del case
            torch.cuda.synchronize()
            if self._shares_gpu:
                torch.cuda.empty_cache()
        return outcomes

    def _hold(self, case: Case) -> list[Outcome]:
        rank, outcomes = cache(partial(case.rank, self._device)), []
        for contest in self._contests:
            try:
                outcomes.append(contest.run(case, rank()))
            except (WarpweftError, PeerError) as error:
                note(f"{case}: FAILED: {error}")
                outcomes.append(Outcome(case.standing(), failures=1))
        return outcomes


def job_count(options: argparse.Namespace) -> int:
    compiles_peers = (options.fused or any(map(is_quantized, options.mode or ()))) and not options.no_peer
    return int(options.jobs or (max((os.cpu_count() or 1) - SPARE_CORES, 1) if compiles_peers else 1))


def compare(options: argparse.Namespace) -> int:
    """Returns the number of failures."""
    cases = sddmm_cases(options) if options.patterns else conv_cases(options)
    device, contests = open_device(options.library, options.max_tier), open_contests(options)
    note(setup(options))
    # The files are opened after all that can be checked beforehand.
    with ExitStack() as files:
        if options.neighbours:
            cliffs.survey(conv_passes(options), device, open_table(options.out, files))
            return 0
        reports = [Report(open_table(path, files), Ratios(contest.title)) for contest, path in contests]
        for outcomes in take_turns(partial(Referee, options), cases, job_count(options)):
            for report, outcome in zip(reports, outcomes, strict=True):
                report.add(outcome)
    for report in reports:
        for line in report.ratios.summary():
            note(line)
    return sum(report.failures for report in reports)


def main() -> None:
    parser = command_line()
    options = parser.parse_args()
    if complaint := misuse(options):
        parser.error(complaint)
    try:
        failures = compare(options)
    except (OSError, ValueError, WarpweftError) as error:
        sys.exit(f"error: {error}")
    if failures:
        sys.exit(f"error: {failures} runs failed or were wrong, and the figures leave them out")


if __name__ == "__main__":
    main()
