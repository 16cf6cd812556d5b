"""Compute the SVG coordinates of the report's charts, each of which shows one value over the run's time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planner.units import show_seconds

WIDTH = 520
HEIGHT = 170
#: These are the edges of the plot inside the chart. The rest is for the labels of the axes.
LEFT = 58
RIGHT = 510
TOP = 10
BOTTOM = 146
_MOST_POINTS = 300
_MOST_DOTS = 40
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True)
class Chart:
    title: str
    #: The `points` attribute of an SVG polyline.
    line: str
    #: The x, y and tooltip of each point. A long series has no dots.
    dots: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def x_of(time_s: float, span_s: float, right: int = RIGHT) -> float:
    return round(LEFT + (right - LEFT) * time_s / max(span_s, 1e-9), 1)


def time_ticks(span_s: float, right: int = RIGHT) -> list[tuple[float, str]]:
    """Return the x and the label of each tick, in the largest unit of which the span has at least three."""
    unit = next((name for name, seconds in _UNITS.items() if span_s >= 3 * seconds), "s")
    unit_s = _UNITS[unit]
    ticks = _round_ticks(0, max(span_s, 1e-3) / unit_s)
    return [(x_of(tick * unit_s, span_s, right), f"{tick:g} {unit}") for tick in ticks if tick * unit_s <= span_s]


def chart(title: str, points: Sequence[tuple[float, float]], span_s: float, from_zero: bool) -> Chart:
    """Lay out pairs of a time and a value. In a long series, each group of neighbours is drawn as its mean."""
    groups = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    shown = np.array([group.mean(axis=0) for group in groups])
    low = 0 if from_zero else shown[:, 1].min()
    high = shown[:, 1].max()
    ticks = _round_ticks(low, high) if high - low > 1e-9 else _round_ticks(low - 0.01, high + 0.01)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    dots = [
        (x_of(at_s, span_s), y_of(value), f"{value:,.6g} after {show_seconds(at_s)}") for at_s, value in shown.tolist()
    ]
    return Chart(
        title=title,
        line=" ".join(f"{x},{y}" for x, y, _ in dots),
        dots=dots if len(dots) <= _MOST_DOTS else [],
        x_ticks=time_ticks(span_s),
        y_ticks=[(y_of(tick), f"{tick:,.10g}") for tick in ticks],
    )


def _round_ticks(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers, from at most `low` to at least `high`."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= (high - low) / 5)
    return [round(number * gap, 12) for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
