"""Settings under which each application trains in seconds, and a corpus to tag."""

import numpy as np

FLAGS = {
    "active-learning": {
        "data_path": "tags.txt",
        "share_size": 16,
        "budget": 5,
        "init": 2,
        "hidden_size": 4,
        "emb_dim": 3,
        "max_length": 5,
        "workers": 2,
        "episode_train": 2,
        "validations": 1,
        "episode_valid": 1,
        "episode_test": 2,
        "batch_size": 3,
        "next_candidates": 2,
    },
    "text-games": {
        "train_games": 1,
        "valid_games": 1,
        "test_games": 1,
        "emb_dim": 4,
        "text_size": 2,
        "hidden_size": 4,
        "batch_size": 2,
        "update_every": 2,
        "max_steps": 3,
        "epochs": 1,
        "validations": 1,
        "plays": 1,
    },
    "recursive-learner": {
        "maxterms": 2,
        "test_terms": 3,
        "expressions": 20,
        "hidden_size": 3,
        "module_episodes": 8,
        "module_updates": 1,
        "minibatch": 32,
        "max_episodes": 8,
    },
    "evolve": {
        "pop_size": 3,
        "num_iter": 3,
        "repeats": 1,
        "max_steps": 30,
        "playoff_episodes": 2,
        "test_episodes": 3,
    },
}
# The flag that makes a run longer, where a finished one can go on.
LENGTH = {
    "active-learning": "episode_train",
    "text-games": "epochs",
    "recursive-learner": "max_episodes",
}


def tagged_text(count=60, seed=0):
    """Columns of a token, something to ignore, and a label."""
    rng, blocks = np.random.default_rng(seed), []
    kinds = {"DET": ["the", "a"], "NUM": ["12", "3.5", "1,000"], "VERB": ["saw", "ate", "cut"]}
    kinds["NOUN"] = ["saw", "café", *(f"thing{letter}" for letter in "abcdefghijklmnop")]
    for _ in range(count):
        labels = np.resize(["DET", "NOUN", "VERB", "NUM", "NOUN"], rng.integers(2, 9))
        blocks.append("".join(f"{rng.choice(kinds[x])} _ {x}\n" for x in labels))
    return "\n".join(blocks)
