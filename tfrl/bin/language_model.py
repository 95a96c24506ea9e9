"""Train a word-level GRU language model on plain text, score sentences with it, or generate some.

Training builds a vocabulary, unless you give --vocab_path. If there is no test file, it tests on
the last lines of the text. The same command resumes a run. Scoring reads --data_path, or else
standard input."""

import logging
import math
from typing import Any

from tfrl.applications.language_model.config import COMMAND, GenerationConfig, LanguageModelConfig
from tfrl.flags import Given, flags_for_mode
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunDir, RunKind, RunLocation

_log = logging.getLogger(__name__)

COMMON_FLAGS = """
    config mode json log_root exp_name data_path seed gpu_num tokenizer vocab_size hidden_size
    num_layers num_iters batch_size init_lr prompt samples temperature
"""
DEFAULT_RECIPE = "small"  # The settings' own defaults.
DEFAULTS = {"exp_name": COMMAND}
_RUN_KIND = RunKind(COMMAND, "num_iters", path_flags=("data_path",), outputs=("vocab",))
_MODES = {
    "train": tuple(LanguageModelConfig().flat()),
    "score": ("data_path", "encoding", "max_dec_steps", "batch_size"),
    "generate": (*GenerationConfig().flat(), "max_dec_steps", "seed"),
}


class Options(Settings):
    mode: str = setting(
        "train", "Whether to train a model or to use one.", choices=("train", "score", "generate")
    )
    location: RunLocation = RunLocation()
    vocab_path: str = setting("", "A file of `word count` lines to use as the vocabulary.")
    config: LanguageModelConfig = LanguageModelConfig()
    generation: GenerationConfig = GenerationConfig()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --batch_size, --max_dec_steps, --vocab_size or --samples.")
def run(options: Options, given: Given) -> dict[str, Any]:
    run_dir = RunDir(options.location.path, _RUN_KIND)
    flags = flags_for_mode(given, options.mode, _MODES, run_dir.path)
    if options.mode == "train":
        return _train(options, run_dir, flags)
    start_tensorflow(options.gpu_num)
    from tfrl.applications.language_model.data import lines_to_score
    from tfrl.applications.language_model.train import TrainedLanguageModel

    config = run_dir.load_config(LanguageModelConfig, flags)
    model = TrainedLanguageModel(run_dir, config, options.vocab_path)
    if options.mode == "generate":
        sentences = model.generate(options.generation)
        print("\n".join(sentences))
        return {"sentences": sentences}
    lines = lines_to_score(options.config.data_path, options.config.files.encoding)
    metrics = model.score(lines)
    columns = (metrics[x] for x in ("log_probabilities", "tokens", "unknown_tokens", "passages"))
    for line, score, *counts in zip(lines, *columns, strict=True):
        print("nan" if score is None else f"{score:.3f}", " ".join(line.split()), *counts, sep="\t")
    _log.info("Perplexity %.2f.", metrics["perplexity"])
    return {name: None if value == math.inf else value for name, value in metrics.items()}


def _train(options: Options, run_dir: RunDir, flags: dict[str, Any]) -> dict[str, Any]:
    implied = {"tokenizer": "whitespace"} if options.vocab_path else {}
    config = run_dir.resolve(LanguageModelConfig, flags, implied)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.language_model.train import train

        metrics = train(run_dir, config, options.vocab_path, stop)
    print(
        f"{run_dir.path}: test perplexity {metrics['perplexity']:.2f} at step"
        f" {metrics['best_step']:,} of {metrics['step']:,}, with {metrics['unknown_rate']:.1%}"
        " unknown words."
    )
    return metrics | {"run_dir": str(run_dir.path)}
