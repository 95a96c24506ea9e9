"""An agent's or an application's page: its result, its curves and its settings."""

from pathlib import Path

from tfrl.report.charts import charts, series
from tfrl.report.page import render
from tfrl.training.metrics import read_metrics
from tfrl.training.solo import RunDir

_LEADING = {
    "Return": {"training": "episode/return", "validation": "valid/return"},
    "Perplexity": {"validation": "valid/perplexity"},
}


def page(folder: Path) -> str:
    run, rows = RunDir(folder), read_metrics(folder)
    shown = {"step", *(name for lines in _LEADING.values() for name in lines.values())}
    others = sorted({name for row in rows for name in row} - shown)
    panels = _LEADING | {name: {_label(name): name} for name in others}
    curves = {
        title: {label: series(rows, name) for label, name in lines.items()}
        for title, lines in panels.items()
    }
    return render(
        "solo.html",
        name=folder.resolve().name,
        command=run.command(),
        flags=run.flags(run.command()),
        result=run.result(),
        charts=charts(curves),
    )


def _label(name: str) -> str:
    return "validation" if name.startswith("valid/") else "training"
