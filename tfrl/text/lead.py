"""The Lead baseline: an article's first words or sentences."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import regex

from tfrl.text.examples import UNSPACED, UNSPACED_CHARACTER, Example
from tfrl.text.rouge import Rouge

_WORD = regex.compile(rf"\s*(?:{UNSPACED_CHARACTER}|[^\s{UNSPACED}]+)")
_SENTENCE_BREAK = regex.compile(r"""(?<=[.!?]["'”’)]?)\s+|(?<=[。！？])\s*|(?<!\s)\s*\n\s*""")
_LONGEST = 10_000  # Characters of a Lead, and of a reference that chooses one.
# ROUGE-L takes the square of a length. These bound the references that choose, and so the time.
_TUNING_CHARACTERS, _TUNING_SQUARES = 100_000, 10**8


class Lead(NamedTuple):
    size: int
    unit: str  # "word" or "sentence"

    def __str__(self) -> str:
        return f"first {self.size} {self.unit}{'s' if self.size > 1 else ''}"

    def __call__(self, article: str) -> str:
        article = article[:_LONGEST].rstrip()
        if self.unit == "sentence":
            return "\n".join(_SENTENCE_BREAK.split(article, self.size)[: self.size])
        words = itertools.islice(_WORD.finditer(article), self.size)
        return " ".join("".join(word[0] for word in words).split())


def best_lead(examples: Sequence[Example]) -> tuple[Lead, dict[str, float]]:
    """The size and unit with the highest ROUGE-L, and their ROUGE on the examples that decided.

    It is found by climbing from a likely size.
    """
    sizes = np.minimum([len(example.abstract) for example in examples], _LONGEST)
    stride = 1 + max(sizes.sum() // _TUNING_CHARACTERS, sizes @ sizes // _TUNING_SQUARES)
    examples = [e._replace(abstract=e.abstract[:_LONGEST].rstrip()) for e in examples[::stride]]
    rouge = Rouge([[example.abstract] for example in examples])

    @functools.cache
    def figures(lead: Lead) -> dict[str, float]:
        return rouge.score([lead(example.article) for example in examples]).f1()

    def score(lead: Lead) -> float:
        return figures(lead)["rougeL"]

    usual = max(1, int(np.median([len(_WORD.findall(e.abstract)) for e in examples])))
    best = max(_climb(Lead(usual, "word"), score), _climb(Lead(1, "sentence"), score), key=score)
    return best, figures(best)


def _climb(lead: Lead, score: Callable[[Lead], float]) -> Lead:
    while True:
        moves = (0, -1, 1, -(lead.size // 3), lead.size // 2)
        best = max((Lead(max(1, lead.size + move), lead.unit) for move in moves), key=score)
        if best == lead:
            return lead
        lead = best
