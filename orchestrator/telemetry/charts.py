"""Charts over a run's time, as the coordinates that the report's page draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planner.units import show_seconds

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 170, 58, 510, 10, 146
_MOST_POINTS, _MOST_DOTS = 300, 40
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True)
class Chart:
    title: str
    #: An SVG line's points, and those that get a dot, with its label.
    line: str
    dots: list[tuple[float, float, str]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def x_of(time_s: float, span_s: float, right: int = RIGHT) -> float:
    return round(LEFT + (right - LEFT) * time_s / max(span_s, 1e-9), 1)


def time_ticks(span_s: float, right: int = RIGHT) -> list[tuple[float, str]]:
    name = next((name for name, unit_s in _UNITS.items() if span_s >= 3 * unit_s), "s")
    marks = (mark for mark in _round_marks(0, max(span_s, 1e-3) / _UNITS[name]) if mark * _UNITS[name] <= span_s)
    return [(x_of(mark * _UNITS[name], span_s, right), f"{mark:g} {name}") for mark in marks]


def chart(title: str, points: Sequence[tuple[float, float]], span_s: float, from_zero: bool) -> Chart:
    """Long series are drawn as the means of neighbours."""
    shown = np.array([some.mean(axis=0) for some in np.array_split(np.array(points), min(len(points), _MOST_POINTS))])
    low, high = 0 if from_zero else shown[:, 1].min(), shown[:, 1].max()
    marks = _round_marks(low, high) if high - low > 1e-9 else _round_marks(low - 0.01, high + 0.01)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - marks[0]) / (marks[-1] - marks[0]), 1)

    dots = [
        (x_of(at_s, span_s), y_of(value), f"{value:,.6g} after {show_seconds(at_s)}") for at_s, value in shown.tolist()
    ]
    return Chart(
        title=title,
        line=" ".join(f"{x},{y}" for x, y, _ in dots),
        dots=dots if len(dots) <= _MOST_DOTS else [],
        x_ticks=time_ticks(span_s),
        y_ticks=[(y_of(mark), f"{mark:,.10g}") for mark in marks],
    )


def _round_marks(low: float, high: float) -> list[float]:
    """About five round numbers that reach around a range."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= (high - low) / 5)
    return [round(number * gap, 12) for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
