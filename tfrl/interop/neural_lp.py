"""The flags and output files of the original Neural-LP (Yang, Yang and Cohen, 2017).

Its scripts can read the files that are written here, the pickles also in Python 2. tfrl never loads
a pickle.

`test_predictions.txt` has a line per test question: the query, the answer, the start entity, the
entities ahead of the answer, and the answer. That format cannot tell ties. So tfrl continues the
line of an answer that has ties with the tied entities, and ends it in the answer once more. Wrong
entities that are too many to list are counted in a cell before that, like
`0 more ahead; 40912 more tied`.
"""

import contextlib
import csv
import dataclasses
import io
import pickle
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.reading import read_text
from tfrl.files.tables import csv_rows
from tfrl.files.writing import replacing, write_text
from tfrl.settings import Settings, setting

Floats = NDArray[np.floating[Any]]

_PREDICTION_FILES = ("test_predictions.txt", "test_preds_and_probs.txt")
# The files that describe one model, and that a flag can turn off.
MODEL_FILES = ("rules.txt", "rules.pckl", "attentions.pckl", "vocab_embed.pckl", *_PREDICTION_FILES)
_SPLITS = ("train", "valid", "test")
_UNLISTED = re.compile(r"([0-9]{1,12}) more ahead; ([0-9]{1,12}) more tied")


class OutputFlags(Settings):
    """The flags that choose among the original's output files."""

    no_preds: bool = setting(False, "Write no test_predictions.txt.")
    max_preds: int = setting(
        5000,
        "A line of test_predictions.txt lists at most this many entities ahead of the answer, and"
        " at most this many tied with it.",
        at_least=1,
    )
    get_phead: bool = setting(False, "Also write test_preds_and_probs.txt.")
    get_vocab_embed: bool = setting(False, "Write vocab_embed.pckl.")


def write_options(folder: Path, flags: Mapping[str, object]) -> None:
    """Writes `option.txt`, which lists every flag."""
    write_text(folder / "option.txt", "".join(f"{k}, {x}\n" for k, x in sorted(flags.items())))


def write_log(folder: Path, epochs: Sequence[Mapping[str, float]], ending: str = "") -> None:
    """Writes `log.txt` from each epoch's metrics, which are named like `valid/mrr`."""
    lines = (
        f"Epoch {number} mode {split} Loss {epoch[f'{split}/loss']:.4f}"
        f" In top {epoch[f'{split}/in_top']:.4f}. MRR {epoch[f'{split}/mrr']:.4f}.\n"
        for number, epoch in enumerate(epochs, 1)
        for split in _SPLITS
    )
    write_text(folder / "log.txt", "".join(lines) + ending)


def write_results(folder: Path, epochs: Sequence[Mapping[str, Floats]]) -> None:
    """Writes `results.pckl` from each epoch's values per question, named like `valid/loss`."""
    content = [
        [[epoch[f"{split}/{name}"].tolist() for name in ("loss", "in_top")] for epoch in epochs]
        for split in _SPLITS
    ]
    _write_pickle(folder / "results.pckl", content)


def with_inverses(names: Sequence[str], relations: Sequence[str]) -> list[str]:
    """Returns `names`, and then the names of their inverses.

    Those begin with `inv_`, which is made longer while one of the `relations` begins with it.
    """
    prefix = "inv_"
    while any(relation.startswith(prefix) for relation in relations):
        prefix += "_"
    return [*names, *(prefix + name for name in names)]


def write_rules(
    folder: Path,
    rules: Mapping[int, Mapping[tuple[int, ...], float]],
    query_names: Sequence[str],
    operator_names: Sequence[str],
) -> None:
    """Writes `rules.txt` and `rules.pckl` from the weight of each query's rule bodies.

    A rule reads `uncle(C, A) <-- father(B, A), brother(C, B)`, where A is the start entity.
    """
    letters, lines = string.ascii_uppercase, []
    for query, weights in rules.items():
        best = max(weights.values(), default=0.0)
        for body, weight in weights.items():
            head = f"{query_names[query]}({letters[len(body) or 1]}, A)"
            atoms = ", ".join(
                f"{operator_names[k]}({letters[n + 1]}, {letters[n]})" for n, k in enumerate(body)
            )
            rule = f"{head} <-- {atoms or 'equal(B, A)'}"
            lines.append(f"{weight:.3f} ({weight / best:.3f})\t{rule}\n")
    write_text(folder / "rules.txt", "".join(lines))
    listed = {q: [(list(body), w) for body, w in found.items()] for q, found in rules.items()}
    _write_pickle(folder / "rules.pckl", listed)


