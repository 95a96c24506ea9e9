"""`--config=auto`: a vocabulary, lengths and steps for a corpus and a few minutes on a laptop."""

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
_LONGEST = Lengths(160, 64)
_MOST_EPOCHS = 12
_FEWEST_STEPS = 20
_SIGHTINGS = 40  # A word that training meets less often is copied, not learnt.
_FEWEST_WORDS, _MOST_WORDS = 200, 5000


def model_sizes(tokens: Tokenized, vocabulary: Vocabulary) -> dict[str, Any]:
    """As `train`'s flags."""
    sizes = covering_lengths(tokens, _LONGEST)
    lengths = Lengths.from_flat(sizes)
    steps = schedule(len(tokens), lengths, is_tuning=False)
    epochs = steps["max_iter"] * steps["batch_size"] / len(tokens)
    return sizes | {"vocab_size": vocabulary_size(vocabulary, _SIGHTINGS / epochs, _MOST_WORDS)}


def covering_lengths(tokens: Tokenized, longest: Lengths) -> dict[str, int]:
    """Return the shortest lengths, up to `longest`, that leave 95% of the texts whole."""
    article = int(np.percentile(tokens.article_lengths, 95, method="inverted_cdf"))
    short, long = np.percentile(tokens.abstract_lengths, [5, 95], method="inverted_cdf").tolist()
    summary = min(long + 1, longest.max_dec_steps)  # STOP takes a step too.
    return {
        "max_enc_steps": max(1, min(article, longest.max_enc_steps)),
        "max_dec_steps": summary,
        "min_dec_steps": min(short, summary - 1),
    }


def vocabulary_size(vocabulary: Vocabulary, least_count: float, most: int) -> int:
    """Return a size that holds the words that the corpus has at least `least_count` times."""
    learnt = sum(count >= least_count for count in vocabulary.counts.values())
    return min(max(learnt, _FEWEST_WORDS) + len(SPECIAL_WORDS), most, len(vocabulary))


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
