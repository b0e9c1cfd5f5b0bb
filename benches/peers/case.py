"""What the comparison needs of an operation, and the steps that are the same for every one."""

import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from accuracy import Expected, Verdict
from binding import Candidate, Choices, Handle, Queue
from report import Standing
from timing import Graph, Timed

HANG_SECONDS = 30


class Case(ABC):
    """One problem, with several sets of operands on the GPU."""

    labels: dict[str, str]
    """The columns that identify it in a report."""
    results: list[torch.Tensor]
    """Where our result goes, for each set."""
    expected: Expected
    """The right result for the first set, which only `ours` needs."""

    @abstractmethod
    def rank(self, device: Handle) -> Choices:
        """Lists our ways to run it."""

    @abstractmethod
    def run_ours(self, plan: Handle, index: int, queue: Queue) -> None:
        """Enqueues our run on one set."""

    @abstractmethod
    def peers(self) -> Mapping[str, Timed]:
        """The ways that others run it, by name. The fastest counts."""

    def __str__(self) -> str:
        return " ".join(self.labels.values())

    def standing(self) -> Standing:
        """By default, cases that differ only in name are one group."""
        group = " ".join(label for column, label in self.labels.items() if column != "name")
        return Standing(group, self.labels["name"])

    def planning(self, ranking: Choices) -> dict[str, str]:
        """The columns, if any, that report what planning the first candidate costs."""
        return {}

    def ours(self, ranking: Choices, candidate: Candidate, workspace: torch.Tensor) -> tuple[Timed, Verdict]:
        """Captures a candidate, and judges what that very graph computes. The workspace must outlive the graph."""
        graph = self.capture(ranking, candidate, workspace)
        with watchdog(f"{self}: {candidate.description}"):
            self.results[0].fill_(math.nan)
            workspace[: candidate.workspace_bytes].fill_(0xFF)
            graph.replay()
            return graph, self.expected.judge(self.results[0])

    def capture(self, ranking: Choices, candidate: Candidate, workspace: torch.Tensor) -> Graph:
        """As `ours`, without judging."""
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
def watchdog(suspect: str) -> Iterator[None]:
    """Names a kernel that hangs or faults. Either way the process cannot go on."""

    def abort() -> None:
        print(f"error: no answer in {HANG_SECONDS} s from {suspect}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(HANG_SECONDS, abort)
    timer.start()
    try:
        yield
    except RuntimeError as error:
        error.add_note(f"while running {suspect}")
        raise
    finally:
        timer.cancel()
