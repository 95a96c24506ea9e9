"""Turn a TensorFlow 1 checkpoint of See et al.'s pointer-generator into a run folder.

The model's sizes, and whether it copies and has coverage, are read from the weights. The run can
be evaluated, decoded and trained further like any other."""

from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.guards import locked
from tfrl.files.reading import FileOptions
from tfrl.flags import Given, require
from tfrl.interop import originals
from tfrl.interop.tf1_checkpoints import TF1Checkpoint
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, RunConfig
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.devices import start_tensorflow
from tfrl.training.run_dir import RunLocation

EXAMPLE = """tfrl import-checkpoint --checkpoint=pretrained_model/train \\
    --vocab_path=finished_files/vocab --exp_name=see"""
DEFAULTS = originals.POINTER_GENERATOR


class Options(Settings):
    checkpoint: str = setting("", "A checkpoint, like train/model.ckpt-238410, or its folder.")
    vocab_path: str = setting("", "The `vocab` file that the model was trained with.")
    encoding: str = setting("", "The encoding of --vocab_path, if it is not UTF-8.")
    location: RunLocation = RunLocation()
    decoding: DecodingConfig = DecodingConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    require(checkpoint=options.checkpoint, vocab_path=options.vocab_path)
    vocabulary = Vocabulary.read(Path(options.vocab_path), FileOptions(options.encoding).encoding)
    start_tensorflow()
    from tfrl.summarizer.run import SummarizerRun, TrainResult, checkpoint_metadata
    from tfrl.text.detokenizer import Orthography

    run = SummarizerRun(options.location.path)
    if run.checkpoints.steps() or run.eval_folder.exists():
        raise InputError(f"{run.path} holds a run already. Change --exp_name.")
    source = TF1Checkpoint.read(Path(options.checkpoint))
    config = RunConfig.from_flat(DEFAULTS | options.decoding.flat() | source.model_flags())
    vocab_size = config.model.architecture.vocab_size
    if len(vocabulary) < vocab_size:
        raise InputError(
            f"--vocab_path has {len(vocabulary):,} words, the special ones included, but"
            f" {source.prefix} has {vocab_size:,}. Give the file that it was trained with."
        )
    metadata = checkpoint_metadata(config, TrainResult(source.step), is_last=True)
    checkpoint = Checkpoint(source.step, _training_state(source, config), metadata)
    run.check_writable()
    with locked(run.checkpoints.folder, "trainer"):
        run.write_text_files(vocabulary.truncate(vocab_size), Orthography({}, {}, capitalize=True))
        run.write_settings(config, "")
        run.checkpoints.save(checkpoint)
    print(f"{run.path}: step {source.step}.")
    return {"run_dir": str(run.path), "step": source.step}


def _training_state(source: TF1Checkpoint, config: RunConfig) -> Arrays:
    """Returns the variables of a model and its Adagrad optimizer, with the imported values."""
    from tfrl.summarizer.learner import make_optimizer
    from tfrl.summarizer.networks import build_model

    model = build_model(config.model, config.model.architecture.vocab_size)
    optimizer = make_optimizer(config.optimization, model)
    # The optimizer's first two variables are its step and its learning rate.
    for variable, slot in zip(model.variables, optimizer.variables[2:], strict=True):
        path = variable.path.partition("/")[2]  # Without the model's name.
        if (weight := source.weight(path, variable.shape)) is not None:
            variable.assign(weight)
        if (accumulator := source.accumulator(path, variable.shape)) is not None:
            slot.assign(accumulator)
    return values(by_path([*model.variables, *optimizer.variables]))
