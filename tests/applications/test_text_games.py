import json
import shutil
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from tests.applications.tiny import FLAGS
from tfrl.applications.text_games import data, env, model
from tfrl.applications.text_games.config import (
    EnvConfig,
    GenerationConfig,
    ModelConfig,
    TrainingConfig,
)
from tfrl.applications.text_games.env import Candidate, GameEpisode, GameMemory, RecipeStep
from tfrl.applications.text_games.model import AgentOutput, GameActor, Observation, TextGameNetwork
from tfrl.applications.text_games.train import Unroll, a2c_losses, make_unroll
from tfrl.text.vocabulary import PAD, Vocabulary

TINY = FLAGS["text-games"]
# A sensible player's order of preference.
ORDER = "eat", "prepare", "examine", "open", "take", "cook", "slice", "dice", "chop", "inventory"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("games")
    data.generate_games(data.game_specs(made, GenerationConfig(2, 1, 1), 0), map, threading.Event())
    return made


@pytest.fixture
def pair(folder):
    """Games of one ingredient and of two."""
    return sorted(folder.glob("train/*.z8"))


def preference(candidate):
    verb = candidate.text.split()[0]
    return ORDER.index(verb) if verb in ORDER else len(ORDER)


def test_text_is_read_without_its_status_line_and_articles_go_as_whole_words():
    status = "\n\n>" + " " * 99 + "-= Kitchen =-4/10"
    assert env.strip_status_line("\nYou fried the egg." + status) == "You fried the egg."
    assert env.parse_room(env.strip_status_line("\n-= Shed =-\nDusty." + status)) == (
        "shed",
        "Dusty.",
    )
    inventory = "You are carrying: a banana, some water, a sliced fried red potato and an egg."
    assert env.parse_inventory(inventory) == ["banana", "water", "sliced fried red potato", "egg"]
    assert env.parse_inventory("You are carrying nothing.") == []
    assert RecipeStep("fry", "red potato").is_done("sliced fried red potato")
    assert not RecipeStep("fry", "fried egg").is_done("sliced fried egg")


def test_exits_and_closed_doors_become_candidates():
    memory = GameMemory()
    memory.read(
        "-= Corridor =-\nAt least a closed box. There is a closed sliding patio door leading north."
        " There is an open plain door leading west. Why not try going south?"
    )
    assert [one.commands for one in memory.candidates()] == [
        *((f"go {way}",) for way in ("north", "south", "west")),
        ("open sliding patio door", "look"),
        ("inventory",),
    ]


@pytest.mark.parametrize("hcp", [0, 1, 4, 5])
def test_the_candidates_win_at_every_level_and_rewards_are_gains(pair, hcp):
    episode, gains = GameEpisode(pair[1], EnvConfig(hcp)), []
    while not episode.done:
        gains.append(episode.step(min(episode.candidates(), key=preference)))
        assert "-=" not in episode.memory.reply
    max_score = data.read_metadata(pair[1])["max_score"]
    assert episode.result() == env.GameResult(
        pair[1].name, max_score, max_score, episode.steps, "won"
    )
    assert sum(gains) == max_score == 8 and max(gains) <= 2
    assert ("examine cookbook" in episode.memory.choices) == (hcp < 4)
    assert (episode.steps < 12) == (hcp >= 1)


def test_each_level_requests_only_what_it_may_know():
    def asked(hcp):
        always = {"score", "max_score", "won", "lost"}
        return {name for name, value in env.requested_infos(hcp).items() if value} - always

    assert asked(0) == set()
    assert asked(1) == asked(3) == {"description", "inventory"}
    assert (asked(4) - asked(3), env.requested_infos(5)["extras"]) == ({"extras"}, ["recipe"])
    assert asked(5) - asked(4) == {"admissible_commands"}


def test_nothing_is_offered_for_cooking_twice_which_loses(pair):
    episode = GameEpisode(pair[0], EnvConfig())
    while not (last := min(episode.candidates(), key=preference)).text.startswith("cook"):
        episode.step(last)
    assert episode.step(last) == 1 and last not in episode.candidates()
    assert episode.step(Candidate(last.text, last.commands[:1])) == 0
    assert (episode.terminated, episode.result().result) == (True, "lost")


