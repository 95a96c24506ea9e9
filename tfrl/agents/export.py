"""Exports an agent's best policy as a SavedModel, from raw observations to actions."""

import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrl.agents.config import COMMANDS
from tfrl.agents.normalization import LIMIT
from tfrl.agents.policy import NumpyPolicy, load_best_policy
from tfrl.agents.spaces import Part
from tfrl.files.documents import Format
from tfrl.training.exports import write_saved_model
from tfrl.training.run_dir import RunDir

# It holds the step, the environment's id, and the names of the inputs.
_METADATA = Format("tfrl policy export", 1, dict[str, Any])


def export_policy(run_folder: Path, folder: Path) -> tuple[Path, list[str]]:
    """Writes the next numbered version in `folder`. Returns its path, and its inputs' names."""
    run = RunDir.open(run_folder, *COMMANDS)
    policy, best = load_best_policy(run)
    specs: list[tf.TensorSpec] = []
    for number, part in enumerate(policy.spaces.all_parts):
        name = re.sub(r"[^a-z0-9]", "_", "_".join(map(str, ["observations", *part.path])).lower())
        name = f"{name}_{number}" if name in [spec.name for spec in specs] else name
        specs.append(
            tf.TensorSpec([None, *part.shape], tf.int64 if part.starts else tf.float32, name)
        )
    module, names = tf.Module(), [spec.name for spec in specs]
    module.act = tf.function(lambda *x: {"actions": _act(policy, x)}, specs, autograph=False)
    metadata = {"step": best.step, "env": run.stored_flags()["env"], "inputs": names}
    return write_saved_model(module, module.act, folder, _METADATA, metadata), names


def _act(policy: NumpyPolicy, observations: tuple[tf.Tensor, ...]) -> tf.Tensor:
    """Does in TensorFlow what `Spaces.encode`, `policy.greedy` and `to_env_actions` do."""
    spaces = policy.spaces
    hidden = tf.concat(list(map(_encode, spaces.all_parts, observations)), -1)
    if policy.statistics:
        mean, std = policy.statistics
        standardized = (tf.cast(hidden, mean.dtype) - mean) / std
        hidden = tf.cast(tf.clip_by_value(standardized, -LIMIT, LIMIT), tf.float32)
    for kernel, bias in policy.layers[:-1]:
        hidden = (tf.nn.relu if policy.is_dqn else tf.tanh)(hidden @ kernel + bias)
    kernel, bias = policy.layers[-1]
    outputs = hidden @ kernel + bias
    if spaces.is_continuous:
        return tf.clip_by_value(outputs, spaces.low, spaces.high)
    if spaces.choices:
        best = [tf.argmax(logits, -1) for logits in tf.split(outputs, spaces.choices, -1)]
        return tf.stack(best, -1) + spaces.first_choices
    return tf.argmax(outputs, -1) + spaces.first_action


def _encode(part: Part, values: tf.Tensor) -> tf.Tensor:
    if not part.categories:
        return tf.reshape(values, [-1, part.size])
    offsets = tf.reshape(values, [-1, len(part.categories)]) - part.starts
    is_valid = tf.reduce_all((offsets >= 0) & (offsets < part.categories))
    with tf.control_dependencies([tf.Assert(is_valid, [f"{part} is out of range."])]):
        return tf.concat([tf.one_hot(offsets[:, n], k) for n, k in enumerate(part.categories)], -1)
