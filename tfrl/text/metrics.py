"""ROUGE-1, ROUGE-2 and summary-level ROUGE-L, on texts with a sentence per line.

How summaries are written: their length, their repetition, and what is not from the article.
"""

import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from nltk.stem.porter import PorterStemmer
from numpy.typing import NDArray
from rouge_score.rouge_scorer import RougeScorer

from tfrl.errors import InputError
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example
from tfrl.text.patterns import SPACED_CHARACTER, UNSPACED, UNSPACED_CHARACTER

METRICS = ("rouge1", "rouge2", "rougeL")
MEASURES = ("precision", "recall", "f_score")
_LIBRARY_METRICS = ("rouge1", "rouge2", "rougeLsum")
_TOKENS = {
    "perl": regex.compile("[a-z0-9]+"),
    "unicode": regex.compile(rf"(?=[\p{{L}}\p{{N}}]){UNSPACED_CHARACTER}|{SPACED_CHARACTER}+"),
}
_FOREIGN_LETTER = regex.compile(r"[^\P{L}A-Za-z]")
_FOREIGN_SHARE = 0.002  # Of all characters. Italian, which has few accents, is about twice this.
_RESAMPLES = 1000
_LONGEST_SIDE = 5000  # Of the square that two texts' lengths may span: ROUGE-L fills such a table.


@dataclasses.dataclass(frozen=True)
class RougeScores:
    values: NDArray[np.float64]  # [examples, METRICS, MEASURES], in [0, 1].

    def f1(self) -> dict[str, float]:
        """The figures that are reported: mean F1 × 100."""
        return dict(zip(METRICS, (100 * self.values[..., -1].mean(0)).tolist(), strict=True))

    def interval(self) -> NDArray[np.float64]:
        """The means' 95% bootstrap interval over examples, [2, METRICS, MEASURES]."""
        count = len(self.values)
        generator = np.random.default_rng(0)
        means = [
            self.values[generator.integers(count, size=count)].mean(0) for _ in range(_RESAMPLES)
        ]
        return np.asarray(np.percentile(means, [2.5, 97.5], axis=0))


class Rouge:
    """Scores summaries against fixed references, one or more per example."""

    def __init__(
        self, references: Sequence[Sequence[str]], config: RougeConfig | None = None
    ) -> None:
        config = config or RougeConfig()
        self._references = references
        self._stem = config.stem
        self.tokenizer = config.tokenizer
        if self.tokenizer == "auto":
            english = _is_english([text for texts in references for text in texts])
            self.tokenizer = "perl" if english else "unicode"
        self._scorer = RougeScorer(_LIBRARY_METRICS, tokenizer=self)

    def __str__(self) -> str:
        tokens = "Perl ROUGE's" if self.tokenizer == "perl" else "Unicode"
        return f"F1 × 100, {tokens} tokens, {'Porter' if self._stem else 'no'} stemming"

    def tokenize(self, text: str) -> list[str]:
        if self.tokenizer == "unicode":
            text = unicodedata.normalize("NFKC", text)
        tokens: list[str] = _TOKENS[self.tokenizer].findall(text.lower())
        return [_stem(token) for token in tokens] if self._stem else tokens

    def score(self, summaries: Sequence[str]) -> RougeScores:
        """With several references, each metric takes the one that scores best."""
        for number, (summary, others) in enumerate(
            zip(summaries, self._references, strict=True), 1
        ):
            self._check_size(summary, max(others, key=len), number)
        rows = [
            self._scorer.score_multi(references, summary)
            for references, summary in zip(self._references, summaries, strict=True)
        ]
        return RougeScores(
            np.array([[row[name] for name in _LIBRARY_METRICS] for row in rows], float)
        )

    def _check_size(self, summary: str, reference: str, number: int) -> None:
        if len(summary) * len(reference) <= _LONGEST_SIDE**2:  # In characters, which is quick.
            return
        written, wanted = (len(self.tokenize(text)) for text in (summary, reference))
        if written * wanted > _LONGEST_SIDE**2:
            raise InputError(
                f"Example {number} is too long for ROUGE: {written:,} words against {wanted:,},"
                f" where the limit is {_LONGEST_SIDE:,} × {_LONGEST_SIDE:,}. Check that both are"
                " summaries."
            )


def count_words(summaries: Sequence[str]) -> float:
    """The mean length in words, punctuation aside."""
    return float(np.mean([len(unicode_words(summary)) for summary in summaries]))


def unicode_words(text: str) -> list[str]:
    return list(_TOKENS["unicode"].findall(text))


_STEMMER = PorterStemmer()


@functools.lru_cache(2**17)
def _stem(token: str) -> str:
    """Perl ROUGE leaves words of up to three letters alone."""
    return str(_STEMMER.stem(token)) if len(token) > 3 and token.isascii() else token


def _is_english(texts: list[str]) -> bool:
    """Whether Perl's tokens lose little overall, and no text whole."""
    foreign = [len(_FOREIGN_LETTER.findall(text)) for text in texts]
    if any(
        n and not _TOKENS["perl"].search(t.lower()) for n, t in zip(foreign, texts, strict=True)
    ):
        return False
    return sum(foreign) <= _FOREIGN_SHARE * sum(map(len, texts))


class NgramStats(NamedTuple):
    words: float  # The mean. The rest are shares of all n-grams of their size.
    repeated_words: float
    repeated_triples: float
    novel_words: float
    novel_pairs: float
    novel_triples: float


def ngram_stats(articles: Sequence[str], summaries: Sequence[str]) -> NgramStats:
    total, repeated, novel = np.zeros((3, 3))
    for article, summary in zip(articles, summaries, strict=True):
        source, written = unicode_words(article.lower()), unicode_words(summary.lower())
        for index in range(3):
            known, grams = set(_grams(source, index + 1)), _grams(written, index + 1)
            total[index] += len(grams)
            repeated[index] += len(grams) - len(set(grams))
            novel[index] += sum(gram not in known for gram in grams)
    total = np.maximum(total, 1)
    return NgramStats(
        count_words(summaries), *(repeated / total)[::2].tolist(), *(novel / total).tolist()
    )


def _grams(words: list[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(size)), strict=False))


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
