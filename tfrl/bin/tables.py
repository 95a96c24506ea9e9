"""Tables for the terminal."""

from collections.abc import Mapping

_COLUMNS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "words": "words"}


def rouge_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>9}" for title in _COLUMNS.values())]
    for label, figures in rows.items():
        lines.append(label.ljust(width) + "".join(f"{figures[key]:9.2f}" for key in _COLUMNS))
    return "\n".join(lines)
