"""A chromosome's layout, and the operators that vary it (Zhong et al. 2016).

It holds M main genes and then 2M subfunctions (ADFs). A gene with a head of h has a tail of h + 1.
A head's numbers are the primitives, followed in a main gene by the ADFs. A tail's are the inputs,
or an ADF's two arguments.
"""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

Genes = NDArray[np.int64]
PRIMITIVES = 8
_MUTATIONS = 7  # Positions that are redrawn in a chromosome, on average.


@dataclasses.dataclass(frozen=True)
class Layout:
    mains: int
    inputs: int
    head: int
    adf_head: int

    @property
    def adfs(self) -> int:
        return 2 * self.mains

    @functools.cached_property
    def limits(self) -> Genes:
        """How many symbols each position allows."""
        main = [PRIMITIVES + self.adfs] * self.head + [self.inputs] * (self.head + 1)
        adf = [PRIMITIVES] * self.adf_head + [2] * (self.adf_head + 1)
        return np.array(main * self.mains + adf * self.adfs)

    @functools.cached_property
    def spans(self) -> list[slice]:
        sizes = [2 * self.head + 1] * self.mains + [2 * self.adf_head + 1] * self.adfs
        return [
            slice(end - n, end) for n, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)
        ]

    def drawn(self, count: int, random: np.random.Generator) -> Genes:
        return random.integers(self.limits, size=(count, len(self.limits)))

    def mutated(self, genes: Genes, random: np.random.Generator) -> Genes:
        """[N, positions] -> the same."""
        redrawn = random.random(genes.shape) < _MUTATIONS / len(self.limits)
        return np.where(redrawn, self.drawn(len(genes), random), genes)

    def crossed(self, pair: Genes, only_adfs: bool, random: np.random.Generator) -> Genes:
        """Two parents swap the part of one gene before or after a point. [2, positions]."""
        point = random.integers(self.spans[self.mains].start * only_adfs, len(self.limits))
        gene = next(span for span in self.spans if point < span.stop)
        part = slice(gene.start, point + 1) if random.random() < 0.5 else slice(point, gene.stop)
        children = pair.copy()
        children[:, part] = pair[::-1, part]
        return children
