"""Makes the splits that no file gives, by a hash, so that editing a corpus reshuffles nothing."""

import collections
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence

from tfrl.errors import InputError
from tfrl.text.examples import Example

_log = logging.getLogger(__name__)

_OPENING_WORDS = 12


def hash_position(key: str, seed: int) -> float:
    """Returns a number in [0, 1) that is uniform over keys, and the same on every machine."""
    digest = hashlib.sha256(f"{seed}\0{key}".encode(errors="surrogatepass")).digest()
    return (int.from_bytes(digest[:8]) >> 11) / 2**53


def split_by_hash(keys: Sequence[str], fractions: Mapping[str, float], seed: int) -> list[str]:
    """Returns the split of each item: one of the names in `fractions`, or "train".

    An item's split depends on the seed and on its own key alone, so items with equal keys stay
    together, and adding, deleting or reordering items moves no other. The fractions are met on
    average, not exactly.

    Two exceptions serve small corpora. A split that would be empty borrows the key whose hash came
    nearest to it, as long as another split can spare one. That choice changes only if the borrowed
    key is deleted or a nearer one is added. And a key that most of the items share always trains.
    """
    return _split_by_position([hash_position(key, seed) for key in keys], fractions)


def _split_by_position(keys: Sequence[float], fractions: Mapping[str, float]) -> list[str]:
    """Does the work of `split_by_hash`, with each key's hash position in the key's place."""
    sizes = collections.Counter(keys)
    intervals = _intervals(fractions)
    dominant = {key for key, size in sizes.items() if 2 * size > len(keys)}
    splits = dict.fromkeys(sizes, "train")
    for split, (low, high) in intervals.items():
        splits |= {key: split for key in sizes if low <= key < high and key not in dominant}

    for split, (low, high) in intervals.items():
        counts = collections.Counter(splits.values())
        if counts[split]:
            continue
        spare = [key for key in sizes if counts[splits[key]] > 1 and key not in dominant]
        if not spare and split == "train":
            spare = list(sizes)
        if spare:
            distances = [(max(low - key, key - high), key) for key in spare]
            splits[min(distances)[1]] = split
    return [splits[key] for key in keys]


def _intervals(fractions: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """Returns the range of hash positions that each split takes, with "train" first.

    The test split grows from 0 and the others from 1, so that neither the validation split nor the
    test split depends on the other's fraction.
    """
    bottom, top = fractions.get("test", 0.0), 1.0
    held_out = {}
    for split, fraction in fractions.items():
        if fraction and split == "test":
            held_out[split] = (0.0, fraction)
        elif fraction:
            held_out[split] = (top - fraction, top)
            top -= fraction
    return {"train": (bottom, top), **held_out}


def text_key(text: str) -> str:
    """Returns a key that is equal for texts that differ only in letter case and spacing."""
    return " ".join(text.casefold().split())


def rows_not_held_out(
    training: Iterable[Example], held_out: Iterable[Example], origin: str
) -> list[int]:
    """Returns the indices of the training examples whose article is in no held-out split."""

    def digest(text: str) -> bytes:
        return hashlib.sha256(text_key(text).encode(errors="surrogatepass")).digest()

    def opening(text: str) -> bytes:  # It tells most articles apart in a tenth of the time.
        return digest(" ".join(text.split(maxsplit=_OPENING_WORDS)[:_OPENING_WORDS]))

    held = {digest(example.article): opening(example.article) for example in held_out}
    openings = set(held.values())
    is_held_out = [opening(x.article) in openings and digest(x.article) in held for x in training]
    if all(is_held_out):
        raise InputError(
            f"{origin}: every training article is also in the valid or test split. Give each split"
            " its own rows, or give `tfrl prepare` one file to divide."
        )
    if dropped := sum(is_held_out):
        _log.warning("%s: dropped %d training rows that are also held out.", origin, dropped)
    return [row for row, is_dropped in enumerate(is_held_out) if not is_dropped]


def hold_out(
    examples: Iterable[Example], fractions: Mapping[str, float], seed: int
) -> dict[str, list[int]]:
    """Divides examples by their group or article, into "train" and the splits of `fractions`.

    Returns:
        The indices of each split's examples.
    """
    splits: dict[str, list[int]] = {split: [] for split in ("train", *fractions)}
    for row, split in enumerate(_split_by_position(_linked_positions(examples, seed), fractions)):
        splits[split].append(row)
    return splits


def _linked_positions(examples: Iterable[Example], seed: int) -> list[float]:
    """Returns a hash position for each example, shared by all that a group or an article links.

    It is that of the group's name, or of the article where there is no group. Groups that have an
    article in common go by the first of their names in alphabetical order.
    """
    parents: dict[str, str] = {}
    group_of_article: dict[float, str] = {}

    def root(group: str) -> str:
        while (parent := parents.get(group, group)) != group:
            parents[group] = parents.get(parent, parent)
            group = parents[group]
        return group

    articles = []
    for example in examples:
        articles.append(article := hash_position(f"text:{text_key(example.article)}", seed))
        if example.group:
            other = group_of_article.setdefault(article, example.group)
            first, second = sorted((root(example.group), root(other)))
            parents[second] = first
    positions = {x: hash_position(f"group:{root(y)}", seed) for x, y in group_of_article.items()}
    return [positions.get(article, article) for article in articles]
