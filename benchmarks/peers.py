"""Times pretrained models in tfrl, `transformers` and CTranslate2, side by side and in float32.

It needs the `peers` extra. Each measurement has a process of its own, whose peak memory is shown.
A training step is Adam on one batch, which every tool pads to the same shape. Beam search writes
exactly 20 tokens for each of 16 articles, with 4 beams and no repeated trigram. The first call,
in which tfrl compiles, is shown apart from the median of the others.
"""

import argparse
import gzip
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

MODELS = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS, TRAINING_TOKENS = 8, 96
BEAM_ROWS, BEAM_TOKENS, BEAM_SIZE = 16, 200, 4
SUMMARY_TOKENS = 20


class Job(NamedTuple):
    """A model and its inputs, as Hugging Face's token ids."""

    model: str
    has_encoder: bool
    prefix: list[int]
    suffix: list[int]
    articles: list[list[int]]
    summaries: list[list[int]]

    @property
    def prompts(self) -> list[list[int]]:
        return [self.prefix + article + self.suffix for article in self.articles]


def tfrl_call(job: Job, task: str) -> Callable[[], Any]:
    from tfrl.training.devices import start_tensorflow, trimmed_if_grown

    start_tensorflow()
    import numpy as np
    import tensorflow as tf

    from tfrl.summarizer.config import DecodingConfig, Lengths, RunConfig
    from tfrl.summarizer.inference import compile_beam_search
    from tfrl.summarizer.learner import make_optimizer
    from tfrl.summarizer.loading import load_model
    from tfrl.summarizer.objectives import Inputs, LossWeights, Objective
    from tfrl.summarizer.seq2seq import FIRST_TOKEN
    from tfrl.text.tokenizer import Batch
    from tfrl.text.vocabulary import PAD

    model = load_model(f"hf://{job.model}", {}).network
    source, target = (
        (tf.ragged.constant(rows) + FIRST_TOKEN).to_tensor(PAD)
        for rows in (job.articles, job.summaries)
    )
    batch = Batch(source, target, source[..., None][..., :0])
    if task == "beam":
        config = DecodingConfig(Lengths(BEAM_TOKENS, SUMMARY_TOKENS), BEAM_SIZE, SUMMARY_TOKENS)
        search = compile_beam_search(model, config)
        return lambda: search(batch).words.numpy()
    settings = RunConfig.from_flat({"lr": 1e-5})
    objective = Objective(model, settings, optimizer=make_optimizer(settings.optimization, model))
    weights = LossWeights(*np.ones(3, np.float32))

    def step() -> float:
        with trimmed_if_grown():
            return float(
                objective.compiled_step(Inputs((batch,), (), (), weights, np.ones(1, np.float32)))[
                    "loss"
                ]
            )

    return step


def transformers_call(job: Job, task: str) -> Callable[[], Any]:
    import torch
    import transformers

    def padded(rows: list[list[int]], value: int, side: str = "right") -> Any:
        tensors = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)

    def inputs(rows: list[list[int]], side: str = "right") -> dict[str, Any]:
        ids = padded(rows, -1, side)
        return {"input_ids": ids.clamp(0), "attention_mask": (ids >= 0).long()}

    kind = "AutoModelForSeq2SeqLM" if job.has_encoder else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(job.model, dtype=torch.float32)
    if task == "beam":
        batch = inputs(job.prompts, "right" if job.has_encoder else "left")
        lengths = {"min_new_tokens": SUMMARY_TOKENS, "max_new_tokens": SUMMARY_TOKENS}
        return lambda: model.generate(
            **batch, **lengths, num_beams=BEAM_SIZE, no_repeat_ngram_size=3
        )
    if job.has_encoder:
        batch = inputs(job.prompts) | {"labels": padded(job.summaries, -100)}
    else:
        pairs = list(zip(job.prompts, job.summaries, strict=True))
        labels = padded([[-100] * len(prompt) + summary for prompt, summary in pairs], -100)
        batch = inputs([prompt + summary for prompt, summary in pairs]) | {"labels": labels}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)

    def step() -> None:  # The model stays in evaluation mode, so that neither tool has dropout.
        model(**batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ctranslate2_call(job: Job, task: str) -> Callable[[], Any]:
    import ctranslate2
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokens = [tokenizer.convert_ids_to_tokens(prompt) for prompt in job.prompts]
    options: dict[str, Any] = {"beam_size": BEAM_SIZE, "no_repeat_ngram_size": 3}
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(job.model).convert(folder, force=True)
        kind = ctranslate2.Translator if job.has_encoder else ctranslate2.Generator
        model = kind(folder, compute_type="float32", intra_threads=len(os.sched_getaffinity(0)))
    if job.has_encoder:
        options |= dict.fromkeys(("min_decoding_length", "max_decoding_length"), SUMMARY_TOKENS)
        return lambda: model.translate_batch(tokens, **options)
    # In a batch, it would feed all but the shortest prompt's length one token at a time.
    options |= dict.fromkeys(("min_length", "max_length"), SUMMARY_TOKENS)
    options |= {"include_prompt_in_result": False}
    return lambda: [model.generate_batch([prompt], **options) for prompt in tokens]


TOOLS = {"tfrl": tfrl_call, "transformers": transformers_call, "CTranslate2": ctranslate2_call}


def measure(tool: str, task: str, calls: int) -> None:
    """Times the job on standard input, in this process."""
    call, seconds = TOOLS[tool](Job(*json.load(sys.stdin)), task), []
    for _ in range(1 + calls):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{statistics.median(seconds[1:]):.2f} s | {seconds[0]:.1f} s | {gib:.2f} GiB")


def make_job(name: str, pairs: list[dict[str, str]], tokens: int) -> Job:
    from tfrl.interop.huggingface import open_model
    from tfrl.summarizer.pretrained import Pretrained

    pretrained = Pretrained(open_model(f"hf://{name}"))
    encode, prompt = pretrained.folder.read_tokenizer().encode, pretrained.tokenizer("")
    articles, summaries = (
        [encode(pair[column], add_special_tokens=False).ids[:limit] for pair in pairs]
        for column, limit in (("article", tokens), ("abstract", SUMMARY_TOKENS))
    )
    around = prompt.prompt_prefix, prompt.prompt_suffix
    return Job(name, pretrained.has_encoder, *around, articles, summaries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", help="A .jsonl.gz file with `article` and `abstract`.")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=("train", "beam"), default=("train", "beam"))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--calls", type=int, default=3)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.tools[0], options.tasks[0], options.calls)
        return
    if not options.pairs:
        parser.error("--pairs is required")
    with gzip.open(options.pairs, "rt") as file:
        every_tenth = [json.loads(line) for line in itertools.islice(file, 0, None, 10)]
    sizes = {"train": (TRAINING_ROWS, TRAINING_TOKENS), "beam": (BEAM_ROWS, BEAM_TOKENS)}
    print("Model | Task | Tool | A call | The first call | Peak memory")
    for name, task, tool in itertools.product(options.models, options.tasks, options.tools):
        if (task, tool) == ("train", "CTranslate2"):
            continue
        job = make_job(name, every_tenth[: sizes[task][0]], sizes[task][1])
        flags = "--measure", f"--tools={tool}", f"--tasks={task}", f"--calls={options.calls}"
        command = [sys.executable, __file__, *flags]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        print(f"{name} | {task} | {tool} | {done.stdout.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
