"""The contract that every Keras model of tfrl and of its server keeps."""

import importlib
import json
import pkgutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfrl
import tfrl_server
from tests.critic import toy
from tests.pretrained import tiny
from tfrl.agents.networks import ActorCriticNetwork, DQNNetwork
from tfrl.applications.active_learning import model as active_learning
from tfrl.applications.language_model.model import LanguageModel
from tfrl.applications.recursive_learner import model as recursive_learner
from tfrl.applications.recursive_learner.data import LanguagePair, make_problems
from tfrl.applications.text_games import model as text_games
from tfrl.models import T5, Bart, Critic, Llama, NeuralLP, PointerGenerator, PretrainedModel
from tfrl.text.tokenizer import NUM_SPELLING_FEATURES, Batch

VOCAB_SIZE = 12


def ids(*shape):
    """Returns ids of ordinary words."""
    return np.random.default_rng(0).integers(4, VOCAB_SIZE, shape, np.int32)


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


# Each of these returns a model, with few of its default options, and the arguments of a call.


def pointer_generator(**options):
    model = PointerGenerator(VOCAB_SIZE, hidden_dim=5, emb_dim=4, **options)
    return model, [Batch(ids(2, 6), ids(2, 3), floats(2, 6, NUM_SPELLING_FEATURES) > 0.5)]


def pretrained(family, variant, **options):
    config = json.loads((tiny.MODELS / variant / "config.json").read_text())
    model = family(config, prompt_prefix=[5], prompt_suffix=[6, 7], **options)
    return model, [Batch(ids(2, 6) + 4, ids(2, 3) + 4, floats(2, 6, 0) > 0)]


def critic(**options):
    return Critic(toy.SCHEMA, (5, 4), state_units=3, **options), [toy.episodes(2)]


def neural_lp(**options):
    return NeuralLP(2, hops=3, units=5, embedding_dim=4, **options), [np.arange(4)]


def selection_q_network(network):
    config = active_learning.ModelConfig(network, hidden_size=5, emb_dim=4, max_length=6)
    candidates = active_learning.CandidateFeatures(
        ids(2, 3, 6), floats(2, 3, 6, 4), floats(2, 3), floats(2, 3, 3), floats(2, 3, 2)
    )
    state = active_learning.StateFeatures(floats(2), ids(2, 7, 2) % 4, floats(2, 7))
    model = active_learning.SelectionQNetwork(config, VOCAB_SIZE, num_labels=4)
    return model, [candidates, state, floats(2, 16)]


def text_game_network():
    config = text_games.ModelConfig(emb_dim=4, text_size=2, hidden_size=5)
    fields = tuple(ids(2, 1, 3) for _ in text_games.FIELD_LENGTHS)
    observations = text_games.Observation(fields, ids(2, 1, 4, 3))
    return text_games.TextGameNetwork(config, VOCAB_SIZE), [observations, floats(1, 5)]


def recursive():
    config = recursive_learner.ModelConfig(reducers=2, translators=1, hidden_size=4)
    problems = make_problems([[1, 10, 2, 3]], [LanguagePair(0, 1)], max_terms=2)
    return recursive_learner.RecursiveLearner(config, num_languages=2), [problems]


MODELS = {
    "pointer_generator": lambda: pointer_generator(dropout=0.2, cov_loss_wt=0.5),
    "pointer_generator_variants": lambda: pointer_generator(
        enc_hidden_dim=3,
        pointer_gen=False,
        coverage=False,
        use_temporal_attention=True,
        intradecoder=True,
        share_decoder_weights=True,
        word_features=True,
    ),
    "t5": lambda: pretrained(T5, "flan_t5", dropout=0.1),
    "bart": lambda: pretrained(Bart, "bart_scaled", freeze_encoder=True),
    "llama": lambda: pretrained(Llama, "qwen2", lora_rank=2),
    "critic": lambda: critic(dueling=True),
    "critic_vocabulary_wide": lambda: critic(vocabulary_wide=True),
    "neural_lp": lambda: neural_lp(num_layers=2, domains=[[1], [0]]),
    "drum": lambda: neural_lp(
        architecture="drum", rank=2, query_words=[[0, -1], [1, 2], [2, -1], [0, 1]], vocab_size=3
    ),
    "dqn": lambda: (DQNNetwork(3, 2, (5, 4), dueling=True), [floats(2, 3)]),
    "actor_critic": lambda: (ActorCriticNetwork(3, 2, (5, 4), continuous=True), [floats(2, 3)]),
    "language_model": lambda: (LanguageModel(VOCAB_SIZE, 4, 5, 2, tie_weights=False), [ids(2, 3)]),
    "trellis_cnn": lambda: selection_q_network("trellis_cnn"),
    "trellis_rnn": lambda: selection_q_network("trellis_rnn"),
    "parameter_rnn": lambda: selection_q_network("parameter_rnn"),
    "text_games": text_game_network,
    "recursive_learner": recursive,
}


def with_random_weights(name):
    """Returns a model and its arguments. No weight is still zero, or as a seed made it."""
    model, arguments = MODELS[name]()
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    return model, keras.tree.map_structure(tf.constant, arguments, none_is_leaf=False)


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    model, arguments = with_random_weights(request.param)
    return model, arguments, model(*arguments)


def assert_same(actual, expected, tolerance=0.0):
    for got, wanted in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, equal_nan=False)


def test_it_traces(case):
    model, arguments, outputs = case
    assert_same(tf.function(lambda *x: model(*x, training=False))(*arguments), outputs, 1e-4)


def test_its_config_round_trips(case):
    model, _, _ = case
    copy = type(model).from_config(json.loads(json.dumps(model.get_config())))
    assert copy.get_config() == model.get_config()
    # The copy was never called, so this also shows that a call creates no weight.
    assert [(x.path, x.shape) for x in copy.weights] == [(x.path, x.shape) for x in model.weights]
    assert len({x.path for x in model.weights}) == len(model.weights)


def test_it_saves_and_reloads_with_equal_outputs(case, tmp_path):
    model, arguments, outputs = case
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    assert_same(loaded.get_weights(), model.get_weights())
    assert_same(loaded(*arguments), outputs)


def test_every_model_is_in_the_list():
    defined = set()
    for package in (tfrl, tfrl_server):
        for _, name, _ in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not name.endswith("__main__"):
                members = vars(importlib.import_module(name)).values()
                classes = [x for x in members if isinstance(x, type) and x.__module__ == name]
                defined |= {x for x in classes if issubclass(x, keras.Model)}
    assert defined - {PretrainedModel} == {type(build()[0]) for build in MODELS.values()}
