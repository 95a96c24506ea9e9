import numpy as np
import pytest
import tensorflow as tf

from tests.summarizer.oracle import Oracle, batch_of, lcs, random_model, spelling_of
from tfrl.critic.types import Episodes
from tfrl.nn.dropout import seeds_of
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.decoding import roll_out, sample
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, STOP, UNK
from tfrl_server.validation import validate_for_replay

STEPS, K = 6, 4
CONFIG = RunConfig.from_flat({"hidden_dim": 4, "max_dec_steps": STEPS, "candidates": K})


def random_batch(count, seed):
    generator = np.random.default_rng(seed)
    source = generator.integers(4, 9, (count, 5), np.int32)  # 7 and 8 are beyond the vocabulary.
    source[::2, 3:] = PAD
    target = generator.choice(np.array([UNK, 4, 5, 6, 4, 5], np.int32), (count, STEPS))
    for row, length in zip(target, generator.integers(1, STEPS + 1, count), strict=True):
        row[length:] = PAD
        row[length : length + 1] = STOP
    return Batch(source, target, spelling_of(source)), generator.random((count, STEPS), np.float32)


def act(model, batch, noise, prefix=None):
    batch = Batch(*map(tf.constant, batch))
    rollout = roll_out(model, model.encode(batch), K, tf.constant(noise), prefix)
    episodes = critic_features.episodes(critic_features.schema(model, CONFIG), batch, rollout)
    return tf.nest.map_structure(np.asarray, (rollout, episodes))


@pytest.fixture(scope="module")
def model():
    return random_model(7, seed=2)


def test_each_step_offers_the_likeliest_words_after_the_samples_own_prefix(model):
    batch, noise = random_batch(12, 0)
    rollout, episodes = act(model, batch, noise)
    assert len(set(episodes.lengths)) > 2
    for b, source in enumerate(batch.source):
        words = rollout.words[b, : episodes.lengths[b]].tolist()
        assert STOP not in words[:-1]
        assert words[-1] == STOP or len(words) == STEPS
        for t, (p, _, output) in enumerate(Oracle(model).steps(source, words[:-1])):
            best = STOP + np.argsort(-p[STOP:])[:K]
            assert rollout.candidates[b, t].tolist() == best.tolist()
            assert words[t] == best[rollout.taken[b, t]]
            policy = p[best] / p[best].sum()
            np.testing.assert_allclose(np.exp(episodes.log_probabilities[b, t]), policy, atol=1e-5)
            np.testing.assert_allclose(episodes.states[b, t], 0.1 * output, atol=1e-5)


def test_words_are_drawn_in_proportion_to_the_policy(model):
    batch, _ = random_batch(1, 0)
    noise = np.tile((np.arange(1000, dtype=np.float32)[:, None] + 0.5) / 1000, (1, STEPS))
    rollout, episodes = act(model, Batch(*(np.repeat(x, 1000, 0) for x in batch)), noise)
    shares = np.bincount(rollout.taken[:, 0], minlength=K) / 1000
    np.testing.assert_allclose(shares, np.exp(episodes.log_probabilities[0, 0]), atol=2e-3)


def test_whole_samples_follow_the_model_and_the_greedy_one_follows_itself(model):
    source, oracle = np.int32([4, 7, 5]), Oracle(model)
    memory = model.encode(batch_of([source] * 4000))
    words = sample(model, memory, 2, True, 3, seeds_of([1], 0, len(memory.source)))[0].numpy()

    def policy(prefix):
        p = oracle.next_distribution(source, prefix) * (np.arange(8) >= STOP)
        return p / p.sum()

    drawn, greedy = words[:, :2].reshape(-1, 3), []
    for first in range(8):
        shares = np.bincount(drawn[drawn[:, 0] == first, 1], minlength=8) / len(drawn)
        second = np.eye(8)[PAD] if first == STOP else policy([first])
        np.testing.assert_allclose(shares, policy([])[first] * second, atol=0.015)
    while len(greedy) < 3:
        greedy.append(PAD if STOP in greedy else policy(greedy).argmax())
    assert (words[:, 2] == greedy).all()


