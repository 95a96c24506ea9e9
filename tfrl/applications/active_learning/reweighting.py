"""How much each labelled sequence counts in a reward, so that rewards speak for a target set."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfrl.applications.active_learning.sheet import Sentence, word_of

Weigh = Callable[[Sequence[Sentence]], Any]  # Into weights that add up to 1.


def weigher(method: str, target: Sequence[Sentence]) -> Weigh:
    counts = collections.Counter(map(text_of, target))
    centre: dict[str, float] = collections.defaultdict(float)
    for text in counts.elements() if method == "ngrams" else ():
        for gram, value in _unit_grams(text).items():
            centre[gram] += value / len(target)

    def weigh(sentences: Sequence[Sentence]) -> Any:
        texts, weights = list(map(text_of, sentences)), np.ones(len(sentences))
        if method == "frequency" and any(counts[text] for text in texts):
            own = collections.Counter(texts)
            weights = np.array([counts[text] / own[text] for text in texts])
        elif method == "ngrams":  # The mean cosine with the targets is one product with their mean.
            grams = (_unit_grams(text).items() for text in texts)
            weights = np.exp([sum(x * centre.get(gram, 0) for gram, x in some) for some in grams])
        return weights / weights.sum()

    return weigh


def text_of(sentence: Sentence) -> str:
    return " ".join(map(word_of, sentence.tokens))


def _unit_grams(text: str) -> dict[str, float]:
    grams = collections.Counter(text[i : i + n] for n in (3, 4) for i in range(len(text) - n + 1))
    norm = np.linalg.norm(list(grams.values())).item()
    return {gram: count / norm for gram, count in grams.items()}
