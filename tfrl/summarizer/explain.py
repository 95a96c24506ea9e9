"""Shows how summaries are written: where the model looked, and what else it might have written.

`explain` gathers that for the report's examples. `decode_continuously` feeds the originals'
attention visualizer with one random article after another.
"""

import contextlib
import itertools
import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.pairing import NoCritic, ReadOnlyCritic
from tfrl.interop import decode_outputs
from tfrl.summarizer import critic_features
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.decode import SplitDecoder
from tfrl.summarizer.decoding import Rollout, beam_search, roll_out
from tfrl.summarizer.seq2seq import Seq2Seq, p_gen
from tfrl.text import tokenizer
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint

_log = logging.getLogger(__name__)

_CANDIDATES_SHOWN = 6
_MIN_ATTENTION = 0.005  # Smaller weights are left out, which keeps the page small.
_RELOAD_SECONDS, _PAUSE_SECONDS = 60, 1


class Candidate(NamedTuple):
    """A token that the model could have written at some step."""

    token: str
    probability: float
    q: float | None  # The critic's Q-value, if there is a critic.
    is_taken: bool


class ExplainedToken(NamedTuple):
    """One token of a summary."""

    text: str  # With any space before it.
    p_gen: float
    attention: list[tuple[int, float]]  # Positions in the article, and their weights.
    candidates: list[Candidate]  # The likeliest, and the one that was taken if it is a candidate.


class ExplainedExample(NamedTuple):
    """An example with the model's summary of it, token by token."""

    id: str
    article: list[str]  # The pieces that the model read.
    is_truncated: bool
    reference: str
    summary: list[ExplainedToken]
    has_q: bool


def explain(
    decoder: SplitDecoder, checkpoint: Checkpoint, examples: list[Example]
) -> list[ExplainedExample]:
    """Summarizes and explains a few examples, as one batch and without compiling anything."""
    run, loader = decoder.run, _loader(decoder, examples)
    width = min(int(loader.corpus.article_lengths.max()), decoder.config.lengths.max_enc_steps)
    batch = loader.batch(BatchIndices(np.arange(len(examples)), width))
    model = run.load_model(checkpoint)
    memory = model.encode(batch.tensors)
    ids, _ = beam_search(model, memory, decoder.config)
    (output,) = model.decode(memory, [ids])
    # The summary is forced as the rollout's prefix, so nothing is sampled.
    noise = tf.zeros_like(ids, tf.float32)
    rollout = roll_out(model, memory, run.config.objective.actor.candidates, noise, prefix=ids)
    q = _q_values(decoder, model, batch, rollout)

    taken, pieces = ids.numpy(), batch.render(ids).pieces.numpy()
    attention, p_gens = output.attention.numpy(), p_gen(model, output).numpy()
    candidate_ids, probs = rollout.candidates.numpy(), rollout.probs.numpy()

    def explain_token(row: int, step: int, names: dict[int, str]) -> ExplainedToken:
        candidates = []
        for k, token_id in enumerate(candidate_ids[row, step].tolist()):
            is_taken = token_id == int(taken[row, step])
            if k < _CANDIDATES_SHOWN or is_taken:
                probability = float(probs[row, step, k])
                value = None if q is None else float(q[row, step, k])
                candidates.append(Candidate(names[token_id], probability, value, is_taken))
        weights = enumerate(attention[row, step].tolist())
        visible = [(index, round(x, 3)) for index, x in weights if x >= _MIN_ATTENTION]
        text = pieces[row, step].decode()
        return ExplainedToken(text, p_gens[row, step].item(), visible, candidates)

    space = " " if batch.corpus.pretokenized else ""  # Other pieces carry their own spaces.
    explained = []
    for row, example in enumerate(examples):
        names, length = batch.token_names(row), np.count_nonzero(taken[row] != PAD)
        explained.append(
            ExplainedExample(
                id=example.id,
                article=[space + piece.decode() for piece in batch.pieces[row].numpy() if piece],
                is_truncated=bool(batch.is_truncated[row]),
                reference=example.abstract,
                summary=[explain_token(row, step, names) for step in range(length)],
                has_q=q is not None,
            )
        )
    return explained


