"""Dense layers whose weights exist from the start, so that a checkpoint can fill them."""

from typing import Any

import keras


def dense(name: str, inputs: int, units: int, **options: Any) -> keras.layers.Dense:
    layer = keras.layers.Dense(units, name=name, **options)
    layer.build((None, inputs))
    return layer
