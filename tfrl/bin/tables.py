"""Formats the tables that commands print."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "words": "words"}


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Returns rows of cells as lines, with the columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def mean_and_error(values: Sequence[float], digits: int) -> str:
    """Returns the values' mean as text, with its standard error if there are several."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values) / len(values) ** 0.5:.{digits}f}"


def rouge_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """Returns each labelled row's ROUGE scores and mean summary length."""
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>9}" for title in _COLUMNS.values())]
    for label, metrics in rows.items():
        lines.append(label.ljust(width) + "".join(f"{metrics[key]:9.2f}" for key in _COLUMNS))
    return "\n".join(lines)


def comparison_table(groups: Mapping[str, Mapping[str, Any]]) -> str:
    """Returns each group's ROUGE with intervals, and then its difference from the first group."""
    titles = {key: title for key, title in _COLUMNS.items() if key != "words"}

    def cells(scores: Mapping[str, Any], spec: str) -> list[str]:
        intervals = ((scores[key], *scores["intervals"][key]) for key in titles)
        return [f"{mean:{spec}} ({low:{spec}} to {high:{spec}})" for mean, low, high in intervals]

    rows = [["", *titles.values(), "words", "runs"]]
    for label, group in groups.items():
        rows.append([label, *cells(group, ".2f"), f"{group['words']:.1f}", str(group["runs"])])
    first, *others = groups
    for label in others:
        rows.append([f"{label} − {first}", *cells(groups[label]["difference"], "+.2f"), "", ""])
    return aligned(rows)


def rank_table(rows: Mapping[str, Mapping[str, float]], top_k: int) -> str:
    """Returns link prediction's metrics by relation. The row without a label is the total."""
    hits = {f"hits@{k}": f"Hits@{k}" for k in sorted({1, 3, 10, top_k})}
    columns = {"mrr": "MRR", **hits, "optimistic_mrr": "optimistic MRR", "tied_share": "tied"}
    width = max(len(label or "test") for label in rows)
    lines = [" " * width + "".join(f"  {title:>7}" for title in columns.values())]
    for label, metrics in rows.items():
        cells = (f"  {metrics[key]:{max(len(title), 7)}.4f}" for key, title in columns.items())
        lines.append((label or "test").ljust(width) + "".join(cells))
    return "\n".join(lines)
