"""The race of whole steps: in eager mode, from a CUDA graph, and under `torch.compile` without and with fusion."""

import gc
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import checks
import zoo
from case import watchdog
from report import Outcome, Standing, note
from sides import PEER, Side
from step import Results, Step, build
from timing import Graph, Timed, WallClock, race
from workers import Turn

EXECUTIONS = ("eager", "graph", "compiled", "fused")
_COMPILED = EXECUTIONS[2:]
# Steps in a row, so that the host runs ahead of the GPU as it does in training.
STEPS_IN_A_TIMING = 3
RACE_SECONDS, MOST_ROUNDS = 1.5, 51
# A turn includes both sides' tuning. One that hangs, or a compilation, would keep every other model waiting.
TURN_SECONDS, COMPILE_SECONDS = 300, 1200
MIB = 1 << 20


@dataclass(frozen=True)
class Job:
    model: str
    layout: str
    executions: Sequence[str]
    ours: Side
    device: str = "cuda"

    def __str__(self) -> str:
        return f"{self.model} {self.layout}"


class Launched:
    """Steps whose kernels the host launches one by one."""

    def __init__(self, step: Callable[[], Results], side: Side) -> None:
        self._step, self._side = step, side

    def time_us(self) -> float:
        with self._side.active():
            # The first step after a change of sides is untimed.
            self._step()
            return WallClock([self._steps], is_warm=True).time_us() / STEPS_IN_A_TIMING

    def _steps(self) -> None:
        for _ in range(STEPS_IN_A_TIMING):
            self._step()


@dataclass(frozen=True)
class Entry:
    """One side, ready to be timed, and what its steps showed."""

    timed: Timed
    errors: dict[str, float]
    peak_bytes: int
    """Beyond the weights and the batch."""
    counts: dict[str, int]


def enter(step: Callable[[], Results], side: Side, reference: checks.Reference, captures: bool) -> Entry:
    with side.active():
        step()
    # A graph has a pool of its own, and cannot use what PyTorch has cached.
    _free_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    timed: Timed
    run: Callable[[], Results]
    with side.counted() as counts:
        if captures:
            graph = Graph([step], is_warm=True, least_calls=1)
            timed, run = graph, partial(_replay, graph)
        else:
            timed, run = Launched(step, side), step
        run()
    peak_bytes = torch.cuda.max_memory_allocated() - before
    with side.active():
        return Entry(timed, reference.errors(run), peak_bytes, counts)


def _replay(graph: Graph) -> Results:
    graph.replay()
    [results] = graph.results
    assert isinstance(results, dict)
    return results


def hold(
    job: Job,
    execution: str,
    step: Callable[[], Results],
    reference: checks.Reference,
    our_step: Callable[[], Results] | None = None,
) -> Outcome:
    """Checks and races one way to execute a step. A wrong result gets no row.

    Both sides run the same code, unless we have a step of our own.
    """
    entrants = (step, PEER), (our_step or step, job.ours)
    peer, ours = (enter(*entrant, reference, execution == "graph") for entrant in entrants)
    peer_us, ours_us = race([peer.timed, ours.timed], RACE_SECONDS, MOST_ROUNDS)
    row = {
        "model": job.model,
        "layout": job.layout,
        "execution": execution,
        "peer_us": f"{peer_us:.1f}",
        "ours_us": f"{ours_us:.1f}",
        "peer_mib": f"{peer.peak_bytes / MIB:.0f}",
        "ours_mib": f"{ours.peak_bytes / MIB:.0f}",
        "peer_error": f"{statistics.median(peer.errors.values()):.1e}",
        "ours_error": f"{statistics.median(ours.errors.values()):.1e}",
        **{name: str(count) for name, count in ours.counts.items()},
        "tuned": "yes" if job.ours.tunes else "",
        "card": torch.cuda.get_device_name(),
    }
    times = f"{peer_us / ours_us:.2f}x, cuDNN {peer_us / 1e3:.2f} ms, ours {ours_us / 1e3:.2f} ms"
    note(f"{job} {execution}: {times}, {row['peer_mib']} and {row['ours_mib']} MiB, {row['fell_back']} fell back")
    checks.check_step(ours.errors, peer.errors)
    return Outcome(_standing(job, execution), [row], peer_us / ours_us)


def work(job: Job, turn: Turn) -> Iterator[Outcome]:
    """Races a model in one layout. It builds and compiles before its turn."""
    model = zoo.RACED[job.model]
    # Only the references have convolutions in f32.
    torch.backends.cudnn.allow_tf32 = False
    step = Step(model, build(model), job.layout, job.device)
    with watchdog(f"compiling {job}", COMPILE_SECONDS):
        compiled = step.compile() if set(job.executions) & set(_COMPILED) else step
        # warpweft fuses only what is compiled while it is enabled.
        with job.ours.active():
            fused = step.compile() if "fused" in job.executions else None
    with turn, watchdog(str(job), TURN_SECONDS):
        reference = checks.Reference(step)
        # PyTorch keeps the first algorithm that it chooses for a layer, so the peer tunes before we can fall back.
        with PEER.active():
            step()
        note(f"{job}: {checks.check_convolutions(step, job.ours)} distinct convolutions are right")
        for execution in job.executions:
            shared, ours = compiled if execution in _COMPILED else step, fused if execution == "fused" else None
            yield _attempt(job, execution, partial(hold, job, execution, shared, reference, ours))
            _free_memory()


def _attempt(job: Job, execution: str, contest: Callable[[], Outcome]) -> Outcome:
    try:
        return contest()
    except checks.WrongResultError as error:
        note(f"{job} {execution}: WRONG: {error}")
    except RuntimeError:
        note(f"{job} {execution}: FAILED: {traceback.format_exc()}")
    return Outcome(_standing(job, execution), failures=1)


def _standing(job: Job, execution: str) -> Standing:
    return Standing(execution, execution, str(job), counts_overall=False)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
