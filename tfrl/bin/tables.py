"""Tables for the terminal."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "words": "words"}


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def mean_and_error(values: Sequence[float], digits: int) -> str:
    """With the mean's standard error, if there are several."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values) / len(values) ** 0.5:.{digits}f}"


def rouge_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>9}" for title in _COLUMNS.values())]
    for label, figures in rows.items():
        lines.append(label.ljust(width) + "".join(f"{figures[key]:9.2f}" for key in _COLUMNS))
    return "\n".join(lines)


def comparison_table(groups: Mapping[str, Mapping[str, Any]]) -> str:
    metrics = {key: title for key, title in _COLUMNS.items() if key != "words"}

    def cells(figures: Mapping[str, Any], sign: str) -> list[str]:
        shown = f"{{:{sign}.2f}} ({{:{sign}.2f}} to {{:{sign}.2f}})"
        return [shown.format(figures[key], *figures["intervals"][key]) for key in metrics]

    rows = [["", *metrics.values(), "words", "runs"]]
    rows += [[k, *cells(g, ""), f"{g['words']:.1f}", str(g["runs"])] for k, g in groups.items()]
    first, *others = groups
    rows += [[f"{k} − {first}", *cells(groups[k]["difference"], "+"), "", ""] for k in others]
    return aligned(rows)


def rank_table(rows: Mapping[str, Mapping[str, float]], top_k: int) -> str:
    """The row without a label is the total."""
    hits = {f"hits@{k}": f"Hits@{k}" for k in sorted({1, 3, 10, top_k})}
    columns = {"mrr": "MRR", **hits, "optimistic_mrr": "optimistic MRR", "tied_share": "tied"}
    width = max(len(label or "test") for label in rows)
    lines = [" " * width + "".join(f"  {title:>7}" for title in columns.values())]
    for label, figures in rows.items():
        cells = (f"  {figures[key]:{max(len(title), 7)}.4f}" for key, title in columns.items())
        lines.append((label or "test").ljust(width) + "".join(cells))
    return "\n".join(lines)
