import numpy as np
import pytest
import tensorflow as tf

from tests.summarizer.oracle import (
    PAULUS,
    Oracle,
    batch_of,
    check_gradients,
    gradients_of,
    inputs_of,
    random_model,
    softmax,
    text_batch_of,
)
from tfrl.summarizer.actor_critic import ActorCritic, Experience
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.networks.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives import (
    Inputs,
    LossWeights,
    Objective,
    reference_losses,
)
from tfrl.text.vocabulary import PAD, STOP, UNK
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, by_path, values

# The vocabulary has 9 words. There are repeats, copied unknown words, UNK, and a cut target.
SOURCE = np.array([[4, 9, 5, 4, 10], [6, 9, 9, PAD, PAD], [7, PAD, PAD, PAD, PAD]], np.int32)
TARGET = np.array([[4, 10, 8, 9], [9, UNK, STOP, PAD], [STOP, PAD, PAD, PAD]], np.int32)
BATCH = batch_of(SOURCE, TARGET)
TEXT_BATCH = text_batch_of(BATCH)
OPTIONS = [
    {},
    {"coverage": False},
    {"pointer_gen": False},
    {"enc_hidden_dim": 2, "dec_hidden_dim": 5, "intradecoder": True},
    {"matrix_attention": True, "intradecoder": True},
    {"use_temporal_attention": True},
    {"share_decoder_weights": True},
    {"word_features": True},
]


def losses(model, source, target):
    memory, target = model.encode(batch_of(source)), tf.constant(target)
    return np.stack(reference_losses(model, memory, target, *model.decode(memory, [target])), 1)


def plain_loss(model, **flags):
    objective = Objective(model, RunConfig.from_flat(flags))
    return objective.loss(inputs_of(objective, [TEXT_BATCH], 0))


def check_against_differences(model, loss, oracle, expected_loss):
    value, gradients = gradients_of(model, lambda: loss()[0], compiled=True)
    assert value == pytest.approx(expected_loss(), rel=1e-5)
    for name, expected in oracle.gradient(expected_loss).items():
        np.testing.assert_allclose(gradients[name], expected, rtol=1e-3, atol=2e-6, err_msg=name)


def likelihood(oracle, coverage_weight):
    pairs = [oracle.losses(*example) for example in zip(SOURCE, TARGET, strict=True)]
    return np.mean(pairs, 0) @ [1, coverage_weight]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_losses_match_numpy(options):
    model = random_model(**options)
    expected = [Oracle(model).losses(*example) for example in zip(SOURCE, TARGET, strict=True)]
    np.testing.assert_allclose(losses(model, SOURCE, TARGET), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"intradecoder": True}], ids=str)
def test_steps_that_only_pad_change_no_loss_or_gradient(options):
    model = random_model(**options)

    def loss_on(target):
        memory = model.encode(BATCH)
        return tf.reduce_sum(
            reference_losses(model, memory, target, *model.decode(memory, [target]))
        )

    padded = tf.pad(BATCH.target, [[0, 0], [0, 3]], constant_values=PAD)
    loss, gradients = gradients_of(model, lambda: loss_on(BATCH.target))
    same, alike = gradients_of(model, lambda: loss_on(padded))
    assert same == pytest.approx(loss)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(alike[name], gradient, atol=1e-6, err_msg=name)


def test_without_coverage_there_is_no_coverage_loss():
    model = random_model(coverage=False)
    loss, metrics = plain_loss(model)
    assert float(loss) == pytest.approx(likelihood(Oracle(model), 0), rel=1e-5)
    assert set(metrics) == {"loss"}


def test_likelihood_gradient_matches_finite_differences():
    model = random_model(word_features=True)
    oracle = Oracle(model)
    check_against_differences(
        model, lambda: plain_loss(model, cov_loss_wt=0.7), oracle, lambda: likelihood(oracle, 0.7)
    )


def test_the_gradient_through_the_attention_options_matches_finite_differences():
    model = random_model(**PAULUS)
    oracle = Oracle(model)
    _, gradients = gradients_of(model, lambda: plain_loss(model)[0], compiled=True)
    check_gradients(oracle, lambda: likelihood(oracle, 1), gradients)


