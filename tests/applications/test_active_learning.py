import collections
import gzip
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pycrfsuite
import pytest
import scipy.special
import tensorflow as tf

from tests.applications.tiny import FLAGS, tagged_text
from tests.support import logged
from tfrl.applications.active_learning.config import ActiveLearningConfig, EpisodeConfig
from tfrl.applications.active_learning.data import (
    EncodedCorpus,
    Sentence,
    labels_by_frequency,
    make_reweighter,
    normalize_token,
    read_columns,
    read_corpus,
)
from tfrl.applications.active_learning.env import BASELINES, LabellingEnv, run_episode
from tfrl.applications.active_learning.learners import SCHEMES, TransitionReplay
from tfrl.applications.active_learning.model import (
    FeatureEncoder,
    QFunction,
    SelectionQNetwork,
    StateFeatures,
)
from tfrl.applications.active_learning.tagger import CRFTagger, write_tagger
from tfrl.text.vocabulary import PAD, Vocabulary

TINY = FLAGS["active-learning"] | {"processes": 1}
VOCABULARY = Vocabulary({"saw": 9, "the": 8, "<number>": 7})
pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture(autouse=True)
def tags(in_scratch):
    Path("tags.txt").write_text(tagged_text())


class Parts:
    """Everything that a run builds before it trains, at a tiny size."""

    def __init__(self, **flags):
        self.config = config = ActiveLearningConfig.from_flat(TINY | flags)
        sentences, self.shares = read_corpus(config)
        self.corpus = EncodedCorpus(sentences, labels_by_frequency(sentences))
        self.env = LabellingEnv(self.corpus, config.episode, make_reweighter("none", []))
        self.network = SelectionQNetwork(config.model, len(VOCABULARY), 4)
        self.encoder = FeatureEncoder(self.corpus, VOCABULARY, 4, config.model)
        self.q = QFunction(self.network, config.training.gamma)
        self.state = self.env.reset(self.shares.train, [0])

    def learner(self):
        kind = SCHEMES[self.config.training.scheme]
        return kind(self.q, self.encoder, self.env, self.shares, self.config)

    def weights(self, seed):
        noise = np.random.default_rng(seed).normal(0, 0.2, self.q.initial_weights.flat.shape)
        return self.q.initial_weights._replace(flat=self.q.initial_weights.flat + noise)


@pytest.fixture
def transitions(monkeypatch):
    added, add = [], TransitionReplay.add
    monkeypatch.setattr(TransitionReplay, "add", lambda self, x: (added.append(x), add(self, x)))
    return added


def test_paths_confidence_and_marginals_are_crfsuites_own():
    corpus = Parts().corpus
    labelled = [index for index, x in enumerate(corpus.sentences) if "NUM" not in x.labels][:4]
    write_tagger(corpus, labelled, Path("tagger"))
    oracle = pycrfsuite.Tagger()
    oracle.open("tagger")
    tagger, indices = CRFTagger(corpus, labelled), range(20)
    for index, *found, accuracy in zip(
        indices, *tagger.tag(indices), tagger.accuracies(indices), strict=True
    ):
        sentence, (path, confidence, marginals) = corpus.sentences[index], found
        words, size = (
            ["<edge>", *map(normalize_token, sentence.tokens), "<edge>"],
            len(sentence.tokens),
        )
        best = oracle.tag([[f"{n - 1}:{words[t + n]}" for n in range(3)] for t in range(size)])
        named = [corpus.label_names[label] for label in path[:size]]
        assert oracle.probability(named) == pytest.approx(
            oracle.probability(best), rel=1e-4
        )  # Ties.
        assert confidence == pytest.approx(oracle.probability(best) ** (1 / size), abs=1e-4)
        expected = np.zeros_like(marginals)
        for label in oracle.labels():
            expected[:size, corpus.label_names.index(label)] = [
                oracle.marginal(label, t) for t in range(size)
            ]
        np.testing.assert_allclose(marginals, expected, atol=1e-4)
        assert accuracy == np.mean(np.array(named) == sentence.labels)