def _loader(decoder: SplitDecoder, examples: list[Example]) -> DataLoader:
    corpus = decoder.run.tokenizer.tokenize(examples, decoder.dataset.pretokenized)
    return DataLoader(decoder.run.tokenizer, corpus, decoder.config.lengths)


def _q_values(
    decoder: SplitDecoder, model: Seq2Seq, batch: TextBatch, rollout: Rollout
) -> NDArray[np.float32] | None:
    """Returns the Q-values [B, T, K] of a rollout's candidates, or None without a critic."""
    run, server = decoder.run, decoder.job.critic
    if not server.critic_address and not run.config.objective.actor.ac_training:
        return None
    schema = critic_features.schema(model, run.config)
    episodes = critic_features.episodes(schema, batch.tensors, rollout, batch.tokenizer.match_ids)
    query = episodes._replace(lengths=None, taken=None, rewards=None)
    with contextlib.closing(ReadOnlyCritic(run.path, schema, server)) as critic:
        try:
            return critic.estimate(query).q
        except NoCritic as error:
            _log.warning("The page has no Q-values. %s", error)
            return None


def decode_continuously(decoder: SplitDecoder, stop: threading.Event) -> int:
    """Logs random articles' summaries until `stop` is set, and returns how many it logged.

    Each summary replaces the attention visualizer's file. The checkpoint is reloaded every minute.
    """
    run, width = decoder.run, decoder.config.lengths.max_enc_steps
    # Nothing is scored, so articles that training has seen need not be left out.
    loader = _loader(decoder, decoder.dataset.examples(decoder.job.split))
    rows = itertools.cycle(np.random.default_rng(run.config.training.seed).permutation(len(loader)))
    path, vocabulary = run.path / decode_outputs.ATTENTION_FILE, set(run.vocabulary.words)
    count = 0
    while not stop.is_set():
        reload_at = time.monotonic() + _RELOAD_SECONDS
        checkpoint = run.choose(decoder.job.choice.prefers_best).checkpoint
        with decoder.load(checkpoint) as (model, search):
            while time.monotonic() < reload_at and not stop.wait(_PAUSE_SECONDS if count else 0):
                row = next(rows)
                batch = loader.batch(BatchIndices(np.array([row]), width))
                ids, _ = search(batch.tensors)
                _write_attention(path, model, vocabulary, batch, ids)
                texts = *loader.corpus.pair(row), batch.detokenize(ids)[0].text
                _log.info("\nARTICLE: %s\nREFERENCE: %s\nSUMMARY: %s", *texts)
                count += 1
    return count


def _write_attention(
    path: Path, model: Seq2Seq, vocabulary: set[str], batch: TextBatch, ids: tf.Tensor
) -> None:
    """Writes the visualizer's file for a batch of one article, whose summary is `ids` [1, T]."""
    corpus, names = batch.corpus, batch.token_names(0)
    (output,) = model.decode(model.encode(batch.tensors), [ids])
    width, length = np.count_nonzero(batch.tensors.source != PAD), np.count_nonzero(ids != PAD)

    def words(pieces: tf.Tensor) -> list[str]:
        padded = tokenizer.words(pieces[0], corpus.pretokenized).numpy()
        return [word.decode() for word in padded if word]

    decode_outputs.write_attention(
        path,
        article=words(batch.pieces),
        reference=words(corpus.abstracts(batch.rows, corpus.abstract_lengths[batch.rows[0]])),
        summary=[names[token_id] for token_id in ids[0, :length].numpy().tolist()],
        vocabulary=vocabulary,
        attention=output.attention[0, :length, :width].numpy().tolist(),
        p_gens=p_gen(model, output)[0, :length].numpy().tolist(),
    )
