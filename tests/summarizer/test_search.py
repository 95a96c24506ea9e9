import collections
import itertools
import types

import numpy as np
import pytest
import tensorflow as tf

from tests.summarizer.oracle import PAULUS, Oracle, batch_of, random_model
from tfrl.critic.types import Estimates
from tfrl.nn.dropout import seeds_of
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import DecodingConfig, OutputConfig, RunConfig
from tfrl.summarizer.decoding import beam_search, n_best, nucleus, sample_outputs
from tfrl.summarizer.guided_decoding import GuidedSearch
from tfrl.text.vocabulary import PAD, STOP, UNK
from tfrl_server.validation import validate_episodes

# The vocabulary has 6 words, so only 4, 5 and an article's own 6 and 7 can be written.
SOURCES = np.array(
    [[4, 6, 5, 6], [6, 7, PAD, PAD], [5, PAD, PAD, PAD], [5, 4, 4, 6], [6, 4, 7, PAD]], np.int32
)


def search(model, sources, compiled=False, **flags):
    config = DecodingConfig.from_flat(flags)

    @tf.function(jit_compile=compiled, autograph=False)
    def run(batch):
        return beam_search(model, model.encode(batch), config)

    words, scores = run(batch_of(sources))
    return [[word for word in row if word != PAD] for row in words.numpy().tolist()], scores.numpy()


def repeats_trigram(words):
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)


def writable(source):
    return sorted({4, 5, *source} - {PAD})


def walk(oracle, source, beam_size, min_dec_steps, max_dec_steps, avoid_trigrams, bonus=None):
    """The original's search, a hypothesis at a time."""
    live, finished = [(0.0, [])], []
    for step in range(max_dec_steps):
        extensions = []
        for total, words in live:
            *_, (p, _, output) = oracle.steps(source, words)
            p = p * np.exp(bonus(p, output, words)) if bonus else p
            for word in writable(source) + [STOP] * (step >= min_dec_steps):
                if not (avoid_trigrams and repeats_trigram([*words, word])):
                    extensions.append((total + np.log(p[word]), [*words, word]))
        live = []
        for extension in sorted(extensions, reverse=True):
            (finished if extension[1][-1] == STOP else live).append(extension)
            if beam_size in (len(live), len(finished)):
                break
        if len(finished) == beam_size:
            break
    score, words = max((total / (len(words) + 1), words) for total, words in finished or live)
    return [word for word in words if word != STOP], score


@pytest.mark.parametrize("penalty", [0, 1, 2.5])
def test_a_beam_wide_enough_for_everything_finds_the_best_of_all_summaries(penalty):
    model = random_model(6, seed=3, scale=0.9)
    oracle = Oracle(model)
    flags = {"beam_size": 1100, "min_dec_steps": 2, "max_dec_steps": 5, "length_penalty": penalty}
    found, scores = search(model, SOURCES, **flags)
    for source, words, score in zip(SOURCES, found, scores, strict=True):
        everything = [
            (sum(oracle.log_probabilities(source, [*summary, STOP])) / (n + 2) ** penalty, summary)
            for n in (2, 3, 4)
            for summary in map(list, itertools.product(writable(source), repeat=n))
            if not repeats_trigram(summary)
        ]
        assert (pytest.approx(score, rel=1e-4), words) == max(everything)


@pytest.mark.parametrize(
    ("seed", "beam_size", "min_dec_steps", "avoid_trigrams", "compiled"),
    [
        (0, 1, 0, False, False),
        (1, 1, 6, True, False),
        (2, 2, 3, True, False),
        (3, 3, 1, False, False),
        (4, 4, 5, True, True),
        (5, 2, 0, True, False),
    ],
)
def test_narrow_beams_match_the_plain_walk(
    seed, beam_size, min_dec_steps, avoid_trigrams, compiled
):
    model = random_model(6, seed=seed, scale=0.9)
    flags = {"beam_size": beam_size, "min_dec_steps": min_dec_steps, "max_dec_steps": 8}
    flags["avoid_trigrams"] = avoid_trigrams
    found, scores = search(model, SOURCES, compiled, **flags)
    expected = [walk(Oracle(model), source, **flags) for source in SOURCES]
    assert found == [words for words, _ in expected]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-4)


def test_each_hypothesis_keeps_its_own_history_of_attention_and_outputs():
    model = random_model(6, seed=1, **PAULUS)
    flags = {"beam_size": 3, "min_dec_steps": 4, "max_dec_steps": 6, "avoid_trigrams": True}
    found, scores = search(model, SOURCES, **flags)
    expected = [walk(Oracle(model), source, **flags) for source in SOURCES]
    assert found == [words for words, _ in expected]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-4)


