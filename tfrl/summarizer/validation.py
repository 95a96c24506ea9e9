"""Scoring a summarizer's checkpoints on validation data, with the same draws for each of them."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.critic.local_server import NoCritic, ReadOnlyCritic
from tfrl.errors import InputError, NotFinite
from tfrl.summarizer import critic_features, networks
from tfrl.summarizer.actor_critic import ActorCritic
from tfrl.summarizer.best_checkpoints import KL_EXCESS, ROUGE_EXCESS, Scores
from tfrl.summarizer.config import ModelConfig, RewardConfig, RunConfig
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.decoding import beam_search, roll_out
from tfrl.summarizer.encoding import encoding_ahead
from tfrl.summarizer.jobs import EvalJob
from tfrl.summarizer.learner import make_objective
from tfrl.summarizer.objectives import Objective, reference_losses
from tfrl.summarizer.policy_gradient import PolicyGradient
from tfrl.summarizer.rewards import Reward, load_reward, mean_of_scored, rewards_by_metric
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.dataset import Dataset
from tfrl.text.metrics import Rouge, count_words
from tfrl.text.tokenizer import Batch
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.compiling import compiled

_log = logging.getLogger(__name__)

_PREFIXES = ("full_", "partial_")  # TransferRL's names for the source and the target corpus.
_RL_BATCHES = 8  # With one sample of each article. A few hundred samples will do.
_UNMEASURABLE_KL = 1e9  # Of a model whose outputs are not finite.
_RL_METRICS = {name: name for name in ("policy_loss", "total_loss", "mean_q", "td_error", "kl")}
_RL_METRICS["reward"] = "sampled_reward"


class _Corpus:
    """At most --eval_examples of a dataset's validation pairs, evenly spaced."""

    def __init__(self, run: SummarizerRun, config: RunConfig, dataset: Dataset) -> None:
        examples = dataset.examples("valid")
        if 0 < (most := config.evaluation.eval_examples) < len(examples):
            examples = [examples[i * len(examples) // most] for i in range(most)]
        corpus = run.tokenizer.tokenize(examples, dataset.pretokenized)
        self.loader = DataLoader(run.tokenizer, corpus, config.decoding.lengths)
        self.examples, self.path, self.rouge = examples, dataset.path, None
        if not examples[0].is_prompt:
            self.rouge = Rouge([[example.abstract] for example in examples])


class Validation:
    """Scores checkpoints by their loss, and by the ROUGE and reward of their summaries.

    With TransferRL's two corpora, the plain names are the target's scores.

    Args:
        run: The run whose checkpoints are scored.
        job: The data to score on, and where the critic is.
        config: The run's settings, with the eval job's own lengths and metric.
        reward: None if it is a function of the user's that the command line does not name.
        is_target_given: Whether the command line names --partial_data_path.
    """

    def __init__(
        self,
        run: SummarizerRun,
        job: EvalJob,
        config: RunConfig,
        reward: Reward | None,
        is_target_given: bool,
    ) -> None:
        self._run, self._job, self.config, self.reward = run, job, config, reward
        if not reward:
            name = config.objective.reward.reward_function
            _log.warning("The run's reward, %s, is scored only with --reward_function.", name)
        self._corpora = [_Corpus(run, config, data) for data in self._datasets(is_target_given)]
        self._main = self._corpora[1 if config.objective.transfers else 0]
        self._check_data()
        self._limits_rouge = self._can_limit_rouge()
        # Greedy decoding is quicker, but can hide damage that shows in the run's own beam search.
        beam_size = config.decoding.beam_size if self._limits_rouge else 1
        self._decoding = dataclasses.replace(config.decoding, beam_size=beam_size)
        self._compiled = functools.lru_cache(1)(self._compile)
        # For the RL metrics: the settings of the last checkpoint, its objective and its critic.
        self._trained_with: RunConfig | None = None
        self._objective: Objective | None = None
        self._critic: ReadOnlyCritic | None = None
        # Scores are comparable only if this is the same. Run folders store it.
        pairs = [(example.article, example.abstract) for example in self._main.examples]
        scored: list[object] = [pairs, self._decoding.in_use(), reward.name if reward else None]
        if config.objective.has_kl_penalty:
            scored.append(config.objective.safety.kl_target)
        if self._limits_rouge:
            scored.append({"max_rouge_drop": config.evaluation.max_rouge_drop})
        self.fingerprint = hashlib.sha256(json.dumps(scored).encode()).hexdigest()

    @property
    def is_runs_own(self) -> bool:
        """Whether it scores what the run's own settings say, and not what other flags ask for."""
        run, given = self._run, self._job.data.data_path
        own_data = run.provenance.eval_data_path or run.data_path
        if given and Path(given).resolve() != Path(own_data).resolve():
            return False
        if run.provenance.columns not in ({}, run.reading(self._job.data).column_flags()):
            return False
        names = [
            *self.config.decoding.flat(),
            "eval_examples",
            "max_rouge_drop",
            "partial_data_path",
        ]
        own, asked = run.config.flat(), self.config.flat()
        return all(own[name] == asked[name] for name in [*names, *RewardConfig().flat()])

    def score(self, checkpoint: Checkpoint) -> Scores:
        rouge_at_start = self._rouge_at_start if self._limits_rouge else None
        trained_with = config_of(checkpoint)
        model, evaluate = self._compiled(trained_with.model)
        checkpoint.restore(networks.checkpointed(model))
        if trained_with != self._trained_with:
            self._open_objective(model, trained_with)
        if self.reward:
            self.reward.begin_step(checkpoint.step, trained_with.training.max_iter)
        scores: Scores = {}
        for corpus, prefix in zip(self._corpora, _PREFIXES, strict=False):
            of_corpus = self._score(corpus, evaluate, self.reward)
            of_corpus |= self._rl_metrics(corpus, checkpoint.step)
            if corpus is self._main:
                scores |= of_corpus
            if len(self._corpora) > 1:
                scores |= {prefix + name: value for name, value in of_corpus.items()}
        has_start = isinstance(self._objective, PolicyGradient) and self._objective.start
        if has_start and (target := self.config.objective.safety.kl_target):
            scores[KL_EXCESS] = max(0.0, scores.get("kl", _UNMEASURABLE_KL) - target)
        if rouge_at_start is not None:
            drop = scores["rouge_drop"] = rouge_at_start - scores["rougeL"]
            scores[ROUGE_EXCESS] = max(0.0, drop - self.config.evaluation.max_rouge_drop)
        return scores

    @functools.cached_property
    def _rouge_at_start(self) -> float:
        start = self._run.start()
        model, evaluate = self._compiled(config_of(start).model)
        start.restore(networks.checkpointed(model))
        return self._score(self._main, evaluate, reward=None)["rougeL"]

    def close(self) -> None:
        if self._critic:
            self._critic.close()

    def _check_data(self) -> None:
        for corpus in self._corpora:
            if not corpus.rouge and not (self.reward and self.config.evaluation.reward_based_eval):
                raise InputError(
                    f"{corpus.path} has no reference summaries, so only a reward can score a"
                    " checkpoint on it. Give --reward_function and --reward_based_eval."
                )
            if self.reward:
                self.reward.check_data(corpus.examples, corpus.path)

    def _can_limit_rouge(self) -> bool:
        """Tells whether --max_rouge_drop applies, and warns if it is set in vain."""
        if not (self.config.objective.rl_method and self.config.evaluation.max_rouge_drop):
            return False
        if self._main.rouge and self._run.has_start:
            return True
        lack = "the run has no starting model" if self._main.rouge else "the data has no references"
        _log.warning("--max_rouge_drop cannot protect the best checkpoint, because %s.", lack)
        return False

    def _datasets(self, is_target_given: bool) -> list[Dataset]:
        """Returns each corpus. A path that is given for validation need not have a valid split."""
        data, target = self._job.data, self.config.objective.transfer.target.partial_data_path
        data = data.overridden({"data_path": data.data_path or self._run.provenance.eval_data_path})
        datasets = {"data_path": (self._run.dataset(data), bool(data.data_path))}
        if target:
            datasets["partial_data_path"] = (
                Dataset(target, self._run.reading(data)),
                is_target_given,
            )
        for flag, (dataset, is_given) in datasets.items():
            if not is_given and not dataset.has("valid"):
                raise InputError(
                    f"{dataset.path}, the run's data, has no valid split. Give --{flag}."
                )
        return [dataset for dataset, _ in datasets.values()]

    def _compile(self, config: ModelConfig) -> tuple[Seq2Seq, Callable[..., Any]]:
        model = self._run.build_model(dataclasses.replace(self.config, model=config))

        @compiled
        def evaluate(batch: Batch, noise: tf.Tensor) -> Any:
            memory = model.encode(batch)
            (output,) = model.decode(memory, [batch.target])
            return (
                reference_losses(model, memory, batch.target, output),
                beam_search(model, memory, self._decoding).words,
                roll_out(model, memory, self.config.objective.actor.candidates, noise).words,
            )

        return model, encoding_ahead(model, evaluate)

    def _score(
        self, corpus: _Corpus, evaluate: Callable[..., Any], reward: Reward | None
    ) -> Scores:
        rng = np.random.default_rng(0)
        losses, searched, sampled = [], [], []
        rewards: dict[str, list[float]] = collections.defaultdict(list)
        for batch in corpus.loader.in_order():
            noise = rng.random(batch.tensors.target.shape, np.float32)
            batch_losses, searched_ids, sampled_ids = evaluate(batch.tensors, noise)
            losses.append(np.stack(batch_losses, 1)[: batch.size])
            searched += [summary.lines for summary in batch.detokenize(searched_ids)]
            sampled += [summary.lines for summary in batch.detokenize(sampled_ids)]
            if reward:
                for name, values in rewards_by_metric(reward, batch, searched_ids).items():
                    rewards[name] += values
        scores = {"words": count_words(searched)}
        if corpus.rouge:
            loss, coverage = np.concatenate(losses).mean(0, np.float64).tolist()
            scores |= {"loss": loss, "coverage_loss": coverage, **corpus.rouge.score(searched).f1()}
            scores |= {f"sampled_{name}": x for name, x in corpus.rouge.score(sampled).f1().items()}
        if rewards and math.isnan(mean_of_scored(rewards["reward"])):
            raise InputError(
                f"Every reward returned None for every validation row of {corpus.path}. Give data"
                " to which one of them applies."
            )
        return scores | _finite({name: mean_of_scored(x) for name, x in rewards.items()})

    def _open_objective(self, model: Seq2Seq, config: RunConfig) -> None:
        """Builds the RL objective that a checkpoint was trained by, if its reward may be loaded."""
        self.close()
        self._trained_with, self._objective = config, None
        schema = critic_features.schema(model, config)
        self._critic = ReadOnlyCritic(self._run.path, schema, self._job.critic)
        reward = self.reward
        if not reward or reward.name != config.objective.reward.name:
            reward = load_reward(config.objective.reward)
        if not self._run.has_start:
            config = config.overridden({"kl_weight": 0.0})
        if config.objective.rl_method and reward:
            self._objective = make_objective(
                *(model, self._run.tokenizer, config, reward, self._critic),
                start=self._run.start().arrays if config.objective.has_kl_penalty else None,
                has_references=all(corpus.rouge for corpus in self._corpora),
            )

    def _rl_metrics(self, corpus: _Corpus, step: int) -> Scores:
        """Returns the checkpoint's RL losses and Q-values, or nothing if it has none."""
        if not (self._objective and self._critic):
            return {}
        self._critic.refresh()
        # The critic takes only episodes of the lengths that the checkpoint was trained with.
        lengths = self._objective.config.decoding.lengths
        loader = DataLoader(self._run.tokenizer, corpus.loader.corpus, lengths)
        count = max(_RL_BATCHES // self._objective.config.objective.k, 2)
        if self._run.pretrained:  # Its batches cost 50 times as much.
            count = 1
        batches = list(itertools.islice(loader.in_order(), count))
        # The repeats that fill a last batch would count in the means.
        batches = [batch for batch in batches if batch.size == len(batch.rows)]
        try:
            rows = [self._objective.step([batch], step) for batch in batches]
        except NoCritic as error:
            _log.warning("Step %d gets no RL metrics. %s", step, error)
            return self._divergence(batches, step)
        except NotFinite as error:
            _log.warning("Step %d gets no RL metrics. %s", step, error)
            return {}
        means = {
            shown: float(np.mean([row[name] for row in rows]))
            for name, shown in _RL_METRICS.items()
            if name in rows[0]
        }
        return _finite(means)

    def _divergence(self, batches: list[TextBatch], step: int) -> Scores:
        """Returns the one RL metric that ranks checkpoints, for an actor that has no critic."""
        objective = self._objective
        if not (isinstance(objective, ActorCritic) and objective.start):
            return {}
        key = objective.sampling_key(0, step)
        return {"kl": float(np.mean([objective.divergence(batch, key) for batch in batches]))}


def _finite(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if math.isfinite(value)}
