"""Writes the compiled steps as StableHLO, which JAX can time on a GPU without TensorFlow."""

import argparse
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
    from tfrl.training.compiling import compiled

    config = RunConfig.from_flat(flags)
    unused: Any = None
    rows, source, target = (flags[k] for k in ("batch_size", "max_enc_steps", "max_dec_steps"))
    model = networks.build_model(config.model, flags["vocab_size"])

    def blank(rows: int) -> Batch:
        ids = (np.zeros((rows, width), np.int32) for width in (source, target))
        return Batch(next(ids), next(ids), np.zeros((rows, source, NUM_SPELLING_FEATURES), bool))

    batch = blank(rows)

    def update(model: Seq2Seq, *experiences: Experience) -> tuple[Any, ...]:
        optimizer = make_optimizer(config.optimization, model)
        objective = Objective(model, config, optimizer=optimizer)
        if experiences:  # The compiled step uses neither a reward nor a critic.
            objective = ActorCritic(model, config, unused, unused, optimizer=optimizer)
        weights = LossWeights(*(np.ones(shape, np.float32) for shape in ((), (), (1,))))
        return objective.compiled_step, Inputs((batch,), (), experiences, weights)

    yield update(model)
    yield update(networks.build_model(config.model, model.vocab_size, "bfloat16"))
    schema, steps = critic_features.schema(model, config), batch.target.astype(np.float32)
    yield compiled(lambda batch, noise: act(model, schema, 1, batch, noise)), batch, steps
    offered = np.zeros((rows, target, schema.candidates), np.int32)
    seen = Experience(batch.target[:, None], offered, batch.target, np.float32(offered), steps)
    yield update(model, seen)
    full_length = config.decoding.overridden({"min_dec_steps": target})
    yield compile_beam_search(model, full_length), blank(EVAL_BATCH_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True, type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    options = parser.parse_args()
    start_tensorflow()
    import tensorflow as tf

    options.output_dir.mkdir(parents=True, exist_ok=True)
    for size in options.sizes:
        for kind, (function, *arguments) in zip(_KINDS, programs(SIZES[size].flags), strict=True):
            if kind in options.kinds:
                tensors = tf.nest.map_structure(
                    lambda x: x if x is None else tf.constant(x), arguments
                )
                function = tf.function(function, jit_compile=True, autograph=False)
                program = function.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
                (options.output_dir / f"{size.lower()}_{kind}.mlir").write_text(program)


if __name__ == "__main__":
    main()
