import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.support import logged
from tfrl.applications.language_model import data
from tfrl.applications.language_model.config import (
    GenerationConfig,
    LanguageModelConfig,
    TokenizerConfig,
)
from tfrl.applications.language_model.data import EncodedSentences
from tfrl.applications.language_model.model import (
    LanguageModel,
    SentenceScorer,
    perplexity,
    sample_next,
)
from tfrl.applications.language_model.spelling import SpellingModel
from tfrl.text.vocabulary import PAD, START, STOP, UNK, Vocabulary
from tfrl.training.checkpoints import CheckpointManager

SMALL = {"embed_size": 16, "hidden_size": 16, "batch_size": 8, "data_path": "text.txt"}
LINES = ["The cat saw mice.", "The dog saw bones.", "The café saw tea.", "The fox saw hens."]
WORDS = Vocabulary({f"w{n}": 1 for n in range(46)})


@pytest.fixture(autouse=True)
def text(in_scratch):
    Path("text.txt").write_text("\n".join(LINES * 50) + "\n")


def random_model(tied=False):
    model, rng = LanguageModel(50, 6, 6, 2, tied), np.random.default_rng(0)
    for variable in model.variables:
        variable.assign(rng.normal(size=variable.shape))
    return model


def random_examples():
    rng = np.random.default_rng(0)
    return EncodedSentences([rng.choice(WORDS.words[4:], n) for n in (5, 1, 3, 7, 2)], WORDS, 100)


def test_targets_end_in_stop_unless_they_are_truncated():
    examples = EncodedSentences([["w0", "[STOP]"], ["w1", "w2", "w3"], ["w1"]], WORDS, 3)
    assert examples.padded(np.arange(3), 3).tolist() == [[4, UNK, STOP], [5, 6, 7], [5, STOP, PAD]]
    assert (examples.truncated, examples.unknown_rate) == (1, 1 / 6)


def test_a_long_line_goes_on_in_further_passages():
    examples = EncodedSentences([["w0", "w1", "w2"], ["w3"]], WORDS, 3, keep_all=True)
    assert examples.padded(np.arange(len(examples)), 2).tolist() == [[4, 5], [6, STOP], [7, STOP]]


def test_an_untrained_models_perplexity_is_the_vocabularys_size(eager):
    examples = random_examples()
    scores = SentenceScorer(LanguageModel(50), 8)(examples)
    assert perplexity(scores, examples) == pytest.approx(50, rel=0.05)


@pytest.mark.parametrize("tied", [False, True])
def test_scores_equal_a_word_by_word_sum_whatever_the_batch(eager, tied):
    model, examples, expected = random_model(tied), random_examples(), np.zeros(5)
    for n, row in enumerate(examples.padded(np.arange(5), 8)):
        states = model.initial_state(1)
        for before, word in zip([START, *row], row[row != PAD], strict=False):
            logits, states = model.step([before], states)
            expected[n] += scipy.special.log_softmax(logits[0])[word]
    for size in (1, 2, 8):
        np.testing.assert_allclose(SentenceScorer(model, size)(examples), expected, rtol=1e-5)
    assert perplexity(expected, examples) == pytest.approx(math.exp(-expected.sum() / 23))


def test_neither_padding_nor_a_later_word_changes_a_prediction():
    rows = [[7, 8, 9, 10]], [[7, 8, 30, 10, PAD, PAD]]
    first, second = (random_model().log_probs(tf.constant(x))[0].numpy() for x in rows)
    assert np.isclose(first, second[:4]).tolist() == [True, True, False, False]
    assert not second[4:].any()


def test_spellings_share_one_probability_and_nonsense_gets_little():
    spelling = SpellingModel(["a", "ab", "ba"] * 10**4)
    words = ("".join(x) for size in range(13) for x in itertools.product("ab", repeat=size))
    assert sum(math.exp(spelling.log_probability(x)) for x in words) == pytest.approx(1, abs=0.01)
    # After the start, two words in three have an a; b follows one a in three; and b ends half.
    assert math.exp(spelling.log_probability("ab")) == pytest.approx(2 / 3 / 3 / 2, rel=0.01)
    assert -math.inf < spelling.log_probability("zzz") < -30


def test_sampling_follows_temperature_and_top_k_and_avoids_special_words():
    logits, rng = np.tile(np.log([99, 99, 99, 1, 2, 4]), (9000, 1)), np.random.default_rng(0)
    for config, shares in [
        (GenerationConfig(), [1 / 7, 2 / 7, 4 / 7]),
        (GenerationConfig(temperature=0.5, top_k=2), [0, 0.2, 0.8]),
        (GenerationConfig(temperature=0), [0, 0, 1]),
    ]:
        counts = np.bincount(sample_next(logits, config, rng))
        np.testing.assert_allclose(counts / 9000, [0, 0, 0, *shares], atol=0.015)


def test_words_split_and_join():
    tokens = data.tokenize(
        "’Tis Cafe\u0301--<unk> (2nd), 天气好。\0", TokenizerConfig(lowercase=True)
    )
    assert tokens == ["'tis", "café", *"--", "<unk>", "(", "2nd", *"),天气好。"]
    assert data.detokenize(tokens[5:], TokenizerConfig()) == "(2nd), 天气好。"


