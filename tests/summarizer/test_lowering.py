"""Each step is one XLA program of portable operations, so that it can run whole on a GPU."""

import re
import types

import numpy as np
import pytest
import tensorflow as tf

from tests.critic import toy
from tests.summarizer.oracle import PAULUS, inputs_of, random_model
from tests.summarizer.test_model import BATCH, TEXT_BATCH
from tfrl.critic.config import CriticConfig
from tfrl.critic.learner import CriticLearner
from tfrl.critic.types import Estimates
from tfrl.summarizer import critic_features
from tfrl.summarizer.actor_critic import ActorCritic, act
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.inference import compile_beam_search
from tfrl.summarizer.learner import make_optimizer
from tfrl.summarizer.objectives import Objective
from tfrl.summarizer.rewards import Reward, Rewards
from tfrl.summarizer.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.training.compiling import compiled
from tfrl.training.distribute import Cluster, DataParallel
from tfrl_server.validation import validate_episodes

CONFIG = RunConfig.from_flat(
    {"dropout": 0.1, "word_dropout": 0.1, "hidden_dim": 4, "max_dec_steps": 4, "candidates": 3}
)


def lowered(function, *arguments, stage="hlo"):
    arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
    function = tf.function(function, jit_compile=True, autograph=False)
    program = function.experimental_get_compiler_ir(*arguments)(stage=stage)
    assert "ENTRY" in program
    return program


def trip_counts(function, *arguments):
    """The number of steps of each loop of the optimized program, or None where it is unknown."""
    loops = re.findall(r" while\(.*", lowered(function, *arguments, stage="optimized_hlo"))
    counts = (re.search(r'"known_trip_count":\{"n":"(\d+)"', loop) for loop in loops)
    return [count and int(count[1]) for count in counts]


def foreign_operations(function, *arguments):
    """An op without an XLA form raises. Those that leave the program are returned."""
    program = lowered(function, *arguments)
    calls = re.findall(r'custom_call_target="(\w+)"', program)
    return calls + re.findall(r" (send|recv|infeed|outfeed)\(", program)


def test_an_op_that_needs_the_host_is_noticed():
    with pytest.raises(ValueError, match="PyFunc"):
        foreign_operations(compiled(lambda x: tf.numpy_function(np.sin, [x], x.dtype)), 1.0)


@pytest.mark.parametrize("kind", ["actor_critic", "everything_else"])
def test_sampling_and_the_update(kind):
    found = []

    def checking(function):
        def run(*arguments):
            found.append(foreign_operations(compiled(function), *arguments))
            return function(*tf.nest.map_structure(tf.convert_to_tensor, arguments))

        return run

    def estimate(episodes):
        return Estimates(episodes.candidate_rewards, episodes.rewards)

    is_actor_critic = kind == "actor_critic"
    options = {} if is_actor_critic else {"precision": "bfloat16", "word_features": True, **PAULUS}
    model = random_model(**options)
    parallel = DataParallel(Cluster(), 1, model.variables)
    parallel.joined = checking
    training = {"optimizer": make_optimizer(CONFIG.optimization, model), "parallel": parallel}
    reward = Reward(CONFIG.objective.reward)
    reward.score = lambda batch, words: Rewards(np.ones(words.shape))
    if is_actor_critic:
        critic = types.SimpleNamespace(estimate=estimate, add=lambda episodes: None)
        objective = ActorCritic(model, CONFIG, reward, critic, **training)
    else:
        teacher = ScheduledSampling(model, CONFIG.objective)
        objective = SelfCritic(model, CONFIG, reward, teacher=teacher, **training)
    found.append(foreign_operations(objective.compiled_step, inputs_of(objective, [TEXT_BATCH], 1)))
    assert found == [[], []]


def test_only_the_loops_that_end_with_the_longest_summary_lack_a_trip_count():
    model = random_model()
    objective = Objective(model, CONFIG, optimizer=make_optimizer(CONFIG.optimization, model))
    counts = trip_counts(objective.compiled_step, inputs_of(objective, [TEXT_BATCH], 1))
    # Each loop runs forward and backward. The decoder's and the softmax's end early.
    assert counts.count(BATCH.source.shape[1]) == 4 and counts.count(None) == 4


def test_every_loop_of_sampling_has_a_trip_count():
    model, noise = random_model(), tf.zeros(BATCH.target.shape)
    schema = critic_features.schema(model, CONFIG)
    counts = trip_counts(lambda batch, noise: act(model, schema, 1, batch, noise), BATCH, noise)
    assert len(counts) >= 3 and None not in counts


def test_beam_search():
    assert not foreign_operations(compile_beam_search(random_model(), CONFIG.decoding), BATCH)


@pytest.mark.parametrize(
    "flags",
    [{}, {"dqn_network": "vocabulary", "dueling_net": True, "dqn_scheduled_sampling": True}],
    ids=["default", "wide"],
)
def test_the_critics_update_and_estimate(flags):
    learner = CriticLearner(toy.SCHEMA, CriticConfig.from_flat(flags))
    inputs = validate_episodes(toy.episodes(4), toy.SCHEMA).present()
    assert not foreign_operations(compiled(learner._update), inputs, np.ones(4, np.float32))
    assert not foreign_operations(compiled(learner._estimate), inputs, learner._snapshot)
