"""Compares groups of summarizers by mean ROUGE, with bootstrap intervals. It needs no TensorFlow.

A group is usually one recipe that was trained with several seeds. The 95% intervals cover the
variation between a group's runs as well as that between the examples.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.tables import read_json_lines
from tfrl.text.metrics import METRICS, Rouge, count_words

Floats = NDArray[np.float64]
Comparison = dict[str, dict[str, Any]]  # By group, what `tfrl compare --json` prints.

_RESAMPLES = 5000


def compare_folders(groups: Mapping[str, Sequence[Path]]) -> Comparison:
    """Compares output folders of `tfrl decode`, and refuses them unless their examples match."""
    first, *others = (folder for folders in groups.values() for folder in folders)
    references = read_texts(first, "reference")
    if not any(references):
        raise InputError(
            f"{first} has no references, so ROUGE cannot compare it. `tfrl decode"
            " --reward_function` gives a run's mean reward."
        )
    for folder in others:
        if read_texts(folder, "reference") != references:
            raise InputError(f"{folder} and {first} are of other examples. Decode the same ones.")
    summaries = {label: [read_texts(path, "decoded") for path in groups[label]] for label in groups}
    return compare_summaries(Rouge([[text] for text in references]), summaries)


def read_texts(folder: Path, kind: str) -> list[str]:
    """Returns the "decoded" or the "reference" summaries in an output folder of `tfrl decode`."""
    return [row["text"] for row in read_json_lines(folder / f"{kind}.jsonl")]


def compare_summaries(rouge: Rouge, groups: Mapping[str, Sequence[Sequence[str]]]) -> Comparison:
    """Returns each group's mean F1 × 100 with intervals, and its `difference` from the first group.

    A group holds the summaries of one or more runs, all of the examples that `rouge` scores.
    """
    scores = [
        100 * np.array([rouge.score(summaries).values[..., -1] for summaries in runs])
        for runs in groups.values()
    ]
    means, resampled = [group.mean((0, 1)) for group in scores], bootstrap_means(scores)
    comparison = {}
    for index, (label, runs) in enumerate(groups.items()):
        comparison[label] = _with_intervals(means[index], resampled[index]) | {
            "words": float(np.mean([count_words(summaries) for summaries in runs])),
            "runs": len(runs),
            "examples": len(runs[0]),
        }
        if index > 0:
            difference = _with_intervals(means[index] - means[0], resampled[index] - resampled[0])
            comparison[label]["difference"] = difference
    return comparison


def bootstrap_means(groups: Sequence[Floats]) -> list[Floats]:
    """Returns each group's means [resamples, metrics] from its scores [runs, examples, metrics].

    Each group's runs are resampled independently. All groups share each resample of the examples,
    so that their differences are paired.
    """
    rng = np.random.default_rng(0)

    def draw_weights(count: int) -> Floats:
        return np.bincount(rng.integers(count, size=count), minlength=count) / count

    means = []
    for _ in range(_RESAMPLES):
        example_weights = draw_weights(groups[0].shape[1])
        means.append([draw_weights(len(group)) @ (example_weights @ group) for group in groups])
    return list(np.swapaxes(means, 0, 1))


def _with_intervals(mean: Floats, resampled: Floats) -> dict[str, Any]:
    intervals = np.percentile(resampled, [2.5, 97.5], axis=0).T.tolist()
    metrics: dict[str, Any] = dict(zip(METRICS, mean.tolist(), strict=True))
    return metrics | {"intervals": dict(zip(METRICS, intervals, strict=True))}
