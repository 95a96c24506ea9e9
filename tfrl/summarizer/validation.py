"""A checkpoint's RL losses and Q-values on validation data, as its own objective defines them.

Scoring checkpoints on fixed data.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.critic.config import CriticAddress
from tfrl.critic.pairing import NoCritic, ReadOnlyCritic
from tfrl.errors import InputError, NotFinite
from tfrl.summarizer import critic_features, networks
from tfrl.summarizer.actor_critic import Actor, ActorCritic
from tfrl.summarizer.config import EvalJob, ModelConfig, RunConfig
from tfrl.summarizer.data import DataLoader
from tfrl.summarizer.decoding import beam_search, roll_out
from tfrl.summarizer.inference import rewards_of
from tfrl.summarizer.objectives import Objective, Policy, TeacherForcing, reference_losses
from tfrl.summarizer.rewards import allowed_reward
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.dataset import Dataset
from tfrl.text.metrics import Rouge, count_words
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import Batch
from tfrl.training.checkpoints import Checkpoint, by_path
from tfrl.training.distribute import compiled

_log = logging.getLogger(__name__)

_PAGES = 8  # These figures choose nothing, so a few hundred examples will do.
_NAMES = {name: name for name in ("policy_loss", "total_loss", "mean_q", "td_error")}
_NAMES["reward"] = "sampled_reward"


class PolicyValidation:
    def __init__(
        self,
        run: Path,
        model: Seq2Seq,
        config: RunConfig,
        given: Mapping[str, Any],
        server: CriticAddress,
    ) -> None:
        """`config` is the checkpoint's. Without RL or its reward, there is nothing to score."""
        self._critic = ReadOnlyCritic(run, critic_features.schema(model, config), server)
        self._objective = None
        if config.objective.rl_method and (
            reward := allowed_reward(config.objective.reward, given)
        ):
            policy: Policy
            if config.objective.actor.ac_training:
                policy = ActorCritic(Actor(model, config, reward), self._critic.estimate)
            else:
                policy = SelfCritic(model, config, reward)
            self._objective = Objective(model, config, TeacherForcing(model), policy)
            self._loss = compiled(self._objective.loss)

    def score(self, texts: DataLoader, step: int) -> dict[str, float]:
        if self._objective is None:
            return {}
        self._critic.refresh()
        rows, sizes = [], []
        for page in itertools.islice(texts.in_order(), _PAGES):
            try:
                inputs, figures = self._objective.inputs([page], step)
            except (NoCritic, NotFinite) as error:
                _log.warning("Step %d gets no RL figures. %s", step, error)
                return {}
            total, losses = self._loss(inputs._replace(seeds=None))
            rows.append(figures | losses | {"total_loss": total})
            sizes.append(page.size)
        return {
            shown: float(np.average([row[name] for row in rows], weights=sizes))
            for name, shown in _NAMES.items()
            if name in rows[0]
        }

    def close(self) -> None:
        self._critic.close()


_PREFIXES = ("full_", "partial_")  # TransferRL's names for the source and the target corpus.


