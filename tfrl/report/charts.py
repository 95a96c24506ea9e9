"""Learning curves from `metrics.jsonl`, placed in a square from 0 to 100 for the page to draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_POINTS, _TICKS = 60, 4


class Curve(NamedTuple):
    label: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def series(rows: Sequence[Mapping[str, float]], name: str) -> NDArray[np.float64]:
    """Steps and values, [N, 2]. In a long run, each point is the mean of a stretch."""
    points = np.array([(row["step"], row[name]) for row in rows if name in row], float)
    if len(points) <= _MOST_POINTS:
        return points.reshape(-1, 2)
    return np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])


def charts(panels: Mapping[str, Mapping[str, NDArray[np.float64]]]) -> list[Chart]:
    """By title and label. What has no points is left out."""
    filled = {title: {k: x for k, x in some.items() if len(x)} for title, some in panels.items()}
    return [_chart(title, some) for title, some in filled.items() if some]


def _chart(title: str, lines: Mapping[str, NDArray[np.float64]]) -> Chart:
    steps, values = np.concatenate(list(lines.values())).T
    across, up = _ticks(0, max(steps.max(), _TICKS)), _ticks(values.min(), values.max())

    def placed(numbers: Any, ticks: NDArray[np.float64]) -> list[float]:
        return list(np.round(np.interp(numbers, ticks[[0, -1]], [0, 100]), 2).tolist())

    curves = [
        Curve(label, list(zip(placed(x[:, 0], across), placed(x[:, 1], up), strict=True)))
        for label, x in lines.items()
    ]
    axes = (
        list(zip(placed(ticks, ticks), [f"{tick:,.7g}" for tick in ticks], strict=True))
        for ticks in (across, up)
    )
    return Chart(title, curves, *axes)


def _ticks(low: float, high: float) -> NDArray[np.float64]:
    """Round numbers that enclose both."""
    rough = (high - low or abs(high) or 1) / _TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return np.asarray(gap * np.arange(first, max(math.ceil(high / gap), first + 1) + 1))
