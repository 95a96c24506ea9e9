"""Running a function of a batch in shares: on several devices at once, and several times in turn.

Arguments of two or more axes are split along the first. Scalars and vectors go to every share.

Each worker keeps the weights on its first device, and lends them to the others for a call. So the
model and the optimizer are the ones that a single device uses, and its update is compiled whole.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.run.cluster import Cluster

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]


def compiled(function: Function) -> Function:
    result: Function = tf.function(function, jit_compile=True, autograph=False)
    return result


class Shares:
    def __init__(self, cluster: Cluster, turns: int, variables: Sequence[keras.Variable]) -> None:
        """`variables` are all that the functions read."""
        self.cluster, self.variables = cluster, variables
        self._strategy, self._turns = cluster.strategy, turns
        self.is_whole = cluster.replicas * turns == 1

    def joined(self, function: Function) -> Function:
        """For a function with results for each row. Other workers take no part."""
        if self.is_whole:
            return compiled(function)
        on_device = self._with_lent_weights(function)

        @tf.function(autograph=False)
        def turn(arguments: Any) -> Any:
            results = self._strategy.run(on_device, (self._weights(), arguments))
            return self._strategy.experimental_local_results(results)

        def join(*parts: tf.Tensor | None) -> tf.Tensor | None:
            return None if parts[0] is None else tf.concat(parts, 0)

        def run(*arguments: Any) -> Any:
            results = [result for share in self._split(arguments) for result in turn(share)]
            return tf.nest.map_structure(join, *results)

        return run

    def averaged(self, function: Function) -> Function:
        """For a function whose results are means over its rows. Every worker must call it."""
        on_device = self._with_lent_weights(function)

        def add(total: Any, weights: list[tf.Tensor], arguments: Any) -> Any:
            part = tf.nest.map_structure(lambda x: x / self._turns, on_device(weights, arguments))
            return part if total is None else tf.nest.map_structure(tf.add, total, part)

        @tf.function(autograph=False)
        def turn(total: Any, arguments: Any) -> Any:
            return self._strategy.run(add, (total, self._weights(), arguments))

        def run(*arguments: Any) -> Any:
            total = None
            for share in self._split(arguments):
                total = turn(total, share)
            return self.cluster.mean(total)

        return run

    def _weights(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(variable) for variable in self.variables]

    def _with_lent_weights(self, function: Function) -> Function:
        def run(weights: list[tf.Tensor], arguments: Any) -> Any:
            with keras.StatelessScope(list(zip(self.variables, weights, strict=True))):
                return function(*arguments)

        return compiled(run)

    def _split(self, arguments: Any) -> Iterator[Any]:
        """For each turn, the arguments of each of this worker's devices."""
        devices = self.cluster.own_replicas
        count = devices * self._turns
        columns = [
            tf.split(x, count) if x.shape.rank > 1 else [x] * count
            for x in map(tf.convert_to_tensor, tf.nest.flatten(arguments))
        ]
        shares = (tf.nest.pack_sequence_as(arguments, row) for row in zip(*columns, strict=True))
        for _ in range(self._turns):  # It asks for its devices' values in order.
            yield self._strategy.experimental_distribute_values_from_function(
                lambda _: next(shares)
            )
