"""Beam search that asks the critic about each hypothesis's next words.

A word adds log P + β (Q − V) to its hypothesis, where V is Q's mean under π. Within a hypothesis
that ranks by log P + β Q. Across them, V keeps one that has already earned its reward, and so has
little Q left, from losing to one that has not.

The critic's Q-values for the words that could follow a partial summary.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.config import CriticAddress
from tfrl.critic.pairing import connect
from tfrl.critic.types import Episodes, Estimates, Schema
from tfrl.errors import InputError
from tfrl.summarizer import critic_features, decoding
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.decoding import candidate_count, roll_out, top_candidates
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.seq2seq import Memory, Seq2Seq, safe_log
from tfrl.text import tokenizer
from tfrl.text.tokenizer import Batch, Encoder
from tfrl.text.vocabulary import PAD, STOP
from tfrl.training.distribute import compiled


class GuidedSearch:
    def __init__(
        self,
        model: Seq2Seq,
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
            compiled(function) for function in (self._beginning, self._proposal, decoding.extend)
        )

    def __call__(self, batch: Batch) -> decoding.BeamResult:
        memory, beam = self._begin(batch)
        while decoding.should_continue(beam, self._config):
            state, words, log_p, fields = self._propose(memory, beam)
            # Each hypothesis is a query of one step.
            asked = Episodes(
                **{n: x.numpy().reshape(-1, 1, *x.shape[2:]) for n, x in fields.items()}
            )
            q = self._estimate(asked).q
            advantages = q - np.sum(np.exp(asked.log_probabilities) * q, -1, keepdims=True)
            gains = log_p + self._weight * advantages.reshape(words.shape)
            beam = self._extend(beam, state, words, gains, self._config.length_penalty)
        return decoding.best_hypotheses(beam)

    def _beginning(self, batch: Batch) -> tuple[Memory, decoding.Beam]:
        memory = self._model.encode(batch)
        return memory, decoding.initial_beam(self._model, memory, self._config)

    def _proposal(self, memory: Memory, beam: decoding.Beam) -> Any:
        state, output, everything = decoding.decode_step(self._model, memory, beam)
        probabilities, words = top_candidates(everything, self._count)
        allowed = decoding.mask_forbidden(everything, beam, memory.source, self._config)
        log_policy = tf.nn.log_softmax(safe_log(probabilities))
        choices = critic_features.DecoderStates(
            beam.length, beam.words, output.hidden, words, log_policy
        )
        fields = critic_features.query_without_reference(
            self._schema, memory.source, choices
        ).present()
        return state, words, decoding.masked_log(tf.gather(allowed, words, batch_dims=2)), fields


class Question(NamedTuple):
    article: str
    prefix: str
    reference: str  # May be empty.
    top_k: int
    by_q: bool = False  # Instead of by probability.


class Action(NamedTuple):
    token: str
    probability: float  # Under the model.
    q: float


def next_words(
    run: SummarizerRun, model: Seq2Seq, question: Question, server: CriticAddress
) -> list[Action]:
    """The likeliest next words or those with the highest Q, best first."""
    config = run.config
    lengths = config.decoding.lengths
    texts = (question.article, question.prefix, question.reference)
    split = tokenizer.split(tf.constant([text.encode(errors="replace") for text in texts]))
    article_length, step, reference_length = split.row_lengths().numpy().tolist()
    if not article_length:
        raise InputError("--article is empty. Give the text that is being summarized.")
    if step >= lengths.max_dec_steps:
        raise InputError(
            f"--prefix has {step} tokens, and this run's summaries end at {lengths.max_dec_steps}."
        )
    article = split[:1, : lengths.max_enc_steps].to_tensor()
    summaries = split[1:].to_tensor(shape=[2, lengths.max_dec_steps])
    encode = Encoder(run.vocabulary)
    prefix, batch = encode(article, summaries[:1]).target, encode(article, summaries[1:])

    candidates = max(question.top_k, config.objective.actor.candidates)
    prefix = tf.where(prefix == STOP, PAD, prefix)
    noise = tf.zeros_like(prefix, tf.float32)
    memory, schema = model.encode(batch), critic_features.schema(model, config)
    rollout = roll_out(model, memory, candidates, noise, prefix)
    whole = critic_features.episodes(schema, batch, rollout, run.tokenizer.match_ids)
    whole = whole._replace(lengths=None, taken=None, rewards=None)
    if not reference_length:
        whole = whole._replace(candidate_rewards=None)
    state = Episodes(**{name: np.asarray(x)[:, [step]] for name, x in whole.present().items()})

    with contextlib.closing(connect(run.path, server, schema)) as client:
        if not client.status().updates:
            raise InputError(
                f"The critic at {server.critic_address} has learnt nothing yet. Train with"
                " --ac_training, or start the server on the folder of a run that did."
            )
        if question.by_q:
            best = client.best_actions(state, min(question.top_k + STOP, model.vocab_size))
            words, q = (x[0, 0][best.actions[0, 0] >= STOP] for x in best)
            (output,) = model.decode(memory, [rollout.words])
            probabilities = model.probs(memory, output)[0, step].numpy()[words]
        else:
            words, q = rollout.candidates[0, step].numpy(), client.estimate(state).q[0, 0]
            probabilities = rollout.probs[0, step].numpy()

    copyable = zip(batch.source[0].numpy(), tokenizer.words(article[0]).numpy(), strict=True)
    names = {int(i): word.decode() for i, word in copyable} | dict(enumerate(run.vocabulary.words))
    rows = zip(words, probabilities, q, strict=True)
    return [Action(names[i], float(p), float(value)) for i, p, value in rows][: question.top_k]
