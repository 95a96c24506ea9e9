"""Beam search that asks the critic about each hypothesis's next words.

A word adds log P + β (Q − V) to its hypothesis, where V is Q's mean under π. Within a hypothesis
that ranks by log P + β Q. Across them, V keeps one that has already earned its reward, and so has
little Q left, from losing to one that has not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.critic.episodes import Episodes, Estimates, Schema
from tfrl.nn.parallel import compiled
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.decoding import search
from tfrl.summarizer.decoding.sampling import candidate_count, likeliest
from tfrl.summarizer.model.decoder import Memory
from tfrl.summarizer.model.pointer_generator import PointerGenerator, safe_log
from tfrl.text.encoder import Batch


class GuidedSearch:
    def __init__(
        self,
        model: PointerGenerator,
        config: DecodingConfig,
        schema: Schema,
        estimate: Callable[[Episodes], Estimates],
        weight: float,
    ) -> None:
        self._model, self._config, self._schema = model, config, schema
        self._estimate, self._weight = estimate, weight
        # Enough for a full beam when some are forbidden.
        self._count = candidate_count(model, max(schema.candidates, 2 * config.beam_size + 2))
        self._begin, self._propose, self._extend = (
            compiled(function) for function in (self._beginning, self._proposal, search.extend)
        )

    def __call__(self, batch: Batch) -> search.Found:
        memory, beam = self._begin(batch)
        while search.goes_on(beam, self._config):
            state, words, log_p, fields = self._propose(memory, beam)
            # Each hypothesis is a query of one step.
            asked = Episodes(
                **{n: x.numpy().reshape(-1, 1, *x.shape[2:]) for n, x in fields.items()}
            )
            q = self._estimate(asked).q
            advantages = q - np.sum(np.exp(asked.log_probabilities) * q, -1, keepdims=True)
            gains = log_p + self._weight * advantages.reshape(words.shape)
            beam = self._extend(beam, state, words, gains, self._config.length_penalty)
        return search.outcome(beam)

    def _beginning(self, batch: Batch) -> tuple[Memory, search.Beam]:
        memory = self._model.encode(batch)
        return memory, search.start(self._model, memory, self._config)

    def _proposal(self, memory: Memory, beam: search.Beam) -> Any:
        state, emission, everything = search.look_ahead(self._model, memory, beam)
        probabilities, words = likeliest(everything, self._count)
        allowed = search.without_forbidden(everything, beam, memory.source, self._config)
        log_policy = tf.nn.log_softmax(safe_log(probabilities))
        choices = critic_inputs.Choices(beam.length, beam.words, emission.output, words, log_policy)
        fields = critic_inputs.blind(self._schema, memory.source, choices).present()
        return state, words, search.log_or_dead(tf.gather(allowed, words, batch_dims=2)), fields