def write_attention(
    folder: Path, queries: Iterable[int], operators: Floats, memories: Floats
) -> None:
    """Writes these queries' `operators` [Q, L, H, K + 1] and `memories` [Q, H + 1, H + 1]."""
    over_operators, over_memories = {}, {}
    for query in queries:
        steps = operators[query]
        if len(steps) == 1 and not steps[..., -1].any():
            # Neural-LP's layout has no identity, and a last step that applies no operator.
            steps = np.pad(steps[0, :, :-1], [(0, 1), (0, 0)])
        over_operators[query] = _Array(steps)
        over_memories[query] = [_Array(row[: t + 1]) for t, row in enumerate(memories[query])]
    _write_pickle(folder / "attentions.pckl", [over_operators, over_memories])


def write_vocabulary(folder: Path, embedding: Floats, words: Sequence[str]) -> None:
    """Writes `vocab_embed.pckl`: the embedding table, and each word's row in it."""
    labels = {word: row for row, word in enumerate(words)}
    _write_pickle(folder / "vocab_embed.pckl", {"embedding": _Array(embedding), "labels": labels})


@dataclasses.dataclass
class _Array:
    """Unpickles as an array in any NumPy. An array's own pickle needs the version that wrote it."""

    values: Floats

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.values.tolist(),)


def _write_pickle(path: Path, content: object) -> None:
    with replacing(path) as file:
        pickle.dump(content, file, protocol=2)


class Prediction(NamedTuple):
    """One line of `test_predictions.txt`."""

    query: str
    answer: str
    start: str
    ahead: list[str]  # The best comes first.
    tied: list[str]
    unlisted: tuple[int, ...]  # How many more wrong entities are ahead, and how many are tied.
    lists_ties: bool  # Whether it has the part for ties, which is empty if they were broken.
    score: float = 0.0  # Only `test_preds_and_probs.txt` holds it.


def write_predictions(folder: Path, lines: Iterable[Prediction], with_scores: bool) -> None:
    """Writes `test_predictions.txt`, and `with_scores` also `test_preds_and_probs.txt`."""
    names = _PREDICTION_FILES if with_scores else _PREDICTION_FILES[:1]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(replacing(folder / name)) for name in names]
        for line in lines:
            cells = [line.query, line.answer, line.start, *line.ahead, line.answer]
            if any(line.unlisted):
                counts = "{} more ahead; {} more tied".format(*line.unlisted)
                cells += [*line.tied, counts, line.answer]
            elif line.lists_ties:
                cells += [*line.tied, line.answer]
            csv.writer(text := io.StringIO()).writerow(cells)
            for file, ending in zip(files, ("\n", f",{line.score!r}\n"), strict=False):
                file.write((text.getvalue().removesuffix("\r\n") + ending).encode())


def read_predictions(path: Path) -> Iterator[tuple[str, Prediction]]:
    """Yields each line of a `test_predictions.txt`, after its place for error messages."""
    place, remedy = "", f"Give a {_PREDICTION_FILES[0]}."
    for number, cells in csv_rows(read_text(path), ",", path):
        place = f"{path}, line {number}"
        if len(cells) < 4 or cells[1] != cells[-1]:
            raise InputError(f"{place}: not query, answer, start, ..., answer. {remedy}")
        query, answer, start = cells[:3]
        middle = cells.index(answer, 3)
        ahead, tied, unlisted = cells[3:middle], cells[middle + 1 : -1], (0, 0)
        if tied and (match := _UNLISTED.fullmatch(tied[-1])):
            tied, unlisted = tied[:-1], (int(match[1]), int(match[2]))
        lists_ties = middle < len(cells) - 1
        yield place, Prediction(query, answer, start, ahead, tied, unlisted, lists_ties)
    if not place:
        raise InputError(f"{path}: no predictions. {remedy}")
