"""The critic as a Keras user meets it."""

import dataclasses

import keras
import numpy as np
import pytest

from tests.critic import toy
from tfrl.critic.networks import Critic
from tfrl.critic.types import Episodes, Schema
from tfrl_server.validation import validate_episodes


def randomized(critic):
    """Some layers start at zero, which would hide a weight that is lost."""
    rng = np.random.default_rng(0)
    critic.set_weights([rng.normal(size=weight.shape) for weight in critic.weights])
    return critic


@pytest.mark.parametrize("vocabulary_wide", [False, True])
def test_a_keras_file_restores_every_option_and_weight(tmp_path, vocabulary_wide):
    options = {"state_units": 3, "dueling": True, "vocabulary_wide": vocabulary_wide}
    critic = randomized(Critic(toy.SCHEMA, (5, 4), **options))
    critic.save(tmp_path / "critic.keras")
    loaded = keras.saving.load_model(tmp_path / "critic.keras")
    assert loaded.schema == toy.SCHEMA
    assert [v.path for v in loaded.variables] == [v.path for v in critic.variables]
    for episodes in (toy.episodes(4), toy.episodes(4)._replace(candidate_rewards=None)):
        np.testing.assert_array_equal(loaded(episodes), critic(episodes))


def test_fields_that_are_left_out_take_the_servers_defaults():
    critic = randomized(Critic(toy.SCHEMA, dueling=True))
    episodes = toy.episodes(4)._replace(ends=None)
    complete = validate_episodes(episodes, toy.SCHEMA).present()
    np.testing.assert_allclose(critic(episodes), critic(complete, training=True), rtol=1e-6)


def test_fit_learns_q_values():
    keras.utils.set_random_seed(0)
    critic = Critic(Schema("toy", state_width=2, max_steps=2, candidates=2, action_count=2), [16])
    episodes = toy.episodes(1)
    inputs, q = {"states": episodes.states, "actions": episodes.actions}, [[[0.5, -1], [0, 1]]]
    critic.compile(keras.optimizers.Adam(0.02), "mse", steps_per_execution=100)
    repeated = {name: np.repeat(array, 400, 0) for name, array in inputs.items()}
    critic.fit(repeated, np.repeat(q, 400, 0), batch_size=1, verbose=0)
    np.testing.assert_allclose(critic.predict(inputs, verbose=0), q, atol=0.05)


def test_what_the_schema_does_not_allow_is_explained():
    schema = dataclasses.replace(toy.SCHEMA, action_count=0, rewards_known=False)
    episodes = toy.episodes(1)
    with pytest.raises(ValueError, match="at least one width"):
        Critic(schema, ())
    with pytest.raises(ValueError, match="action_count"):
        Critic(schema, vocabulary_wide=True)
    with pytest.raises(ValueError, match="rewards_known"):
        Critic(schema)(episodes)
    with pytest.raises(ValueError, match="state_features"):
        Critic(toy.SCHEMA)(Episodes(*episodes[:2], candidate_rewards=episodes.candidate_rewards))
