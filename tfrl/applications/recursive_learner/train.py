"""Trains the recursive learner, and scores it beside two baselines.

A round plays a few batches of episodes. After each batch, the modules and the baseline learn from
the answers by cross-entropy. The controller then learns from the whole round by PPO.

Shapes: S steps, B episodes.
"""

import math
import statistics
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.applications.recursive_learner import data
from tfrl.applications.recursive_learner.config import RecursiveLearnerConfig, TrainingConfig
from tfrl.applications.recursive_learner.data import LanguagePair, Problems, Rows
from tfrl.applications.recursive_learner.model import ControllerInput, Episodes, RecursiveLearner
from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.rl.losses import clipped_surrogate_loss
from tfrl.rl.returns import Transitions, generalized_advantages
from tfrl.training.checkpoints import by_path
from tfrl.training.compiling import compiled
from tfrl.training.loop import LoopConfig, StepResult, VariableLearner, train_loop
from tfrl.training.optimize import Scalars, adam, apply_gradients, moments
from tfrl.training.run_dir import RunDir

_MAX_GRAD_NORM = 40.0
_LOGS_PER_VALIDATION = 4
_EVAL_BATCH_SIZE = 150

Nested = TypeVar("Nested")


def train(run: RunDir, config: RecursiveLearnerConfig, stop: threading.Event) -> dict[str, Any]:
    """Trains or resumes a run, and returns its best checkpoint's metrics on the test split."""
    splits, training = data.load_splits(config, run.split_version), config.training
    pairs = data.pairs_by_split(config.problems.nlang)
    with run.lock():
        # The best checkpoint depends on the validation split, which version 1 did not record.
        guarded = splits["train"] if run.split_version == 1 else [splits["train"], splits["valid"]]
        run.check_data(guarded, config.data_path or "the generator")
        run.save_config(config, training.max_episodes)
        model = RecursiveLearner(config.model, config.problems.nlang, config.seed)
        curriculum = data.Curriculum(splits["train"], pairs["train"], training.curr_every)
        scorer = Scorer(model, config.problems.maxterms)

        def evaluate() -> dict[str, float]:
            scores = scorer(splits["valid"], pairs["valid"])
            return {"valid/accuracy": float(np.mean([score.accuracy for score in scores]))}

        loop = LoopConfig(
            training.max_episodes,
            log_steps=math.ceil(training.valid_every / _LOGS_PER_VALIDATION),
            eval_steps=training.valid_every,
            monitor="valid/accuracy",
        )
        learner = CurriculumLearner(model, curriculum, training, config.seed)
        metrics = train_loop(run, learner, loop, evaluate=evaluate, stop=stop).metrics()

        best = run.best()
        best.restore(by_path(model.weights))
        metrics |= {"best_step": best.step, "valid_accuracy": best.metadata["score"]}
        unseen, seen = scorer(splits["test"], pairs["test"]), scorer(splits["test"], pairs["train"])
        names = "accuracy", "steps", "gru", "zero"
        tables = {f"{name}_by_terms": _mean_by_terms(unseen, name) for name in names}
        tables["seen_pairs_by_terms"] = _mean_by_terms(seen, "accuracy")
        cells = {f"{name}/{k}": x for name, table in tables.items() for k, x in table.items()}
        run.write_result(metrics | cells)
    scores = [score._asdict() | {"pair": str(score.pair)} for score in dict.fromkeys(unseen + seen)]
    return {**metrics, **tables, "scores": scores}


def load_model(run: RunDir) -> RecursiveLearner:
    """Returns a run's model, with the weights that validated best."""
    config = run.load_config(RecursiveLearnerConfig)
    model = RecursiveLearner(config.model, config.problems.nlang)
    run.best().restore(by_path(model.weights))
    return model


