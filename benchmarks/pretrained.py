"""Tunes a pretrained model with the default settings, and continues it by actor-critic and by MLE.

Both continuations have the same steps, and their final checkpoints are scored. It also shows how
well the reward, which compares subwords, agrees with ROUGE-L. Started again, it resumes, but then
its times mean nothing.
"""

import argparse
from pathlib import Path

import numpy as np

from commands import decoded, print_comparison, trained
from tfrl.training.devices import start_tensorflow


def print_reward_agreement(run: str, folders: list[str]) -> None:
    """Correlates the two over summaries, and over their changes from the first folder's."""
    start_tensorflow()
    from tfrl.summarizer.compare import read_texts
    from tfrl.summarizer.config import Lengths, RewardConfig
    from tfrl.summarizer.data import DataLoader
    from tfrl.summarizer.rewards import load_reward, rewards_by_metric
    from tfrl.summarizer.run import SummarizerRun
    from tfrl.text.examples import Example
    from tfrl.text.metrics import Rouge

    run_dir, reward = SummarizerRun(Path(run)), load_reward(RewardConfig())
    assert reward
    tokenizer, steps = run_dir.tokenizer, run_dir.config.decoding.lengths.max_dec_steps
    rewards, rouges = [], []
    for folder in map(Path, folders):
        summaries, references = read_texts(folder, "decoded"), read_texts(folder, "reference")
        # Each summary stands in an article's place, so that a batch has the ids of both texts.
        pairs = [Example("", *pair) for pair in zip(summaries, references, strict=True)]
        batches = DataLoader(tokenizer, tokenizer.tokenize(pairs), Lengths(steps, steps)).in_order()
        scored = (rewards_by_metric(reward, batch, batch.tensors.source) for batch in batches)
        rewards.append([x for by_metric in scored for x in by_metric["reward"]])
        rouges.append(Rouge([[text] for text in references]).score(summaries).values[:, -1, -1])
    both = np.array([rewards, rouges])
    for name, values in (("summaries", both), ("changes", both[:, 1:] - both[:, :1])):
        if values.size:
            correlation = np.corrcoef(values.reshape(2, -1))[0, 1]
            print(f"Correlation of the reward with ROUGE-L, over {name}: {correlation:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--model", default="hf://google-t5/t5-small")
    parser.add_argument("--log_root", default="runs/pretrained")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, split = f"--data_path={options.data_path}", f"--split={options.split}"

    start = trained(options.log_root, "start", data, f"--init_from={options.model}")
    groups = {"Start": [decoded(start, split)], "More MLE": [], "Actor-critic": []}
    for seed in range(options.seeds):
        flags = data, f"--init_from={start}", f"--seed={seed}", "--noeval"
        control = trained(options.log_root, f"mle_{seed}", *flags)
        groups["More MLE"].append(decoded(control, split))
        tuned = trained(options.log_root, f"actor_critic_{seed}", *flags, "--ac_training")
        groups["Actor-critic"].append(decoded(tuned, split))
    if options.seeds:
        print_comparison(groups)
        print_comparison({name: groups[name] for name in ("More MLE", "Actor-critic")})
    print_reward_agreement(start, [folder for group in groups.values() for folder in group])


if __name__ == "__main__":
    main()
