"""Writes the compiled steps as StableHLO, which `run_programs.py` runs without TensorFlow.

Beside each program is an `.npz` file. It holds a full-length batch of random words, and the shape,
mean and standard deviation of each variable's first value.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from floors import SIZES
from tfrl.training.devices import start_tensorflow

_KINDS = ("mle", "mle_bfloat16", "sampling", "actor_critic", "beam")


def programs(flags: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """For each of the kinds, a compiled function and its arguments."""
    from tfrl.summarizer import critic_features, networks
    from tfrl.summarizer.actor_critic import ActorCritic, Experience, act
    from tfrl.summarizer.config import RunConfig
    from tfrl.summarizer.data import EVAL_BATCH_SIZE
    from tfrl.summarizer.inference import compile_beam_search
    from tfrl.summarizer.learner import make_optimizer
    from tfrl.summarizer.objectives import Inputs, LossWeights, Objective
    from tfrl.summarizer.seq2seq import Seq2Seq
    from tfrl.text.tokenizer import NUM_SPELLING_FEATURES, Batch
    from tfrl.text.vocabulary import SPECIAL_WORDS
    from tfrl.training.compiling import compiled

    config = RunConfig.from_flat(flags)
    unused: Any = None
    rows, source, target = (flags[k] for k in ("batch_size", "max_enc_steps", "max_dec_steps"))
    model = networks.build_model(config.model, flags["vocab_size"])

    generator = np.random.default_rng(0)

    def words(*shape: int) -> np.ndarray:
        return generator.integers(len(SPECIAL_WORDS), model.vocab_size, shape, np.int32)

    def random_batch(rows: int) -> Batch:
        spellings = np.zeros((rows, source, NUM_SPELLING_FEATURES), bool)
        return Batch(words(rows, source), words(rows, target), spellings)

    batch = random_batch(rows)

    def update(model: Seq2Seq, *experiences: Experience) -> tuple[Any, ...]:
        optimizer = make_optimizer(config.optimization, model)
        objective = Objective(model, config, optimizer=optimizer)
        if experiences:  # The compiled step uses neither a reward nor a critic.
            objective = ActorCritic(model, config, unused, unused, optimizer=optimizer)
        weights = LossWeights(*np.ones(3, np.float32))
        return objective.compiled_step, Inputs(
            (batch,), (), experiences, weights, np.ones(1, np.float32)
        )

    yield update(model)
    yield update(networks.build_model(config.model, model.vocab_size, "bfloat16"))
    schema = critic_features.schema(model, config)
    uniform = generator.random((rows, target), np.float32)
    yield compiled(lambda batch, noise: act(model, schema, 1, batch, noise)), batch, uniform
    offered = words(rows, target, schema.candidates)
    taken, q = np.zeros_like(batch.target), generator.random(offered.shape, np.float32)
    yield update(model, Experience(offered[:, None, :, 0], offered, taken, q, uniform))
    full_length = config.decoding.overridden({"min_dec_steps": target})
    yield compile_beam_search(model, full_length), random_batch(EVAL_BATCH_SIZE)


def write(path: Path, function: Any, arguments: list[Any]) -> None:
    """Writes a program, and beside it what its arguments are made from."""
    import tensorflow as tf

    tensors = tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), arguments)
    function = tf.function(function, jit_compile=True, autograph=False)
    path.write_text(function.experimental_get_compiler_ir(*tensors)(stage="stablehlo"))
    variables = []
    for handle in function.get_concrete_function(*tensors).captured_inputs:
        dtype = tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()
        variables.append([value.shape, dtype.name, float(value.mean()), float(value.std())])
    given = [x for x in tf.nest.flatten(arguments) if x is not None]
    np.savez(path.with_suffix(".npz"), *given, variables=json.dumps(variables))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True, type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    options = parser.parse_args()
    start_tensorflow()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for size in options.sizes:
        for kind, (function, *arguments) in zip(_KINDS, programs(SIZES[size].flags), strict=True):
            if kind in options.kinds:
                write(options.output_dir / f"{size.lower()}_{kind}.mlir", function, arguments)


if __name__ == "__main__":
    main()