class CurriculumLearner(VariableLearner):
    """Trains all parts of the model, a round at a time. The run counts its steps in episodes."""

    def __init__(
        self,
        model: RecursiveLearner,
        curriculum: data.Curriculum,
        config: TrainingConfig,
        seed: int,
    ) -> None:
        self._model, self._curriculum, self._config, self._seed = model, curriculum, config, seed
        self._ppo = ControllerPPO(model, config)
        self._module_adam = adam("module_adam", model.modules.weights, config.module_lr)
        self._baseline_adam = adam("baseline_adam", model.baseline.weights, config.module_lr)
        optimizers = self._module_adam, self._baseline_adam, *self._ppo.optimizers
        self.model_variables, self.other_variables = by_path(model.weights), moments(optimizers)
        self._train_batch = compiled(self._play_and_update_modules)

    def step(self, step: int) -> StepResult:
        """Plays one round, with a module update for each batch, and then trains the controller."""
        size, rng = self._config.module_episodes, np.random.default_rng([self._seed, step])
        played, targets, losses = [], [], []
        for number in range(self._config.module_updates):
            batch = self._curriculum.sample(step, size, rng)
            episodes, loss = self._train_batch(batch, seeds_of([self._seed, step, number], 0, size))
            played.append(episodes)
            targets.append(batch.targets)
            losses.append(loss)
        fields = zip(*played, strict=True)
        episodes = Episodes(*(np.concatenate(x, 1 if x[0].ndim > 1 else 0) for x in fields))
        metrics = self._ppo.learn(episodes, np.concatenate(targets), rng) | _mean_metrics(losses)
        metrics |= {
            "accuracy": episodes.solved.mean(),
            "steps_per_episode": episodes.steps.mean(),
            "timeouts": 1 - episodes.stopped.mean(),
            "terms": self._curriculum.max_terms(step),
        }
        return StepResult(metrics, steps=len(episodes.steps))

    def _play_and_update_modules(self, batch: Problems, seeds: Seeds) -> tuple[Episodes, Scalars]:
        model = self._model
        episodes = model(batch, seeds)
        with tf.GradientTape() as tape:
            module_loss = tf.reduce_mean(model.answer_losses(batch, episodes.actions))
        apply_gradients(tape, module_loss, model.modules.weights, self._module_adam, _MAX_GRAD_NORM)
        with tf.GradientTape() as tape:
            logits = model.baseline_logits(batch)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.answers, logits)
            loss = tf.reduce_mean(losses)
        apply_gradients(tape, loss, model.baseline.weights, self._baseline_adam, _MAX_GRAD_NORM)
        return episodes, {"module_loss": module_loss, "baseline_loss": loss}


def compute_rewards(episodes: Episodes, step_cost: float) -> NDArray[np.floating]:
    """Returns each step's reward [S, B], which is zero after an episode's end.

    Stopping with one token left earns 1 if that token is right, and otherwise 0. Any other step
    costs `step_cost`.
    """
    times = np.arange(len(episodes.actions))[:, None]
    is_stop = (times == episodes.steps - 1) & episodes.stopped
    return np.where(is_stop, episodes.solved, np.where(times < episodes.steps, -step_cost, 0.0))


class _PPOBatch(NamedTuple):
    """Has one row for each step that an episode took."""

    inputs: ControllerInput
    actions: tf.Tensor
    log_probs: tf.Tensor
    advantages: tf.Tensor
    returns: tf.Tensor


