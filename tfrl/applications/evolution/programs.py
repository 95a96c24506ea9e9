"""A chromosome as one task reads it: as formulas, and as instructions that choose an action."""

import collections
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.evolution.genes import PRIMITIVES, Genes, Layout


class _Primitive(NamedTuple):
    form: str
    function: Callable[..., Any]  # Of NumPy's floats, which overflow and divide by 0 in silence.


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
_FIRST_UNARY = 4


class _Call(NamedTuple):
    symbol: int
    children: list["_Call | int"]  # A number is an input, or an ADF's argument.


def _tree(head: Sequence[int], tail: Sequence[int]) -> _Call:
    """Breadth first: each call in turn claims the next unread symbols."""
    unread: Iterator[_Call | int] = iter([*(_Call(symbol, []) for symbol in head[1:]), *tail])
    waiting = collections.deque([root := _Call(head[0], [])])
    while waiting:
        call = waiting.popleft()
        arity = 1 if _FIRST_UNARY <= call.symbol < PRIMITIVES else 2
        call.children.extend(next(unread) for _ in range(arity))
        waiting.extend(child for child in call.children if isinstance(child, _Call))
    return root


class Program:
    def __init__(self, layout: Layout, genes: Genes, head: int, inputs: int, actions: int) -> None:
        """A smaller task reads the first genes, the first of their symbols, and inputs modulo."""
        parts = [genes[span].tolist() for span in layout.spans]
        self._mains = [
            _tree(gene[:head], [x % inputs for x in gene[layout.head :][: head + 1]])
            for gene in parts[:actions]
        ]
        size = layout.adf_head
        self._adfs = [_tree(gene[:size], gene[size:]) for gene in parts[layout.mains :]]
        # The inputs fill the first registers, and each distinct call gets one more.
        self._inputs, self._calls = inputs, dict[tuple[int, ...], int]()
        self._outputs = [self._register(tree, range(inputs)) for tree in self._mains]

    def values(self, inputs: Any) -> list[float]:
        """Each action's, with −∞ for any that is not finite."""
        registers = list(inputs)
        with np.errstate(all="ignore"):
            for call in self._calls:
                function, first = _PRIMITIVES[call[0]].function, registers[call[1]]
                registers.append(
                    function(first, registers[call[2]]) if call[2:] else function(first)
                )
        return [registers[n] if math.isfinite(registers[n]) else -math.inf for n in self._outputs]

    def __call__(self, inputs: Any) -> int:
        values = self.values(inputs)
        return values.index(max(values))

    def formulas(self) -> list[str]:
        """One for each action, and then the ADFs that those use."""
        used: set[int] = set()
        lines = [f"action{n} = {_text(t, 'x{}'.format, used)}" for n, t in enumerate(self._mains)]
        return lines + [
            f"G{n}(a, b) = {_text(self._adfs[n], 'ab'.__getitem__, set())}" for n in sorted(used)
        ]

    def _register(self, node: _Call | int, leaves: Sequence[int]) -> int:
        if isinstance(node, int):
            return leaves[node]
        arguments = [self._register(child, leaves) for child in node.children]
        if node.symbol >= PRIMITIVES:
            return self._register(self._adfs[node.symbol - PRIMITIVES], arguments)
        return self._calls.setdefault((node.symbol, *arguments), self._inputs + len(self._calls))


def _text(node: _Call | int, leaf: Callable[[int], str], used: set[int]) -> str:
    if isinstance(node, int):
        return leaf(node)
    arguments = [_text(child, leaf, used) for child in node.children]
    if node.symbol < PRIMITIVES:
        return _PRIMITIVES[node.symbol].form.format(*arguments)
    used.add(node.symbol - PRIMITIVES)
    return f"G{node.symbol - PRIMITIVES}({', '.join(arguments)})"
