"""Holding out validation and test examples without leaking them into training."""

from collections.abc import Mapping

import numpy as np

from tfrl.text.examples import Example


def hold_out(
    examples: list[Example], fractions: Mapping[str, float], seed: int
) -> dict[str, list[Example]]:
    """Fill each named split to its fraction with whole groups, and leave the rest as `train`.

    The largest group always trains, and each split gets a group while there are others.
    """
    groups = _groups(examples)
    order = [groups[i] for i in np.random.default_rng(seed).permutation(len(groups))]
    order.remove(max(order, key=len))
    split_of: dict[int, str] = {}
    for split, fraction in fractions.items():
        wanted = max(1, round(fraction * len(examples))) if fraction else 0
        # Groups that would overshoot by far are the last resort.
        order.sort(key=lambda group, wanted=wanted: len(group) <= wanted)  # type: ignore[misc]
        while wanted > 0 and order:
            group = order.pop()
            split_of |= dict.fromkeys(group, split)
            wanted -= len(group)
    splits: dict[str, list[Example]] = {split: [] for split in ("train", *fractions)}
    for index, example in enumerate(examples):
        splits[split_of.get(index, "train")].append(example)
    return splits


def _groups(examples: list[Example]) -> list[list[int]]:
    """The sets of examples that equal articles or equal groups link."""
    parent = list(range(len(examples)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    first_with: dict[tuple[str, str], int] = {}
    for index, example in enumerate(examples):
        article = " ".join(example.article.casefold().split())
        for key in (("article", article), ("group", example.group)):
            if key[1]:
                parent[root(index)] = root(first_with.setdefault(key, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(examples)):
        groups.setdefault(root(index), []).append(index)
    return list(groups.values())
