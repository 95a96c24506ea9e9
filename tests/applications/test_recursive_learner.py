import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.applications.tiny import FLAGS
from tfrl.applications.recursive_learner import data
from tfrl.applications.recursive_learner.config import (
    RUN_KIND,
    ModelConfig,
    RecursiveLearnerConfig,
    TrainingConfig,
)
from tfrl.applications.recursive_learner.data import LanguagePair, Problems
from tfrl.applications.recursive_learner.model import (
    IDENTITY,
    STOP,
    ControllerInput,
    Episodes,
    RecursiveLearner,
)
from tfrl.applications.recursive_learner.train import ControllerPPO, Scorer, compute_rewards
from tfrl.nn.dropout import seeds_of
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.run_dir import RunDir

TINY = FLAGS["recursive-learner"]
FIRST_REDUCER = 4  # After stop, the identity and two translators.


@pytest.fixture
def model():
    built, rng = RecursiveLearner(ModelConfig(2, 2, 3, False, 1.0), 4), np.random.default_rng(0)
    for variable in built.variables:
        variable.assign_add(0.3 * rng.normal(size=variable.shape))
    return built


def problems(*texts, terms=4):
    expressions = [data.parse(text)[0] for text in texts]
    rows = [[*symbols, data.calculate(symbols)] for symbols in expressions]
    return Problems(*map(tf.constant, data.make_problems(rows, [LanguagePair(0, 1)], terms)))


def inputs_of(model, batch):
    return ControllerInput(*model.modules.embed(batch.tokens)[:2], batch.targets)


def always(model, choose):
    """Makes the controller take the action that `choose` gives for an expression's length."""
    model.controller.call = lambda inputs: 99 * tf.one_hot(choose(inputs.lengths), 30) - 99


def test_the_splits_are_disjoint_and_their_answers_are_pythons():
    splits = data.load_splits(RecursiveLearnerConfig())
    assert sum(map(len, splits["train"].values())) == 2310
    assert (list(splits["valid"]), list(splits["test"])) == ([2, 3, 4, 5], list(range(2, 11)))
    rows = [tuple(row) for split in splits.values() for part in split.values() for row in part]
    assert len(set(rows)) == len(rows)
    assert all(eval(data.detokenize(row[:-1])) % 10 == row[-1] for row in rows)


def test_five_pairs_are_held_out_and_every_word_is_its_own_token():
    pairs = {k: list(map(str, part)) for k, part in data.pairs_by_split(5).items()}
    assert pairs["valid"] == ["spanish to numerals", "numerals to english", "english to reversed"]
    assert pairs["test"] == ["reversed to pig_latin", "pig_latin to spanish"]
    assert len({*pairs["train"]} - {*pairs["valid"], *pairs["test"]}) == 20
    assert len(set(data.WORDS)) == 13 * 7
    assert data.parse("Dos por ocho MAS uno") == ([2, 12, 8, 10, 1], 4)


