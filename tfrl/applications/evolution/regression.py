"""Symbolic regression: tasks in which a program's one formula must match a function.

The functions are from Uy et al. 2011, and are known as the Nguyen benchmarks. An episode draws new
points, so a champion is tested on points that its search never saw.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.applications.evolution.programs import Program

Floats = NDArray[np.float64]
_POINTS = 20  # In an episode. Each input is uniform between −1 and 1.


class Function(NamedTuple):
    """What a task's programs should compute."""

    inputs: int
    compute: Callable[..., Floats]


def _sum_of_powers(degree: int) -> Function:
    return Function(1, lambda x: np.sum([x**power for power in range(1, degree + 1)], 0))


FUNCTIONS = {
    "Nguyen-1": _sum_of_powers(3),
    "Nguyen-2": _sum_of_powers(4),
    "Nguyen-3": _sum_of_powers(5),
    "Nguyen-4": _sum_of_powers(6),
    "Nguyen-5": Function(1, lambda x: np.sin(x**2) * np.cos(x) - 1),
    "Nguyen-6": Function(1, lambda x: np.sin(x) + np.sin(x + x**2)),
    "Nguyen-9": Function(2, lambda x, y: np.sin(x) + np.sin(y**2)),
    "Nguyen-10": Function(2, lambda x, y: 2 * np.sin(x) * np.cos(y)),
}


def returns(
    function: Function,
    controllers: Sequence[Program | int | None],
    episodes: int,
    rng: np.random.Generator,
) -> Floats:
    """Returns 100 / (1 + RMSE) as [controllers, episodes], on the same points for all of them.

    An exact formula earns 100, and one with a value that is not finite earns 0. A number predicts
    that constant, and None predicts uniformly between −1 and 1.
    """
    points = rng.uniform(-1, 1, (function.inputs, episodes, _POINTS))
    predictions = np.empty((len(controllers), episodes, _POINTS))
    for row, controller in zip(predictions, controllers, strict=True):
        if isinstance(controller, Program):
            [row[:]] = controller.outputs(points)
        else:
            row[:] = rng.uniform(-1, 1, row.shape) if controller is None else controller
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.mean((predictions - function.compute(*points)) ** 2, -1))
    return np.asarray(np.nan_to_num(100 / (1 + errors)))
