"""Runs GRPO in tfrl and in TRL, one after the other, on the same prompts, reward and lengths.

It needs the `peers` extra. Both tools train all the weights in float32 by Adam, with no KL penalty
and no dropout. It prints each tool's median time per step, without the first, and the mean rewards
of its first and last five steps. Five steps are one epoch, so all four means have the same prompts.
"""

import argparse
import gzip
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from commands import measured

INSTRUCTION = "Summarize this text.\n\n"
PROMPTS, GROUP, ARTICLE_WORDS, SUMMARY_TOKENS, LEARNING_RATE = 2, 8, 40, 32, 2e-5
EPOCH_STEPS = 5
Steps = list[tuple[float, float]]  # Each one's seconds and mean reward.


def run_tfrl(model: str, articles: list[str], steps: int, folder: Path, seed: int) -> Steps:
    from tfrl.training.metrics import read_metrics

    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in articles))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    measured(
        *("train", f"--data_path={data}", f"--log_root={folder}", f"--init_from=hf://{model}"),
        *(f"--prompt={INSTRUCTION}{{article}}", "--reward_function=careless_rewards:brevity"),
        *("--group_baseline=grpo", f"--k={GROUP}", f"--batch_size={PROMPTS}", "--kl_weight=0"),
        *(f"--max_dec_steps={SUMMARY_TOKENS}", "--max_enc_steps=96", "--length_buckets=1"),
        *(f"--lr={LEARNING_RATE}", f"--max_iter={steps}", f"--checkpoint_steps={steps}"),
        *(f"--seed={seed}", "--noeval"),
    )
    return [(row["seconds"], row["reward"]) for row in read_metrics(folder / "default")]


def run_trl(model: str, articles: list[str], steps: int, folder: Path, seed: int) -> Steps:
    import datasets
    import transformers
    import trl

    from careless_rewards import brevity

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    # The prompts are plain text in the chat template, so that the reward gets strings in both.
    template = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template
    chats = ([{"role": "user", "content": INSTRUCTION + text}] for text in articles)
    prompts = [template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    config = trl.GRPOConfig(
        str(folder),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=SUMMARY_TOKENS,
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        seed=seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_dict({"prompt": prompts})
    trainer = trl.GRPOTrainer(model, brevity, config, rows, callbacks=[Clock()])
    start = time.perf_counter()
    trainer.train()
    seconds = [end - begin for begin, end in itertools.pairwise([start, *ends])]
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    return list(zip(seconds, rewards, strict=True))


TOOLS = {"tfrl": run_tfrl, "TRL": run_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", required=True, help="A .jsonl.gz file with `article`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tool", choices=TOOLS, help="Run only this one.")
    options = parser.parse_args()
    if not options.tool:  # Each gets a process of its own, and so the same free memory.
        for tool in TOOLS:
            subprocess.run([sys.executable, *sys.argv, f"--tool={tool}"], check=True)
        return
    with gzip.open(options.pairs, "rt") as file:
        texts = [
            json.loads(line)["article"].split() for line in itertools.islice(file, 0, None, 10)
        ]
    articles = [" ".join(words[:ARTICLE_WORDS]) for words in texts[: EPOCH_STEPS * PROMPTS]]
    with tempfile.TemporaryDirectory() as folder:
        run = TOOLS[options.tool]
        steps = run(options.model, articles, options.steps, Path(folder), options.seed)
    seconds, rewards = zip(*steps, strict=True)
    print(
        f"{options.tool}: {statistics.median(seconds[1:]):.2f} s per step, {sum(seconds):.0f} s in"
        f" all. The reward went from {statistics.fmean(rewards[:EPOCH_STEPS]):.3f} to"
        f" {statistics.fmean(rewards[-EPOCH_STEPS:]):.3f}."
    )


if __name__ == "__main__":
    main()
