"""Sequences for tagging: reads them, divides them into four shares, and encodes them as ids."""

import collections
import itertools
import logging
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from tfrl.applications.active_learning.config import ActiveLearningConfig
from tfrl.errors import InputError
from tfrl.files.reading import expand_glob, read_lines, suffix, visible_files
from tfrl.text import holdout, splits
from tfrl.text.sources import format_of
from tfrl.training.run_dir import SPLIT_VERSION

_log = logging.getLogger(__name__)

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]
Indices = Sequence[int] | Ints  # Of sequences in a corpus.

NUM_OFFSETS = 3  # The previous, the current and the next word are a token's features.
_NUMBER = regex.compile(r"[-+]?[.,]?\d[\d.,]*")
_MIN_SHARE = 8
_AMPLE_SHARE = 40  # A share that the hash leaves smaller than this borrows from the others.
_SHARE_WEIGHTS = {"train": 2, "deployment": 2, "valid": 2, "test": 1}  # Their relative sizes.


class Sentence(NamedTuple):
    """A sequence of tokens, with its labels if it has any."""

    tokens: tuple[str, ...]
    labels: tuple[str, ...] = ()  # One for each token, or none if it is unlabelled.


def normalize_token(token: str) -> str:
    """Returns `<number>` for a number, and any other token as it is."""
    return "<number>" if _NUMBER.fullmatch(token) else token


def normalized_text(sentence: Sentence) -> str:
    """Returns a sequence's normalized tokens, separated by spaces."""
    return " ".join(map(normalize_token, sentence.tokens))


def labels_by_frequency(sentences: Sequence[Sentence]) -> list[str]:
    """Returns the distinct labels, most frequent first and then in alphabetical order."""
    counts = collections.Counter(label for sentence in sentences for label in sentence.labels)
    return sorted(counts, key=lambda label: (-counts[label], label))


def read_columns(path: Path, encoding: str, is_labelled: bool) -> list[Sentence]:
    """Reads a file whose lines have a token first and its label last. Blank lines end sequences."""
    rows = [line.split() for line in read_lines(path, encoding)]
    rows = [[] if row[:1] == ["-DOCSTART-"] else row for row in rows]
    widths = collections.Counter(len(row) for row in rows if row)
    usual = max(widths, key=widths.__getitem__, default=2)
    if is_labelled and usual == 1:
        raise InputError(
            f"{path}: no labels. Put a token and its label on each line, with a space."
        )
    numbered = itertools.groupby(enumerate(rows, 1), lambda each: bool(each[1]))
    blocks = [dict(block) for has_tokens, block in numbered if has_tokens]  # Rows by line number.
    labels = collections.Counter(row[-1] for row in rows if row)
    own_widths = [statistics.mode(map(len, block.values())) for block in blocks]
    may_be_plain_text = len(widths) == 1 and usual > 1 and len(blocks) in (1, widths[usual])
    if not is_labelled and may_be_plain_text:
        raise InputError(
            f"{path}: its lines may be whole sequences, or tokens with other columns. Give"
            " --pool_format=lines, or keep only the token on each line."
        )
    for block, own in zip(blocks, own_widths, strict=True):
        # `token label` may be appended to a CoNLL file that has more columns.
        may_differ = is_labelled and own > 1 and own in (own_widths[0], 2)
        is_title = len(block) == 1 and all(labels[row[-1]] == 1 for row in block.values())
        width = own if may_differ and not is_title else usual
        if number := next((n for n, row in block.items() if len(row) != width), 0):
            remedy = "put a blank line between two sequences"
            if not is_labelled:
                remedy = "give --pool_format=lines for a sequence per line"
            raise InputError(
                f"{path}, line {number}: {len(block[number])} columns, where most lines have"
                f" {width}. Fix or remove it, or {remedy}."
            )
    if is_labelled and len(widths) > 1:
        _check_short_rows(path, blocks, max(widths))
    tables = (list(zip(*block.values(), strict=True)) for block in blocks)
    return [Sentence(columns[0], columns[-1] if is_labelled else ()) for columns in tables]


def _check_short_rows(path: Path, blocks: Sequence[dict[int, list[str]]], width: int) -> None:
    """Refuses a sequence that has lost its labels, so that its rows end in another column."""
    whole = [row for block in blocks for row in block.values() if len(row) == width]
    never_labels = {x for row in whole for x in row[1:-1]} - {row[-1] for row in whole}
    for block in blocks:
        if 2 * sum(row[-1] in never_labels for row in block.values()) >= len(block):
            raise InputError(
                f"{path}, line {min(block)}: this sequence's lines end in what others have before"
                " their labels. Add its labels as the last column."
            )


def column_files(pattern: str) -> list[Path]:
    """Returns the files of a path, glob or folder, and refuses other formats such as JSON."""
    files = splits.input_files(pattern)
    if not files:
        raise InputError(f"{pattern}: no file is here. Give a file, or a glob in quotes.")
    if other := next((file for file in files if format_of(file) and suffix(file) != ".tsv"), None):
        raise InputError(f"{other}: not columns of text. Save it with a token on each line.")
    return files


