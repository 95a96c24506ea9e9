"""Times the programs of `programs.py` on a GPU, and compares their results with the CPU's.

It needs JAX with its GPU plugin, and neither TensorFlow nor tfrl. A time is that of the compiled
program alone, with its inputs already on the card.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend

_CALLS = 20


def arguments_of(program: Path) -> list[np.ndarray]:
    """Returns the stored batch, and then variables that are drawn like the model's first ones."""
    stored, generator = dict(np.load(program.with_suffix(".npz"))), np.random.default_rng(0)
    variables = json.loads(str(stored.pop("variables")))
    drawn = [
        generator.normal(mean, std, shape).astype(kind) for shape, kind, mean, std in variables
    ]
    return [*stored.values(), *drawn]


def run(program: Path, platform: str, calls: int) -> tuple[list[np.ndarray], float, list[float]]:
    """Returns a program's outputs, the seconds that it took to compile, and those of each call."""
    device: Any = jax.devices(platform)[0]
    arguments, seconds = arguments_of(program), []
    start = time.perf_counter()
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = device.client.compile_and_load(program.read_text(), [device], options)
    compiling = time.perf_counter() - start
    for _ in range(calls):
        # An update overwrites the buffers of its variables.
        buffers = jax.block_until_ready(jax.device_put([x.copy() for x in arguments], device))
        start = time.perf_counter()
        outputs = jax.block_until_ready(executable.execute(buffers))
        seconds.append(time.perf_counter() - start)
    return [np.asarray(x) for x in outputs], compiling, seconds


def disagreement(found: list[np.ndarray], expected: list[np.ndarray]) -> dict[str, float]:
    """Compares the real-valued outputs by relative error, and counts the unequal other entries."""
    errors, unequal, entries = [], 0, 0
    for actual, wanted in zip(found, expected, strict=True):
        if wanted.dtype.kind != "f":
            unequal, entries = unequal + int((actual != wanted).sum()), entries + wanted.size
        elif norm := np.linalg.norm(np.float64(wanted)):
            errors.append(float(np.linalg.norm(np.float64(actual) - wanted) / norm))
    return {
        "median_error": float(np.median(errors)),
        "largest_error": float(np.max(errors)),
        "unequal_integers": unequal / max(entries, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=Path, help="The .mlir files.")
    jax.config.update("jax_enable_x64", True)  # An optimizer counts its steps in int64.
    for program in parser.parse_args().programs:
        on_gpu, compiling, seconds = run(program, "gpu", _CALLS)
        on_cpu, _, _ = run(program, "cpu", 1)
        times = {"compile_seconds": compiling, "milliseconds": 1e3 * float(np.median(seconds))}
        print(json.dumps({"program": program.stem} | times | disagreement(on_gpu, on_cpu)))


if __name__ == "__main__":
    main()
