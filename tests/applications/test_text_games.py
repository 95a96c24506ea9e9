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
from tfrl.applications.text_games import games, reading
from tfrl.applications.text_games.config import Architecture, Generation, Rules, Training
from tfrl.applications.text_games.episode import Episode, requested
from tfrl.applications.text_games.memory import Candidate, Memory
from tfrl.applications.text_games.network import Judgement, Network
from tfrl.applications.text_games.observations import Observation, Observer
from tfrl.applications.text_games.playing import Player, stacked
from tfrl.applications.text_games.trainer import Unroll, losses, unroll_of
from tfrl.text.vocabulary import PAD, Vocabulary

TINY = FLAGS["text-games"]
# A sensible player's order of preference.
ORDER = "eat", "prepare", "examine", "open", "take", "cook", "slice", "dice", "chop", "inventory"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("games")
    games.generate(games.planned(made, Generation(2, 1, 1), 0), map, threading.Event())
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
    assert reading.cleaned("\nYou fried the egg." + status) == "You fried the egg."
    assert reading.room(reading.cleaned("\n-= Shed =-\nDusty." + status)) == ("shed", "Dusty.")
    held = "You are carrying: a banana, some water, a sliced fried red potato and an egg."
    assert reading.inventory(held) == [
        "banana",
        "water",
        "sliced fried red potato",
        "egg",
    ]
    assert reading.inventory("You are carrying nothing.") == []
    assert reading.Step("fry", "red potato").is_done("sliced fried red potato")
    assert not reading.Step("fry", "fried egg").is_done("sliced fried egg")


def test_exits_and_closed_doors_become_candidates():
    memory = Memory()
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
    episode, gains = Episode(pair[1], Rules(hcp)), []
    while not episode.is_over:
        gains.append(episode.choose(min(episode.candidates(), key=preference)))
        assert "-=" not in episode.memory.reply
    most = games.metadata(pair[1])["max_score"]
    assert episode.outcome()[1:] == (most, most, episode.steps, "won")
    assert sum(gains) == most == 8 and max(gains) <= 2
    assert ("examine cookbook" in episode.memory.choices) == (hcp < 4)
    assert (episode.steps < 12) == (hcp >= 1)


def test_each_level_requests_only_what_it_may_know():
    def asked(hcp):
        return {name for name, value in requested(hcp).items() if value} - {
            "score",
            "max_score",
            "won",
            "lost",
        }

    assert asked(0) == set()
    assert asked(1) == asked(3) == {"description", "inventory"}
    assert (asked(4) - asked(3), requested(5)["extras"]) == ({"extras"}, ["recipe"])
    assert asked(5) - asked(4) == {"admissible_commands"}


def test_nothing_is_offered_for_cooking_twice_which_loses(pair):
    episode = Episode(pair[0], Rules())
    while not (last := min(episode.candidates(), key=preference)).text.startswith("cook"):
        episode.choose(last)
    assert episode.choose(last) == 1 and last not in episode.candidates()
    assert episode.choose(Candidate(last.text, last.commands[:1])) == 0
    assert (episode.has_ended, episode.outcome().result) == (True, "lost")


def observations(random, *shape):
    def texts(*shape):
        real = np.arange(4) < random.integers(1, 5, (*shape, 1))
        return np.where(real, random.integers(4, 9, (*shape, 4)), PAD)

    candidates = texts(*shape, 3)
    candidates[..., 2, :] = PAD
    return Observation(tuple(texts(*shape) for _ in range(8)), candidates)


def test_a_game_is_judged_alike_alone_step_by_step_and_with_more_padding():
    network, random = Network(Architecture(3, 2, 4), 9), np.random.default_rng(0)
    seen = observations(random, 2, 2)
    together = network(tf.nest.map_structure(tf.constant, seen), tf.zeros([2, 4]))
    np.testing.assert_allclose(np.exp(together.log_policy[..., :2]).sum(-1), 1, rtol=1e-5)
    state, room = tf.zeros([1, 4]), [(0, 0), (0, 0), (0, 2), (0, 2)]
    for time in range(2):
        one = tf.nest.map_structure(
            lambda x, t=time: tf.pad(x[t : t + 1, 1:], room[: x.ndim], constant_values=PAD), seen
        )
        log_policy, values, state = network(one, state)
        np.testing.assert_allclose(
            log_policy[0, 0, :2], together.log_policy[time, 1, :2], atol=1e-5
        )
        np.testing.assert_allclose(values[0, 0], together.values[time, 1], atol=1e-5)


