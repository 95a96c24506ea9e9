"""`--config=auto`: a vocabulary, lengths and steps for a corpus and a few minutes on a laptop.

The settings of a new run that is given no --config. They follow its corpus.

docs/summarizer.md explains the rules, and docs/results.md has the experiments behind them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.summarizer.config import Lengths, RunConfig
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import SPECIAL_WORDS, Vocabulary

# What the quick start's own corpus gets. Other corpora get about the same amount of arithmetic.
_USUAL = Lengths(56, 16)
_MLE_STEPS, _ACTOR_CRITIC_STEPS, _WARM_UP_BATCHES = 720, 150, 60
_BATCH_SIZE, _AUTO_EVAL_EXAMPLES = 32, 1000
_LONGEST = Lengths(160, 64)
_MOST_EPOCHS = 12
_AUTO_FEWEST_STEPS = 20
_SIGHTINGS = 40  # A word that training meets less often is copied, not learnt.
_FEWEST_WORDS, _AUTO_MOST_WORDS = 200, 5000


def model_sizes(tokens: TokenizedCorpus, vocabulary: Vocabulary) -> dict[str, Any]:
    """As `train`'s flags."""
    sizes = covering_lengths(tokens, _LONGEST)
    lengths = Lengths.from_flat(sizes)
    steps = schedule(len(tokens), lengths, is_tuning=False)
    epochs = steps["max_iter"] * steps["batch_size"] / len(tokens)
    return sizes | {
        "vocab_size": vocabulary_size(vocabulary, _SIGHTINGS / epochs, _AUTO_MOST_WORDS)
    }


def covering_lengths(tokens: TokenizedCorpus, longest: Lengths) -> dict[str, int]:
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
        max(_AUTO_FEWEST_STEPS, round(share * count))
        for count in (_ACTOR_CRITIC_STEPS if is_tuning else _MLE_STEPS, _WARM_UP_BATCHES)
    )
    return {
        "batch_size": batch_size,
        "length_buckets": 1,  # In a short run, a second shape costs more to compile than it saves.
        "max_iter": steps,
        "checkpoint_steps": -(-steps // (2 if is_tuning else 6)),
        "eval_examples": round(_AUTO_EVAL_EXAMPLES / cost),
    } | ({"critic_warmup_batches": warm_up} if is_tuning else {})


def _work(lengths: Lengths) -> float:
    """Encoder, decoder and attention, in proportion to their measured times."""
    article, summary = lengths.max_enc_steps, lengths.max_dec_steps
    return article + 4 * summary + article * summary / 14


LONGEST = Lengths(400, 100)
_MODEL = {"hidden_dim": 96, "word_features": True, "length_penalty": 1.5, "avoid_repeats": True}
_TRAINING = {"dropout": 0.15, "word_dropout": 0.1, "lr_decay": 0.6}
_FINE_TUNING_LR, _ADAPTING_LR = 0.0007, 0.002
_LEAST_COUNT, _MOST_WORDS = 40, 20_000  # A rarer word is copied from the article, not learnt.
_SMALL_CORPUS, _SMALL_CORPUS_EPOCHS = 2000, 10
_FEWEST_STEPS = 200
_CHECKPOINTS, _FEWEST_CHECKPOINT_STEPS, _MOST_CHECKPOINT_STEPS = 10, 20, 500
_PATIENCE_SHARE = 0.4  # Of the run's steps, without a new best.
_EVAL_EXAMPLES = 1000
_FEWEST_FOR_ROUGE = 200  # On fewer validation examples, the loss ranks checkpoints more steadily.


def model_defaults(tokens: TokenizedCorpus, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the architecture and decoding of a model that is trained from scratch."""
    vocab_size = vocabulary_size(vocabulary, _LEAST_COUNT, _MOST_WORDS)
    return _MODEL | {"vocab_size": vocab_size} | covering_lengths(tokens, LONGEST)


def fine_tuning_defaults(
    tokens: TokenizedCorpus, is_same_corpus: bool, is_rl: bool
) -> dict[str, Any]:
    """Return what changes from the model that --init_from names."""
    lr = _FINE_TUNING_LR if is_same_corpus or is_rl else _ADAPTING_LR
    return {"lr": lr} | ({} if is_same_corpus else covering_lengths(tokens, LONGEST))


def training_defaults(
    examples: int, given: Mapping[str, Any], is_continuation: bool
) -> dict[str, Any]:
    """Return the regularization and schedule. A model that has learnt this corpus needs less."""
    parts = given.get("accumulate_steps", 1)
    batch_size = parts * math.ceil((16 if examples < 5 * _SMALL_CORPUS else 32) / parts)
    batch_size = given.get("batch_size", batch_size)
    # Larger corpora need fewer epochs: 10 for 2,000 pairs, 5 for 32,000 and 3 for 250,000.
    epochs = _SMALL_CORPUS_EPOCHS * (_SMALL_CORPUS / examples) ** 0.25
    steps = round(epochs * examples / batch_size / (3 if is_continuation else 1))
    steps = given.get("max_iter", max(steps, _FEWEST_STEPS))
    spacing = max(math.ceil(steps / _CHECKPOINTS), _FEWEST_CHECKPOINT_STEPS)
    schedule = {"max_iter": steps, "checkpoint_steps": min(spacing, _MOST_CHECKPOINT_STEPS)}
    return _TRAINING | {"batch_size": batch_size} | schedule


def eval_defaults(config: RunConfig, examples: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return how the best checkpoint is chosen on `examples` validation pairs, and when to stop."""
    objective, training = config.objective, config.training
    chosen: dict[str, Any] = {"eval_examples": _EVAL_EXAMPLES}
    if not given.keys() & {"rouge_based_eval", "reward_based_eval"}:
        if objective.rl_method and objective.reward.is_users:
            chosen["reward_based_eval"] = True
        elif objective.rl_method or examples >= _FEWEST_FOR_ROUGE:
            chosen["rouge_based_eval"] = True
    if "max_iter" not in given and training.checkpoint_steps:
        checkpoints = training.max_iter / training.checkpoint_steps
        chosen["early_stopping_patience"] = math.ceil(_PATIENCE_SHARE * checkpoints)
    return chosen
