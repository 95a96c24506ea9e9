"""Groups of decoded runs: their mean ROUGE, and differences with intervals."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.tables import own_rows
from tfrl.text.rouge import METRICS, Rouge, count_words

_RESAMPLES = 5000


def compare(groups: Mapping[str, Sequence[Path]]) -> dict[str, dict[str, Any]]:
    """From `decode`'s output folders. Differences are from the first group."""
    first, *others = (folder for folders in groups.values() for folder in folders)
    references = texts(first, "reference")
    for folder in others:
        if texts(folder, "reference") != references:
            raise InputError(f"{folder} and {first} are of other examples. Decode the same ones.")
    summaries = {label: [texts(f, "decoded") for f in folders] for label, folders in groups.items()}
    return compare_summaries(Rouge([[text] for text in references]), summaries)


def compare_summaries(
    rouge: Rouge, summaries: Mapping[str, Sequence[Sequence[str]]]
) -> dict[str, dict[str, Any]]:
    """Each group has one or more runs' summaries of the same examples."""
    scores = [
        100 * np.array([rouge.score(s).values[..., -1] for s in runs])
        for runs in summaries.values()
    ]
    means = resampled_means(scores)
    result = {}
    for number, (label, runs) in enumerate(summaries.items()):
        mean = scores[number].mean((0, 1))
        result[label] = _figures(mean, means[number]) | {
            "words": float(np.mean([count_words(run) for run in runs])),
            "runs": len(runs),
            "examples": len(runs[0]),
        }
        if number:
            gain = _figures(mean - scores[0].mean((0, 1)), means[number] - means[0])
            result[label]["difference"] = gain
    return result


def resampled_means(groups: Sequence[NDArray[np.float64]]) -> list[NDArray[np.float64]]:
    """[runs, examples, metrics] -> [resamples, metrics].

    Each group's runs are resampled on their own, and the examples alike for all groups.
    """
    random = np.random.default_rng(0)

    def shares(count: int) -> NDArray[np.float64]:
        return np.bincount(random.integers(count, size=count), minlength=count) / count

    means = []
    for _ in range(_RESAMPLES):
        examples = shares(groups[0].shape[1])
        means.append([shares(len(group)) @ (examples @ group) for group in groups])
    return list(np.swapaxes(means, 0, 1))


def texts(folder: Path, kind: str) -> list[str]:
    return [row["text"] for row in own_rows(folder / f"{kind}.jsonl")]


def _figures(mean: NDArray[np.float64], resampled: NDArray[np.float64]) -> dict[str, Any]:
    intervals = np.percentile(resampled, [2.5, 97.5], axis=0).T.tolist()
    figures: dict[str, Any] = dict(zip(METRICS, mean.tolist(), strict=True))
    return figures | {"intervals": dict(zip(METRICS, intervals, strict=True))}