def test_returns_stop_at_a_games_end_and_bootstrap_at_a_cut():
    random = np.random.default_rng(0)
    values, logits = (tf.constant(random.normal(size=x), tf.float32) for x in ((4, 3), (4, 3, 2)))
    log_policy = tf.pad(tf.nn.log_softmax(logits), [[0, 0], [0, 0], [0, 1]], constant_values=-1e9)
    lengths, rewards = np.array([2, 2, 3]), random.integers(3, size=(3, 3)).astype(np.float32)
    has_ended = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)  # Won; out of steps; going on.
    choices, real = random.integers(2, size=(3, 3)), np.arange(3)[:, None] < lengths
    unroll = Unroll(
        None, observations(random, 4, 3), tf.constant(choices), rewards, has_ended, real
    )
    with tf.GradientTape() as tape:
        tape.watch(values)
        found = losses(Judgement(log_policy, values, None), unroll, Training(gamma=0.9))
    wanted = np.zeros(3)
    for game, length in enumerate(lengths):
        later = 0 if game == 0 else values[length, game]
        for time in reversed(range(length)):
            later = rewards[time, game] + 0.9 * later
            gap, own = later - values[time, game], log_policy[time, game].numpy()
            wanted += [
                -own[choices[time, game]] * gap,
                gap**2 / 2,
                scipy.special.entr(np.exp(own)).sum() / 2,
            ]
    np.testing.assert_allclose(list(found.values()), wanted / 3, rtol=1e-4)
    assert tape.gradient(found["policy_loss"], values) is None


def test_unrolls_hold_every_decision_and_carry_each_games_own_state(pair, eager):
    class Counting:
        width = 1

        def __call__(self, seen, state):
            words = tf.reduce_sum(tf.cast(seen.fields[4][0] != PAD, tf.float32), -1, keepdims=True)
            return Judgement(tf.zeros([1, 2, 24]), None, state + words)

    episodes = [
        Episode(path, Rules(max_steps=steps)) for path, steps in zip(pair, (2, 9), strict=True)
    ]
    player = Player(Counting(), Observer(Vocabulary({"fridge": 1})), Rules(), 2)
    turns = list(player.turns(episodes, np.random.default_rng(0)))
    first, second = (
        unroll_of(turns[start : start + 20 // size], 20) for start, size in ((0, 7), (2, 1))
    )
    decided = first.real.sum(0) + second.real.sum(0)
    assert decided.tolist() == [len(episode.memory.choices) for episode in episodes]
    assert first.rewards.sum() + second.rewards.sum() == sum(x.score for x in episodes)
    assert not second.has_ended.any()
    np.testing.assert_array_equal(second.state[:, 0], (first.seen.fields[4][:2] != PAD).sum((0, 2)))
    np.testing.assert_equal(stacked([turns[1].after]).candidates[0], second.seen.candidates[0])
    np.testing.assert_equal(first.seen.candidates[2], second.seen.candidates[0])


def test_a_run_trains_resumes_and_is_watched(tfrl, eager, folder, pair, monkeypatch):
    monkeypatch.setattr(
        "tfrl.applications.text_games.observations.FIELD_WORDS", dict.fromkeys(range(8), 3)
    )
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
    assert [len(some) for some in games.found_in(Path(), 0).values()] == [2, 1, 1]
    Path("train").mkdir()
    for path in Path().glob("*.*"):
        path.rename("train" / path)
    splits = games.found_in(Path(), 0)
    assert all(splits.values())
    assert sorted(path for some in splits.values() for path in some) == sorted(Path().rglob("*.z8"))


def test_a_game_that_is_also_held_out_is_not_trained_on(folder, pair, caplog):
    shutil.copytree(folder, "games")
    Path("games/valid").rename("games/eval")
    shutil.copytree("games/test", "games/train", dirs_exist_ok=True)
    Path("games/train/old.ulx").touch()
    splits = games.found_in(Path("games"), 0)
    assert [path.name for path in splits["train"]] == [path.name for path in pair]
    assert [path.parent.name for path in splits["valid"] + splits["test"]] == ["eval", "test"]
    assert "old.ulx" in caplog.text


def test_an_eval_folder_is_the_test_beside_a_validation_folder(folder, pair):
    shutil.copytree(folder, "games")
    Path("games/test").rename("games/eval")
    splits = games.found_in(Path("games"), 0)
    assert [path.parent.name for path in splits["valid"] + splits["test"]] == ["valid", "eval"]


def test_deleting_a_training_game_moves_no_other():
    Path("games").mkdir()
    for number in range(1, 41):
        story = struct.pack(">B25xHH34x", 8, 9, 8 * number) + bytes([number] * 8)
        Path(f"games/{number}.z8").write_bytes(story)
        Path(f"games/{number}.json").write_text('{"metadata": {"recipe": 1}}')
    before = games.found_in(Path("games"), 0)
    before["train"].pop(0).unlink()
    assert games.found_in(Path("games"), 0) == before


@pytest.mark.parametrize(
    ("ending", "harm", "cause"),
    [
        (".z8", lambda data: data[:9000], "not a whole game"),
        (".z8", lambda data: data[:9000] + b"\xff\xfe" + data[9002:], "not a whole game"),
        (".json", lambda data: data[:99], "not a TextWorld game's JSON"),
        (".json", lambda data: data.replace(b'"recipe"', b'"other"'), "not a cooking game"),
        (".json", None, "is missing"),
        (".json", bytes, "too few"),
    ],
)
def test_unusable_games_are_refused_before_anything_is_written(tfrl, pair, ending, harm, cause):
    for suffix in (".z8", ".json"):
        data = pair[0].with_suffix(suffix).read_bytes()
        if suffix != ending or harm:
            Path("game" + suffix).write_bytes(harm(data) if suffix == ending else data)
    tfrl("text-games", games_dir=".").refused(cause)
    assert not Path("runs").exists()