class _Corpus:
    def __init__(self, run: SummarizerRun, config: RunConfig, dataset: Dataset) -> None:
        examples = dataset.examples("valid")
        if 0 < (most := config.evaluation.eval_examples) < len(examples):
            examples = [examples[i * len(examples) // most] for i in range(most)]
        tokens = TokenizedCorpus.from_examples(examples, dataset.pretokenized)
        self.texts = DataLoader(run.tokenizer, tokens, config.decoding.lengths)
        self.rouge = Rouge([[example.abstract] for example in examples])
        self.pairs = [(example.article, example.abstract) for example in examples]


class Validation:
    """The same examples and the same random draws for every checkpoint.

    With two corpora, plain names are the target's figures once training has turned to it.
    """

    def __init__(self, run: SummarizerRun, job: EvalJob, overrides: Mapping[str, Any]) -> None:
        self._run, self._job, self._overrides = run, job, overrides
        self.config = config = run.config_with(overrides)
        self.reward = allowed_reward(config.objective.reward, overrides)
        if not self.reward:
            name = config.objective.reward.reward_function
            _log.warning("The run's reward, %s, is scored only with --reward_function.", name)
        self._greedy = dataclasses.replace(config.decoding, beam_size=1)
        self._corpora = [_Corpus(run, config, dataset) for dataset in self._datasets()]
        self._main = self._corpora[config.objective.transfers]
        self._compiled = functools.lru_cache(1)(self._compile)
        self._policy: tuple[RunConfig, PolicyValidation] | None = None
        scored = [self._main.pairs, self._greedy.in_use(), self.reward and self.reward.name]
        self.eval_fingerprint = hashlib.sha256(json.dumps(scored).encode()).hexdigest()

    @property
    def is_runs_own(self) -> bool:
        """Whether it scores what the run's own settings say, and not what other flags ask for."""
        run, given = self._run, self._job.data.data_path
        own_data = run.provenance.eval_data_path or run.data_path
        if given and Path(given).resolve() != Path(own_data).resolve():
            return False
        names = [*self.config.decoding.flat(), "eval_examples", "partial_data_path"]
        own, asked = run.config.flat(), self.config.flat()
        return all(own[name] == asked[name] for name in [*names, "reward_function"])

    def score(self, checkpoint: Checkpoint) -> dict[str, float]:
        config = config_of(checkpoint)
        model, evaluate = self._compiled(config.model)
        checkpoint.restore(by_path(model.variables))
        policy = self._policy_for(model, config)
        figures: dict[str, float] = {}
        for corpus, prefix in zip(self._corpora, _PREFIXES, strict=False):
            found = self._score(corpus, evaluate)
            # The critic takes only episodes of the lengths that the checkpoint was trained with.
            as_trained = DataLoader(
                self._run.tokenizer, corpus.texts.corpus, config.decoding.lengths
            )
            found |= policy.score(as_trained, checkpoint.step)
            if corpus is self._main:
                figures |= found
            if len(self._corpora) > 1:
                figures |= {prefix + name: value for name, value in found.items()}
        return figures

    def close(self) -> None:
        if self._policy:
            self._policy[1].close()

    def _datasets(self) -> list[Dataset]:
        data, target = self._job.data, self.config.objective.transfer.target.partial_data_path
        data = data.overridden({"data_path": data.data_path or self._run.provenance.eval_data_path})
        given = {**self._overrides, "data_path": data.data_path}
        datasets = [self._run.dataset(data), *([Dataset(target, data.reading)] if target else [])]
        for flag, dataset in zip(("data_path", "partial_data_path"), datasets, strict=False):
            if not given.get(flag) and not dataset.has("valid"):
                raise InputError(
                    f"{dataset.path}, the run's data, has no valid split. Give --{flag}."
                )
        return datasets

    def _score(self, corpus: _Corpus, evaluate: Any) -> dict[str, float]:
        generator = np.random.default_rng(0)
        losses, greedy, sampled, rewards = [], [], [], []
        for page in corpus.texts.in_order():
            noise = generator.random(page.tensors.target.shape, np.float32)
            loss, best, sample = evaluate(page.tensors, noise)
            losses.append(np.stack(loss, 1)[: page.size])
            greedy += [summary.lines for summary in page.detokenize(best)]
            sampled += [summary.lines for summary in page.detokenize(sample)]
            rewards += rewards_of(self.reward, page, best) if self.reward else []
        loss, coverage = np.concatenate(losses).mean(0, np.float64).tolist()
        return {
            "loss": loss,
            "coverage_loss": coverage,
            **corpus.rouge.score(greedy).f1(),
            **{f"sampled_{name}": x for name, x in corpus.rouge.score(sampled).f1().items()},
            "words": count_words(greedy),
            **({"reward": float(np.mean(rewards))} if rewards else {}),
        }

    def _policy_for(self, model: Seq2Seq, config: RunConfig) -> PolicyValidation:
        if not self._policy or self._policy[0] != config:
            self.close()
            given, server = self._overrides, self._job.critic
            self._policy = config, PolicyValidation(self._run.path, model, config, given, server)
        return self._policy[1]

    def _compile(self, config: ModelConfig) -> tuple[Seq2Seq, Any]:
        model = networks.build_model(config, self._run.tokenizer.vocab_size)

        @compiled
        def evaluate(batch: Batch, noise: tf.Tensor) -> Any:
            memory = model.encode(batch)
            (output,) = model.decode(memory, [batch.target])
            return (
                reference_losses(model, memory, batch.target, output),
                beam_search(model, memory, self._greedy).words,
                roll_out(model, memory, self.config.objective.actor.candidates, noise).words,
            )

        return model, evaluate