class ControllerPPO:
    """Trains the controller and its critic by clipped PPO (Schulman et al., arXiv:1707.06347)."""

    def __init__(self, model: RecursiveLearner, config: TrainingConfig) -> None:
        self._controller, self._critic, self._config = model.controller, model.critic, config
        self.optimizers = [
            adam("controller_adam", model.controller.weights, config.lr),
            adam("critic_adam", model.critic.weights, config.lr),
        ]
        self._values = compiled(lambda inputs: model.critic(inputs)[0][:, 0])
        self._gae = compiled(lambda steps: generalized_advantages(steps, config.gae_lambda))
        self._train_step = compiled(self._update)

    def learn(
        self, episodes: Episodes, targets: NDArray[np.int32], rng: np.random.Generator
    ) -> dict[str, float]:
        """Makes a round's updates, and returns their mean metrics. `targets` [B] are languages."""
        steps, size = self._flatten(episodes, targets), self._config.minibatch
        count = len(steps.actions)
        order = np.concatenate([rng.permutation(count) for _ in range(self._config.epochs)])
        minibatches = np.resize(order, (max(len(order) // size, 1), size))
        return _mean_metrics([self._train_step(_take(steps, rows)) for rows in minibatches])

    def _flatten(self, episodes: Episodes, targets: NDArray[np.int32]) -> _PPOBatch:
        """Returns the steps with their advantages. A timeout ends an episode as a stop does."""
        times = np.arange(len(episodes.actions))[:, None]
        mask, is_last = times < episodes.steps, times >= episodes.steps - 1
        step_targets = targets[mask.nonzero()[1]]
        inputs = ControllerInput(episodes.vectors[mask], episodes.lengths[mask], step_targets)
        count, values = mask.sum(), np.zeros(mask.shape, np.float32)
        batches = _fixed_size_batches(count, self._config.minibatch)
        values[mask] = np.concatenate([self._values(_take(inputs, x)) for x in batches])[:count]
        rewards = compute_rewards(episodes, self._config.step_cost).astype(np.float32)
        discounts = np.where(is_last, 0, self._config.gamma).astype(np.float32)
        steps = Transitions(rewards.T, discounts.T, is_last.T, values.T, np.roll(values, -1, 0).T)
        returns, advantages = (x.numpy().T[mask] for x in self._gae(steps))
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return _PPOBatch(inputs, episodes.actions[mask], episodes.log_probs[mask], scaled, returns)

    def _update(self, batch: _PPOBatch) -> Scalars:
        config, controller, critic = self._config, self._controller, self._critic
        with tf.GradientTape() as tape:
            log_policy = controller(batch.inputs)
            log_ratios = tf.gather(log_policy, batch.actions, batch_dims=1) - batch.log_probs
            surrogates = clipped_surrogate_loss(log_ratios, batch.advantages, config.clip)
            policy_loss = tf.reduce_mean(surrogates)
            entropy = -tf.reduce_mean(tf.reduce_sum(tf.exp(log_policy) * log_policy, -1))
            loss = policy_loss - config.entropy_weight * entropy
        norm = apply_gradients(tape, loss, controller.weights, self.optimizers[0], _MAX_GRAD_NORM)
        with tf.GradientTape() as tape:
            value_loss = tf.reduce_mean((critic(batch.inputs)[0][:, 0] - batch.returns) ** 2)
            penalty = sum(tf.reduce_sum(weight.value**2) for weight in critic.weights)
            loss = value_loss + config.critic_l2 * penalty
        apply_gradients(tape, loss, critic.weights, self.optimizers[1], _MAX_GRAD_NORM)
        return {"value_loss": value_loss, "entropy": entropy, "gradient_norm": norm}


class SplitScore(NamedTuple):
    """The results on all of a split's expressions of one length, in one pair of languages."""

    terms: int
    pair: LanguagePair
    accuracy: float
    steps: float  # The mean per episode.
    gru: float  # The accuracy of the baseline that answers directly.
    zero: float  # The accuracy of always answering zero.


class Scorer:
    """Scores the greedy policy and the baselines on whole splits.

    Lengths are padded to multiples of `bucket_terms`, so that few shapes are compiled.
    """

    def __init__(self, model: RecursiveLearner, bucket_terms: int) -> None:
        self._model, self._bucket_terms = model, bucket_terms
        self._eval_step = compiled(self._score_batch)

    def __call__(
        self, by_terms: Mapping[int, Rows], pairs: Sequence[LanguagePair]
    ) -> list[SplitScore]:
        return [self._score(terms, by_terms[terms], pair) for terms in by_terms for pair in pairs]

    def _score(self, terms: int, rows: Rows, pair: LanguagePair) -> SplitScore:
        padded_terms = math.ceil(terms / self._bucket_terms) * self._bucket_terms
        problems = data.make_problems(rows, [pair], padded_terms)
        batches = _fixed_size_batches(len(rows), _EVAL_BATCH_SIZE)
        results = np.concatenate([self._eval_step(problems.take(batch)) for batch in batches])
        return SplitScore(terms, pair, *results[: len(rows)].mean(0).tolist())

    def _score_batch(self, batch: Problems) -> tf.Tensor:
        """Returns [B, 4], with a column for each metric of `SplitScore`."""
        episodes = self._model(batch)
        baseline = tf.argmax(self._model.baseline_logits(batch), -1, tf.int32) == batch.answers
        columns = episodes.solved, episodes.steps, baseline, batch.answers % data.NUM_SYMBOLS == 0
        return tf.stack([tf.cast(column, tf.float64) for column in columns], -1)


def _mean_by_terms(scores: Sequence[SplitScore], metric: str) -> dict[str, float]:
    return {
        str(terms): statistics.fmean(getattr(s, metric) for s in scores if s.terms == terms)
        for terms in sorted({score.terms for score in scores})
    }


def _mean_metrics(updates: Sequence[Scalars]) -> dict[str, float]:
    return {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}


def _fixed_size_batches(count: int, size: int) -> NDArray[np.integer]:
    """Returns the indices below `count` in rows of `size`. The last row wraps around."""
    return np.resize(np.arange(count), (math.ceil(count / size), size))


def _take(arrays: Nested, indices: NDArray[np.integer]) -> Nested:
    taken: Nested = tf.nest.map_structure(lambda array: array[indices], arrays)
    return taken
