"""A corpus's two recipes, timed and scored beside Lead and beside a control.

The recipe NAME trains one model by MLE. For each seed, NAME_finetune then continues that model by
actor-critic, and by MLE for as many steps, which is the control. Final checkpoints are scored.
Started again, the script resumes, but then its times mean nothing.
"""

import argparse
from pathlib import Path

from commands import decoded, trained
from tfrl.bin.tables import comparison_table
from tfrl.files.tables import read_json_lines
from tfrl.training.devices import start_tensorflow


def print_beside_lead(data_path: str, split: str, groups: dict[str, list[str]]) -> None:
    start_tensorflow()
    from tfrl.summarizer.compare import compare_summaries, read_texts
    from tfrl.text.config import DataOptions
    from tfrl.text.dataset import Dataset
    from tfrl.text.metrics import Rouge, best_lead

    dataset = Dataset(data_path, DataOptions().reading)
    # `decode` leaves out the articles that training had too.
    scored = {row["id"] for row in read_json_lines(Path(groups["MLE"][0], "decoded.jsonl"))}
    examples = [example for example in dataset.examples(split) if example.id in scored]
    lead = best_lead(dataset.examples("valid"))[0]
    rouge = Rouge([[example.abstract] for example in examples])
    models = {
        name: [read_texts(Path(x), "decoded") for x in group] for name, group in groups.items()
    }
    leads = {f"Lead ({lead})": [[lead(example.article) for example in examples]]}
    continued = {name: models[name] for name in ("More MLE", "Actor-critic")}
    for summaries in (leads | models, continued):
        print(comparison_table(compare_summaries(rouge, summaries)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True, help="debian, aeslc or cnndm")
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--log_root", default="runs/corpora")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    name, split = options.config, f"--split={options.split}"

    data = f"--data_path={options.data_path}"
    start = trained(options.log_root, name, data, f"--config={name}")
    groups = {"MLE": [decoded(start, split)], "More MLE": [], "Actor-critic": []}
    for seed in range(1, options.seeds + 1):
        flags = data, f"--config={name}_finetune", f"--init_from={start}", f"--seed={seed}"
        control = trained(options.log_root, f"{name}_control_{seed}", *flags)
        groups["More MLE"].append(decoded(control, split))
        tuned = trained(options.log_root, f"{name}_tuned_{seed}", *flags, "--ac_training")
        groups["Actor-critic"].append(decoded(tuned, split))
    print_beside_lead(options.data_path, options.split, groups)


if __name__ == "__main__":
    main()
