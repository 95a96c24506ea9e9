"""Train a word-level GRU language model on plain text, score sentences with it, or generate some.

Training builds a vocabulary and holds out the last lines, unless those are given. Started again, a
run resumes and keeps its settings. Scoring reads --data_path, or else standard input."""

import dataclasses
import logging
from typing import Any

from tfrl.applications.language_model.config import COMMAND, RunConfig, Sampling
from tfrl.bin.flags import flags_for_mode
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunLocation

_log = logging.getLogger(__name__)

DEFAULT_RECIPE = "small"  # The settings' own defaults.
DEFAULTS = {"exp_name": COMMAND}
_MODES = {
    "train": tuple(RunConfig().flat()),
    "score": ("data_path", "encoding", "max_dec_steps", "batch_size"),
    "generate": (*Sampling().flat(), "max_dec_steps", "seed"),
}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "What to do.", choices=("train", "score", "generate"))
    location: RunLocation = RunLocation()
    vocab_path: str = setting("", "A file of `word count` lines, instead of a new vocabulary.")
    config: RunConfig = RunConfig()
    sampling: Sampling = Sampling()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --batch_size, --max_dec_steps, --vocab_size or --samples.")
def run(options: Options, given: Given) -> dict[str, Any]:
    overrides = flags_for_mode(given, options.mode, _MODES, options.location.path)
    if options.mode == "train":
        return _train(options, overrides)
    start_tensorflow(options.gpu_num)
    from tfrl.applications.language_model.corpus import lines_to_score
    from tfrl.applications.language_model.job import Trained

    model = Trained(options.location.path, overrides, options.vocab_path)
    if options.mode == "generate":
        sentences = model.generate(options.sampling)
        print("\n".join(sentences))
        return {"sentences": sentences}
    lines = lines_to_score(options.config.data_path, options.config.files.encoding)
    figures = model.score(lines)
    for line, score in zip(lines, figures["log_probabilities"], strict=True):
        print(f"{score:.3f}\t{line}")
    _log.info("Perplexity %.2f.", figures["perplexity"])
    return figures


def _train(options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    folder = options.location.path
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.language_model.job import train

        figures = train(folder, overrides, options.vocab_path, stop)
    print(
        f"{folder}: test perplexity {figures['perplexity']:.2f} at step {figures['best_step']:,} of"
        f" {figures['step']:,}, with {figures['unknown_rate']:.1%} unknown words."
    )
    return figures | {"run_dir": str(folder)}
