"""Chooses a new run's settings from its corpus, by one of three sets of rules.

- The *default* rules apply when there is no `--config`. They aim at a good model, and take as long
  as the corpus needs. They are the first four `*_defaults` functions.
- The *pretrained* rules apply to every pretrained model. They are `pretrained_defaults`, with
  `eval_defaults`.
- The *auto* rules apply with `--config=auto` or `--auto_size`. They aim at a first try, in a few
  minutes on a laptop. They are `model_sizes` and `schedule`.

The functions return flags of `tfrl train`, by name. docs/how-to/train.md explains the rules, and
docs/reference/results.md has the experiments behind them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrl.summarizer.config import (
    BUILT_IN_REWARDS,
    GROUP_SIZE,
    KL_WEIGHT,
    ROUGE_DROP,
    Lengths,
    ObjectiveConfig,
    RunConfig,
)
from tfrl.summarizer.pretrained import Pretrained
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import SPECIAL_WORDS, Vocabulary

ENOUGH_FROM_SCRATCH = 2000  # With fewer pairs, `train` recommends the model below.
SMALL_PRETRAINED_MODEL = "hf://google-t5/t5-small"

# The default rules.

_MAX_LENGTHS = Lengths(400, 100)
_MODEL = {"hidden_dim": 96, "word_features": True, "length_penalty": 1.5, "avoid_repeats": True}
_REGULARIZATION = {"dropout": 0.15, "word_dropout": 0.1, "lr_decay": 0.6}
_FINE_TUNING_LR, _NEW_CORPUS_LR = 0.0007, 0.002
_MIN_WORD_COUNT = 40  # A rarer word is copied from the article, and not learned.
_MIN_WORDS, _MAX_WORDS = 200, 20_000
_SMALL_CORPUS, _SMALL_CORPUS_EPOCHS = 2000, 10
_MIN_STEPS, _GROUPS_PER_STEP = 200, 8
_CHECKPOINTS, _MIN_CHECKPOINT_STEPS, _MAX_CHECKPOINT_STEPS = 10, 20, 500
_PATIENCE = 0.4  # Training stops after this fraction of its steps without a new best.
_EVAL_EXAMPLES = 1000
_MIN_EXAMPLES_FOR_ROUGE = 200  # On fewer, the loss ranks checkpoints more steadily.


def model_defaults(tokens: TokenizedCorpus, vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns the architecture, lengths and decoding of a model that is trained from scratch."""
    vocab_size = _vocab_size(vocabulary, _MIN_WORD_COUNT, _MAX_WORDS)
    return _MODEL | {"vocab_size": vocab_size} | _covering_lengths(tokens, _MAX_LENGTHS)


def fine_tuning_defaults(
    tokens: TokenizedCorpus, is_same_corpus: bool, is_rl: bool
) -> dict[str, Any]:
    """Returns the learning rate for a run with --init_from, and on a new corpus its lengths."""
    flags = {"lr": _FINE_TUNING_LR if is_same_corpus or is_rl else _NEW_CORPUS_LR}
    return flags if is_same_corpus else flags | _covering_lengths(tokens, _MAX_LENGTHS)


def training_defaults(
    examples: int, given: Mapping[str, Any], is_continuation: bool, has_groups: bool = False
) -> dict[str, Any]:
    """Returns the regularization, the batch size, the number of steps and the checkpoint interval.

    Args:
        examples: The size of the training split.
        given: The user's flags, to which the other choices adapt.
        is_continuation: Whether a trained model goes on, on its own corpus or by RL. It then
            gets a third of the steps.
        has_groups: Whether RL samples a group of each article. A step then takes fewer articles.
    """
    parts = given.get("accumulate_steps", 1)
    batch_size = parts * math.ceil((16 if examples < 5 * _SMALL_CORPUS else 32) / parts)
    batch_size = given.get("batch_size", batch_size)
    # Larger corpora need fewer epochs: 10 for 2,000 pairs, 5 for 32,000 and 3 for 250,000.
    epochs = _SMALL_CORPUS_EPOCHS * (_SMALL_CORPUS / examples) ** 0.25
    steps = round(epochs * examples / batch_size / (3 if is_continuation else 1))
    steps = given.get("max_iter", max(steps, _MIN_STEPS))
    interval = max(math.ceil(steps / _CHECKPOINTS), _MIN_CHECKPOINT_STEPS)
    if has_groups:
        batch_size = parts * math.ceil(_GROUPS_PER_STEP / parts)
    flags = {"batch_size": batch_size, "max_iter": steps}
    return _REGULARIZATION | flags | {"checkpoint_steps": min(interval, _MAX_CHECKPOINT_STEPS)}


