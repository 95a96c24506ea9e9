"""Uses a trained critic's Q-values when decoding.

`GuidedSearch` is the beam search of `tfrl decode --guided`. `next_tokens` answers
`tfrl critic-query` with the Q-values of the tokens that could follow a partial summary.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.config import CriticAddress
from tfrl.critic.local_server import PairedClient
from tfrl.critic.types import Episodes, Estimates, Schema
from tfrl.errors import InputError
from tfrl.summarizer import critic_features, decoding
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.data import DataLoader
from tfrl.summarizer.encoding import encoding_ahead
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.seq2seq import Memory, Seq2Seq, State, Tokenizer, safe_log
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, STOP
from tfrl.training.compiling import compiled


class GuidedSearch:
    """Beam search that asks the critic about each hypothesis's next tokens.

    A token adds log P + β (Q − V) to its hypothesis, where β is `weight`, and V is the mean of Q
    under the policy π. Within a hypothesis, that ranks by log P + β Q. Across hypotheses, V keeps
    one that has already earned its reward, and so has little Q left, from losing to one that has
    not. The loop runs in Python, because each step calls `estimate`.
    """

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
        self._rules = decoding.SearchRules.of(config)
        # These are enough to fill the beam, also when some of them are forbidden.
        wanted = max(schema.candidates, 2 * config.beam_size + 2)
        self._candidates = decoding.candidate_count(model, wanted)
        self._compiled_start = encoding_ahead(model, compiled(self._start))
        self._compiled_propose = compiled(self._propose)
        self._compiled_extend = compiled(functools.partial(decoding.extend, rules=self._rules))

    def __call__(self, batch: Batch) -> decoding.BeamResult:
        memory, beam = self._compiled_start(batch)
        while decoding.should_continue(beam, self._rules):
            state, ids, log_probs, fields = self._compiled_propose(memory, beam)
            # To the critic, each hypothesis is an episode of one step.
            query = Episodes(
                **{name: x.numpy().reshape(-1, 1, *x.shape[2:]) for name, x in fields.items()}
            )
            q = self._estimate(query).q
            advantages = q - np.sum(np.exp(query.log_probabilities) * q, -1, keepdims=True)
            gains = log_probs + self._weight * advantages.reshape(ids.shape)
            beam = self._compiled_extend(beam, state, ids, gains)
        return decoding.first_output(decoding.best_hypotheses(beam))

    def _start(self, batch: Batch) -> tuple[Memory, decoding.Beam]:
        memory = self._model.encode(batch)
        return memory, decoding.initial_beam(self._model, memory, self._config)

    def _propose(
        self, memory: Memory, beam: decoding.Beam
    ) -> tuple[State, tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the next state, and each hypothesis's likeliest next tokens.

        Those are given as ids [B, N, K], as log-probabilities that are −∞ for a forbidden token,
        and as the fields of the critic's `Episodes`, each [B, N, ...].
        """
        state, output, probs = decoding.decode_step(self._model, memory, beam)
        top_probs, ids = decoding.top_candidates(probs, self._candidates)
        allowed = decoding.mask_forbidden(probs, beam, memory.source, self._rules)
        log_probs = decoding.masked_log(tf.gather(allowed, ids, batch_dims=2))
        log_policy = tf.nn.log_softmax(safe_log(top_probs))
        states = critic_features.DecoderStates(
            beam.length, beam.words, output.hidden, ids, log_policy
        )
        query = critic_features.states_query(self._schema, memory.source, states)
        return state, ids, log_probs, query.present()


class NextToken(NamedTuple):
    """A token, with its probability under the model and the critic's Q-value."""

    token: str
    probability: float
    q: float | None  # None without a critic.