def test_a_critic_scores_each_hypothesis_by_itself_and_may_be_negative(eager):
    model, sources = random_model(6, seed=2, scale=0.9), np.int32([[4, 5, 4], [5, 5, PAD]])
    flags = {"beam_size": 2, "min_dec_steps": 3, "max_dec_steps": 6, "avoid_trigrams": True}
    config = RunConfig.from_flat(flags | {"hidden_dim": 4})
    schema = critic_features.schema(model, config)
    written = [feature.name for feature in schema.candidate_features].index("written")

    def estimate(asked):
        validate_episodes(asked, schema)
        wave = np.sin(30 * asked.states[..., :1] + asked.actions)
        return Estimates(wave - 2 * asked.candidate_features[..., written] - 3, None)

    def bonus(p, output, words):
        q = np.sin(3 * output[0] + np.arange(6)) - 2 * np.isin(np.arange(6), words) - 3
        return 1.5 * (q - q[STOP:] @ p[STOP:] / p[STOP:].sum())

    words, scores = GuidedSearch(model, config.decoding, schema, estimate, 1.5)(batch_of(sources))
    expected = [walk(Oracle(model), source, **flags, bonus=bonus) for source in sources]
    found = [[word for word in row if word != PAD] for row in words.numpy().tolist()]
    assert found == [words for words, _ in expected] != search(model, sources, **flags)[0]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-3)


def biased(favourites):
    model = random_model(6)
    model.projection.bias.assign([favourites.get(word, 0.0) for word in range(6)])
    model.switch.bias.assign([12.0])
    return model


def test_special_tokens_are_never_written_however_likely():
    found, _ = search(biased({UNK: 12.0, PAD: 11.0, 2: 11.0}), SOURCES, min_dec_steps=3)
    assert all(len(words) >= 3 and min(words) > STOP for words in found)


def test_a_model_that_loops_is_stopped_only_by_trigram_blocking():
    model, flags = biased({4: 12.0}), {"beam_size": 1, "min_dec_steps": 5, "max_dec_steps": 6}
    assert search(model, SOURCES[:1], avoid_trigrams=False, **flags)[0] == [[4] * 6]
    (words,), _ = search(model, SOURCES[:1], **flags)
    assert words[:3] == [4, 4, 4]
    assert not repeats_trigram(words)


