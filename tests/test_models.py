"""`tfrl.models`, as a Keras user meets it. examples/custom_layer.py has a user's own loop."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.rules.graphs import QUICK, planted, write
from tests.support import toy_pairs
from tfrl import InputError, models
from tfrl.rules.reasoner import Reasoner
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.vocabulary import PAD

PAIRS = [(row["article"], row["abstract"]) for row in toy_pairs(400)]
SMALL = {"hidden_dim": 8, "emb_dim": 6}


@pytest.fixture(scope="module")
def tokenizer():
    return models.WordTokenizer.from_pairs(PAIRS)


@pytest.fixture(scope="module")
def dataset(tokenizer):
    return models.make_dataset(PAIRS[:10], tokenizer, max_dec_steps=6)


@pytest.fixture(scope="module")
def inputs(dataset):
    return next(iter(dataset.batch(4)))[0]


def replacing(wanted, make):
    """Returns a subclass in which `make(default)` is the layer of that name."""

    class Changed(models.PointerGenerator):
        def make_layer(self, name, default):
            return make(default) if name == wanted else default

    return Changed


def test_the_guides_code_runs(finished_run, tmp_path, monkeypatch, inputs):
    guide = (Path(__file__).parents[1] / "docs/how-to/keras_models.md").read_text()
    listed = "".join(line.split("|")[1] for line in guide.splitlines() if line.startswith("| `"))
    assert all(f"`{name}`" in listed for name in models.__all__)
    monkeypatch.chdir(tmp_path)
    Path("runs").symlink_to(finished_run[0].parent)
    keras.utils.set_random_seed(0)
    names = {"pairs": PAIRS}
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), names)

    losses = names["history"].history["loss"]
    assert losses[-1] < losses[0] / 4
    assert names["summaries"] == ["Ada has boats"]
    np.testing.assert_array_equal(names["reloaded"](inputs), names["model"](inputs))
    assert names["reloaded"].optimizer.iterations == 5 * len(PAIRS) // 16
    assert names["its_tokenizer"].vocab_size == names["trained"].vocab_size
    names["deep"].save("deep.keras")
    deep = keras.saving.load_model("deep.keras")
    assert isinstance(deep.decoder_output, keras.Sequential)
    np.testing.assert_array_equal(deep(inputs), names["deep"](inputs))


def test_fit_trains_a_subclass_without_xla_on_batches_of_any_size(tokenizer, dataset):
    subclass = replacing("switch", lambda _: keras.Sequential([keras.layers.Dense(1)]))
    keras.utils.set_random_seed(0)
    model = subclass(tokenizer.vocab_size, intradecoder=True, **SMALL)
    model.decoder.trainable = False
    switch, decoder = model.switch.get_weights()[0], model.decoder.get_weights()[0]
    model.compile(keras.optimizers.Adam(0.02), models.negative_log_likelihood, jit_compile=False)
    losses = model.fit(dataset.batch(4), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert (model.switch.get_weights()[0] != switch).any()
    np.testing.assert_array_equal(model.decoder.get_weights()[0], decoder)


def test_the_dataset_has_each_pair_once_and_in_order(tokenizer, dataset):
    targets = np.stack([target for _, target in dataset])
    assert targets.shape == (10, 6)
    things = [tokenizer.vocabulary.words[number] for number in targets[:, 2]]
    assert things == [summary.split()[-1] for _, summary in PAIRS[:10]]


def test_the_loss_is_a_mean_over_the_tokens_that_are_not_padding():
    target = tf.constant([[7, 8, PAD], [9, PAD, PAD]])
    log_probs = tf.constant([[-1.0, -3.0, -50.0], [-5.0, -50.0, -50.0]])
    np.testing.assert_allclose(models.negative_log_likelihood(target, log_probs), [2, 5])


def test_dropout_acts_only_in_training_and_anew_at_each_call(tokenizer, inputs):
    model = models.PointerGenerator(tokenizer.vocab_size, dropout=0.5, **SMALL)
    np.testing.assert_array_equal(model(inputs), model(inputs))
    assert np.any(model(inputs, training=True) != model(inputs, training=True))
    assert not np.any(model(inputs)[inputs.target == PAD])
    assert len(model.losses) == 1


class WrappedEncoder(keras.Layer):
    def __init__(self, default):
        super().__init__(name=default.name)
        self.lstm, self.norm = default, keras.layers.LayerNormalization()

    def build(self, input_shape):
        self.lstm.build(input_shape)
        self.norm.build((None, None, self.lstm.units))

    def call(self, inputs, padding_mask, reverse=False):
        states, last = self.lstm(inputs, padding_mask, reverse=reverse)
        return self.norm(states), last


def two_layers(default):
    return keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(default.units)])


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("encoder_backward", WrappedEncoder),
        ("reduce_cell", two_layers),
        ("sharing", two_layers),
        ("projection", lambda x: keras.layers.Dense(x.units, kernel_regularizer="l2")),
    ],
)
def test_a_replaced_layer_gets_gradients(tokenizer, inputs, name, make):
    keras.utils.set_random_seed(0)
    model = replacing(name, make)(tokenizer.vocab_size, share_decoder_weights=True, **SMALL)
    with tf.GradientTape() as tape:
        loss = models.negative_log_likelihood(inputs.target, model(inputs))
    grads = tape.gradient(loss, getattr(model, name).trainable_variables)
    assert grads
    assert all(np.any(grad) for grad in grads)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("projection", two_layers, "never called"),
        ("attention_query", lambda x: keras.layers.Dense(x.units, "tanh"), "never called"),
        ("decoder_output", lambda _: keras.layers.Dense(3), "must have 8 units"),
    ],
)
def test_a_replacement_that_cannot_work_is_refused(name, make, cause):
    with pytest.raises(ValueError, match=cause):
        replacing(name, make)(20, **SMALL)


def test_wrong_arguments_are_refused(tokenizer, tmp_path):
    model = models.PointerGenerator(tokenizer.vocab_size, **SMALL)
    with pytest.raises(ValueError, match="hiden_dim"):
        models.PointerGenerator(20, hiden_dim=8)
    with pytest.raises(InputError, match="beams is no decoding option"):
        models.summarize(model, tokenizer, ["A text."], beams=2)
    with pytest.raises(InputError, match="list of strings"):
        models.summarize(model, tokenizer, "A text.")
    with pytest.raises(InputError, match="Give the tokenizer"):
        models.summarize(models.PointerGenerator(9, **SMALL), tokenizer, ["A text."])
    with pytest.raises(InputError, match="no checkpoint"):
        models.load(tmp_path)
    with pytest.raises(InputError, match="no saved critic"):
        models.load(tmp_path, critic=True)
    assert models.summarize(model, tokenizer, []) == []


def test_truncation_is_not_silent(tokenizer, eager):
    model = models.PointerGenerator(tokenizer.vocab_size, **SMALL)
    with pytest.warns(UserWarning, match="1 of 2 articles were truncated"):
        models.summarize(model, tokenizer, ["a b c", "a"], max_enc_steps=2, max_dec_steps=3)


def test_load_takes_a_summarizers_best_weights_or_else_its_latest(tfrl, model):
    def has_weights_of(checkpoint):
        variables = models.load(model).variables
        return all(np.array_equal(x, checkpoint.arrays[x.path]) for x in variables)

    checkpoints = SummarizerRun(model).checkpoints
    assert has_weights_of(checkpoints.read(150))
    last = checkpoints.read(150)
    last.arrays["pointer_generator/embedding"] *= 0  # So that an earlier checkpoint is the best.
    checkpoints.write(last)
    assert tfrl("eval", "--once", log_root=model.parent).status == 0
    best = SummarizerRun(model).ranked().ranking()[0]
    assert best < 150
    assert has_weights_of(checkpoints.read(best))


def test_load_gives_the_rule_model_that_answers_questions(tfrl, tmp_path):
    flags = {"datadir": write(tmp_path / "graph.tsv", planted(people=30)), "max_epoch": 2}
    assert tfrl("neural-lp", exps_dir=tmp_path, exp_name="run", **flags, **QUICK).status == 0
    loaded, stored = models.load(tmp_path / "run"), Reasoner.read(tmp_path / "run")
    assert isinstance(loaded, models.NeuralLP)
    np.testing.assert_allclose(loaded.attention().operators, stored.attention.operators, atol=1e-6)


def test_the_backend_in_keras_json_does_not_matter(tmp_path):
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "torch"}))
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    program = "import tfrl.models, keras; tfrl.models.NeuralLP(2); print(keras.backend.backend())"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment | {"KERAS_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "tensorflow", done.stderr
