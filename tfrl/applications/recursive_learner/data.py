"""Arithmetic problems: their languages, their splits, and padded batches of them.

A *symbol* is a digit, plus, minus or times, numbered 0 to 12. A *token* is a symbol in one
language, numbered 13 × language + symbol. A problem is an expression in a source language whose
value, modulo 10, is wanted in a target language.
"""

import collections
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from tfrl.applications.recursive_learner.config import MAX_TERMS, RecursiveLearnerConfig
from tfrl.errors import InputError
from tfrl.files.reading import expand_glob, read_lines, visible_files
from tfrl.text.holdout import split_by_hash
from tfrl.text.splits import SPLITS, files_by_split, input_files
from tfrl.training.run_dir import SPLIT_VERSION

_log = logging.getLogger(__name__)

NUM_SYMBOLS = 13
PLUS, MINUS, TIMES = 10, 11, 12
WINDOW = 3  # How many adjacent tokens a reducer turns into one.

_ENGLISH = "zero one two three four five six seven eight nine plus minus times"
_SPELLINGS = {
    "numerals": "0 1 2 3 4 5 6 7 8 9 + - *",
    "english": _ENGLISH,
    "pig_latin": "erozay oneway otway eethray ourfay ivefay ixsay evensay eightway inenay usplay"
    " inusmay imestay",
    "reversed": " ".join(word[::-1] for word in _ENGLISH.split()),
    "spanish": "cero uno dos tres cuatro cinco seis siete ocho nueve más menos por",
    "german": "null eins zwei drei vier fünf sechs sieben acht neun und weniger mal",
    "finnish": "nolla yksi kaksi kolme neljä viisi kuusi seitsemän kahdeksan yhdeksän ynnä miinus"
    " kertaa",
}
LANGUAGES = tuple(_SPELLINGS)
WORDS = [word for words in _SPELLINGS.values() for word in words.split()]  # Indexed by token.
_ALIASES = {"×": TIMES, "x": TIMES, "−": MINUS, "–": MINUS, "mas": WORDS.index("más")}
_TOKENS = {word: token for token, word in enumerate(WORDS)} | _ALIASES
# Each language is held out once as a source, with the next one in this cycle as its target.
_HELD_OUT_CYCLE = ("spanish", "numerals", "english", "reversed", "pig_latin", "german", "finnish")

Answers = dict[tuple[int, ...], int]  # Maps an expression's symbols to its answer.
Rows = list[list[int]]  # Each row has an expression's symbols, and then its answer.
Splits = dict[str, dict[int, Rows]]  # Keyed by the split's name, then by the number of terms.
_OVERSAMPLING = 10  # Draws per expression that is kept, since short ones repeat.
_HELD_OUT_FRACTION = 0.15
_MIN_TO_SPLIT = 3  # A length with fewer expressions has none held out.


class LanguagePair(NamedTuple):
    """The language of an expression and that of its answer, as indices into `LANGUAGES`."""

    source: int
    target: int

    def __str__(self) -> str:
        return f"{LANGUAGES[self.source]} to {LANGUAGES[self.target]}"


def pairs_by_split(num_languages: int) -> dict[str, list[LanguagePair]]:
    """Returns the pairs of each split. With several languages, no two splits share a pair."""
    languages = range(num_languages)
    pairs = [LanguagePair(source, target) for source in languages for target in languages]
    if num_languages == 1:
        return {"train": pairs, "valid": pairs, "test": pairs}
    cycle = [LANGUAGES.index(name) for name in _HELD_OUT_CYCLE if name in LANGUAGES[:num_languages]]
    held_out = [LanguagePair(*pair) for pair in zip(cycle, cycle[1:] + cycle[:1], strict=True)]
    train = [pair for pair in pairs if pair not in held_out]
    return {"train": train, "valid": held_out[:-2], "test": held_out[-2:]}


