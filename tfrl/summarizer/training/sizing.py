"""A vocabulary, lengths and steps that suit a corpus and a few minutes on a laptop."""

from typing import Any

import numpy as np

from tfrl.summarizer.config import Lengths
from tfrl.text.special import SPECIAL_WORDS
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

# What the quick start's own corpus gets. Other corpora get about the same amount of arithmetic.
_USUAL = Lengths(56, 16)
_MLE_STEPS, _ACTOR_CRITIC_STEPS, _WARM_UP_BATCHES = 720, 150, 60
_BATCH_SIZE, _EVAL_EXAMPLES = 32, 1000
_LONGEST_ARTICLE, _LONGEST_SUMMARY = 160, 64
_MOST_EPOCHS = 12
_FEWEST_STEPS = 20
_SIGHTINGS = 40  # A word that training meets less often is copied, not learnt.
_FEWEST_WORDS, _MOST_WORDS = 200, 5000


def model_sizes(tokens: Tokenized, vocabulary: Vocabulary) -> dict[str, Any]:
    """As `train`'s flags."""
    shortest, longest = map(round, np.percentile(tokens.abstract_lengths, [5, 95]).tolist())
    summary = min(longest + 1, _LONGEST_SUMMARY)
    limit = min(max(_USUAL.max_enc_steps, 3 * summary), _LONGEST_ARTICLE)
    lengths = Lengths(min(round(float(np.percentile(tokens.article_lengths, 95))), limit), summary)
    steps = schedule(len(tokens), lengths, is_tuning=False)
    epochs = steps["max_iter"] * steps["batch_size"] / len(tokens)
    learnt = sum(count * epochs >= _SIGHTINGS for count in vocabulary.counts.values())
    words = min(max(learnt, _FEWEST_WORDS) + len(SPECIAL_WORDS), _MOST_WORDS, len(vocabulary))
    return lengths.flat() | {"min_dec_steps": shortest, "vocab_size": words}


def schedule(examples: int, lengths: Lengths, is_tuning: bool) -> dict[str, Any]:
    """For a new model, or for one that goes on by RL."""
    batch_size = _BATCH_SIZE // (1 if lengths.max_dec_steps <= 2 * _USUAL.max_dec_steps else 2)
    cost = _work(lengths) / _work(_USUAL)
    epochs_allow = _MOST_EPOCHS * examples / (batch_size * _MLE_STEPS)
    share = min(_BATCH_SIZE / (batch_size * cost), epochs_allow, 1.5)
    steps, warm_up = (
        max(_FEWEST_STEPS, round(share * count))
        for count in (_ACTOR_CRITIC_STEPS if is_tuning else _MLE_STEPS, _WARM_UP_BATCHES)
    )
    return {
        "batch_size": batch_size,
        "length_buckets": 1,  # In a short run, a second shape costs more to compile than it saves.
        "max_iter": steps,
        "checkpoint_steps": -(-steps // (2 if is_tuning else 6)),
        "eval_examples": round(_EVAL_EXAMPLES / cost),
    } | ({"critic_warmup_batches": warm_up} if is_tuning else {})


def _work(lengths: Lengths) -> float:
    """Encoder, decoder and attention, in proportion to their measured times."""
    article, summary = lengths.max_enc_steps, lengths.max_dec_steps
    return article + 4 * summary + article * summary / 14