def test_the_curriculum_unlocks_by_episodes_alone_and_draws_lengths_evenly():
    pairs = [LanguagePair(0, 1), LanguagePair(2, 0)]
    curriculum = data.Curriculum(data.load_splits(RecursiveLearnerConfig())["train"], pairs, 100)
    for episode, terms in ((99, [2]), (100, [2, 3]), (10**6, [2, 3, 4, 5])):
        drawn = curriculum.sample(episode, 2000, np.random.default_rng(0))
        found, counts = np.unique((drawn.tokens >= 0).sum(1) // 2 + 1, return_counts=True)
        assert found.tolist() == terms
        np.testing.assert_allclose(counts / 2000, 1 / len(terms), atol=0.04)
    assert set(zip(drawn.tokens[:, 0] // 13, drawn.targets, strict=True)) == set(pairs)
    for tokens, target, answer in zip(*drawn, strict=True):
        assert answer == data.calculate(tokens[tokens >= 0] % 13) + 13 * target


def test_a_padded_batch_follows_plain_numpy_through_every_kind_of_action(model):
    batch, weights = (
        problems("1+2*3-4", "5*6", "7-8+9"),
        {v.path: v.numpy() for v in model.variables},
    )
    actions = np.array([[FIRST_REDUCER + 5, 2, STOP], [3, FIRST_REDUCER, FIRST_REDUCER + 4]])
    actions = np.vstack(
        [actions, [FIRST_REDUCER + 4, FIRST_REDUCER, IDENTITY], [FIRST_REDUCER + 1, 3, 2]]
    )

    def layer(name, n, inputs):
        return inputs @ weights[f"{name}_kernel"][n] + weights[f"{name}_bias"][n]

    expected = []
    for tokens, answer, chain in zip(batch.tokens.numpy(), batch.answers, actions.T, strict=True):
        state = np.eye(52)[tokens[tokens >= 0]]
        for action in chain:
            start, n = divmod(action - FIRST_REDUCER, 2)
            if action in (2, 3):
                state = scipy.special.softmax(layer("translator", action - 2, state), 1)
            elif action >= FIRST_REDUCER and len(state) > 1:
                hidden = layer("reducer_token", n, state[start : start + 3]).ravel().clip(0)
                logits = layer("reducer_output", n, layer("reducer_hidden", n, hidden).clip(0))
                state = np.vstack(
                    [state[:start], scipy.special.softmax(logits), state[start + 3 :]]
                )
        expected.append(-np.log(state[0, answer]) if len(state) == 1 else 0)
    with tf.GradientTape() as tape:
        losses = model.answer_losses(batch, tf.constant(actions, tf.int32))
        first = losses[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert expected[0] > 0 == expected[2]
    translators = tape.gradient(first, model.modules.translator[0].value).numpy()
    assert translators[1].any() and not translators[0].any()  # Through two later reducers.


def test_the_policy_adds_up_over_real_actions_and_nothing_depends_on_padding(model):
    texts = "1+2*3-4", "5*6", "7"
    inputs = inputs_of(model, problems(*texts))
    policy, values = np.exp(model.controller(inputs)), model.critic(inputs)[0]
    np.testing.assert_allclose(policy.sum(1), 1, rtol=1e-5)
    assert (policy > 0).sum(1).tolist() == [FIRST_REDUCER + n for n in (10, 2, 1)]
    alone = inputs_of(model, problems("5*6", terms=2))
    np.testing.assert_allclose(np.exp(model.controller(alone))[0], policy[1, :6], rtol=1e-4)
    np.testing.assert_allclose(model.critic(alone)[0][0], values[1], rtol=1e-4)


def test_translating_last_reduces_alike_for_every_target_and_scores_only_translations():
    model = RecursiveLearner(ModelConfig(2, 2, 3), 4)
    for variable in model.controller.variables:
        variable.assign_add(np.random.default_rng(0).normal(size=variable.shape))
    inputs = inputs_of(model, problems("1+2*3", "7"))
    first, second = (model.controller(inputs._replace(targets=tf.fill([2], n))) for n in (0, 1))
    assert np.array_equal(first[0], second[0]) and not np.allclose(first[1], second[1])
    actions = tf.constant([[FIRST_REDUCER, 2, FIRST_REDUCER], [STOP, FIRST_REDUCER, 2]])
    losses = model.answer_losses(problems("5*6", "5*6", "5*6"), actions)
    assert (losses.numpy() > 0).tolist() == [False, False, True]


def test_a_run_that_stores_no_translation_settings_has_the_first_releases(tfrl, eager):
    assert tfrl("recursive-learner", **TINY | {"test_terms": 2}).status == 0
    file = Path("runs/recursive-learner/settings.json")
    stored = json.loads(file.read_text())
    assert (stored["flags"].pop("translate_last"), stored["flags"].pop("translator_gain")) == (1, 5)
    file.write_text(json.dumps(stored))
    config = RunDir(file.parent, RUN_KIND).load_config(ModelConfig)
    assert (config.translate_last, config.translator_gain) == (False, 1)


def test_the_critic_sees_the_whole_expression_in_both_directions(model):
    for variable in model.critic.variables:
        if "forward" in variable.path:
            variable.assign(0 * variable)
    values = model.critic(inputs_of(model, problems("1+2*3", "9+2*3")))[0]
    assert abs(values[0, 0] - values[1, 0]) > 1e-3


@pytest.mark.parametrize("action", [STOP, IDENTITY, FIRST_REDUCER])
def test_an_episode_that_never_ends_fails_after_2k_plus_4_steps(model, action):
    always(model, lambda lengths: 0 * lengths + action)
    episodes = Episodes(*map(np.asarray, model(problems("1+2*3-4", "5*6"))))
    assert episodes.steps.tolist() == [12, 8]
    assert not episodes.solved.any()
    np.testing.assert_allclose(compute_rewards(episodes, 0.01).sum(0), [-0.12, -0.08])


def test_every_problem_of_a_split_is_scored_and_a_right_stop_earns_one(model, eager):
    always(model, lambda lengths: tf.where(lengths > 1, FIRST_REDUCER, STOP))
    bias = model.modules.reducer_output[1]
    bias.assign(np.broadcast_to(1e3 * np.eye(52)[13 + 7], bias.shape))  # It always says "seven".
    episodes = Episodes(*map(np.asarray, model(problems("1+2*3", "5*6"))))
    np.testing.assert_allclose(compute_rewards(episodes, 0.01).sum(0), [0.98, -0.01])
    rows = [[a, 10, b, (a + b) % 10] for a, b in itertools.product(range(10), repeat=2)]
    [score] = Scorer(model, 2)({2: rows * 3 + [[3, 10, 4, 7]] * 20}, [LanguagePair(0, 1)])
    assert (score.accuracy, score.steps, score.zero) == pytest.approx((50 / 320, 2, 30 / 320))


def test_the_entropy_is_exact_and_its_weight_acts(model, eager):
    batch = problems("1+2*3", "5*6", terms=3)
    episodes = Episodes(*map(np.asarray, model(batch, seeds_of([0], 0, 2))))
    mask = np.arange(len(episodes.actions))[:, None] < episodes.steps
    inputs = ControllerInput(
        episodes.vectors[mask], episodes.lengths[mask], np.ones(mask.sum(), int)
    )

    def entropy():
        policy = np.exp(model.controller(ControllerInput(*map(tf.constant, inputs))))
        return scipy.special.entr(policy).sum(1).mean()

    start, moved = [v.numpy() for v in model.controller.variables], []
    for weight in (0, 100):
        for variable, array in zip(model.controller.variables, start, strict=True):
            variable.assign(array)
        before, config = entropy(), TrainingConfig(entropy_weight=weight, minibatch=int(mask.sum()))
        metrics = ControllerPPO(model, config).learn(
            episodes, batch.targets.numpy(), np.random.default_rng(0)
        )
        assert metrics["entropy"] == pytest.approx(before, rel=1e-4)
        moved.append(entropy() - before)
    assert moved[1] > max(moved[0], 0)


def test_a_multilingual_run_resumes_exactly_and_traces(tfrl, eager):
    flags = TINY | {"nlang": 5, "translators": 2, "test_terms": 2}
    with pytest.MonkeyPatch.context() as patch:  # One pair stands for each split.
        few = {k: pairs[:1] for k, pairs in data.pairs_by_split(5).items()}
        patch.setattr(data, "pairs_by_split", lambda _: few)
        whole = tfrl("recursive-learner", exp_name="whole", **flags | {"max_episodes": 16})
        tfrl("recursive-learner", **flags)
        assert tfrl("recursive-learner", max_episodes=16).json["scores"] == whole.json["scores"]
    states = (
        CheckpointManager(Path("runs", name, "train")).latest()
        for name in ("whole", "recursive-learner")
    )
    np.testing.assert_equal(*(state.arrays for state in states))
    assert "direct GRU" in whole.out and list(whole.json["accuracy_by_terms"]) == ["2"]
    traced = tfrl(
        "recursive-learner", mode="trace", target="spanish", stdin="Two times six\n\n7=7\n"
    )
    first, second = traced.json["traces"]
    assert (first["steps"][0]["expression"], first["expected"]) == ("two times six", "dos")
    assert second["expected"] == "siete" and first["steps"][0]["action"] in traced.out
    tfrl("recursive-learner", mode="trace", expression="eins").refused("but not german")
    tfrl("recursive-learner", mode="trace", stdin="1+two").refused("line 1", "mixes languages")


def test_a_users_file_is_split_by_length_and_longer_expressions_only_test():
    lines = ["# Mine", "", *(f"{n} + 1 = {(n + 1) % 10}" for n in range(10)), "1+1=2", "2×3−1=5"]
    Path("sums.txt").write_text("\r\n".join(lines), "utf-16")
    splits = data.load_splits(
        RecursiveLearnerConfig.from_flat({"data_path": "sums.txt", "maxterms": 2})
    )
    lengths = {name: list(split) for name, split in splits.items()}
    assert lengths == {"train": [2], "valid": [2], "test": [2, 3]}
    assert sorted(row[0] for split in splits.values() for row in split[2]) == list(range(10))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1+1=2\n12+1=3", "line 2: '12' is no single digit"),
        ("My sums\n1+1=2", "line 1: There is no `=`"),
        ("1++1=2", "must alternate"),
        ("1+1=2+0", "one digit"),
        ("1+1=2\n1+1=3", "line 2: An earlier line"),
        ("1+1=2", "3 distinct"),
    ],
)
def test_a_bad_file_is_refused(tfrl, text, cause):
    Path("sums.txt").write_text(text)
    tfrl("recursive-learner", data_path="sums.txt").refused("sums.txt", cause)
