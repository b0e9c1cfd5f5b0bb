"""What the comparison needs of an operation, and the steps that are the same for every one."""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TypeVar

import torch

from accuracy import Expected, Tolerance, Verdict, poison
from binding import Candidate, Choices, Handle, Queue
from report import Standing, note
from timing import Graph, Timed

HANG_SECONDS = 30
# One call is timed roughly. A peer is raced unless it takes this many times the best one's time, plus this much.
HOPELESS_FACTOR, HOPELESS_US = 2.0, 300.0

Peer = TypeVar("Peer")


class PeerError(Exception):
    """A peer cannot run a case, or computes something else."""


class Case(ABC):
    """One problem, with several sets of operands on the GPU."""

    labels: dict[str, str]
    """The columns that identify it in a report."""
    tolerance: Tolerance

    @property
    @abstractmethod
    def results(self) -> list[torch.Tensor]:
        """Where our result goes, for each set."""

    @abstractmethod
    def rank(self, device: Handle) -> Choices:
        """Lists our ways to run it."""

    @abstractmethod
    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        """Enqueues our run on one set."""

    @abstractmethod
    def peers(self) -> Mapping[str, Timed]:
        """The ways that others run it, by name. The fastest counts."""

    @abstractmethod
    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The first set's result in float64, and each element's sum of the magnitudes of its terms."""

    def prepare_peers(self) -> None:  # noqa: B027
        """Compiles what `peers` needs. It launches nothing, so that another process may be timing meanwhile."""

    @cached_property
    def expected(self) -> Expected:
        """The right result for the first set."""
        return Expected(*self._reference(), self.results[0], self.tolerance)

    def __str__(self) -> str:
        return " ".join(self.labels.values())

    def problem(self) -> str:
        """All that the peer's time depends on, but the card. By default the labels, where a name means one problem."""
        return str(self)

    def standing(self) -> Standing:
        """By default, cases that differ only in name are one group."""
        group = " ".join(label for column, label in self.labels.items() if column != "name")
        return Standing(self.labels["suite"], group, self.labels["name"], mode=self.labels.get("mode", ""))

    def planning(self, ranking: Choices) -> dict[str, str]:
        """The columns, if any, that report what planning the first candidate costs."""
        return {}

    def usage(self) -> dict[str, str]:
        """The columns, if any, that report how often real models run it."""
        return {}

    def describe_peer(self, name: str, peer: Timed) -> dict[str, str]:
        """The columns that report the fastest peer."""
        return {"peer": name}

    def screen(self, peers: Mapping[str, Peer], attempt: Callable[[Peer], float]) -> dict[str, Peer]:
        """Leaves out the peers that fail or are hopelessly slow. `attempt` checks one, and gives its rough µs."""
        times = {}
        for name, peer in peers.items():
            try:
                times[name] = attempt(peer)
            except (PeerError, RuntimeError, AssertionError) as error:
                note(f"{self}: {name} is left out: {error}")
        if not times:
            raise PeerError("no peer takes this case")
        limit = HOPELESS_FACTOR * min(times.values()) + HOPELESS_US
        return {name: peers[name] for name, time_us in times.items() if time_us <= limit}

    def ours(self, ranking: Choices, candidate: Candidate, workspace: torch.Tensor) -> tuple[Timed, Verdict]:
        """Captures a candidate, and judges what that very graph computes. The workspace must outlive the graph."""
        graph = self.capture(ranking, candidate, workspace)
        result = self.replay(graph, candidate, workspace)
        return graph, self.expected.judge(result)

    def replay(self, graph: Graph, candidate: Candidate, workspace: torch.Tensor) -> torch.Tensor:
        """Runs a captured candidate on a poisoned result and workspace, and returns the first set's result."""
        with watchdog(f"{self}: {candidate.description}"):
            poison(self.results[0])
            workspace[: candidate.workspace_bytes].fill_(0xFF)
            graph.replay()
            torch.cuda.synchronize()
        return self.results[0]

    def capture(self, ranking: Choices, candidate: Candidate, workspace: torch.Tensor) -> Graph:
        """Plans a candidate, and captures a run on each set. The workspace must outlive the graph."""
        plan = ranking.plan(candidate.index)

        def run(index: int) -> None:
            self.run_ours(plan, index, current_queue(workspace))

        with watchdog(f"{self}: {candidate.description}"):
            return Graph([partial(run, index) for index in range(len(self.results))])


def current_queue(workspace: torch.Tensor) -> Queue:
    return Queue(torch.cuda.current_stream().cuda_stream, workspace.data_ptr(), workspace.numel())


def workspace_for(candidates: Sequence[Candidate]) -> torch.Tensor:
    size = max((candidate.workspace_bytes for candidate in candidates), default=0)
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@contextmanager
def watchdog(suspect: str, seconds: int = HANG_SECONDS) -> Iterator[None]:
    """Names a kernel that hangs or faults. Either way the process cannot go on."""

    def abort() -> None:
        print(f"error: no answer in {seconds} s from {suspect}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, abort)
    timer.start()
    try:
        yield
    except RuntimeError as error:
        error.add_note(f"while running {suspect}")
        raise
    finally:
        timer.cancel()