@pytest.mark.parametrize("options", [{}, PAULUS], ids=["plain", "all"])
def test_bfloat16_stays_near_float32(options):
    exact, lowered = (random_model(precision=p, **options) for p in ("float32", "bfloat16"))
    loss, gradients = gradients_of(exact, lambda: plain_loss(exact)[0])
    near, nearby = gradients_of(lowered, lambda: plain_loss(lowered)[0], compiled=not options)
    assert near != loss == pytest.approx(near, rel=2e-3)
    for name, gradient in gradients.items():
        error = np.linalg.norm(nearby[name] - gradient)
        assert error < 0.05 * np.linalg.norm(gradient) + 1e-5, name

    memory = lowered.encode(BATCH)
    (output,) = lowered.decode(memory, [BATCH.target])
    np.testing.assert_allclose(np.sum(lowered.probs(memory, output), -1), 1, rtol=1e-6)


def test_bilinear_scores_neither_overflow_nor_attend_to_padding():
    model = random_model(matrix_attention=True)
    model.attention_query.bias.assign(np.full(8, -1e5))
    (output,) = model.decode(model.encode(BATCH), [BATCH.target])
    on_words = np.sum(output.attention * np.float32(SOURCE != PAD)[:, None], -1)
    np.testing.assert_allclose(on_words, 1, rtol=1e-6)


def test_actor_critic_gradient_matches_finite_differences():
    model = random_model(seed=1)
    oracle = Oracle(model)
    generator = np.random.default_rng(0)
    candidates = np.array([[[STOP, 4, 9]] * 4, [[9, STOP, 8]] * 4, [[5, 7, STOP]] * 4], np.int32)
    taken = np.array([[2, 1, 0, 0], [0, 2, 2, 0], [2, 0, 0, 0]], np.int32)
    words = np.array([[9, 4, STOP, PAD], [9, 8, 8, 9], [STOP, PAD, PAD, PAD]], np.int32)
    q, returns = generator.random((3, 4, 3), np.float32), generator.random((3, 4), np.float32)

    def expected():
        total = 0
        for b, source in enumerate(SOURCE):
            sample = [word for word in words[b] if word != PAD]
            for t, (p, *_) in enumerate(oracle.steps(source, sample[:-1])):
                policy, a = softmax(np.log(p[candidates[b, t]])), taken[b, t]
                total -= policy @ q[b, t] + (returns[b, t] - q[b, t, a]) * np.log(policy[a])
        return 0.1 * likelihood(oracle, 1) + total / len(SOURCE)

    experience = Experience(*map(tf.constant, (words[:, None], candidates, taken, q, returns)))
    objective = ActorCritic(model, RunConfig(), reward=None, critic=None)
    inputs = Inputs((BATCH,), (), (experience,), LossWeights(0.1, 0.1, 1.0), [1.0])
    check_against_differences(model, lambda: objective.loss(inputs), oracle, expected)


@pytest.mark.parametrize(
    "options",
    [{}, PAULUS | {"matrix_attention": True, "word_features": True}],
    ids=["plain", "all"],
)
def test_padding_and_order_change_no_loss(options):
    model = random_model(**options)
    together = losses(model, SOURCE, TARGET)
    padded = [np.pad(x[::-1], [(0, 0), (0, 3)], constant_values=PAD) for x in (SOURCE, TARGET)]
    np.testing.assert_allclose(losses(model, *padded)[::-1], together, rtol=1e-5)
    for source, target, expected in zip(SOURCE, TARGET, together, strict=True):
        alone = losses(model, source[None, source != PAD], target[None, target != PAD])
        np.testing.assert_allclose(alone[0], expected, rtol=1e-5)


def test_a_saturated_switch_gives_finite_losses_and_gradients():
    model = random_model()
    model.switch.bias.assign([200.0])  # Nothing can be copied, yet targets must be.
    with tf.GradientTape() as tape:
        loss, _ = plain_loss(model)
    assert 5 < loss < 100
    assert np.isfinite(tf.linalg.global_norm(tape.gradient(loss, model.variables)))


def test_the_papers_sizes_give_the_papers_parameter_count():
    model = PointerGenerator(50_000, hidden_dim=256, emb_dim=128)
    assert model.count_params() == 21_499_600 + 1_153 + 512


def test_a_fresh_model_restored_from_a_checkpoint_agrees(tmp_path):
    saved, fresh = random_model(seed=1, **PAULUS), random_model(seed=2, **PAULUS)
    assert not np.allclose(saved(BATCH), fresh(BATCH))
    CheckpointManager(tmp_path).save(Checkpoint(1, values(by_path(saved.variables)), {}))
    CheckpointManager(tmp_path).latest().restore(by_path(fresh.variables))
    np.testing.assert_array_equal(saved(BATCH), fresh(BATCH))
