"""Metrics of summaries: ROUGE, the Lead baseline that ROUGE tunes, and n-gram statistics.

ROUGE is Lin's (2004, "ROUGE: A Package for Automatic Evaluation of Summaries"). ROUGE-L is the
summary-level kind of its section 3.2, so texts must have one sentence on each line.
"""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example
from tfrl.text.vocabulary import SPACED_CHARACTER, UNSPACED, UNSPACED_CHARACTER

METRICS = ("rouge1", "rouge2", "rougeL")
_LIBRARY_METRICS = ("rouge1", "rouge2", "rougeLsum")
_PERL_WORD = regex.compile("[a-z0-9]+")
_UNICODE_WORD = regex.compile(rf"(?=[\p{{L}}\p{{N}}]){UNSPACED_CHARACTER}|{SPACED_CHARACTER}+")
_FOREIGN_LETTER = regex.compile(r"[^\P{L}A-Za-z]")
_MAX_FOREIGN_SHARE = 0.002  # Of all characters. Italian, which has few accents, has twice this.
_RESAMPLES = 1000
_MAX_WORDS = 5000  # ROUGE-L fills a table of two texts' lengths, which may have this many squared.

_LEAD_WORD = regex.compile(rf"\s*(?:{UNSPACED_CHARACTER}|[^\s{UNSPACED}]+)")
_SENTENCE_BREAK = regex.compile(r"""(?<=[.!?]["'”’)]?)\s+|(?<=[。！？])\s*|(?<!\s)\s*\n\s*""")
_MAX_LEAD = 10_000  # The characters of a Lead summary, and of a reference that tunes it.
# ROUGE-L costs the square of a length. These bound the references that tune Lead, and so the time.
_TUNING_CHARACTERS, _TUNING_SQUARES = 100_000, 10**8


class RougeScores(NamedTuple):
    """Each example's ROUGE scores."""

    values: NDArray[np.float64]  # [examples, METRICS, 3]: precision, recall and F1, in [0, 1].

    def f1(self) -> dict[str, float]:
        """Returns each metric's mean F1 × 100, which is how papers report it."""
        return dict(zip(METRICS, (100 * self.values[..., -1].mean(0)).tolist(), strict=True))

    def interval(self) -> NDArray[np.float64]:
        """Returns the means' 95% bootstrap interval over examples, [2, METRICS, 3]."""
        count, rng = len(self.values), np.random.default_rng(0)
        means = [self.values[rng.integers(count, size=count)].mean(0) for _ in range(_RESAMPLES)]
        return np.asarray(np.percentile(means, [2.5, 97.5], axis=0))


class Rouge:
    """Scores summaries against fixed references, of which each example has one or more.

    Attributes:
        tokenizer: "perl" or "unicode". The setting "auto" chooses by the references' language.
    """

    def __init__(
        self, references: Sequence[Sequence[str]], config: RougeConfig | None = None
    ) -> None:
        from rouge_score.rouge_scorer import RougeScorer  # It imports NLTK.

        config = config or RougeConfig()
        self._references, self._stem = references, config.stem
        self.tokenizer = config.tokenizer
        if self.tokenizer == "auto":
            is_english = _is_english([text for texts in references for text in texts])
            self.tokenizer = "perl" if is_english else "unicode"
        self._scorer = RougeScorer(_LIBRARY_METRICS, tokenizer=self)

    def __str__(self) -> str:
        tokens = "Perl ROUGE's" if self.tokenizer == "perl" else "Unicode"
        return f"F1 × 100, {tokens} tokens, {'Porter' if self._stem else 'no'} stemming"

    def tokenize(self, text: str) -> list[str]:
        """Returns the lower-case words that are compared. `RougeScorer` calls this."""
        if self.tokenizer == "unicode":
            words: list[str] = _UNICODE_WORD.findall(unicodedata.normalize("NFKC", text).lower())
        else:
            words = _PERL_WORD.findall(text.lower())
        return [stem(word) for word in words] if self._stem else words

    def score(self, summaries: Sequence[str]) -> RougeScores:
        """Scores one summary per example. Each metric takes the reference that scores best."""
        pairs = list(zip(self._references, summaries, strict=True))
        for number, (references, summary) in enumerate(pairs, 1):
            self._check_size(summary, max(references, key=len), number)
        rows = [self._scorer.score_multi(references, summary) for references, summary in pairs]
        return RougeScores(np.array([[row[m] for m in _LIBRARY_METRICS] for row in rows], float))

    def _check_size(self, summary: str, reference: str, number: int) -> None:
        if len(summary) * len(reference) <= _MAX_WORDS**2:  # Counting characters is quick.
            return
        summary_words, reference_words = len(self.tokenize(summary)), len(self.tokenize(reference))
        if summary_words * reference_words > _MAX_WORDS**2:
            raise InputError(
                f"Example {number} is too long for ROUGE: {summary_words:,} words against"
                f" {reference_words:,}, where the limit is {_MAX_WORDS:,} × {_MAX_WORDS:,}. Check"
                " that both are summaries."
            )


