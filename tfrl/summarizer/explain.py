"""Summaries word by word: where the model looked, and what else it might have written."""

import contextlib
import logging
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.pairing import NoCritic, ReadOnlyCritic
from tfrl.summarizer import critic_features, seq2seq
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.decode import Decoder
from tfrl.summarizer.decoding import Rollout, beam_search, roll_out
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint

_log = logging.getLogger(__name__)

_OPTIONS_SHOWN = 6
_FAINTEST = 0.005  # Of attention.


class Option(NamedTuple):
    token: str
    probability: float
    q: float | None
    is_taken: bool


class Word(NamedTuple):
    text: str  # With any space before it.
    p_gen: float
    attention: list[tuple[int, float]]  # By place in the article.
    options: list[Option]  # The likeliest, and the one that was taken if it is a candidate.


class Explained(NamedTuple):
    id: str
    article: list[str]  # The pieces that the model read.
    is_cut: bool
    reference: str
    summary: list[Word]
    has_q: bool


def explain(decoder: Decoder, checkpoint: Checkpoint, examples: list[Example]) -> list[Explained]:
    """For a few examples, so nothing is compiled."""
    run, tokens = decoder.run, TokenizedCorpus.from_examples(examples, decoder.dataset.pretokenized)
    width = min(int(tokens.article_lengths.max()), decoder.config.lengths.max_enc_steps)
    page = DataLoader(run.tokenizer, tokens, decoder.config.lengths).batch(
        BatchIndices(np.arange(len(tokens)), width)
    )
    model = run.load_model(checkpoint)
    memory = model.encode(page.tensors)
    words = beam_search(model, memory, decoder.config).words
    (output,) = model.decode(memory, [words])
    count, noise = run.config.objective.actor.candidates, tf.zeros_like(words, tf.float32)
    rollout = roll_out(model, memory, count, noise, prefix=words)
    q = _q_values(decoder, model, page, rollout)
    space = " " * tokens.pretokenized
    written = page.render(words).pieces.numpy()
    attention, p_gen = output.attention.numpy(), seq2seq.p_gen(model, output).numpy()
    taken, candidates, chances = (x.numpy() for x in (words, rollout.candidates, rollout.probs))

    def word(row: int, step: int, names: dict[int, str]) -> Word:
        at = row, step
        options = [
            Option(
                names[int(i)],
                float(chances[at][k]),
                None if q is None else float(q[at][k]),
                i == taken[at],
            )
            for k, i in enumerate(candidates[at])
            if k < _OPTIONS_SHOWN or i == taken[at]
        ]
        lit = [(s, round(a, 3)) for s, a in enumerate(attention[at].tolist()) if a >= _FAINTEST]
        return Word(written[at].decode(), p_gen[at].item(), lit, options)

    return [
        Explained(
            example.id,
            [space + piece.decode() for piece in page.pieces[row].numpy() if piece],
            bool(tokens.article_lengths[row] > width),
            example.abstract,
            [word(row, step, names) for step in range(int((taken[row] != PAD).sum()))],
            q is not None,
        )
        for row, (example, names) in enumerate(
            zip(examples, map(page.token_names, page.rows), strict=True)
        )
    ]


def _q_values(decoder: Decoder, model: Seq2Seq, page: TextBatch, rollout: Rollout) -> Any:
    """[B, T, K], or None for a run without a critic."""
    run, server = decoder.run, decoder.job.critic
    if not server.critic_address and not run.config.objective.actor.ac_training:
        return None
    schema = critic_features.schema(model, run.config)
    episodes = critic_features.episodes(schema, page.tensors, rollout, page.tokenizer.match_ids)
    states = episodes._replace(lengths=None, taken=None, rewards=None)
    with contextlib.closing(ReadOnlyCritic(run.path, schema, server)) as critic:
        try:
            return critic.estimate(states).q
        except NoCritic as error:
            _log.warning("The page has no Q-values. %s", error)
            return None
