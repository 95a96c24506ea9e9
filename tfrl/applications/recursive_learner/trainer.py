"""A round of training: play, teach the modules and the baseline, then the controller."""

import numpy as np
import tensorflow as tf

from tfrl.applications.recursive_learner.config import RunConfig
from tfrl.applications.recursive_learner.episodes import Episodes, answer_losses, play
from tfrl.applications.recursive_learner.expressions import Corpus
from tfrl.applications.recursive_learner.languages import pairs_by_split
from tfrl.applications.recursive_learner.networks import Model
from tfrl.applications.recursive_learner.ppo import MAX_NORM, Ppo
from tfrl.applications.recursive_learner.problems import Curriculum, Problems
from tfrl.applications.recursive_learner.scoring import Scorer
from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients, moments
from tfrl.training.solo import StepResult


class Trainer:
    def __init__(self, model: Model, corpus: Corpus, config: RunConfig) -> None:
        self._model, self._valid, self._seed = model, corpus["valid"], config.seed
        self._config, self._pairs = config.training, pairs_by_split(config.task.nlang)
        self._curriculum = Curriculum(
            corpus["train"], self._pairs["train"], self._config.curr_every
        )
        self._ppo, self.scorer = Ppo(model, self._config), Scorer(model, config.task.maxterms)
        self._module_adam = adam("module_adam", model.modules.variables, self._config.module_lr)
        self._baseline_adam = adam(
            "baseline_adam", model.baseline.variables, self._config.module_lr
        )
        self._play = compiled(self._play_and_teach)

    def start(self, resumed: Checkpoint | None) -> None:
        if resumed:
            resumed.restore(self._variables())

    def advance(self, step: int) -> StepResult:
        size, turns = self._config.module_episodes, range(self._config.module_updates)
        random = np.random.default_rng([self._seed, step])
        batches = [self._curriculum.sample(step, size, random) for _ in turns]
        played, losses = zip(
            *(self._play(batches[n], seeds_of([self._seed, step, n], 0, size)) for n in turns),
            strict=True,
        )
        joined = (np.concatenate(x, int(x[0].ndim > 1)) for x in zip(*played, strict=True))
        episodes, targets = Episodes(*joined), np.concatenate([some.targets for some in batches])
        figures = self._ppo.learn(episodes, targets, random)
        figures |= {name: float(np.mean([some[name] for some in losses])) for name in losses[0]}
        figures |= {
            "accuracy": episodes.solved.mean(),
            "steps_per_episode": episodes.steps.mean(),
            "timeouts": 1 - episodes.stopped.mean(),
            "terms": self._curriculum.longest(step),
        }
        return StepResult(len(targets), figures)

    def validate(self) -> float:
        scores = self.scorer(self._valid, self._pairs["valid"])
        return float(np.mean([score.accuracy for score in scores]))

    def weights(self) -> Arrays:
        return values(by_path(self._model.variables))

    def state(self) -> Arrays:
        return values(self._variables())

    def _variables(self) -> dict[str, tf.Variable]:
        optimizers = self._module_adam, self._baseline_adam, *self._ppo.optimizers
        return by_path(self._model.variables) | moments(optimizers)

    def _play_and_teach(self, problems: Problems, seeds: Seeds) -> tuple[Episodes, Scalars]:
        model = self._model
        episodes = play(model, problems, seeds)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(answer_losses(model.modules, problems, episodes.actions))
        apply_gradients(tape, loss, model.modules.variables, self._module_adam, MAX_NORM)
        with tf.GradientTape() as tape:
            logits = model.direct_logits(problems.tokens, problems.targets)
            direct = tf.nn.sparse_softmax_cross_entropy_with_logits(problems.answers, logits)
            direct = tf.reduce_mean(direct)
        apply_gradients(tape, direct, model.baseline.variables, self._baseline_adam, MAX_NORM)
        return episodes, {"module_loss": loss, "baseline_loss": direct}
