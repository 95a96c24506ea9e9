"""Playing a batch of problems in one loop. Shapes: S steps, B episodes, L positions, V tokens."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.applications.recursive_learner.modules import IDENTITY, STOP, Modules, State
from tfrl.applications.recursive_learner.networks import Model, View
from tfrl.applications.recursive_learner.problems import Problems
from tfrl.nn.dropout import Seeds, gumbel
from tfrl.nn.ops import scan


class Episodes(NamedTuple):
    vectors: Any  # [S, B, L, V] before each action.
    lengths: Any  # [S, B]
    actions: Any  # [S, B]
    log_probabilities: Any  # [S, B]
    steps: Any  # [B] that were taken. What the arrays above hold after them means nothing.
    stopped: Any  # [B] in time.
    solved: Any  # [B]


def step_limit(tokens: Any) -> Any:
    """2k + 4 for k terms."""
    return tokens + 5


def play(model: Model, problems: Problems, seeds: Seeds | None = None) -> Episodes:
    """Without seeds, it takes the likeliest action."""
    start = model.modules.start(problems.tokens)
    limits, most = step_limit(start.lengths), step_limit(problems.tokens.shape[1])
    like = start.vectors, start.lengths, start.lengths, start.logits[:, 0]
    records = [tf.TensorArray(x.dtype, most, element_shape=x.shape) for x in like]

    def act(time: tf.Tensor, state: State, steps: Any, stopped: Any, records: Any) -> Any:
        live = ~stopped & (steps < limits)
        log_policy = model.controller.log_policy(View(*state[:2], problems.targets))
        noise = 0.0 if seeds is None else gumbel(seeds, time, tf.shape(log_policy))
        actions = tf.where(live, tf.argmax(log_policy + noise, -1, tf.int32), IDENTITY)
        step = *state[:2], actions, tf.gather(log_policy, actions, batch_dims=1)
        records = [record.write(time, x) for record, x in zip(records, step, strict=True)]
        stopped |= (actions == STOP) & (state.lengths == 1)
        steps += tf.cast(live, tf.int32)
        return time + 1, model.modules.apply(state, actions), steps, stopped, records

    _, last, steps, stopped, records = tf.while_loop(
        lambda _, state, steps, stopped, records: tf.reduce_any(~stopped & (steps < limits)),
        act,
        (0, start, 0 * limits, limits < 0, records),
        maximum_iterations=most,
    )
    is_right = tf.argmax(last.vectors[:, 0], -1, tf.int32) == problems.answers
    vectors, lengths, actions, log_probabilities = (record.stack() for record in records)
    return Episodes(
        vectors, lengths, actions, log_probabilities, steps, stopped, stopped & is_right
    )


def answer_losses(modules: Modules, problems: Problems, actions: tf.Tensor) -> tf.Tensor:
    """Cross-entropy through the whole chain; zero where no single token is left. [S, B] -> [B]."""

    def apply(state: State, actions: tf.Tensor) -> tuple[State, tf.Tensor]:
        return modules.apply(state, actions), actions

    last, _ = scan(apply, modules.start(problems.tokens), actions)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(problems.answers, last.logits)
    return tf.where(last.lengths == 1, losses, 0.0)
