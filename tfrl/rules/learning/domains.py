"""For `type_check`: which relations each relation's rules may use."""

import numpy as np

from tfrl.rules.data.dataset import Dataset
from tfrl.rules.data.graph import Ints
from tfrl.rules.scoring.scorer import indicator


def choose_domains(dataset: Dataset, size: int) -> Ints:
    """[R, min(size, R)]: the listed ones, then those that share the most entities with it."""
    count = len(dataset.relations)
    heads, relations, tails = np.concatenate([dataset.edges, dataset.splits["train"]]).T
    shape = len(dataset.entities), count
    touches = indicator(np.concatenate([heads, tails]), np.tile(relations, 2), shape).sign()
    closest = np.argsort(-(touches.T @ touches).toarray(), 1, kind="stable")
    rows = (dict.fromkeys([*dataset.domain_lists.get(r, []), *closest[r]]) for r in range(count))
    return np.sort([list(row)[:size] for row in rows], 1)