def observations(rng, *shape):
    def texts(*shape):
        mask = np.arange(4) < rng.integers(1, 5, (*shape, 1))
        return np.where(mask, rng.integers(4, 9, (*shape, 4)), PAD)

    candidates = texts(*shape, 3)
    candidates[..., 2, :] = PAD
    return Observation(tuple(texts(*shape) for _ in range(8)), candidates)


def test_a_game_is_scored_alike_alone_step_by_step_and_with_more_padding():
    network, rng = TextGameNetwork(ModelConfig(3, 2, 4), 9), np.random.default_rng(0)
    inputs = observations(rng, 2, 2)
    together = network(tf.nest.map_structure(tf.constant, inputs), tf.zeros([2, 4]))
    np.testing.assert_allclose(np.exp(together.log_policy[..., :2]).sum(-1), 1, rtol=1e-5)
    state, padding = tf.zeros([1, 4]), [(0, 0), (0, 0), (0, 2), (0, 2)]
    for time in range(2):
        one = tf.nest.map_structure(
            lambda x, t=time: tf.pad(x[t : t + 1, 1:], padding[: x.ndim], constant_values=PAD),
            inputs,
        )
        log_policy, values, state = network(one, state)
        np.testing.assert_allclose(
            log_policy[0, 0, :2], together.log_policy[time, 1, :2], atol=1e-5
        )
        np.testing.assert_allclose(values[0, 0], together.values[time, 1], atol=1e-5)


def test_returns_stop_at_a_games_end_and_bootstrap_at_a_truncation():
    rng = np.random.default_rng(0)
    values, logits = (tf.constant(rng.normal(size=x), tf.float32) for x in ((4, 3), (4, 3, 2)))
    log_policy = tf.pad(tf.nn.log_softmax(logits), [[0, 0], [0, 0], [0, 1]], constant_values=-1e9)
    lengths, rewards = np.array([2, 2, 3]), rng.integers(3, size=(3, 3)).astype(np.float32)
    terminated = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)  # Won; out of steps; going on.
    actions, mask = rng.integers(2, size=(3, 3)), np.arange(3)[:, None] < lengths
    unroll = Unroll(None, observations(rng, 4, 3), tf.constant(actions), rewards, terminated, mask)
    with tf.GradientTape() as tape:
        tape.watch(values)
        found = a2c_losses(AgentOutput(log_policy, values, None), unroll, TrainingConfig(gamma=0.9))
    expected = np.zeros(3)
    for game, length in enumerate(lengths):
        later = 0 if game == 0 else values[length, game]
        for time in reversed(range(length)):
            later = rewards[time, game] + 0.9 * later
            advantage, log_probs = later - values[time, game], log_policy[time, game].numpy()
            expected += [
                -log_probs[actions[time, game]] * advantage,
                advantage**2 / 2,
                scipy.special.entr(np.exp(log_probs)).sum() / 2,
            ]
    np.testing.assert_allclose(list(found.values()), expected / 3, rtol=1e-4)
    assert tape.gradient(found["policy_loss"], values) is None


def test_unrolls_hold_every_decision_and_carry_each_games_own_state(pair, eager):
    class Counting:
        def initial_state(self, batch_size):
            return tf.zeros([batch_size, 1])

        def __call__(self, inputs, state):
            words = tf.reduce_sum(
                tf.cast(inputs.fields[4][0] != PAD, tf.float32), -1, keepdims=True
            )
            return AgentOutput(tf.zeros([1, 2, 24]), None, state + words)

    episodes = [
        GameEpisode(path, EnvConfig(max_steps=steps))
        for path, steps in zip(pair, (2, 9), strict=True)
    ]
    actor = GameActor(Counting(), Vocabulary({"fridge": 1}), EnvConfig(), 2)
    timesteps = list(actor.rollout(episodes, np.random.default_rng(0)))
    first, second = make_unroll(timesteps[:2], 20), make_unroll(timesteps[2:22], 20)
    decided = first.mask.sum(0) + second.mask.sum(0)
    assert decided.tolist() == [len(episode.memory.choices) for episode in episodes]
    assert first.rewards.sum() + second.rewards.sum() == sum(x.score for x in episodes)
    assert not second.terminated.any()
    np.testing.assert_array_equal(
        second.state[:, 0], (first.observations.fields[4][:2] != PAD).sum((0, 2))
    )
    np.testing.assert_equal(
        timesteps[1].next_observation.candidates, second.observations.candidates[0]
    )
    np.testing.assert_equal(first.observations.candidates[2], second.observations.candidates[0])