def read_labelled(files: Iterable[Path], encoding: str) -> list[Sentence]:
    """Returns the labelled sequences of these column files, in order."""
    return [sentence for file in files for sentence in read_columns(file, encoding, True)]


def read_unlabelled(pattern: str, config: ActiveLearningConfig, fewest: int = 2) -> list[Sentence]:
    """Reads at least `fewest` sequences in `config.pool_format`, and ignores any labels."""
    files, encoding = column_files(pattern), config.files.encoding
    if config.pool_format == "lines":
        lines = (line for file in files for line in read_lines(file, encoding))
        sentences = [Sentence(tuple(line.split())) for line in lines if line.strip()]
    else:
        sentences = [each for file in files for each in read_columns(file, encoding, False)]
    if len(sentences) < fewest:
        raise InputError(
            f"{pattern}: {'fewer than two' if sentences else 'no'} sequences. Put a blank line"
            " after each, or give --pool_format=lines for a sequence per line."
        )
    return sentences


class CorpusShares(NamedTuple):
    """The indices of each share's sequences. Only the first two may hold equal sequences."""

    train: list[int]  # The episodes that train the policy.
    deployment: list[int]  # The episodes that compare it with the baselines.
    valid: list[int]  # The episodes that choose the best checkpoint.
    test: list[int]  # What the deployment episodes' taggers are scored on.


