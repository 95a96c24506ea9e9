"""Chromosomes, the operators that vary them, and the programs that they encode.

This is self-learning gene expression programming (Zhong et al. 2016). A chromosome holds M main
genes, one for each action, and then 2M subfunctions (automatically defined functions, or ADFs).
A gene is a head of h symbols and a tail of h + 1. The symbols of a head number the primitives,
followed in a main gene by the ADFs. Those of a tail number the inputs, or an ADF's two arguments.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Genes = NDArray[np.int64]


class _Primitive(NamedTuple):
    template: str
    function: Callable[..., float]  # Of NumPy's floats, which overflow and divide by 0 silently.


_PRIMITIVES = (
    _Primitive("({} + {})", operator.add),
    _Primitive("({} - {})", operator.sub),
    _Primitive("({} * {})", operator.mul),
    _Primitive("({} / {})", operator.truediv),
    _Primitive("sin({})", np.sin),
    _Primitive("cos({})", np.cos),
    _Primitive("exp({})", np.exp),
    _Primitive("ln(abs({}))", lambda x: np.log(abs(x))),
)
_FIRST_UNARY, _FIRST_ADF = 4, len(_PRIMITIVES)  # Among the symbols of a head.


@dataclasses.dataclass(frozen=True)
class ChromosomeLayout:
    """Where the genes of a chromosome lie, and which symbols each of its L positions allows."""

    mains: int  # The number of main genes.
    inputs: int  # The number of symbols in a main gene's tail.
    head: int  # The length of a main gene's head.
    adf_head: int  # The length of an ADF's head.

    @property
    def adfs(self) -> int:
        """The number of ADF genes."""
        return 2 * self.mains

    @property
    def length(self) -> int:
        """The number L of positions in a chromosome."""
        return self.mains * (2 * self.head + 1) + self.adfs * (2 * self.adf_head + 1)

    @functools.cached_property
    def limits(self) -> Genes:
        """How many symbols each position allows, [L]."""
        main = [_FIRST_ADF + self.adfs] * self.head + [self.inputs] * (self.head + 1)
        adf = [_FIRST_ADF] * self.adf_head + [2] * (self.adf_head + 1)
        return np.array(main * self.mains + adf * self.adfs)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """The positions of each gene."""
        sizes = [2 * self.head + 1] * self.mains + [2 * self.adf_head + 1] * self.adfs
        ends = np.cumsum(sizes).tolist()
        return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        """Returns uniformly random chromosomes, [count, L]."""
        return rng.integers(self.limits, size=(count, self.length))

    def mutate(self, genes: Genes, count: float, rng: np.random.Generator) -> Genes:
        """Returns the chromosomes [N, L], each with `count` positions redrawn on average."""
        mask = rng.random(genes.shape) < count / self.length
        return np.where(mask, self.sample(len(genes), rng), genes)

    def crossover(self, pair: Genes, only_adfs: bool, rng: np.random.Generator) -> Genes:
        """Returns two children of parents [2, L], which swap a gene's part on a point's side."""
        first_position = self.spans[self.mains].start if only_adfs else 0
        point = rng.integers(first_position, self.length)
        gene = next(span for span in self.spans if point < span.stop)
        part = slice(gene.start, point + 1) if rng.random() < 0.5 else slice(point, gene.stop)
        children = pair.copy()
        children[:, part] = pair[::-1, part]
        return children


class _Call(NamedTuple):
    """A node of an expression tree."""

    symbol: int
    children: list["_Call | int"]  # A number is an input, or an ADF's argument.


def _parse(head: Sequence[int], tail: Sequence[int]) -> _Call:
    """Returns a gene's tree. It is read breadth first: each call takes the next unread symbols."""
    root = _Call(head[0], [])
    unread: Iterator[_Call | int] = iter([*(_Call(symbol, []) for symbol in head[1:]), *tail])
    queue = collections.deque([root])
    while queue:
        call = queue.popleft()
        arity = 1 if _FIRST_UNARY <= call.symbol < _FIRST_ADF else 2
        call.children.extend(next(unread) for _ in range(arity))
        queue.extend(child for child in call.children if isinstance(child, _Call))
    return root


class Program:
    """A chromosome as one task reads it: a formula for each action, of which the largest wins.

    A task that is smaller than the layout reads only the first `actions` main genes, the first
    `head` symbols of their heads, and their inputs modulo `inputs`.
    """

    def __init__(
        self, layout: ChromosomeLayout, genes: Genes, head: int, inputs: int, actions: int
    ) -> None:
        parts = [genes[span].tolist() for span in layout.spans]
        self._mains = [
            _parse(gene[:head], [symbol % inputs for symbol in gene[layout.head :][: head + 1]])
            for gene in parts[:actions]
        ]
        size = layout.adf_head
        self._adfs = [_parse(gene[:size], gene[size:]) for gene in parts[layout.mains :]]
        # The inputs fill the first registers, and each distinct instruction gets one more. An
        # instruction is a primitive's symbol, followed by the registers of its arguments.
        self._inputs = inputs
        self._instructions: dict[tuple[int, ...], int] = {}
        self._outputs = [self._compile(tree, range(inputs)) for tree in self._mains]

    def __call__(self, inputs: Iterable[float]) -> int:
        """Returns the action of the largest value, and of equal ones the first."""
        values = self.values(inputs)
        return values.index(max(values))

    def values(self, inputs: Iterable[float]) -> list[float]:
        """Returns each action's value, with −∞ for any that is not finite."""
        return [value if math.isfinite(value) else -math.inf for value in self.outputs(inputs)]

    def outputs(self, inputs: Iterable[Any]) -> list[Any]:
        """Returns each formula's value. The inputs may be numbers, or arrays of one shape."""
        registers = list(inputs)
        with np.errstate(all="ignore"):
            for instruction in self._instructions:
                function, first = _PRIMITIVES[instruction[0]].function, registers[instruction[1]]
                if len(instruction) == 2:
                    registers.append(function(first))
                else:
                    registers.append(function(first, registers[instruction[2]]))
        return [registers[n] for n in self._outputs]

    def formulas(self) -> list[str]:
        """Returns a line of text for each action, and then for each ADF that those use."""
        used: set[int] = set()
        lines = [f"action{n} = {_format(t, 'x{}'.format, used)}" for n, t in enumerate(self._mains)]
        for n in sorted(used):
            lines.append(f"G{n}(a, b) = {_format(self._adfs[n], lambda leaf: 'ab'[leaf], set())}")
        return lines

    def _compile(self, node: _Call | int, leaf_registers: Sequence[int]) -> int:
        """Adds the instructions that compute `node`, and returns the register of its value."""
        if isinstance(node, int):
            return leaf_registers[node]
        arguments = [self._compile(child, leaf_registers) for child in node.children]
        if node.symbol >= _FIRST_ADF:
            return self._compile(self._adfs[node.symbol - _FIRST_ADF], arguments)
        next_register = self._inputs + len(self._instructions)
        return self._instructions.setdefault((node.symbol, *arguments), next_register)


def _format(node: _Call | int, leaf_name: Callable[[int], str], used_adfs: set[int]) -> str:
    """Returns a tree as a formula, and adds the ADFs that it calls to `used_adfs`."""
    if isinstance(node, int):
        return leaf_name(node)
    arguments = [_format(child, leaf_name, used_adfs) for child in node.children]
    if node.symbol < _FIRST_ADF:
        return _PRIMITIVES[node.symbol].template.format(*arguments)
    used_adfs.add(node.symbol - _FIRST_ADF)
    return f"G{node.symbol - _FIRST_ADF}({', '.join(arguments)})"
