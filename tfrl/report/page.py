"""What every report shares, which is the templates and the learning curves, and the plainest page.

That page, `training_page`, serves the agents and the applications.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray

from tfrl.agents.config import COMMANDS
from tfrl.report.episode import episode_content
from tfrl.training.metrics import read_metrics
from tfrl.training.run_dir import RunDir

Floats = NDArray[np.float64]
Content = dict[str, object]  # Values that only a template reads, by their names there.

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfrl.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_MAX_POINTS = 60  # Of one curve.
_TICK_INTERVALS = 4  # An axis has about this many.
# The charts that come first on `training_page`: by title, the metric of each labelled curve.
_MAIN_CHARTS = {
    "Return": {"training": "episode/return", "validation": "valid/return"},
    "Perplexity": {"validation": "valid/perplexity"},
}


def render(template: str, run: Path, **content: object) -> str:
    """Returns the page of a run's folder, in which all of `content` is escaped.

    The page's security policy lets it load nothing, and run only the script that has the nonce.
    """
    page = _TEMPLATES.get_template(template)
    return page.render(name=run.resolve().name, nonce=secrets.token_hex(), **content)


class Chart(NamedTuple):
    """Curves that share their axes, along which positions run from 0 to 100."""

    title: str
    curves: dict[str, list[tuple[float, float]]]  # The points (x, y) of each, by its label.
    x_ticks: list[tuple[float, str]]  # Each one's position and label.
    y_ticks: list[tuple[float, str]]


def series(rows: Sequence[Mapping[str, float]], name: str) -> Floats:
    """Returns the steps and values [N, 2] of one metric, from the rows of `metrics.jsonl`.

    In a long run, each point is the mean of several consecutive rows.
    """
    points = np.array([(row["step"], row[name]) for row in rows if name in row], float)
    if len(points) <= _MAX_POINTS:
        return points.reshape(-1, 2)
    return np.array([part.mean(0) for part in np.array_split(points, _MAX_POINTS)])


def make_charts(panels: Mapping[str, Mapping[str, Floats]]) -> list[Chart]:
    """Lays out series that are given by title and label. Those without points are left out."""
    charts = []
    for title, lines in panels.items():
        if nonempty := {label: points for label, points in lines.items() if len(points)}:
            charts.append(_chart(title, nonempty))
    return charts


def _chart(title: str, lines: Mapping[str, Floats]) -> Chart:
    steps, values = np.concatenate(list(lines.values())).T
    x_ticks = _round_ticks(0, max(steps.max(), _TICK_INTERVALS))
    y_ticks = _round_ticks(values.min(), values.max())
    curves = {}
    for label, points in lines.items():
        x, y = _positions(points[:, 0], x_ticks), _positions(points[:, 1], y_ticks)
        curves[label] = list(zip(x, y, strict=True))
    return Chart(title, curves, _axis(x_ticks), _axis(y_ticks))


def _round_ticks(low: float, high: float) -> Floats:
    """Returns evenly spaced round numbers that enclose `low` and `high`."""
    rough = (high - low or abs(high) or 1) / _TICK_INTERVALS
    unit = 10.0 ** math.floor(math.log10(rough))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / spacing)
    return np.asarray(spacing * np.arange(first, max(math.ceil(high / spacing), first + 1) + 1))


def _positions(values: Floats, ticks: Floats) -> list[float]:
    """Scales values so that the first tick is at 0 and the last at 100."""
    return list(np.round(np.interp(values, ticks[[0, -1]], [0, 100]), 2).tolist())


def _axis(ticks: Floats) -> list[tuple[float, str]]:
    return list(zip(_positions(ticks, ticks), [f"{tick:,.7g}" for tick in ticks], strict=True))


def training_page(folder: Path, env: str = "") -> str:
    """Returns the page of an agent's or an application's run: its result, curves and settings.

    An agent's also shows an episode, in its own environment or in `env`.
    """
    run, rows = RunDir.open(folder), read_metrics(folder)
    panels = dict(_MAIN_CHARTS)
    charted = {"step", *(name for lines in panels.values() for name in lines.values())}
    for name in sorted({name for row in rows for name in row} - charted):
        panels[name] = {"validation" if name.startswith("valid/") else "training": name}
    curves = {
        title: {label: series(rows, name) for label, name in lines.items()}
        for title, lines in panels.items()
    }
    return render(
        "training.html",
        folder,
        command=run.kind.command,
        flags=run.stored_flags(),
        result=run.result(),
        episode=episode_content(run, env) if run.kind.command in COMMANDS else None,
        charts=make_charts(curves),
    )
