"""`tfrl compare`: the bootstrap against closed forms, and the table of groups."""

import numpy as np
import pytest

from tests.support import write_jsonl
from tfrl.summarizer.compare import bootstrap_means


def spread(first, second):
    means = bootstrap_means([first[..., None], second[..., None]])
    return np.std(means[1] - means[0])


def test_intervals_pair_the_examples_and_count_the_seeds():
    rng = np.random.default_rng(0)
    difficulty, noise, seed_effect = 50 * rng.normal(size=400), rng.normal(size=400), np.arange(4.0)
    same = np.tile(difficulty, (4, 1))
    assert spread(same, same + 3) == pytest.approx(0, abs=1e-9)
    assert spread(same, same + noise) == pytest.approx(noise.std() / 20, rel=0.05)
    assert spread(same, same + seed_effect[:, None]) == pytest.approx(
        seed_effect.std() / 2, rel=0.05
    )


def decoded(folder, summary, reference="a b c d"):
    write_jsonl(folder / "decoded.jsonl", [{"text": summary}] * 5)
    write_jsonl(folder / "reference.jsonl", [{"text": reference}] * 5)
    (folder / "ROUGE_results.txt").touch()


def test_groups_get_their_means_and_differences(tfrl, tmp_path):
    for name, summary in {"old_1": "a x y z", "old_2": "a b c z", "new": "a b c d"}.items():
        decoded(tmp_path / name / "decode_test_x", summary)
    old, new = f"--runs=Old:{tmp_path}/old_*/decode_*", f"--runs=New:{tmp_path}/new/decode_*"
    outcome = tfrl("compare", old, new)
    groups = outcome.json["groups"]
    assert (groups["Old"]["rouge1"], groups["Old"]["runs"], groups["New"]["rougeL"]) == (50, 2, 100)
    assert groups["New"]["difference"]["intervals"]["rouge1"] == pytest.approx([25, 75])
    assert "+50.00 (+25.00 to +75.00)" in outcome.out
    decoded(tmp_path / "new" / "decode_other", "a", reference="e f")
    tfrl("compare", old, new).refused("of other examples")
