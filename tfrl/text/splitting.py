"""Holding out validation and test data by a hash, so that edits do not reshuffle a corpus."""

import collections
import hashlib
from collections.abc import Mapping, Sequence

from tfrl.text.examples import Example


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
    sizes = collections.Counter(keys)
    positions = {key: hash_position(key, seed) for key in sizes}
    intervals = _intervals(fractions)
    dominant = {key for key, size in sizes.items() if 2 * size > len(keys)}
    splits = dict.fromkeys(sizes, "train")
    for split, (low, high) in intervals.items():
        splits |= {k: split for k, x in positions.items() if low <= x < high and k not in dominant}

    for split, (low, high) in intervals.items():
        counts = collections.Counter(splits.values())
        if counts[split]:
            continue
        spare = [key for key in sizes if counts[splits[key]] > 1 and key not in dominant]
        if not spare and split == "train":
            spare = list(sizes)
        if spare:
            distances = [(max(low - positions[k], positions[k] - high), k) for k in spare]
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


def hold_out(
    examples: list[Example], fractions: Mapping[str, float], seed: int
) -> dict[str, list[Example]]:
    """Divides examples into "train" and the splits of `fractions`, by their group or article."""
    splits: dict[str, list[Example]] = {split: [] for split in ("train", *fractions)}
    names = split_by_hash(_linked_keys(examples), fractions, seed)
    for example, split in zip(examples, names, strict=True):
        splits[split].append(example)
    return splits


def _linked_keys(examples: list[Example]) -> list[str]:
    """Returns a key for each example, which is shared by all that a group or an article links.

    The key is the name of the group, or the article where there is no group. Groups that have an
    article in common go by the first of their names in alphabetical order.
    """
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)
            key = parents[key]
        return key

    # "group" sorts before "text", so a group's name is preferred to an article.
    articles = [f"text:{text_key(example.article)}" for example in examples]
    for example, article in zip(examples, articles, strict=True):
        if example.group:
            first, second = sorted((root(f"group:{example.group}"), root(article)))
            parents[second] = first
    return [root(article) for article in articles]
