"""The critic's Q-values for the words that could follow a partial summary."""

import contextlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.config import CriticAddress
from tfrl.critic.episodes import Episodes
from tfrl.critic.pairing import connect
from tfrl.errors import InputError
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.decoding.sampling import roll_out
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.runs import Run
from tfrl.text import tokenizer
from tfrl.text.encoder import Encoder
from tfrl.text.special import PAD, STOP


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
    run: Run, model: PointerGenerator, question: Question, server: CriticAddress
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
    memory, schema = model.encode(batch), critic_inputs.schema(model, config)
    rollout = roll_out(model, memory, candidates, noise, prefix)
    whole = critic_inputs.episodes(schema, batch, rollout)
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
            (emission,) = model.follow(memory, [rollout.words])
            probabilities = model.distribution(emission, memory)[0, step].numpy()[words]
        else:
            words, q = rollout.candidates[0, step].numpy(), client.estimate(state).q[0, 0]
            probabilities = rollout.probabilities[0, step].numpy()

    copyable = zip(batch.source[0].numpy(), tokenizer.words(article[0]).numpy(), strict=True)
    names = {int(i): word.decode() for i, word in copyable} | dict(enumerate(run.vocabulary.words))
    rows = zip(words, probabilities, q, strict=True)
    return [Action(names[i], float(p), float(value)) for i, p, value in rows][: question.top_k]
