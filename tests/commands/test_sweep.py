"""Every pair of options, in a seeded handful of runs that each train and decode."""

import itertools
import math
import random

import pytest

from tests.support import TINY, logged, read_jsonl, run
from tfrl.summarizer.config import RunConfig

SWITCHES = (
    "coverage",
    "pointer_gen",
    "use_temporal_attention",
    "intradecoder",
    "matrix_attention",
    "share_decoder_weights",
    "word_features",
)
SAMPLED = {"scheduled_sampling": True, "sampling_probability": 0.4}
CRITIC = {"ac_training": True, "critic_warmup_batches": 2, "dqn_batch_size": 8}
FACTORS = [
    *([{name: False}, {name: True}] for name in SWITCHES),
    [{}, {"enc_hidden_dim": 6, "dec_hidden_dim": 10}],
    [{}, {"embedding": "vectors.txt"}],
    [{}, {"dropout": 0.2, "word_dropout": 0.1, "lr_decay": 0.5, "length_penalty": 2.0}],
    [{"k": 1}, {"k": 2}],
    [{}, {"kl_weight": 0.1}],
    [{}, {"partial_data_path": "DATA"}],
    [{}, {"eta": 0.2}, {"eta": 0.5, "fixed_eta": True}],
    [{"greedy_scheduled_sampling": greedy} for greedy in (False, True)],
    [{"decay_function": name} for name in ("linear", "exponential", "inv_sigmoid")],
    [
        {},
        *(
            SAMPLED | {"hard_argmax": h, "E2EBackProp": e}
            for h in (True, False)
            for e in (True, False)
        ),
    ],
    [{"reward_function": name} for name in ("rouge_l/f_score", "rouge_2/f_score", "bleu")],
    [
        {},
        {"rl_training": True, "use_intermediate_rewards": True},
        {"group_baseline": "grpo", "k": 3},
        {"rl_training": True, "use_discounted_rewards": True, "self_critic": False},
        CRITIC | {"dqn_priority_exponent": 0.6, "dqn_polyak_averaging": False},
        CRITIC | {"dqn_network": "vocabulary", "dueling_net": True},
    ],
]


def pairwise():
    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    generator, cases = random.Random(0), []
    levels = [(f, level) for f, choices in enumerate(FACTORS) for level in range(len(choices))]
    missing = {(a, b) for a, b in itertools.combinations(levels, 2) if a[0] != b[0]}
    while missing:
        tries = [[generator.randrange(len(choices)) for choices in FACTORS] for _ in range(300)]
        cases.append(max(tries, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(cases[-1])
    return cases


@pytest.mark.long
@pytest.mark.parametrize("case", pairwise(), ids=lambda case: "".join(map(str, case)))
def test_it_trains_and_decodes(tmp_path, monkeypatch, data, case):
    """Each command is a process, because one has no room for all the cases' programs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vectors.txt").write_text("has" + " 0.1" * TINY["emb_dim"])
    flags = {
        k: v
        for level, choices in zip(case, FACTORS, strict=True)
        for k, v in choices[level].items()
    }
    flags = {name: str(data) if value == "DATA" else value for name, value in flags.items()}
    result = run(tmp_path, "train", data_path=data, max_iter=4, **TINY | flags).json
    assert (result["step"], result["skipped_steps"]) == (4, 0)
    rows = logged(tmp_path / "runs" / "default")
    assert all(0 < row["gradient_norm"] < math.inf for row in rows)
    assert ("policy_loss" in rows[-1]) == bool(RunConfig.from_flat(flags).objective.rl_method)
    decoded = run(tmp_path, "decode", guided="ac_training" in flags).json
    assert decoded["examples"] == len(read_jsonl(data / "test.jsonl"))
