"""Processes that take turns."""

import itertools
import os
import time
import unittest
from collections.abc import Callable, Iterator

from workers import Crash, Turn, isolate, take_turns


def start(turn: Turn) -> Callable[[int], tuple[int, int, float, float]]:
    """A worker that returns its job, its process, and when its turn began and ended. It fails on a negative job."""

    def work(job: int) -> tuple[int, int, float, float]:
        with turn:
            if job < 0:
                raise ValueError("a negative job")
            began = time.monotonic()
            time.sleep(0.02)
            return job, os.getpid(), began, time.monotonic()

    return work


def around_a_turn(job: int, turn: Turn) -> Iterator[tuple[str, int, float]]:
    """What happened in which process, and when. Later jobs prepare for longer, and job 0 dies in its turn."""
    time.sleep(0.1 * job)
    yield "prepared", os.getpid(), time.monotonic()
    with turn:
        yield "began", os.getpid(), time.monotonic()
        if job == 0:
            os._exit(3)
        time.sleep(0.02)
        yield "ended", os.getpid(), time.monotonic()
    yield "finished", os.getpid(), time.monotonic()


class Isolation(unittest.TestCase):
    def test_turns_wait_for_all_to_prepare_and_a_death_loses_neither_earlier_results_nor_other_jobs(self) -> None:
        results = list(isolate(around_a_turn, range(5), 3))
        results.remove((0, Crash(3)))
        self.assertEqual(len({process for _, (_, process, _) in results} - {os.getpid()}), 5)
        events = [(event, job) for job, (event, *_) in sorted(results, key=lambda result: result[1][2])]
        self.assertCountEqual([job for event, job in events if event == "finished"], [1, 2, 3, 4])
        events = [each for each in events if each[0] != "finished"]
        self.assertCountEqual(events[:3], [("prepared", 0), ("prepared", 1), ("prepared", 2)])
        self.assertEqual(events[3:8], [("began", 0), ("began", 1), ("ended", 1), ("began", 2), ("ended", 2)])
        self.assertCountEqual(events[8:10], [("prepared", 3), ("prepared", 4)])
        self.assertEqual(events[10:], [("began", 3), ("ended", 3), ("began", 4), ("ended", 4)])


class Turns(unittest.TestCase):
    def test_results_keep_their_order_and_turns_never_overlap(self) -> None:
        jobs, processes, beginnings, ends = zip(*take_turns(start, range(30), 3), strict=True)
        self.assertEqual(jobs, tuple(range(30)))
        self.assertNotIn(os.getpid(), processes)
        for (_, end), (beginning, _) in itertools.pairwise(sorted(zip(beginnings, ends, strict=True))):
            self.assertLessEqual(end, beginning)

    def test_one_worker_runs_in_this_process(self) -> None:
        self.assertEqual([result[:2] for result in take_turns(start, [7], 1)], [(7, os.getpid())])

    def test_a_failure_in_a_turn_reaches_the_caller(self) -> None:
        with self.assertRaisesRegex(ValueError, "a negative job"):
            list(take_turns(start, [1, -1, 2, 3], 2))