def test_a_prefix_is_written_whatever_the_model_prefers(model):
    batch, noise = random_batch(3, 1)
    prefix = tf.constant([[6, UNK, 6] + [PAD] * 3] * 3)
    assert act(model, batch, noise, prefix)[0].words[:, :3].tolist() == [[6, UNK, 6]] * 3


def test_rewards_and_features_match_brute_force(model):
    batch, noise = random_batch(40, 1)
    rollout, episodes = act(model, batch, noise)
    schema = critic_features.schema(model, CONFIG)
    validate_for_replay(episodes, schema)
    for b, (source, target, _) in enumerate(zip(*batch, strict=True)):
        reference = [word for word in target if word not in (PAD, STOP)]

        def summary_of(words, reference=reference, source=source):
            common = lcs(words, reference)
            until = next(
                j for j in range(len(reference) + 1) if lcs(words, reference[:j]) == common
            )
            rest = reference[until:]
            return {
                "score": 2 * common / (len(words) + len(reference)),
                "matchable": len(rest) / len(reference),
                "matchable_in_article": sum(word in source for word in rest) / len(reference),
            }

        written = [word for word in rollout.words[b] if word not in (PAD, STOP)]
        length = episodes.lengths[b]
        assert episodes.rewards[b, :length].sum() == pytest.approx(
            summary_of(written)["score"], abs=1e-5
        )
        for t in range(length):
            before, rewards = summary_of(written[:t]), []
            policy, words = np.exp(episodes.log_probabilities[b, t]), rollout.candidates[b, t]
            for k, word in enumerate(words):
                after = summary_of(written[:t] + ([] if word == STOP else [word]))
                rewards.append(after["score"] - before["score"])
                expected = after | {
                    "probability": policy[k],
                    "log_probability": np.log(policy[k]) / 5,
                    "in_article": word in source,
                    "written": word in written[:t],
                    "in_reference": word in reference,
                    "reward": 5 * rewards[-1],
                }
                check(episodes.candidate_features[b, t, k], schema.candidate_features, expected)
                assert episodes.ends[b, t, k] == (word == STOP or t == STEPS - 1)
            np.testing.assert_allclose(episodes.candidate_rewards[b, t], rewards, atol=1e-6)
            expected = before | {
                "step": t / STEPS,
                "stop_probability": policy[words == STOP].sum(),
                "reference_length": len(reference) / STEPS,
                "expected_reward": 5 * policy @ rewards,
            }
            check(episodes.state_features[b, t], schema.state_features, expected)


def check(values, features, expected):
    np.testing.assert_allclose(values, [expected[name] for name, _ in features], atol=1e-5)


def test_exactly_the_privileged_features_depend_on_the_reference(model):
    batch, noise = random_batch(40, 2)
    _, one = act(model, batch, noise)
    _, other = act(model, batch._replace(target=batch.target[::-1].copy()), noise)
    schema = critic_features.schema(model, CONFIG)
    for kind in ("state_features", "candidate_features"):
        for column, feature in enumerate(getattr(schema, kind)):
            same = np.array_equal(*(getattr(e, kind)[..., column] for e in (one, other)))
            assert same != feature.privileged, feature


def test_padding_and_order_change_no_episode(model):
    batch, noise = random_batch(6, 3)
    source = np.pad(batch.source[::-1], [(0, 0), (0, 2)], constant_values=PAD)
    _, plain = act(model, batch, noise)
    _, changed = act(model, batch_of(source, batch.target[::-1]), noise[::-1].copy())
    for name, one, other in zip(Episodes._fields, plain, changed, strict=True):
        np.testing.assert_allclose(other[::-1], one, atol=1e-5, err_msg=name)
