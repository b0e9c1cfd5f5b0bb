"""Processes that prepare their cases at once, on the CPU, and take turns on the GPU."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
# While a worker is inside it, no other one is.
Turn = AbstractContextManager[object]

_worker: Callable[[Any], Any]


def take_turns(start: Callable[[Turn], Callable[[Job], Result]], jobs: Iterable[Job], count: int) -> Iterator[Result]:
    """Each job's result, in order. `start` makes a worker in each of `count` processes or, for 1, in this one."""
    if count == 1:
        yield from map(start(nullcontext()), jobs)
        return
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, context, _start, (start, context.Lock())) as pool:
        yield from pool.map(_work, jobs)


def _start(start: Callable[[Turn], Callable[[Job], Result]], turn: Turn) -> None:
    global _worker
    _worker = start(turn)


def _work(job: object) -> Any:  # noqa: ANN401
    return _worker(job)


@dataclass(frozen=True)
class Crash:
    """The end of a job's process by an exception, a signal or an exit status other than 0."""

    status: int | None


def isolate(
    work: Callable[[Job, Turn], Iterable[Result]], jobs: Iterable[Job], count: int
) -> Iterator[tuple[Job, Result | Crash]]:
    """Results as they come, from `count` jobs at a time, each in a new process and with one turn.

    That costs seconds a job, where `take_turns` costs nothing. In return a job starts cold, and its crash is its own.
    No turn starts until all `count` have prepared, as their work would slow the host of the one that is timing.
    """
    waiting = iter(jobs)
    while batch := list(islice(waiting, count)):
        with ExitStack() as stack:
            running = [_Isolated(work, job, stack) for job in batch]
            for stage in _Stage:
                for each in running:
                    yield from each.results(stage)


class _Stage(Enum):
    """What an isolated job goes through. Its process sends each of the first two as it ends."""

    PREPARING = auto()
    IN_TURN = auto()
    FINISHING = auto()


class _Isolated(Generic[Job, Result]):
    """A job's process, which `stack` ends."""

    def __init__(self, work: Callable[[Job, Turn], Iterable[Result]], job: Job, stack: ExitStack) -> None:
        context, self._job = multiprocessing.get_context("spawn"), job
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, job, theirs))
        with theirs:
            self._process.start()
        stack.callback(self._process.kill)
        stack.enter_context(self._connection)

    def results(self, stage: _Stage) -> Iterator[tuple[Job, Result | Crash]]:
        """Those until the end of a stage, or of the process."""
        if self._connection.closed:
            return
        try:
            if stage is _Stage.IN_TURN:
                self._connection.send(stage)
            while (message := self._connection.recv()) is not stage:
                yield self._job, message
        except (EOFError, ConnectionError):
            self._connection.close()
            self._process.join()
            if self._process.exitcode:
                yield self._job, Crash(self._process.exitcode)


def _serve(work: Callable[[Job, Turn], Iterable[Result]], job: Job, connection: Connection) -> None:
    @contextmanager
    def turn() -> Iterator[None]:
        connection.send(_Stage.PREPARING)
        connection.recv()
        yield
        connection.send(_Stage.IN_TURN)

    for result in work(job, turn()):
        connection.send(result)