def next_tokens(
    run: SummarizerRun,
    model: Seq2Seq,
    server: CriticAddress,
    article: str,
    prefix: str,
    reference: str,
    top_k: int,
    by_q: bool,
) -> list[NextToken]:
    """Returns the `top_k` likeliest next tokens, or `by_q` those with the highest Q, best first.

    `prefix` is the summary so far, and `reference` may be empty.
    """
    query = TokenQuery(run.tokenizer, run.config.decoding.lengths, article, prefix, reference)
    memory, schema = model.encode(query.batch.tensors), critic_features.schema(model, run.config)
    candidates = max(top_k, run.config.objective.actor.candidates)
    noise = tf.zeros_like(query.prefix, tf.float32)
    rollout = decoding.roll_out(model, memory, candidates, noise, query.prefix)
    state = query.state(schema, rollout)
    with contextlib.closing(PairedClient(run.path, server, schema)) as client:
        if not client.status().updates:
            raise InputError(
                f"The critic at {server.critic_address} has learned nothing yet. Train with"
                " --ac_training, or start the server on the folder of a run that did."
            )
        if not by_q:
            return query.likeliest(rollout, client.estimate(state).q[0, 0])[:top_k]
        # The ids below STOP cannot be written, so that many more are asked for.
        best = client.best_actions(state, min(top_k + STOP, model.vocab_size))
    is_writable = best.actions[0, 0] >= STOP
    ids, q = best.actions[0, 0][is_writable], best.q[0, 0][is_writable]
    (output,) = model.decode(memory, [rollout.words])
    return query.named(ids, model.probs(memory, output)[0, query.step].numpy()[ids], q)[:top_k]


class TokenQuery:
    """An article and the start of its summary, encoded for a question about the next token.

    It refuses an empty article, and a prefix that leaves no room for another token.

    Attributes:
        batch: The article and its reference.
        prefix: The prefix's ids, [1, T].
        step: The prefix's length.
    """

    def __init__(
        self, tokenizer: Tokenizer, lengths: Lengths, article: str, prefix: str, reference: str
    ) -> None:
        # A command line that is not UTF-8 gives lone surrogates, which TensorFlow cannot take.
        texts = (text.encode(errors="replace").decode() for text in (article, prefix, reference))
        article, prefix, reference = texts
        corpus = tokenizer.tokenize([Example("", article, reference), Example("", article, prefix)])
        width = min(int(corpus.article_lengths[0]), lengths.max_enc_steps)
        self.step = int(corpus.abstract_lengths[1])
        if not width:
            raise InputError("--article is empty. Give the text that is being summarized.")
        if self.step >= lengths.max_dec_steps:
            raise InputError(
                f"--prefix has {self.step} tokens, and this run's summaries end at"
                f" {lengths.max_dec_steps}."
            )
        loader = DataLoader(tokenizer, corpus, lengths)
        self.batch = loader.batch(BatchIndices(np.array([0]), width))
        prefix_ids = loader.batch(BatchIndices(np.array([1]), width)).tensors.target
        self.prefix = tf.where(prefix_ids == STOP, PAD, prefix_ids)

    def state(self, schema: Schema, rollout: decoding.Rollout) -> Episodes:
        """Returns the critic's query about the step after the prefix, given a rollout along it."""
        batch = self.batch
        query = critic_features.rollout_query(
            schema, batch.tensors, rollout, batch.tokenizer.match_ids
        )
        if not batch.corpus.abstract_lengths[0]:  # Without a reference, no reward is known.
            query = query._replace(candidate_rewards=None)
        return Episodes(**{k: np.asarray(x)[:, [self.step]] for k, x in query.present().items()})

    def likeliest(self, rollout: decoding.Rollout, q: NDArray[Any] | None) -> list[NextToken]:
        """Returns the rollout's candidates after the prefix, with their Q-values [K]."""
        at = 0, self.step
        return self.named(rollout.candidates[at].numpy(), rollout.probs[at].numpy(), q)

    def named(
        self, ids: NDArray[Any], probs: NDArray[Any], q: NDArray[Any] | None
    ) -> list[NextToken]:
        names, values = self.batch.token_names(0), [None] * len(ids) if q is None else q.tolist()
        rows = zip(ids.tolist(), probs.tolist(), values, strict=True)
        return [NextToken(names[i], p, value) for i, p, value in rows if i in names]