def parse(text: str) -> tuple[list[int], int]:
    """Returns an expression's symbols and its language, and refuses any other text."""
    words = regex.findall(r"\p{L}+|\d+|\S", text.lower())
    if unknown := [word for word in words if word not in _TOKENS]:
        raise InputError(f"{unknown[0][:20]!r} is no single digit, +, - or *. Write like 8+8*5-8.")
    tokens = [_TOKENS[word] for word in words]
    symbols = [token % NUM_SYMBOLS for token in tokens]
    is_operator = [symbol >= PLUS for symbol in symbols]
    if len(symbols) % 2 == 0 or any(is_operator[::2]) or not all(is_operator[1::2]):
        raise InputError("Digits and operators must alternate, as in 8+8*5-8.")
    if len({token // NUM_SYMBOLS for token in tokens}) > 1:
        raise InputError("The expression mixes languages. Write it in one.")
    return symbols, tokens[0] // NUM_SYMBOLS


def detokenize(tokens: Sequence[int]) -> str:
    """Returns the tokens as words, separated by spaces."""
    return " ".join(WORDS[token] for token in tokens)


def count_terms(symbols: Sequence[int]) -> int:
    """Returns the number of digits in an expression."""
    return len(symbols) // 2 + 1


def calculate(symbols: Sequence[int]) -> int:
    """Returns an expression's value modulo 10, with the usual precedence of operators."""
    total, product = 0, symbols[0]
    for operator, digit in zip(symbols[1::2], symbols[2::2], strict=True):
        if operator == TIMES:
            product *= digit
        else:
            total += product
            product = -digit if operator == MINUS else digit
    return (total + product) % 10


def load_splits(config: RecursiveLearnerConfig, split_version: int = SPLIT_VERSION) -> Splits:
    """Generates or reads the expressions, and splits each length on its own.

    Lengths beyond `maxterms` are only tested: all such expressions of a user's files, or a test
    split's worth of generated ones.
    """
    encoding = config.files.encoding
    if not config.data_path:
        splits = _split_by_shuffle(_generate(config), config)
    elif split_version == 1:
        found = expand_glob(config.data_path)
        files = [f for x in found for f in (visible_files(x, False) if x.is_dir() else [x])]
        splits = _split_by_shuffle(_read_files(files, encoding), config)
    else:
        named = files_by_split(input_files(config.data_path))
        by_split = {name: _read_files(files, encoding) for name, files in named.items()}
        splits = _split_by_hash(by_split, config)
    if empty := [name for name in SPLITS if not splits[name]]:
        raise InputError(
            f"{config.data_path}: the {empty[0]} split is empty. Some length up to"
            f" {config.problems.maxterms} terms needs {_MIN_TO_SPLIT} distinct expressions. Give"
            " more, or raise --maxterms."
        )
    return splits


def _split_by_hash(
    by_split: Mapping[str, Mapping[int, Answers]], config: RecursiveLearnerConfig
) -> Splits:
    """Splits a user's expressions by their files, and by a hash for a split that has no file."""
    splits, dropped = Splits({name: {} for name in SPLITS}), 0
    fractions = {name: _HELD_OUT_FRACTION for name in ("valid", "test") if name not in by_split}
    for terms in sorted({terms for by_terms in by_split.values() for terms in by_terms}):
        train, valid, test = (by_split.get(name, {}).get(terms, {}) for name in SPLITS)
        remaining = sorted(train.keys() - valid.keys() - test.keys())
        dropped += len(train) - len(remaining)
        keys = [str(symbols) for symbols in remaining]
        names = split_by_hash(keys, fractions if len(keys) >= _MIN_TO_SPLIT else {}, config.seed)
        split_of = dict(zip(remaining, names, strict=True))
        split_of |= dict.fromkeys(valid, "valid") | dict.fromkeys(test, "test")
        for symbols, answer in sorted((train | valid | test).items()):
            name = "test" if terms > config.problems.maxterms else split_of[symbols]
            splits[name].setdefault(terms, []).append([*symbols, answer])
    if dropped:
        _log.warning("Dropped %d training expressions that are also held out.", dropped)
    return splits


def _split_by_shuffle(by_terms: Mapping[int, Answers], config: RecursiveLearnerConfig) -> Splits:
    """Splits generated expressions, or those of a run of split version 1, at random."""
    splits = Splits({name: {} for name in SPLITS})
    for terms, answers in sorted(by_terms.items()):
        rows = [[*symbols, answer] for symbols, answer in sorted(answers.items())]
        np.random.default_rng([config.seed, terms, 1]).shuffle(rows)
        held_out = max(round(_HELD_OUT_FRACTION * len(rows)), 1)
        if terms > config.problems.maxterms:
            splits["test"][terms] = rows if config.data_path else rows[:held_out]
        elif len(rows) < _MIN_TO_SPLIT:
            splits["train"][terms] = rows
        else:
            splits["train"][terms] = rows[2 * held_out :]
            splits["valid"][terms] = rows[held_out : 2 * held_out]
            splits["test"][terms] = rows[:held_out]
    return splits


def _generate(config: RecursiveLearnerConfig) -> dict[int, Answers]:
    by_terms, count = {}, config.problems.expressions
    for terms in range(2, max(config.problems.maxterms, config.test_terms) + 1):
        rng = np.random.default_rng([config.seed, terms])
        drawn = rng.integers(PLUS, size=(_OVERSAMPLING * count, 2 * terms - 1))
        drawn[:, 1::2] = rng.integers(PLUS, NUM_SYMBOLS, size=(len(drawn), terms - 1))
        distinct = list(dict.fromkeys(map(tuple, drawn.tolist())))[:count]
        by_terms[terms] = {symbols: calculate(symbols) for symbols in distinct}
    return by_terms


def _read_files(files: Iterable[Path], encoding: str) -> dict[int, Answers]:
    """Reads lines like `8+8*5-8=0`, and refuses two different answers to one expression."""
    by_terms: dict[int, Answers] = collections.defaultdict(dict)
    for path in files:
        unusual_lines = []
        for number, line in enumerate(read_lines(path, encoding), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            try:
                symbols, answer = _parse_equation(line)
                if by_terms[count_terms(symbols)].setdefault(symbols, answer) != answer:
                    raise InputError("An earlier line gives this another answer. Remove one.")
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            if answer != calculate(symbols):
                unusual_lines.append(number)
        if unusual_lines:
            found = f"{path}: {len(unusual_lines)} answers, from line {unusual_lines[0]}"
            _log.warning("%s, are not the value modulo 10. They are learned as given.", found)
    return by_terms


def _parse_equation(line: str) -> tuple[tuple[int, ...], int]:
    left, equals, right = line.partition("=")
    if not equals:
        raise InputError("There is no `=`. Write like 8+8*5-8=0, or start a comment with #.")
    symbols, answer = parse(left)[0], parse(right)[0]
    if len(answer) > 1 or not 2 <= count_terms(symbols) <= MAX_TERMS:
        raise InputError(f"Give 2 to {MAX_TERMS} terms, then `=` and one digit.")
    return tuple(symbols), answer[0]


class Problems(NamedTuple):
    """A batch of B problems, padded to L tokens."""

    tokens: NDArray[np.int32]  # [B, L], with -1 as padding.
    targets: NDArray[np.int32]  # [B], the language that each answer is wanted in.
    answers: NDArray[np.int32]  # [B], as tokens of that language.

    def take(self, indices: NDArray[np.integer]) -> "Problems":
        """Returns the problems with these indices."""
        return Problems(*(array[indices] for array in self))


def make_problems(rows: Rows, pairs: Sequence[LanguagePair], max_terms: int) -> Problems:
    """Poses every expression in every pair of languages, pair by pair, padded to `max_terms`."""
    symbols = np.full((len(rows), max(2 * max_terms - 1, WINDOW)), -1)
    for padded, row in zip(symbols, rows, strict=True):
        padded[: len(row) - 1] = row[:-1]
    answers = np.array([row[-1] for row in rows])
    tokens = [np.where(symbols < 0, -1, symbols + NUM_SYMBOLS * pair.source) for pair in pairs]
    return Problems(
        np.concatenate(tokens, dtype=np.int32),
        np.repeat([pair.target for pair in pairs], len(rows)).astype(np.int32),
        np.concatenate([answers + NUM_SYMBOLS * pair.target for pair in pairs], dtype=np.int32),
    )


class Curriculum:
    """Samples training problems, and unlocks the next length every `period` episodes.

    It does so however well the shorter lengths are solved.
    """

    def __init__(
        self, by_terms: Mapping[int, Rows], pairs: Sequence[LanguagePair], period: int
    ) -> None:
        self._lengths, self._period, self._num_pairs = sorted(by_terms), period, len(pairs)
        rows = [row for terms in self._lengths for row in by_terms[terms]]
        self._problems = make_problems(rows, pairs, self._lengths[-1])
        self._counts = np.array([len(by_terms[terms]) for terms in self._lengths])

    def max_terms(self, episode: int) -> int:
        """Returns the longest length that is unlocked after this many episodes."""
        return self._lengths[min(episode // self._period, len(self._lengths) - 1)]

    def sample(self, episode: int, size: int, rng: np.random.Generator) -> Problems:
        """Returns a batch that is uniform over the unlocked lengths, and padded to the longest."""
        max_terms, counts = self.max_terms(episode), self._counts
        groups = rng.integers(self._lengths.index(max_terms) + 1, size=size)
        rows = (counts.cumsum() - counts)[groups] + rng.integers(counts[groups])
        batch = self._problems.take(rows + counts.sum() * rng.integers(self._num_pairs, size=size))
        return batch._replace(tokens=batch.tokens[:, : 2 * max_terms - 1])
