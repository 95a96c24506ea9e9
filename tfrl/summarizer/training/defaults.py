"""The settings of a new run that is given no --config. They follow its corpus.

docs/summarizer.md explains the rules, and docs/results.md has the experiments behind them.
"""

import math
from collections.abc import Mapping
from typing import Any

from tfrl.summarizer.config import Lengths, RunConfig
from tfrl.summarizer.training.sizing import covering_lengths, vocabulary_size
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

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


def model_defaults(tokens: Tokenized, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the architecture and decoding of a model that is trained from scratch."""
    vocab_size = vocabulary_size(vocabulary, _LEAST_COUNT, _MOST_WORDS)
    return _MODEL | {"vocab_size": vocab_size} | covering_lengths(tokens, LONGEST)


def fine_tuning_defaults(tokens: Tokenized, is_same_corpus: bool, is_rl: bool) -> dict[str, Any]:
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
        if objective.policy and objective.reward.is_users:
            chosen["reward_based_eval"] = True
        elif objective.policy or examples >= _FEWEST_FOR_ROUGE:
            chosen["rouge_based_eval"] = True
    if "max_iter" not in given and training.checkpoint_steps:
        checkpoints = training.max_iter / training.checkpoint_steps
        chosen["early_stopping_patience"] = math.ceil(_PATIENCE_SHARE * checkpoints)
    return chosen
