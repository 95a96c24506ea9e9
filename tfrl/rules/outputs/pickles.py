"""The pickles that the original's scripts read, also in Python 2. tfrl never reads one."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.files.writing import replacing
from tfrl.rules.data.graph import Floats
from tfrl.rules.outputs.weights import Body
from tfrl.rules.scoring.attention import Attention


class _Array:
    """Unpickles as an array in any NumPy. An array's own pickle needs the version that wrote it."""

    def __init__(self, values: Floats) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self._values.tolist(),)


def _write(path: Path, content: Any) -> None:
    with replacing(path) as file:
        pickle.dump(content, file, protocol=2)


def write_results(
    folder: Path, epochs: Sequence[Mapping[str, Floats]], splits: Sequence[str]
) -> None:
    content = [
        [[epoch[f"{split}/{name}"].tolist() for name in ("loss", "in_top")] for epoch in epochs]
        for split in splits
    ]
    _write(folder / "results.pckl", content)


def write_rules(folder: Path, rules: Mapping[int, dict[Body, float]], attention: Attention) -> None:
    listed = {q: [(list(body), w) for body, w in found.items()] for q, found in rules.items()}
    operators, memories = {}, {}
    for query in rules:
        steps = attention.operators[query]
        if attention.components == 1 and not steps[..., -1].any():
            # Neural-LP's layout: no identity, and a last step that applies no operator.
            steps = np.pad(steps[0, :, :-1], [(0, 1), (0, 0)])
        operators[query] = _Array(steps)
        memories[query] = [_Array(row[: t + 1]) for t, row in enumerate(attention.memories[query])]
    _write(folder / "rules.pckl", listed)
    _write(folder / "attentions.pckl", [operators, memories])


def write_vocabulary(folder: Path, embedding: Floats, words: Sequence[str]) -> None:
    labels = {word: row for row, word in enumerate(words)}
    _write(folder / "vocab_embed.pckl", {"embedding": _Array(embedding), "labels": labels})