def test_reweighting_follows_its_definitions():
    reward_set, target = (
        [Sentence((x,)) for x in texts]
        for texts in (["abcd", "abcd", "abce", "12"], ["abcd", "7", "8", "bcex"])
    )
    np.testing.assert_allclose(
        make_reweighter("frequency", target)(reward_set), np.array([0.5, 0.5, 0, 2]) / 3
    )
    texts = [normalize_token(x.tokens[0]) for x in reward_set + target]
    grams = [
        collections.Counter(x[i : i + n] for n in (3, 4) for i in range(len(x) - n + 1))
        for x in texts
    ]
    table = np.array([[one[gram] for gram in sum(grams, collections.Counter())] for one in grams])
    table = table / np.linalg.norm(table, axis=1, keepdims=True)
    expected = scipy.special.softmax((table[:4] @ table[4:].T).mean(1))
    np.testing.assert_allclose(make_reweighter("ngrams", target)(reward_set), expected)


def test_a_state_never_changes_and_a_budget_of_tokens_is_never_overspent():
    parts = Parts()
    start = LabellingEnv(
        parts.corpus, EpisodeConfig(30, "tokens", 1), make_reweighter("none", [])
    ).reset(range(40), [0])
    for strategy in BASELINES.values():
        states = [state for _, state in run_episode(start, strategy)]
        assert [len(state.labelled) for state in states] == list(range(1, len(states) + 1))
        assert len(set(states[-1].labelled) - set(start.reward_set)) == len(states)
        assert 30 - 3 < parts.corpus.lengths[list(states[-1].labelled)].sum() <= 30


def test_stakes_are_the_expected_errors_on_a_sequences_words():
    state = Parts(init=3).state
    words = [list(map(normalize_token, x.tokens)) for x in state.env.corpus.sentences]
    lost = collections.Counter()
    for index in state.pool:
        for word, marginal in zip(
            words[index], state.tagger.tag([index]).marginals[0], strict=True
        ):
            lost[word] += (1 - marginal.max()) / len(words[index]) / len(state.pool)
    seen = collections.Counter(word for index in state.labelled for word in words[index])
    expected = [sum(lost[x] / (1 + seen[x]) for x in set(words[n])) for n in state.pool]
    np.testing.assert_allclose(state.stakes[state.pool], expected, rtol=1e-4)


def test_a_candidate_keeps_its_own_words_however_the_pool_is_shuffled():
    parts = Parts()
    for key in range(3):
        state = parts.env.reset(parts.shares.train, [key])
        encoded = parts.encoder.candidates(state, state.candidates)
        for index, ids in zip(state.candidates, encoded.words, strict=True):
            words = map(normalize_token, parts.corpus.sentences[index].tokens[:5])
            expected = [word if word in VOCABULARY.counts else "[UNK]" for word in words]
            assert [VOCABULARY.words[n] for n in ids if n != PAD] == expected