def read_corpus(
    config: ActiveLearningConfig, split_version: int = SPLIT_VERSION
) -> tuple[list[Sentence], CorpusShares]:
    """Returns the sequences of the training, validation and test files in turn, and their shares.

    Files that are named as validation or test data give that share. The other shares are taken
    from the training files, by a hash of the seed and each sequence's tokens.
    """
    if split_version == 1:
        return _read_version_1_corpus(config)
    sentences, named = list[Sentence](), {}
    for name, files in splits.files_by_split(column_files(config.data_path)).items():
        start = len(sentences)
        sentences += read_labelled(files, config.files.encoding)
        named[name] = list(range(start, len(sentences)))
    texts, training = [" ".join(sentence.tokens) for sentence in sentences], named.pop("train")
    held_out = {texts[index] for indices in named.values() for index in indices}
    remaining = [index for index in training if texts[index] not in held_out]
    if dropped := len(training) - len(remaining):
        _log.warning("Dropped %d training sequences that are also held out.", dropped)

    weights = {name: weight for name, weight in _SHARE_WEIGHTS.items() if name not in named}
    if len(remaining) < (needed := _MIN_SHARE * sum(weights.values()) // 2):
        raise InputError(
            f"{config.data_path}: only {len(remaining)} sequences. Give at least {needed}, with a"
            " blank line after each."
        )
    shares = _divide_by_hash(remaining, texts, weights, config.seed)
    shares |= {name: _in_hash_order(indices, texts, config.seed) for name, indices in named.items()}
    for name, indices in shares.items():
        if len(indices) < (needed := 1 if name == "test" else _MIN_SHARE):
            raise InputError(
                f"{config.data_path}: the {name} share has {len(indices)} sequences, and needs"
                f" {needed}. Give more that differ from each other."
            )
        del indices[config.share_size * _SHARE_WEIGHTS[name] // 2 :]
    _log.info("Shares: %s.", ", ".join(f"{name} {len(shares[name]):,}" for name in _SHARE_WEIGHTS))
    return sentences, CorpusShares(**shares)


def _divide_by_hash(
    indices: Sequence[int], texts: Sequence[str], weights: Mapping[str, int], seed: int
) -> dict[str, list[int]]:
    """Divides indices among the shares of `weights`, so that deleting a sequence moves no other.

    Equal sequences are held out together. Otherwise they may fall on both sides of training and
    deployment, since --reweight=frequency counts the one's sequences in the other. In a small
    corpus, a share that chance leaves short borrows sequences that occur only once.
    """
    indices, total = _in_hash_order(indices, texts, seed), sum(weights.values())
    fractions = {name: weights[name] / total for name in ("valid", "test") if name in weights}
    names = holdout.split_by_hash([texts[index] for index in indices], fractions, seed)
    shares: dict[str, list[int]] = {name: [] for name in weights}
    counts = collections.Counter[str]()
    for index, name in zip(indices, names, strict=True):
        counts[texts[index]] += 1
        side = holdout.hash_position(f"side {counts[texts[index]]} {texts[index]}", seed)
        shares["deployment" if name == "train" and side < 0.5 else name].append(index)

    floors = {k: min(len(indices) * x // total, _AMPLE_SHARE * x // 2) for k, x in weights.items()}
    for short, donor in itertools.permutations(shares, 2):
        count = min(floors[short] - len(shares[short]), len(shares[donor]) - floors[donor])
        if count > 0:
            moved = [index for index in shares[donor] if counts[texts[index]] == 1][-count:]
            shares[donor] = [index for index in shares[donor] if index not in moved]
            shares[short] += moved
    return shares


def _in_hash_order(indices: Iterable[int], texts: Sequence[str], seed: int) -> list[int]:
    """Shuffles indices so that no sequence's rank depends on another, and repeats are spread."""
    counts, keys = collections.Counter[str](), {}
    for index in indices:
        counts[texts[index]] += 1
        keys[index] = holdout.hash_position(f"order {counts[texts[index]]} {texts[index]}", seed)
    return sorted(keys, key=keys.__getitem__)


def _read_version_1_corpus(config: ActiveLearningConfig) -> tuple[list[Sentence], CorpusShares]:
    """Returns the sequences and the shuffled shares of a run of split version 1."""
    found = expand_glob(config.data_path)
    files = [f for x in found for f in (visible_files(x, False) if x.is_dir() else [x])]
    names, encoding = {f: splits.version_1_split_of(f.name) for f in files}, config.files.encoding
    if "train" in names.values():
        rest = read_labelled((f for f in files if names[f] in ("train", "valid")), encoding)
        held_out = read_labelled((f for f in files if names[f] == "test"), encoding)
    else:
        rest, held_out = read_labelled(files, encoding), []
    size = min(config.share_size, int(len(rest) / (3 if held_out else 3.5)))
    if size < _MIN_SHARE:
        raise InputError(
            f"{config.data_path}: only {len(rest)} sequences. Give the run's own data."
        )
    rng = np.random.default_rng(config.seed)
    order = rng.permutation(len(rest))
    test = len(rest) + rng.permutation(len(held_out)) if held_out else order[3 * size :]
    train, deployment, valid = order[: 3 * size].reshape(3, size).tolist()
    return rest + held_out, CorpusShares(train, deployment, valid, test[: size // 2].tolist())


class EncodedCorpus:
    """Sequences as arrays of word ids and label ids. Other code knows a sequence by its index here.

    Word 0 is `<edge>`, which pads a sequence and stands beyond both of its ends.
    """

    def __init__(self, sentences: Sequence[Sentence], label_names: Sequence[str]) -> None:
        self.sentences, self.label_names = sentences, label_names
        ids, label_ids = {"<edge>": 0}, {label: n for n, label in enumerate(label_names)}
        self.words = [
            np.array([ids.setdefault(normalize_token(x), len(ids)) for x in sentence.tokens])
            for sentence in sentences
        ]
        self.distinct_words = [np.unique(row) for row in self.words]
        self.labels = [np.array([label_ids[x] for x in each.labels], int) for each in sentences]
        self.lexicon, self.lengths = list(ids), np.array([len(row) for row in self.words])

    def features(self, words: Ints) -> Ints:
        """Maps word ids [..., T] to feature ids [..., T, 3]: offset × lexicon size + word."""
        padded = np.pad(words, [(0, 0)] * (words.ndim - 1) + [(1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, NUM_OFFSETS, -1)
        return windows + len(self.lexicon) * np.arange(NUM_OFFSETS)

    def feature_name(self, feature: int) -> str:
        """Returns a name like `-1:the`, `0:cat` or `1:<edge>`."""
        offset, word = divmod(feature, len(self.lexicon))
        return f"{offset - 1}:{self.lexicon[word]}"


def pad_rows(rows: Sequence[Ints], indices: Indices) -> Ints:
    """Returns the rows with these indices as one array, padded with zeros to the longest."""
    array = np.zeros((len(indices), max(len(rows[index]) for index in indices)), int)
    for row, index in zip(array, indices, strict=True):
        row[: len(rows[index])] = rows[index]
    return array


Reweighter = Callable[[Sequence[Sentence]], Floats]


def make_reweighter(method: str, target: Sequence[Sentence]) -> Reweighter:
    """Returns a function that weighs a reward set, so that rewards speak for the target set.

    The weights add up to 1. They are equal under `none`. Under `frequency` they follow how often
    the same sequence is in `target`. Under `ngrams` they are a softmax of a sequence's mean cosine
    with the targets, over character 3- and 4-grams.
    """
    counts = collections.Counter(map(normalized_text, target))
    # The mean cosine with the targets is one product with their mean.
    mean: dict[str, float] = collections.defaultdict(float)
    if method == "ngrams":
        for text in counts.elements():
            for ngram, value in _unit_ngrams(text).items():
                mean[ngram] += value / len(target)

    def reweight(sentences: Sequence[Sentence]) -> Floats:
        texts, weights = list(map(normalized_text, sentences)), np.ones(len(sentences))
        if method == "frequency" and any(counts[text] for text in texts):
            repeats = collections.Counter(texts)
            weights = np.array([counts[text] / repeats[text] for text in texts])
        elif method == "ngrams":
            vectors = (_unit_ngrams(text).items() for text in texts)
            weights = np.exp([sum(x * mean.get(k, 0) for k, x in vector) for vector in vectors])
        return weights / float(weights.sum())

    return reweight


def _unit_ngrams(text: str) -> dict[str, float]:
    counts = collections.Counter(text[i : i + n] for n in (3, 4) for i in range(len(text) - n + 1))
    norm = np.linalg.norm(list(counts.values())).item()
    return {ngram: count / norm for ngram, count in counts.items()}
