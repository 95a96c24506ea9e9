"""Scores the models of different RL methods in one way, so that they can be compared.

A method's own metrics will not do. Actor-critic samples only among the likeliest words, which
raises its sampled reward and lowers its KL divergence.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.summarizer import networks
from tfrl.summarizer.config import RewardConfig
from tfrl.summarizer.data import DataLoader
from tfrl.summarizer.inference import compile_beam_search
from tfrl.summarizer.rewards import Reward, rewards_by_metric
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.metrics import Rouge
from tfrl.training.checkpoints import values

Weights = list[NDArray[Any]]
KL_SAMPLES = 4  # Of each article.


class Scores(NamedTuple):
    """What one set of weights achieves."""

    rewards: list[float]  # Of each article's summary, from beam search.
    rouge_l: float
    kl: float  # From the starting model, in nats per summary, over the whole vocabulary.


class Scorer:
    """Summarizes fixed articles with any weights of one network, and compiles only once."""

    def __init__(self, start: Path, data: str, split: str, every: int, kl_batches: int) -> None:
        examples = Dataset(data, CorpusOptions()).examples(split)[::every]
        run = SummarizerRun(start)
        model: Any = run.load_model(run.choose().checkpoint)  # Every network is a Keras model.
        self._model = model
        self.score_start = functools.cache(functools.partial(self.score, self._model.get_weights()))
        corpus = run.tokenizer.tokenize(examples)
        loader = DataLoader(run.tokenizer, corpus, run.config.decoding.lengths)
        self._batches = list(loader.in_order())
        self._kl_batches = self._batches[:kl_batches]
        self._rouge = Rouge([[example.abstract] for example in examples])
        decoding = run.config.decoding.overridden({"patient_search": True})
        self._search = compile_beam_search(self._model, decoding)
        config = run.config.overridden({"group_baseline": "rloo", "k": KL_SAMPLES, "kl_weight": 1})
        weights = values(networks.checkpointed(self._model))
        self._sampler = SelfCritic(self._model, config, Reward(RewardConfig()), start=weights)

    def score(self, weights: Weights, reward_function: str) -> Scores:
        reward = Reward(RewardConfig(reward_function))
        self._model.set_weights(weights)
        summaries, rewards = [], []
        for batch in self._batches:
            words = self._search(batch.tensors).words
            summaries += [summary.lines for summary in batch.detokenize(words)]
            rewards += rewards_by_metric(reward, batch, words)["reward"]
        divergences = [
            self._sampler.experience(batch, (0, number))[1]["kl"]
            for number, batch in enumerate(self._kl_batches)
        ]
        rouge_l = self._rouge.score(summaries).f1()["rougeL"]
        return Scores(rewards, rouge_l, float(np.mean(divergences)))
