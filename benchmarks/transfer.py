"""Does TransferRL beat plain fine-tuning? A model of a large corpus goes on to a small one.

All get the same optimizer, steps, lengths and seeds, and their final checkpoints are scored.
"""

import argparse

from commands import decoded, print_comparison, trained

_LENGTHS = "--max_enc_steps=100", "--max_dec_steps=28", "--min_dec_steps=15"
_WITHOUT_RL = "--rl_training", "--fixed_eta", "--eta=1e-9", "--fixed_zeta", "--zeta=0.8"
_SOURCE_LENGTHS = "--max_enc_steps=56", "--max_dec_steps=14", "--min_dec_steps=2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="The large dataset.")
    parser.add_argument("--target", required=True, help="The small one.")
    parser.add_argument("--log_root", default="runs/objectives", help="Its `mle` run is reused.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    source, target = (f"--data_path={path}" for path in (options.source, options.target))
    split = f"--split={options.split}"
    both = source, f"--partial_data_path={options.target}"
    methods = {
        "fine_tuned": ("--config=small_finetune", target),
        "transfer_rl": ("--config=transfer", *both),
        # The RL loss has next to no weight here, which leaves maximum likelihood on both corpora.
        "joint_mle": ("--config=small_finetune", *both, *_WITHOUT_RL),
    }

    start = trained(options.log_root, "mle", source, "--config=small")
    recipe = "--batch_size=16", "--length_buckets=1", *_LENGTHS
    groups: dict[str, list[str]] = {name: [] for name in (*methods, "untuned")}
    groups["untuned"] = [decoded(start, target, split, *_LENGTHS)]
    kept: dict[str, list[str]] = {name: [] for name in methods}
    for seed in range(1, options.seeds + 1):
        common = (
            *recipe,
            f"--init_from={start}",
            "--keep_vocabulary",
            f"--seed={seed}",
            f"--max_iter={options.steps}",
        )
        for name, flags in methods.items():
            run = trained(options.log_root, f"{name}_{seed}", *common, *flags)
            groups[name].append(decoded(run, target, split))
            kept[name].append(decoded(run, source, split, *_SOURCE_LENGTHS))
    print("On the target corpus:")
    print_comparison(groups)
    print("On the source corpus:")
    print_comparison(kept)


if __name__ == "__main__":
    main()
