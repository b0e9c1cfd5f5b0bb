#!/usr/bin/env python3
"""Draws the races in benches/results/: whole models in docs/models.svg, and single operations in docs/speed.svg."""

import argparse
import csv
import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS, DOCS = HERE / "results", HERE.parent / "docs"
TITLE = "warpweft's speed as a multiple of its peer's"
# Each race's file, its heading with its card, and the column that divides a suite into rows.
RACES = (
    ("conv.csv", "Convolution, all three passes, against the faster of autotuned cuDNN and PyTorch (H200)", "mode"),
    ("held_out.csv", "Convolution, on layers of models that warpweft was not tuned on (H200)", "mode"),
    (
        "fused.csv",
        "Forward with a bias, a residual and ReLU, against the faster of cuDNN's graphs and torch.compile (H100)",
        "mode",
    ),
    ("quantized.csv", "Forward in FP8 and INT8, against cuDNN's graphs (H200)", "mode"),
    ("transposed.csv", "Transposed convolution with a bias, against autotuned cuDNN (H100)", "mode"),
    ("sddmm.csv", "SDDMM, against the faster of cuSPARSE and a dense product (H200)", "dtype"),
)
# The panels of the models' chart. Fusion is on by default, so that is what a compiled model gets.
EXECUTIONS = {"eager": "Eager", "graph": "CUDA graph", "fused": "torch.compile"}

WIDTH, LINE, TOP = 880, 17, 78
# Where the columns are.
SUITE, MODE, LEFT, RIGHT, MEAN, LOSSES = 16, 100, 190, 715, 775, 864
LAYOUT, FIRST_PANEL, PANEL, BARS = 130, 190, 228, 165
INK, FAINT, RULE, WIN, LOSS, LOSS_GROUND = "#1f2328", "#59636e", "#d8dee4", "#2878b5", "#c8401a", "#fdf0ea"

# The ratios of a race, by suite and then by mode.
Suites = dict[str, dict[str, list[float]]]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if any(row.get("peer", "").endswith("(cached)") for row in rows):
        raise ValueError(f"{path} has cached times of the peer, but a figure must come from one run of both")
    return rows


def speed(row: dict[str, str]) -> float:
    return float(row["peer_us"]) / float(row["ours_us"])


def read(path: Path, mode: str) -> Suites:
    suites: Suites = {}
    for row in read_rows(path):
        suites.setdefault(row["suite"], {}).setdefault(row[mode], []).append(speed(row))
    return suites


@dataclass(frozen=True)
class Axis:
    """A scale from 2 ** least to 2 ** most, so that half the speed lies as far from 1 as twice the speed."""

    least: float
    most: float
    left: int = LEFT
    right: int = RIGHT

    def x(self, ratio: float) -> float:
        share = (math.log2(ratio) - self.least) / (self.most - self.least)
        return round(self.left + (self.right - self.left) * share, 1)


def text(x: float, y: float, words: str, fill: str = INK, anchor: str = "start", weight: int = 400) -> str:
    return f'<text x="{x}" y="{y + 4}" fill="{fill}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def grid(axis: Axis, top: int, bottom: int) -> Iterator[str]:
    yield f'<path d="M{axis.left} {top}H{axis.x(1)}V{bottom}H{axis.left}z" fill="{LOSS_GROUND}"/>'
    for ratio in (2.0**power for power in range(math.ceil(axis.least), math.floor(axis.most) + 1)):
        yield f'<path d="M{axis.x(ratio)} {top}V{bottom}" stroke="{INK if ratio == 1 else RULE}"/>'
        yield text(axis.x(ratio), bottom + 10, f"{ratio:g}&#215;", FAINT, "middle")


def row(axis: Axis, y: int, mode: str, ratios: list[float]) -> Iterator[str]:
    mean, losses = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
    yield text(MODE, y, mode, FAINT)
    for index, ratio in enumerate(ratios):
        # Three lanes keep equal cases apart.
        place = f'cx="{axis.x(ratio)}" cy="{y + 3 * (index % 3 - 1)}"'
        yield f'<circle {place} r="2.6" fill="{LOSS if ratio < 1 else WIN}" fill-opacity=".6"/>'
    yield f'<path d="M{axis.x(mean)} {y - 7}v14" stroke="{INK}" stroke-width="2.5"/>'
    yield text(MEAN, y, f"{mean:.2f}&#215;", LOSS if mean < 1 else INK, "end", 600)
    yield text(LOSSES, y, f"{losses} of {len(ratios)}", LOSS if losses else FAINT, "end", 600 if losses else 400)