@functools.lru_cache(2**17)
def stem(word: str) -> str:
    """Returns a word's Porter stem. As in Perl ROUGE, words of up to three letters stay whole."""
    return str(_stemmer().stem(word)) if len(word) > 3 and word.isascii() else word


@functools.cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer  # NLTK takes over a second to import.

    return PorterStemmer()


def _is_english(texts: list[str]) -> bool:
    """Tells whether Perl ROUGE's tokenizer would drop few letters, and no text entirely."""
    foreign = [len(_FOREIGN_LETTER.findall(text)) for text in texts]
    if any(n and not _PERL_WORD.search(t.lower()) for n, t in zip(foreign, texts, strict=True)):
        return False
    return sum(foreign) <= _MAX_FOREIGN_SHARE * sum(map(len, texts))


class Lead(NamedTuple):
    """The Lead baseline. Called with an article, it returns the first `size` words or sentences."""

    size: int
    unit: str  # "word" or "sentence"

    def __str__(self) -> str:
        return f"first {self.size} {self.unit}{'s' if self.size > 1 else ''}"

    def __call__(self, article: str) -> str:
        article = article[:_MAX_LEAD].rstrip()
        if self.unit == "sentence":
            return "\n".join(_SENTENCE_BREAK.split(article, self.size)[: self.size])
        words = itertools.islice(_LEAD_WORD.finditer(article), self.size)
        return " ".join("".join(word[0] for word in words).split())


def best_lead(examples: Sequence[Example]) -> tuple[Lead, dict[str, float]]:
    """Returns the Lead with the highest ROUGE-L, and its F1 scores on the examples that chose it.

    It is found by hill climbing, from one sentence and from the summaries' median number of words.
    Of a large corpus, evenly spaced examples are used.
    """
    sizes = np.minimum([len(example.abstract) for example in examples], _MAX_LEAD)
    stride = 1 + max(sizes.sum() // _TUNING_CHARACTERS, sizes @ sizes // _TUNING_SQUARES)
    sample = examples[::stride]
    references = [example.abstract[:_MAX_LEAD].rstrip() for example in sample]
    rouge = Rouge([[reference] for reference in references])

    @functools.cache
    def scores(lead: Lead) -> dict[str, float]:
        return rouge.score([lead(example.article) for example in sample]).f1()

    def rouge_l(lead: Lead) -> float:
        return scores(lead)["rougeL"]

    median = max(1, int(np.median([len(_LEAD_WORD.findall(text)) for text in references])))
    starts = (Lead(median, "word"), Lead(1, "sentence"))
    best = max((_hill_climb(start, rouge_l) for start in starts), key=rouge_l)
    return best, scores(best)


def _hill_climb(lead: Lead, score: Callable[[Lead], float]) -> Lead:
    while True:
        moves = (0, -1, 1, -(lead.size // 3), lead.size // 2)
        best = max((Lead(max(1, lead.size + move), lead.unit) for move in moves), key=score)
        if best == lead:
            return lead
        lead = best


def count_words(summaries: Sequence[str]) -> float:
    """Returns the summaries' mean length in words. Punctuation does not count."""
    return float(np.mean([len(_UNICODE_WORD.findall(summary)) for summary in summaries]))


class NgramStats(NamedTuple):
    """Summaries' mean length, and the shares of their n-grams that are repeated or novel.

    An n-gram is repeated if its summary had it before, and novel if its article lacks it.
    """

    words: float
    repeated_words: float
    repeated_triples: float
    novel_words: float
    novel_pairs: float
    novel_triples: float


def ngram_stats(articles: Sequence[str], summaries: Sequence[str]) -> NgramStats:
    """Measures how much summaries repeat themselves, and how much of them is not copied."""
    total, repeated, novel = np.zeros((3, 3))  # Each has unigrams, bigrams and trigrams.
    for texts in zip(articles, summaries, strict=True):
        article, summary = (_UNICODE_WORD.findall(text.lower()) for text in texts)
        for index, n in enumerate((1, 2, 3)):
            copyable, ngrams = set(_ngrams(article, n)), _ngrams(summary, n)
            total[index] += len(ngrams)
            repeated[index] += len(ngrams) - len(set(ngrams))
            novel[index] += len([ngram for ngram in ngrams if ngram not in copyable])
    repeats, novelty = (np.array([repeated, novel]) / np.maximum(total, 1)).tolist()
    return NgramStats(count_words(summaries), repeats[0], repeats[2], *novelty)


def _ngrams(words: list[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(n)), strict=False))
