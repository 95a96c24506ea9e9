"""Which objective helps? One MLE model, continued by each with the same recipe, steps and seeds.

Final checkpoints are scored. Started again, it resumes, but then its times mean nothing.
"""

import argparse

from commands import decoded, print_comparison, trained

_METHODS = {
    "mle_continued": (),
    "scheduled_sampling": (
        "--scheduled_sampling",
        "--sampling_probability=0.1",
        "--fixed_sampling_probability",
    ),
    "self_critic": ("--rl_training",),
    "actor_critic": ("--ac_training",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--log_root", default="runs/objectives")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, split = f"--data_path={options.data_path}", f"--split={options.split}"

    start = trained(options.log_root, "mle", data, "--config=small")
    groups: dict[str, list[str]] = {name: [] for name in (*_METHODS, "guided")}
    groups["mle"] = [decoded(start, split)]
    for seed in range(1, options.seeds + 1):
        common = data, "--config=small_finetune", f"--init_from={start}", f"--seed={seed}"
        for name, flags in _METHODS.items():
            run = trained(options.log_root, f"{name}_{seed}", *common, *flags)
            groups[name].append(decoded(run, split))
            if name == "actor_critic":
                groups["guided"].append(decoded(run, split, "--guided"))
    print_comparison(groups)
    print_comparison({name: groups[name] for name in ("actor_critic", "self_critic", "guided")})


if __name__ == "__main__":
    main()