def test_a_run_trains_resumes_and_is_watched(tfrl, eager, folder, pair, monkeypatch):
    monkeypatch.setattr(model, "FIELD_LENGTHS", dict.fromkeys(model.FIELD_LENGTHS, 3))
    outcome = tfrl("text-games", games_dir=folder, **TINY | {"max_steps": 5})
    plays = json.loads(Path("runs/text-games/plays.json").read_text())
    for name, key in (("agent", "score"), ("uniform", "uniform_score")):
        [play] = plays[name]
        assert outcome.json[key] == play["score"] / play["maximum"]
        assert play["game"] == next(folder.glob("test/*.z8")).name
    assert "uniform among candidates" in outcome.out and "random admissible" in outcome.out
    assert "Resuming from step 2" in tfrl("text-games", epochs=2).err
    watched = tfrl("text-games", mode="watch", game=pair[0], hcp=1)
    first = watched.json["decisions"][0]
    assert first["probabilities"].keys() == {"open fridge", "examine cookbook"}
    assert sum(first["probabilities"].values()) == pytest.approx(1)
    assert f"> {first['probabilities'][first['choice']]:6.1%}  {first['choice']}" in watched.out
    tfrl("text-games", hcp=4).refused("hcp is 0, not 4")


def test_games_are_split_by_their_folder_or_their_json_or_else_held_out(folder, pair):
    for path in folder.glob("*/*"):
        shutil.copy(path, ".")
    assert [len(paths) for paths in data.find_games(Path(), 0).values()] == [2, 1, 1]
    Path("train").mkdir()
    for path in Path().glob("*.*"):
        path.rename("train" / path)
    splits = data.find_games(Path(), 0)
    assert all(splits.values())
    assert sorted(path for paths in splits.values() for path in paths) == sorted(
        Path().rglob("*.z8")
    )


def test_a_game_that_is_also_held_out_is_not_trained_on(folder, pair, caplog):
    shutil.copytree(folder, "games")
    Path("games/valid").rename("games/eval")
    shutil.copytree("games/test", "games/train", dirs_exist_ok=True)
    Path("games/train/old.ulx").touch()
    splits = data.find_games(Path("games"), 0)
    assert [path.name for path in splits["train"]] == [path.name for path in pair]
    assert [path.parent.name for path in splits["valid"] + splits["test"]] == ["eval", "test"]
    assert "old.ulx" in caplog.text


def test_an_eval_folder_is_the_test_beside_a_validation_folder(folder, pair):
    shutil.copytree(folder, "games")
    Path("games/test").rename("games/eval")
    splits = data.find_games(Path("games"), 0)
    assert [path.parent.name for path in splits["valid"] + splits["test"]] == ["valid", "eval"]


def test_deleting_a_training_game_moves_no_other():
    Path("games").mkdir()
    for number in range(1, 41):
        story = struct.pack(">B25xHH34x", 8, 9, 8 * number) + bytes([number] * 8)
        Path(f"games/{number}.z8").write_bytes(story)
        Path(f"games/{number}.json").write_text('{"metadata": {"recipe": 1}}')
    before = data.find_games(Path("games"), 0)
    before["train"].pop(0).unlink()
    assert data.find_games(Path("games"), 0) == before


@pytest.mark.parametrize(
    ("ending", "damage", "cause"),
    [
        (".z8", lambda content: content[:9000], "not a whole game"),
        (".z8", lambda content: content[:9000] + b"\xff\xfe" + content[9002:], "not a whole game"),
        (".json", lambda content: content[:99], "not a TextWorld game's JSON"),
        (".json", lambda content: content.replace(b'"recipe"', b'"other"'), "not a cooking game"),
        (".json", None, "is missing"),
        (".json", bytes, "too few"),
    ],
)
def test_unusable_games_are_refused_before_anything_is_written(tfrl, pair, ending, damage, cause):
    for suffix in (".z8", ".json"):
        content = pair[0].with_suffix(suffix).read_bytes()
        if suffix != ending or damage:
            Path("game" + suffix).write_bytes(damage(content) if suffix == ending else content)
    tfrl("text-games", games_dir=".").refused(cause)
    assert not Path("runs").exists()