def stutters(words, source):
    """Whether it has "a a" or "a b a b" where the article does not."""
    article = " ".join(map(str, source))
    phrases = (words[at : at + 2 * n] for n in (1, 2) for at in range(len(words) - 2 * n + 1))
    doubled = (x for x in phrases if x[: len(x) // 2] == x[len(x) // 2 :])
    return any(" ".join(map(str, phrase)) not in article for phrase in doubled)


def test_nothing_is_written_twice_in_a_row_unless_the_article_has_it_so():
    model, sources = biased({4: 3.0, 5: 2.0}), np.int32([*SOURCES[[0, 1, 3, 4]], [4, 5, 4, 5]])
    model.switch.bias.assign([2.0])
    flags = {"beam_size": 300, "min_dec_steps": 4, "max_dec_steps": 5, "avoid_trigrams": False}
    found, _ = search(model, sources, avoid_repeats=True, **flags)
    oracle = Oracle(model)
    for source, words in zip(sources, found, strict=True):
        summaries = map(list, itertools.product(writable(source), repeat=4))
        allowed = [summary for summary in summaries if not stutters(summary, source)]
        assert words == max(
            allowed, key=lambda x: sum(oracle.log_probabilities(source, [*x, STOP]))
        )
    assert stutters(search(model, sources, **flags)[0][0], sources[0])
    assert stutters(found[2], []) and stutters(found[4], [])


def test_the_minimum_length_is_kept_below_the_maximum():
    found, _ = search(biased({STOP: 12.0}), SOURCES, min_dec_steps=35, max_dec_steps=4)
    assert [len(words) for words in found] == [3] * len(SOURCES)


def test_padding_and_order_change_no_summary():
    model = random_model(6, seed=7, scale=0.9)
    together, scores = search(model, SOURCES, beam_size=3)
    padded = np.pad(SOURCES[::-1], [(0, 0), (0, 4)], constant_values=PAD)
    reordered, reordered_scores = search(model, padded, beam_size=3)
    assert reordered[::-1] == together
    np.testing.assert_allclose(reordered_scores[::-1], scores, rtol=1e-5)
    assert search(model, SOURCES[1:2, :2], beam_size=3)[0] == together[1:2]


def without_padding(row):
    return [word for word in row if word != PAD]


def test_the_n_best_of_a_wide_beam_are_the_best_of_all_summaries_in_order():
    model, source = random_model(6, seed=3, scale=0.9), SOURCES[0]
    config = DecodingConfig.from_flat({"beam_size": 40, "min_dec_steps": 1, "max_dec_steps": 3})
    words, scores = n_best(model, model.encode(batch_of([source])), config, 14)
    everything = [
        (sum(Oracle(model).log_probabilities(source, [*summary, STOP])) / (n + 2), summary)
        for n in (1, 2)
        for summary in map(list, itertools.product(writable(source), repeat=n))
    ]
    expected_scores, expected = zip(*sorted(everything, reverse=True), strict=True)
    found = [without_padding(row) for row in words.numpy()[0].tolist()]
    assert found[:12] == list(expected)
    np.testing.assert_allclose(scores[0, :12], expected_scores, rtol=1e-4)
    assert [len(summary) for summary in found[12:]] == [3, 3]  # Unfinished ones fill the list.


def test_the_nucleus_is_the_fewest_likeliest_tokens_that_reach_the_mass():
    probs = np.random.default_rng(0).dirichlet(np.full(50, 0.3), (4, 5)).astype(np.float32)
    for mass in (0.01, 0.5, 0.9, 0.999):
        kept = nucleus(tf.constant(probs), mass).numpy().reshape(-1, 50)
        for row, found in zip(probs.reshape(-1, 50), kept, strict=True):
            order = np.argsort(-row)
            count = np.searchsorted(np.cumsum(row[order]), mass) + 1
            assert set(np.flatnonzero(found)) == set(order[:count])


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (2.0, 0.7)])
def test_samples_follow_the_tempered_distribution_and_carry_their_scores(temperature, top_p):
    model, source = random_model(6, seed=3), SOURCES[0]
    oracle, config = (
        Oracle(model),
        DecodingConfig.from_flat({"min_dec_steps": 1, "max_dec_steps": 2}),
    )

    def chances(prefix):
        tokens = writable(source) + [STOP] * len(prefix)
        p = oracle.next_distribution(source, prefix)[tokens] ** (1 / temperature)
        p /= p.sum()
        p *= [p[p > own].sum() < top_p for own in p]
        return dict(zip(tokens, p / p.sum(), strict=True))

    memory, outputs = model.encode(batch_of([source] * 64)), OutputConfig(temperature, top_p, 64)
    words, scores = sample_outputs(model, memory, config, outputs, seeds_of([0], 0, 64))
    drawn = [(a, STOP if b == PAD else b) for a, b in words.numpy().reshape(-1, 2).tolist()]
    counts, score_of = collections.Counter(drawn), dict(zip(drawn, np.ravel(scores), strict=True))
    for first, chance in chances([]).items():
        for second, next_chance in chances([first]).items():
            expected = len(drawn) * chance * next_chance
            assert abs(counts[first, second] - expected) <= 4 * expected**0.5
    for summary, score in score_of.items():
        assert score == pytest.approx(sum(oracle.log_probabilities(source, summary)) / 3, rel=1e-4)


def test_a_patient_search_finishes_its_best_hypothesis_after_poor_ones_have_ended():
    config, source = {"beam_size": 2, "min_dec_steps": 0, "max_dec_steps": 6}, tf.constant([[4]])

    class Confident:
        """It writes four words and stops. At each step, the second choice is to stop at once."""

        vocab_size = 6

        def initial_state(self, memory, hypotheses, steps):
            return tf.zeros([1, hypotheses], tf.int32)

        def decode_step(self, memory, state, previous):
            return state + 1, state

        def probs(self, memory, steps):
            writing, ending = [0, 0, 0, 0.09, 0.9, 0.01], [0, 0, 0, 0.98, 0.01, 0.01]
            return tf.where(steps[..., None] < 4, writing, ending)

    def found(**flags):
        flags = DecodingConfig.from_flat(config | flags | {"avoid_trigrams": False})
        words, _ = beam_search(Confident(), types.SimpleNamespace(source=source), flags)
        return without_padding(words[0].numpy().tolist())

    assert (found(), found(patient_search=True)) == ([4], [4, 4, 4, 4])