def test_a_weights_row_is_its_offset_times_the_vocabulary_plus_its_word():
    parts = Parts(network="parameter_rnn", init=8, budget=9)
    write_tagger(parts.corpus, parts.state.labelled, Path("tagger"))
    oracle = pycrfsuite.Tagger()
    oracle.open("tagger")
    ids = {"<edge>": PAD} | {word: VOCABULARY.words.index(word) for word in VOCABULARY.counts}
    expected = {}
    for (feature, label), weight in oracle.info().state_features.items():
        offset, word = feature.split(":")
        if word in ids:
            row, column = (int(offset) + 1) * 7 + ids[word], parts.corpus.label_names.index(label)
            expected[row, column] = weight
    _, cells, weights = parts.encoder.state(parts.state)
    found = {tuple(cell): x for cell, x in zip(cells.tolist(), weights, strict=True) if x}
    assert found == pytest.approx(expected, abs=1e-4) and len({row // 7 for row, _ in found}) == 3


@pytest.mark.parametrize("network", ["trellis_cnn", "trellis_rnn", "parameter_rnn"])
def test_q_depends_on_neither_the_batch_nor_padding(network):
    parts = Parts(network=network, init=6, budget=9, branch_weight=1, hidden_size=8)
    state, weights = parts.state, parts.weights(0)
    actions, features = (
        parts.encoder.candidates(state, state.candidates),
        parts.encoder.state(state),
    )
    q = parts.q.values(weights, actions, features)
    short = int((actions.words == PAD).sum(1).argmax())
    alone = actions.take([short])
    alone.marginals[alone.words == PAD] = 0.7
    flat = weights.flat.numpy()
    flat[3 * PAD : 3 * PAD + 3] = 5  # The padding's embedding.
    assert parts.q.values(weights._replace(flat=flat), alone, features)[0] == pytest.approx(
        q[short], abs=1e-5
    )
    other = features._replace(crf_weights=5 * features.crf_weights)
    changed = parts.q.values(weights, actions._replace(marginals=1 - actions.marginals), other)
    assert abs(changed - q).max() > 1e-5  # It does depend on the tagger.


def test_rewards_add_up_and_the_loss_is_the_squared_error_to_the_target_networks_best(transitions):
    parts = Parts(workers=1, network="parameter_rnn", seed=2, branch_weight=1)
    rows = parts.learner().step(0).rows
    assert [float(x.continues) for x in transitions] == [1, 1, 0]
    assert [float(x.state.budget_left) for x in transitions] == pytest.approx([0.6, 0.4, 0.2])
    total = sum(x.reward for x in transitions) / 30
    assert total == pytest.approx(rows[-1]["query/cumulative_reward"], abs=1e-6) and total
    online, target, errors = parts.weights(0), parts.weights(1), []
    for x in transitions:
        best = parts.q.values(target, x.next_actions, x.next_state).max()
        errors.append(
            x.reward + 0.5 * x.continues * best - parts.q.values(online, x.action, x.state)[0]
        )
    batch = tf.nest.map_structure(lambda *parts: np.stack(parts), *transitions)
    assert isinstance(batch.state, StateFeatures)
    assert float(parts.q.compute_update(online, target, batch).loss) == pytest.approx(
        np.mean(np.square(errors)), rel=1e-4
    )


@pytest.mark.parametrize("explore", [0, 1])
def test_exploring_takes_the_least_confident(transitions, explore):
    parts = Parts(workers=1, explore=explore, budget=3)
    learner = parts.learner()
    learner.step(0)
    state = learner._reset(0)
    least = state.tagger.tag(state.candidates).confidence.min()
    assert (transitions[0].action.confidence[0] == pytest.approx(least)) == explore


def test_every_workers_gradients_move_the_shared_weights_and_validation_moves_nothing():
    learner = Parts(episode_train=4).learner()
    for step in (0, 2):
        before = learner.weights()["flat"]
        assert len(learner.step(step).rows) == 2 * 3
        assert (learner.weights()["flat"] != before).any()
        assert learner.state()["q0_adam/iteration"] == 3 * (step + 2)
    before = learner.state()
    assert learner.evaluate() == learner.evaluate()
    np.testing.assert_equal(learner.state(), before)


def test_each_horizon_bootstraps_from_the_one_before_it():
    parts, calls = Parts(scheme="per_horizon"), []
    learner, compute_update = parts.learner(), parts.q.compute_update
    learner.step(0)
    before = [server.weights for server in learner._servers]
    parts.q.compute_update = lambda *arguments: (
        calls.append(arguments),
        compute_update(*arguments),
    )[1]
    learner.step(1)
    assert [(id(x[0]), id(x[1])) for x in calls[:2]] == [
        (id(before[h]), id(before[h - 1])) for h in (2, 1)
    ]
    assert calls[2][0] is before[0] and not calls[2][2].continues.any()


def test_rehearsal_practises_from_the_third_query_on_the_labels_it_has_bought(monkeypatch):
    parts, fitted, start = Parts(scheme="rehearsal", practice_episodes=2), [], CRFTagger.__init__
    learner = parts.learner()
    assert not learner.step(0).rows and not learner.step(1).rows
    bought = set(learner.state()["labelled"])
    monkeypatch.setattr(CRFTagger, "__init__", lambda *x: (fitted.append(set(x[2])), start(*x))[1])
    assert len(learner.step(2).rows) == 2
    assert all(indices <= bought for indices in fitted) and min(map(len, fitted)) == 2
    assert set(learner.state()["labelled"]) > bought


def test_a_run_resumes_and_its_choices_ignore_the_test_labels(tfrl):
    def queries(name):
        return json.loads(Path("runs", name, "queries.json").read_text())["methods"]

    flags, chosen = TINY | {"workers": 1, "data_path": "data", "reweight": "ngrams"}, []
    Path("data").mkdir()
    Path("data/train.txt.gz").write_bytes(gzip.compress(tagged_text().encode()))
    for name, text in (
        ("a", tagged_text(8, 1)),
        ("b", tagged_text(8, 1).replace("DET", "VERB", 2)),
    ):
        Path("data/test.txt").write_text(text)
        outcome = tfrl("active-learning", exp_name=name, **flags)
        chosen.append([[row["chosen"] for row in rows] for rows in queries(name)["policy"]])
    assert chosen[0] == chosen[1] and queries("a") != queries("b")
    for name, key in {"policy": "accuracy", **{name: name for name in BASELINES}}.items():
        assert outcome.json[key] == np.mean(
            [rows[-1]["test_accuracy"] for rows in queries("b")[name]]
        )
        assert [rows[0] for rows in queries("b")[name]] == [
            rows[0] for rows in queries("b")["policy"]
        ]
    assert "longest first" in outcome.out
    stored = Path("runs/a/settings.json").read_text()
    tfrl("active-learning", exp_name="a", episode_train=3).refused("other data")
    assert Path("runs/a/settings.json").read_text() == stored
    assert (
        "Resuming from step 2"
        in tfrl("active-learning", exp_name="b", episode_train=3, processes=2).err
    )
    assert sum("query/q" in row for row in logged(Path("runs/b"))) == 3 * 3


def test_a_policy_selects_from_a_users_own_pool(tfrl):
    assert tfrl("active-learning", **TINY | {"scheme": "per_horizon", "episode_test": 1}).json
    lines = ["the cat", "a dog saw 3 cats", "the cat", "one", "the owl ate 12 mice and a vole"]
    Path("pool.txt").write_text("\n".join(lines))
    Path("columns.txt").write_text("\n\n".join(line.replace(" ", "\n") for line in lines))
    Path("done.txt").write_text("the\tDET\ncat\tANIMAL\n")

    def select(**flags):
        return tfrl("active-learning", mode="select", **{"pool": "columns.txt"} | flags)

    assert [one["q"] for one in select().json["selected"]] == [None, None]
    outcome = select(labelled="done.txt", count=9, output="next.txt")
    ranked = outcome.json["selected"]
    assert sorted(one["index"] for one in ranked) == [1, 3, 4] and "labels ANIMAL" in outcome.err
    assert ranked[0]["q"] > ranked[1]["q"] > ranked[2]["q"]
    assert (
        select(labelled="done.txt", pool="pool.txt", pool_format="lines").json["selected"]
        == ranked[:1]
    )
    written = read_columns(Path("next.txt"), "", False)
    assert [" ".join(one.tokens) for one in written] == [lines[one["index"]] for one in ranked]
    select(output="next.txt").refused("may hold your labels")
    select(pool="pool.txt").refused("pool.txt, line 2", "--pool_format=lines")


def test_the_docs_labelling_loop_ends_in_a_tagger(tfrl):
    """The first sentences have CoNLL's three columns, and the user adds two-column ones."""
    page = (Path(__file__).parents[2] / "docs/reference/active_learning.md").read_text()
    select, last, tag = (shlex.split(x)[1:] for x in re.findall(r"(?m)^tfrl .*--mode=.*", page))
    truth = read_columns(Path("tags.txt"), "", True)[30:]
    labels = {x.tokens: x.labels for x in truth}
    Path("done.txt").write_text("-DOCSTART- -X- O\n\n" + tagged_text(30).rstrip())
    for name in ("pool.txt", "new.txt"):
        Path(name).write_text("".join("\n".join(x.tokens) + "\n\n" for x in truth))
    tfrl(*tag).refused("no tagger of your labels")
    for _ in range(3):
        assert len(tfrl(*select).json["selected"]) == 5
        assert Path("next.txt").read_text().startswith("\n\n")
        with Path("done.txt").open("a") as done:
            for tokens, _ in read_columns(Path("next.txt"), "", False):
                rows = map(" ".join, zip(tokens, labels.pop(tokens), strict=True))
                done.write("\n\n" + "\n".join(rows))
        Path("next.txt").unlink()
    curve = tfrl(*last).json["curve"]
    assert [point["sequences"] for point in curve] == [30, 35, 40, 45]
    assert all(0.8 < point["accuracy"] <= 1 for point in curve)
    assert tfrl(*last).json["curve"] == curve
    assert tfrl(*tag).status == 0
    tagged = read_columns(Path("tagged.txt"), "", True)
    assert [x.tokens for x in tagged] == [x.tokens for x in truth]
    assert np.mean([a == b for a, b in zip(tagged, truth, strict=True)]) > 0.9

    Path("other.txt").write_text("x A\n\ny B\n")
    tfrl("active-learning", mode="select", labelled="other.txt").refused("--tagger")
    assert tfrl("active-learning", mode="select", labelled="other.txt", tagger="b").json["curve"]
    Path("line.txt").write_text("the café ate 12\n")
    tfrl("active-learning", mode="tag", input="line.txt").refused("--pool_format=lines")
    tagger = Path("runs/active-learning/labelling/default/tagger.crfsuite")
    tagger.write_bytes(tagger.read_bytes()[:99])
    tfrl("active-learning", mode="tag", input="new.txt").refused("not the tagger that was saved")


def test_without_a_policy_the_least_confident_comes_first(tfrl):
    Path("pool.txt").write_text("the saw ate 12\nnever seen words\nthe café\n")
    flags = {"mode": "select", "labelled": "tags.txt", "pool": "pool.txt", "pool_format": "lines"}
    for selector in ("auto", "least_confidence", "stakes"):
        [first] = tfrl("active-learning", selector=selector, **flags).json["selected"]
        assert first == {"index": 1, "tokens": ["never", "seen", "words"], "q": None}
    tfrl("active-learning", selector="policy", **flags).refused("holds no run")


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda text: "My own tagged corpus\n" + text, {}, "line 1: 4 columns"),
        (lambda text: "My corpus\n\n" + text, {}, "line 1: 2 columns"),
        (lambda text: "the _\ncat NN\n\n" + text, {}, "line 1: this sequence's lines end"),
        (lambda text: text + "\nThe dog ran .\nA man left .\n", {}, "4 columns"),
        (lambda text: text.replace(" _ ", "/"), {}, "no labels"),
        (lambda text: text.replace("\n\n", "\n"), {}, "only 1 sequences"),
        (str, {"budget": 13}, "more than a pool of 12"),
        (str, {"cost": "tokens"}, "leaves no query"),
        (str, {"cost": "tokens", "scheme": "rehearsal"}, "needs --cost=sequences"),
        (str, {"reweight": "frequency", "target_path": "other.txt"}, "--reweight=ngrams"),
    ],
)
def test_unusable_input_is_refused_before_anything_is_written(tfrl, change, flags, cause):
    Path("tags.txt").write_text(change(tagged_text()))
    Path("other.txt").write_text("x\n\ny\n")
    tfrl("active-learning", **TINY | flags).refused(cause)
    assert not Path("runs").exists()