def eval_defaults(config: RunConfig, examples: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns how to choose the best checkpoint on `examples` validation pairs, and stop early."""
    objective, training = config.objective, config.training
    flags: dict[str, Any] = {"eval_examples": _EVAL_EXAMPLES}
    if not given.keys() & {"rouge_based_eval", "reward_based_eval"}:
        if objective.rl_method and objective.reward.is_users:
            flags["reward_based_eval"] = True
        elif objective.rl_method or examples >= _MIN_EXAMPLES_FOR_ROUGE:
            flags["rouge_based_eval"] = True
    if "max_iter" not in given and training.checkpoint_steps:
        checkpoints = training.max_iter / training.checkpoint_steps
        flags["early_stopping_patience"] = math.ceil(_PATIENCE * checkpoints)
    return flags


# The pretrained rules.

# By family: the learning rate for all weights, and for LoRA's adapters.
_PRETRAINED_LR = {"t5": (5e-4, 1e-3), "bart": (3e-5, 2e-4), "llama": (5e-5, 3e-4)}
_CONTINUATION_LR_SHARE = 0.3
_PRETRAINED = {"optimizer": "adam", "lr_decay": 1.0, "max_grad_norm": 1.0}
_PRETRAINED_DECODING: dict[str, Any] = {
    "beam_size": 4,
    "length_penalty": 1.0,
    "avoid_trigrams": True,
}
_PRETRAINED_DECODING |= {"patient_search": True}
_PRETRAINED_MAX_LENGTHS = Lengths(512, 128)
_PRETRAINED_BATCH_SIZE, _PRETRAINED_MIN_STEPS, _PRETRAINED_CHECKPOINTS = 8, 60, 2
_PRETRAINED_EVAL_EXAMPLES, _PRETRAINED_SAMPLES = 200, 4
_PRETRAINED_REPLAY_RATIO = 16.0  # The critic gets few episodes, and costs little beside the actor.


def pretrained_defaults(
    pretrained: Pretrained,
    config: RunConfig,
    tokens: TokenizedCorpus,
    given: Mapping[str, Any],
    is_same_corpus: bool,
) -> dict[str, Any]:
    """Returns the lengths, the optimizer and the schedule for tuning a pretrained model.

    Args:
        pretrained: The model.
        config: The settings so far, for the objective, the prompt and any LoRA.
        tokens: The training split, in the model's tokens.
        given: The user's flags, to which the other choices adapt.
        is_same_corpus: Whether the model has been tuned on this split already.
    """
    flags: dict[str, Any] = dict(_PRETRAINED)
    if not is_same_corpus:
        summary = given.get("max_dec_steps", _PRETRAINED_MAX_LENGTHS.max_dec_steps)
        limits = pretrained.max_lengths(config.pretrained.prompt, summary)
        article = min(limits.max_enc_steps, _PRETRAINED_MAX_LENGTHS.max_enc_steps)
        flags |= _PRETRAINED_DECODING
        flags |= _covering_lengths(tokens, Lengths(article, limits.max_dec_steps))
    is_continuation = is_same_corpus or bool(config.objective.rl_method)
    lr = _PRETRAINED_LR[pretrained.family.NAME][bool(config.pretrained.lora_rank)]
    flags["lr"] = float(f"{lr * (_CONTINUATION_LR_SHARE if is_continuation else 1):.2g}")

    parts = given.get("accumulate_steps", 1)
    batch_size = given.get("batch_size", parts * math.ceil(_PRETRAINED_BATCH_SIZE / parts))
    # Larger corpora need fewer epochs: 2 for up to 1,000 pairs, and 1 from 16,000 on.
    epochs = np.clip(2 * (1000 / len(tokens)) ** 0.25, 1, 2)
    steps = round(epochs * len(tokens) / batch_size * (0.4 if is_continuation else 1))
    steps = given.get("max_iter", max(steps, _PRETRAINED_MIN_STEPS))
    interval = min(math.ceil(steps / _PRETRAINED_CHECKPOINTS), _MAX_CHECKPOINT_STEPS)
    flags |= {"batch_size": batch_size, "max_iter": steps, "checkpoint_steps": interval}
    # One more width saves padding at every step, and compiles for as long as 15 steps take.
    flags["length_buckets"] = 2 + (steps >= 300) + (steps >= 600)
    # The learning rate falls from the first step, so the last checkpoints are usually the best.
    flags |= {"eval_examples": _PRETRAINED_EVAL_EXAMPLES, "early_stopping_patience": 0}
    if config.objective.actor.ac_training:
        flags["critic_warmup_batches"] = _SHORT_WARMUP_BATCHES
        flags["dqn_replay_ratio"] = _PRETRAINED_REPLAY_RATIO
    if config.objective.rl_method and not config.objective.has_groups:
        flags["k"] = _PRETRAINED_SAMPLES  # They share the encoder's pass, which is most of a step.
    return flags


# The auto rules. The quick start's own corpus has these lengths, and gets these steps. Any other
# corpus gets about the same amount of computation.

_AUTO_LENGTHS, _AUTO_MAX_LENGTHS = Lengths(56, 16), Lengths(160, 64)
_AUTO_MLE_STEPS, _AUTO_RL_STEPS, _AUTO_WARMUP_BATCHES = 720, 150, 60
_AUTO_BATCH_SIZE, _AUTO_EVAL_EXAMPLES = 32, 1000
_AUTO_MIN_STEPS, _AUTO_MAX_EPOCHS, _AUTO_MAX_WORDS = 20, 12, 5000


def model_sizes(tokens: TokenizedCorpus, vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns the lengths and the vocabulary size of `--config=auto`.

    A word enters the vocabulary if this short training will see it at least 40 times.
    """
    lengths = _covering_lengths(tokens, _AUTO_MAX_LENGTHS)
    steps = schedule(len(tokens), Lengths.from_flat(lengths), is_tuning=False)
    epochs = steps["max_iter"] * steps["batch_size"] / len(tokens)
    vocab_size = _vocab_size(vocabulary, _MIN_WORD_COUNT / epochs, _AUTO_MAX_WORDS)
    return lengths | {"vocab_size": vocab_size}


def schedule(examples: int, lengths: Lengths, is_tuning: bool) -> dict[str, Any]:
    """Returns the batch size, steps and evaluation of `--config=auto`, for `examples` pairs.

    `is_tuning` means that a trained model goes on by RL.
    """
    has_long_summaries = lengths.max_dec_steps > 2 * _AUTO_LENGTHS.max_dec_steps
    batch_size = _AUTO_BATCH_SIZE // 2 if has_long_summaries else _AUTO_BATCH_SIZE
    cost = _cost(lengths) / _cost(_AUTO_LENGTHS)
    scale_by_epochs = _AUTO_MAX_EPOCHS * examples / (batch_size * _AUTO_MLE_STEPS)
    scale = min(_AUTO_BATCH_SIZE / (batch_size * cost), scale_by_epochs, 1.5)
    steps = max(_AUTO_MIN_STEPS, round(scale * (_AUTO_RL_STEPS if is_tuning else _AUTO_MLE_STEPS)))
    flags = {
        "batch_size": batch_size,
        "length_buckets": 1,  # In a short run, a second shape costs more to compile than it saves.
        "max_iter": steps,
        "checkpoint_steps": math.ceil(steps / (2 if is_tuning else 6)),
        "eval_examples": round(_AUTO_EVAL_EXAMPLES / cost),
    }
    if is_tuning:
        flags["critic_warmup_batches"] = max(_AUTO_MIN_STEPS, round(scale * _AUTO_WARMUP_BATCHES))
    return flags


def _cost(lengths: Lengths) -> float:
    """Returns an example's relative cost: encoder, decoder and attention, by measured times."""
    article, summary = lengths.max_enc_steps, lengths.max_dec_steps
    return article + 4 * summary + article * summary / 14


# What the sets of rules share.

_PROMPTS_SUMMARY_TOKENS = 64
_SHORT_WARMUP_BATCHES = 15  # For a critic whose episodes may be costly.
_GUARDED_KL_TARGET, _GUARDED_CHECKPOINTS = 3.0, 5


def rl_defaults(objective: ObjectiveConfig, begins_rl: bool, is_trained: bool) -> dict[str, Any]:
    """Returns the group size, and for a run's first RL step the safeguards that its reward needs.

    A run that has taken RL steps already keeps the safeguards that it has. Random weights get no
    KL penalty, since there is nothing to preserve.
    """
    flags: dict[str, Any] = {}
    if objective.has_groups and objective.k == 1:
        flags["k"] = GROUP_SIZE
    if begins_rl and objective.reward.name not in BUILT_IN_REWARDS:
        flags["normalize_rewards"] = True
    if begins_rl and objective.reward.is_users and is_trained:
        flags["kl_weight"] = KL_WEIGHT
        flags["patient_search"] = True  # A confident model's other hypotheses end too early.
    if begins_rl and objective.reward.is_users and objective.actor.ac_training:
        flags["critic_warmup_batches"] = _SHORT_WARMUP_BATCHES
    return flags


def guard_defaults(config: RunConfig, pairs: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Lets ROUGE-L on validation `pairs` decide how far a model may move for the user's reward.

    No one KL target suits every reward: the divergence that a reward for copying needs is ruinous
    with a reward for brevity. So the target rises, and the eval job keeps the last checkpoints that
    are unharmed. A user who sets the penalty has chosen another limit, and gets no second one.
    """
    objective, training = config.objective, config.training
    if not (objective.has_kl_penalty and objective.reward.is_users) or objective.transfers:
        return {}
    has_own_limit = given.keys() & {"kl_weight", "kl_target"} or given.get("max_rouge_drop") == 0
    if has_own_limit or min(pairs, given.get("eval_examples") or pairs) < _MIN_EXAMPLES_FOR_ROUGE:
        return {}
    interval = min(training.checkpoint_steps, math.ceil(training.max_iter / _GUARDED_CHECKPOINTS))
    flags = {"max_rouge_drop": ROUGE_DROP, "checkpoint_steps": interval}
    has_enough = 0 < given.get("checkpoint_steps", interval) <= interval
    if has_enough and given.get("kl_ramp", True):  # Otherwise none may be early enough.
        flags |= {"kl_target": _GUARDED_KL_TARGET, "kl_ramp": True}
    return flags


def _covering_lengths(tokens: TokenizedCorpus, limits: Lengths) -> dict[str, int]:
    """Returns the shortest lengths, up to `limits`, that leave 95% of the texts untruncated."""
    article = int(np.percentile(tokens.article_lengths, 95, method="inverted_cdf"))
    short, long = np.percentile(tokens.abstract_lengths, [5, 95], method="inverted_cdf").tolist()
    summary = min(long + 1, limits.max_dec_steps)  # STOP takes a step too.
    if not long:  # There are prompts alone.
        summary = min(_PROMPTS_SUMMARY_TOKENS, limits.max_dec_steps)
    return {
        "max_enc_steps": max(1, min(article, limits.max_enc_steps)),
        "max_dec_steps": summary,
        "min_dec_steps": min(short, summary - 1),
    }


def _vocab_size(vocabulary: Vocabulary, min_count: float, max_size: int) -> int:
    """Returns a size that holds the words that the corpus has at least `min_count` times."""
    frequent = sum(count >= min_count for count in vocabulary.counts.values())
    return min(max(frequent, _MIN_WORDS) + len(SPECIAL_WORDS), max_size, len(vocabulary))
