"""Turn a TensorFlow 1 checkpoint of See et al.'s pointer-generator into a run folder.

Sizes, copying and coverage are read from the weights. The run can be evaluated, decoded and trained
further like any other."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.files.reading import FileOptions
from tfrl.flags import Given, require
from tfrl.interop import originals
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.devices import start_tensorflow
from tfrl.training.run_dir import RunLocation

DEFAULTS = originals.POINTER_GENERATOR


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    checkpoint: str = setting("", "A checkpoint, like train/model.ckpt-238410, or its folder.")
    vocab_path: str = setting("", "The `vocab` file that it was trained with.")
    encoding: str = setting("", "That file's encoding, if not UTF-8.")
    location: RunLocation = RunLocation()
    decoding: DecodingConfig = DecodingConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    require(checkpoint=options.checkpoint, vocab_path=options.vocab_path)
    vocabulary = Vocabulary.read(Path(options.vocab_path), FileOptions(options.encoding).encoding)
    start_tensorflow()
    from tfrl.interop.tf1_checkpoints import import_checkpoint
    from tfrl.summarizer.run import SummarizerRun

    folder = SummarizerRun(options.location.path)
    step = import_checkpoint(Path(options.checkpoint), vocabulary, folder, options.decoding.flat())
    print(f"{folder.path}: step {step}.")
    return {"run_dir": str(folder.path), "step": step}