def test_held_out_lines_are_the_last_and_ten_passages():
    Path("text.txt").write_text("".join(f"{n}\n\n" for n in range(1000)))
    splits, vocab_sentences = data.read_splits(
        LanguageModelConfig.from_flat({**SMALL, "valid_fraction": 0.1})
    )
    train, valid, test = ([int(line[0]) for line in part] for part in splits.values())
    assert test == list(range(900, 1000))
    assert valid == [n for n in range(900) if n % 90 > 80]
    assert sorted(train + valid) == list(range(len(vocab_sentences))) == list(range(900))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_named_files_are_the_splits_however_they_were_saved(encoding):
    Path("own").mkdir()
    for name, line in zip(("a.Train.TXT", "dev.txt", "test", "README.md"), LINES, strict=True):
        Path("own", name).write_bytes(f"{line}\r\n \r\n{line}".encode(encoding))
    splits, _ = data.read_splits(LanguageModelConfig("own"))
    assert list(splits.values()) == [[[*line[:-1].split(), "."]] * 2 for line in LINES[:3]]
    assert data.lines_to_score("own", "") == [LINES[2], "", LINES[2]]


def test_it_learns_a_grammar_then_scores_and_generates(tfrl):
    settings = {
        "num_iters": 230,
        "ckpt_steps": 100,
        "init_lr": 0.02,
        "dropout": 0.1,
        "weight_decay": 0,
    }
    result = tfrl("language-model", **settings, **SMALL).json
    assert result["perplexity"] == pytest.approx(4 ** (1 / 6), rel=0.03)  # One choice in six.
    assert (result["step"], result["targets"], result["vocabulary"]) == (230, 120, 15)

    scored = tfrl("language-model", mode="score", stdin="The cat saw mice.\n\nThe cat saw tea.")
    right, blank, wrong = scored.json["log_probabilities"]
    assert wrong + 3 < right == pytest.approx(math.log(1 / 4), abs=0.5)
    assert scored.out.startswith(f"{right:.3f}\tThe cat saw mice.\t5\t0\t1\nnan\t\t0\t0\t0\n")
    assert blank is None
    text = "The cat saw <unk>.\nThe cat saw zzz.\nThe cat saw mice. The cat saw mice.\n"
    scored = tfrl("language-model", mode="score", max_dec_steps=6, stdin=text).json
    marked, spelled, twice = scored["log_probabilities"]
    known = Vocabulary.read(Path("runs/language-model/vocab"), "utf-8").counts
    assert spelled - marked == pytest.approx(SpellingModel(known).log_probability("zzz"), abs=1e-4)
    assert (scored["tokens"], scored["unknown_tokens"]) == ([5, 5, 10], [1, 1, 0])
    assert scored["passages"] == [1, 1, 2] and twice < right - 0.5

    def generated(**flags):
        return tfrl("language-model", mode="generate", **flags).json["sentences"]

    assert set(generated(samples=40, temperature=0.5)) == set(LINES)
    assert generated(samples=9, seed=1) == generated(samples=9, seed=1) != generated(samples=9)
    assert generated(prompt="The fox", temperature=0, samples=1) == [LINES[3]]
    assert generated(prompt="Zork saw", max_dec_steps=2, samples=1) == ["Zork saw"]
    tfrl("language-model", mode="score").refused("Standard input: no text")
    tfrl("language-model", mode="score", hidden_size=8).refused("hidden_size is 16")


def test_a_resumed_run_equals_an_undisturbed_one_and_keeps_its_text(tfrl, eager):
    settings = {"lr_decay_step": 2, "summary_steps": 1, "init_lr": 0.04, **SMALL}
    whole = tfrl("language-model", num_iters=5, exp_name="whole", **settings).json
    assert tfrl("language-model", num_iters=3, **settings).json["step"] == 3
    assert tfrl("language-model", num_iters=5).json["perplexity"] == whole["perplexity"]
    states = (
        CheckpointManager(Path("runs", name, "train")).latest()
        for name in ("whole", "language-model")
    )
    np.testing.assert_equal(*(state.arrays for state in states))
    rows = [row for row in logged(Path("runs/language-model")) if "loss" in row]
    assert [row["learning_rate"] for row in rows] == [0.04, 0.04, 0.02, 0.02, 0.01]

    Path("vocab").write_text("The 3\ncat 2\n")
    tfrl("language-model", vocab_path="vocab").refused("is not the vocabulary")
    tfrl("language-model", num_layers=3).refused("num_layers is 1, not 3")
    tfrl("dqn", exp_name="whole").refused("a run of `tfrl language-model`")
    Path("text.txt").write_text("\n".join(LINES * 40))
    tfrl("language-model", num_iters=6).refused("other data")


def test_the_originals_files_and_recipe_train(tfrl, eager):
    Path("vocab").write_text("The 3\nmice. 2\nbroken\nThe 1\ncat 1\nsaw 1\n")
    flags = {"config": "original", "opt": "adagrad", "num_iters": 1, "vocab_size": 7}
    outcome = tfrl("language-model", vocab_path="vocab", max_dec_steps=4, **flags, **SMALL)
    assert outcome.json["unknown_rate"] == 10 / 16
    assert outcome.json["targets"] == 20 * 5  # No line loses its end.
    stored = json.loads(Path("runs/language-model/settings.json").read_text())["flags"]
    assert (stored["tokenizer"], stored["num_layers"]) == ("whitespace", 2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "One line.\nAnd two.\n", "too few lines"),
        ("a.txt", "a\nb\nc\nd\n", "Lower --min_count"),
        ("a.csv", "a,b\n" * 9, "not plain text"),
    ],
)
def test_unusable_text_is_refused(tfrl, name, content, cause):
    Path(name).write_text(content)
    tfrl("language-model", data_path=name).refused(cause)
