"""Writing results as they come, and summing them up."""

import csv
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TextIO


def note(message: str) -> None:
    """Tells the person watching. Standard output is kept for CSV."""
    print(message, file=sys.stderr, flush=True)


class Table:
    """CSV whose header comes from its first row. Each row is flushed, so that a run cut short loses none."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._writer: csv.DictWriter[str] | None = None

    def write(self, row: Mapping[str, str]) -> None:
        if self._writer is None:
            self._writer = csv.DictWriter(self._file, list(row), lineterminator="\n")
            self._writer.writeheader()
        self._writer.writerow(row)
        self._file.flush()


@dataclass(frozen=True)
class Standing:
    """Where a case comes in a summary."""

    group: str
    name: str
    counts_overall: bool = True


class Ratios:
    """Speed ratios, of which more is better, by group."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._groups: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
        self._overall: list[tuple[float, str]] = []

    def add(self, standing: Standing, ratio: float) -> None:
        self._groups[standing.group].append((ratio, standing.name))
        if standing.counts_overall:
            self._overall.append((ratio, f"{standing.name}, {standing.group}"))

    def summary(self) -> list[str]:
        groups = dict(self._groups)
        if len(groups) > 1 and self._overall:
            groups["all"] = self._overall
        lines = [f"{self._title}:"] if groups else []
        for group, cases in groups.items():
            mean, (worst, name) = statistics.geometric_mean(ratio for ratio, _ in cases), min(cases)
            lines.append(f"  {group}: geometric mean {mean:.3f}x over {len(cases)}, worst {worst:.3f}x ({name})")
        return lines