def draw(races: dict[str, Suites]) -> str:
    ratios = [ratio for suites in races.values() for modes in suites.values() for of in modes.values() for ratio in of]
    axis = Axis(min(-1, math.floor(math.log2(min(ratios)))), math.ceil(math.log2(max(ratios))))
    grids: list[str] = []
    marks: list[str] = []
    y = TOP
    for heading, suites in races.items():
        marks.append(text(SUITE, y, heading, weight=600))
        top = y + 10
        for suite, modes in suites.items():
            y += 6
            marks.append(text(SUITE, y + LINE, suite))
            for mode, of_mode in modes.items():
                y += LINE
                marks += row(axis, y, mode, of_mode)
        grids += grid(axis, top, y + 12)
        grids += [text(MEAN, top - 10, "mean", FAINT, "end"), text(LOSSES, top - 10, "slower in", FAINT, "end")]
        y += 52
    key = "A dot is one case, red where warpweft is slower. A bar is the geometric mean."
    return picture(TITLE, key, y - 12, grids, marks)


def bar(axis: Axis, y: int, ratio: float, weight: int = 400) -> Iterator[str]:
    yield f'<path d="M{axis.x(1)} {y}H{axis.x(ratio)}" stroke="{LOSS if ratio < 1 else WIN}" stroke-width="11"/>'
    yield text(axis.x(max(ratio, 1)) + 4, y, f"{ratio:.2f}&#215;", LOSS if ratio < 1 else INK, weight=weight)


def draw_models(rows: list[dict[str, str]]) -> str:
    """A line for each model and layout, and a panel for each execution. A later row replaces an earlier one."""
    latest = {(row["model"], row["layout"], row["execution"]): row for row in rows}
    speeds = {case: speed(row) for case, row in latest.items()}
    cards = " and ".join(sorted({row["card"] for row in latest.values()}))
    lines = {line: TOP + LINE * (index + 1) + 6 for index, line in enumerate(sorted({case[:2] for case in latest}))}
    mean_y = max(lines.values()) + LINE + 6
    marks = [text(SUITE, mean_y, "Geometric mean", weight=600)]
    for (model, layout), y in lines.items():
        marks += [text(SUITE, y, model), text(LAYOUT, y, layout.upper(), FAINT)]
    least, most = math.log2(min(0.9, *speeds.values())), math.log2(max(2, *speeds.values()))
    grids: list[str] = []
    panels = [execution for execution in EXECUTIONS if any(case[2] == execution for case in speeds)]
    for index, execution in enumerate(panels):
        axis = Axis(least, most, FIRST_PANEL + index * PANEL, FIRST_PANEL + index * PANEL + BARS)
        grids += [*grid(axis, TOP + 10, mean_y + 12), text(axis.left, TOP, EXECUTIONS[execution], weight=600)]
        ratios = {lines[case[:2]]: ratio for case, ratio in speeds.items() if case[2] == execution}
        marks += [mark for y, ratio in ratios.items() for mark in bar(axis, y, ratio)]
        marks += bar(axis, mean_y, statistics.geometric_mean(ratios.values()), 600)
    title = "Whole models in PyTorch: speed with warpweft as a multiple of speed with autotuned cuDNN"
    return picture(title, f"One step in bf16 on {cards}. Red is where warpweft is slower.", mean_y + 40, grids, marks)


def picture(title: str, key: str, height: int, grids: list[str], marks: list[str]) -> str:
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif"'
    ground = '<rect width="100%" height="100%" fill="#fff"/>'
    heading = [text(SUITE, 22, f'<tspan font-size="16">{title}</tspan>', weight=600), text(SUITE, 43, key, FAINT)]
    parts = [f'{opening} font-size="12">', f"<title>{title}</title>", ground, *grids, *heading, *marks, "</svg>\n"]
    return "\n".join(parts)


def pictures(results: Path) -> Iterator[tuple[str, str]]:
    """The name and the text of each picture that has results."""
    races = ((results / name, heading, mode) for name, heading, mode in RACES)
    if suites := {heading: read(path, mode) for path, heading, mode in races if path.exists()}:
        yield "speed.svg", draw(suites)
    if (results / "models.csv").exists() and (rows := read_rows(results / "models.csv")):
        yield "models.svg", draw_models(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a picture is stale")
    check = parser.parse_args().check
    try:
        drawn = {DOCS / name: svg for name, svg in pictures(RESULTS)}
    except ValueError as error:
        sys.exit(f"error: {error}")
    for path, svg in drawn.items():
        if not check:
            path.write_text(svg, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != svg:
            sys.exit(f"error: {path} is stale: run benches/chart.py")


if __name__ == "__main__":
    main()
