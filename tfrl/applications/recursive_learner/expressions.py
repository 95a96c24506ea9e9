"""Expressions and their answers, generated or read, and split by length."""

import collections
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tfrl.applications.recursive_learner.config import MOST_TERMS, RunConfig
from tfrl.applications.recursive_learner.languages import MINUS, PLUS, SYMBOLS, TIMES, parse
from tfrl.errors import InputError
from tfrl.files.reading import expand_glob, read_lines, visible_files
from tfrl.text.splits import SPLITS, files_by_split, input_files, split_by_hash
from tfrl.training.solo import SPLIT_VERSION

_log = logging.getLogger(__name__)

Answers = dict[tuple[int, ...], int]  # By an expression's symbols.
Rows = list[list[int]]  # Each has an expression's symbols, then its answer.
Corpus = dict[str, dict[int, Rows]]  # By split, then by terms.
_DRAWS_PER_KEPT, _HELD_OUT_SHARE, _FEWEST = 10, 0.15, 3


def value(symbols: Sequence[int]) -> int:
    """With the usual precedence, modulo 10."""
    total, product = 0, symbols[0]
    for operator, digit in zip(symbols[1::2], symbols[2::2], strict=True):
        if operator == TIMES:
            product *= digit
        else:
            total, product = total + product, -digit if operator == MINUS else digit
    return (total + product) % 10


def corpus(config: RunConfig, split_version: int = SPLIT_VERSION) -> Corpus:
    """Lengths beyond `maxterms` are only tested: all that a file has, or a generated test split."""
    encoding = config.files.encoding
    if not config.data_path:
        splits = _shuffled(_drawn(config), config)
    elif split_version == 1:
        found = expand_glob(config.data_path)
        files = [f for x in found for f in (visible_files(x, False) if x.is_dir() else [x])]
        splits = _shuffled(_read(files, encoding), config)
    else:
        named = files_by_split(input_files(config.data_path))
        splits = _hashed({name: _read(some, encoding) for name, some in named.items()}, config)
    if empty := [name for name in SPLITS if not splits[name]]:
        raise InputError(
            f"{config.data_path}: the {empty[0]} split is empty. Some length up to"
            f" {config.task.maxterms} terms needs {_FEWEST} distinct expressions. Give more, or"
            " raise --maxterms."
        )
    return splits


def _hashed(named: Mapping[str, Mapping[int, Answers]], config: RunConfig) -> Corpus:
    """Splits a user's expressions by their files, and by a hash for a split that has none."""
    splits, dropped = Corpus({name: {} for name in SPLITS}), 0
    fractions = {name: _HELD_OUT_SHARE for name in ("valid", "test") if name not in named}
    for terms in sorted({terms for by_terms in named.values() for terms in by_terms}):
        given = {name: named.get(name, {}).get(terms, {}) for name in SPLITS}
        own = sorted(given["train"].keys() - given["valid"].keys() - given["test"].keys())
        dropped += len(given["train"]) - len(own)
        held = fractions if len(own) >= _FEWEST else {}
        names = split_by_hash([str(symbols) for symbols in own], held, config.seed)
        split_of = dict(zip(own, names, strict=True))
        split_of |= dict.fromkeys(given["valid"], "valid") | dict.fromkeys(given["test"], "test")
        for symbols, answer in sorted((given["train"] | given["valid"] | given["test"]).items()):
            name = "test" if terms > config.task.maxterms else split_of[symbols]
            splits[name].setdefault(terms, []).append([*symbols, answer])
    if dropped:
        _log.warning("Dropped %d training expressions that are also held out.", dropped)
    return splits


def _shuffled(by_terms: Mapping[int, Answers], config: RunConfig) -> Corpus:
    """Splits each length at random: generated expressions, or a run's of split version 1."""
    task, splits = config.task, Corpus({name: {} for name in SPLITS})
    for terms, answers in sorted(by_terms.items()):
        rows = [[*symbols, answer] for symbols, answer in sorted(answers.items())]
        np.random.default_rng([config.seed, terms, 1]).shuffle(rows)
        held = max(round(_HELD_OUT_SHARE * len(rows)), 1)
        if terms > task.maxterms:
            splits["test"][terms] = rows if config.data_path else rows[:held]
        elif len(rows) < _FEWEST:
            splits["train"][terms] = rows
        else:
            parts = rows[2 * held :], rows[held : 2 * held], rows[:held]
            for name, part in zip(SPLITS, parts, strict=True):
                splits[name][terms] = part
    return splits


def _drawn(config: RunConfig) -> dict[int, Answers]:
    by_terms, most = {}, config.task.expressions
    for terms in range(2, max(config.task.maxterms, config.test_terms) + 1):
        random = np.random.default_rng([config.seed, terms])
        drawn = random.integers(PLUS, size=(_DRAWS_PER_KEPT * most, 2 * terms - 1))
        drawn[:, 1::2] = random.integers(PLUS, SYMBOLS, size=(len(drawn), terms - 1))
        distinct = list(dict.fromkeys(map(tuple, drawn.tolist())))[:most]
        by_terms[terms] = {symbols: value(symbols) for symbols in distinct}
    return by_terms


def _read(files: Iterable[Path], encoding: str) -> dict[int, Answers]:
    by_terms: dict[int, Answers] = collections.defaultdict(dict)
    for path in files:
        read_into(by_terms, path, encoding)
    return by_terms


def read_into(by_terms: dict[int, Answers], path: Path, encoding: str) -> None:
    unusual = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            symbols, answer = _equation(line)
            if by_terms[len(symbols) // 2 + 1].setdefault(symbols, answer) != answer:
                raise InputError("An earlier line gives this another answer. Remove one.")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        unusual += [number] * (answer != value(symbols))
    if unusual:
        _log.warning(
            "%s: %d answers, from line %d, are not the value modulo 10. They are learnt as given.",
            *(path, len(unusual), unusual[0]),
        )


def _equation(line: str) -> tuple[tuple[int, ...], int]:
    left, equals, right = line.partition("=")
    if not equals:
        raise InputError("There is no `=`. Write like 8+8*5-8=0, or start a comment with #.")
    symbols, answer = parse(left)[0], parse(right)[0]
    if len(answer) > 1 or not 2 <= len(symbols) // 2 + 1 <= MOST_TERMS:
        raise InputError(f"Give 2 to {MOST_TERMS} terms, then `=` and one digit.")
    return tuple(symbols), answer[0]
