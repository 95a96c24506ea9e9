"""A TensorFlow 1 checkpoint of See et al.'s pointer-generator, as a run folder."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.guards import locked
from tfrl.interop import originals
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.networks.pointer_generator import NAME, PointerGenerator
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.setup import Result
from tfrl.summarizer.train import checkpoint_note, optimizer_for
from tfrl.text.detokenizer import Orthography
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, read_tensors, values

_log = logging.getLogger(__name__)

_DECODER = "decoder/attention_decoder"
_LINEAR = {
    "decoder_input": "",
    "attention_query": "Attention/",
    "decoder_output": "AttnOutputProjection/",
    "switch": "calculate_pgen/",
}
_LSTMS = {
    "encoder_forward": "encoder/bidirectional_rnn/fw",
    "encoder_backward": "encoder/bidirectional_rnn/bw",
    "decoder": _DECODER,
}
_THEIRS = {
    "embedding": "embedding/embedding",
    **{
        f"{ours}/{w}": f"{theirs}/lstm_cell/{w}"
        for ours, theirs in _LSTMS.items()
        for w in ("kernel", "bias")
    },
    **{f"{ours}/kernel": f"{_DECODER}/{theirs}Linear/Matrix" for ours, theirs in _LINEAR.items()},
    **{f"{ours}/bias": f"{_DECODER}/{theirs}Linear/Bias" for ours, theirs in _LINEAR.items()},
    **{
        f"reduce_{part}/kernel": f"reduce_final_st/w_reduce_{part[0]}"
        for part in ("cell", "hidden")
    },
    **{
        f"reduce_{part}/bias": f"reduce_final_st/bias_reduce_{part[0]}"
        for part in ("cell", "hidden")
    },
    "attention_key/kernel": f"{_DECODER}/W_h",
    "attention_v": f"{_DECODER}/v",
    "coverage_key": f"{_DECODER}/coverage/w_c",
    "projection/kernel": "output_projection/w",
    "projection/bias": "output_projection/v",
}
_OURS = {f"seq2seq/{theirs}": ours for ours, theirs in _THEIRS.items()}
_OLDER = {"lstm_cell/weights": "lstm_cell/kernel", "lstm_cell/biases": "lstm_cell/bias"}
_ACCUMULATOR = "/Adagrad"


def import_checkpoint(
    path: Path, vocab: Vocabulary, run: SummarizerRun, flags: Mapping[str, Any]
) -> int:
    """Returns the step. Adagrad's accumulators come along, so training can go on."""
    if run.checkpoints.steps() or run.eval_folder.exists():
        raise InputError(f"{run.path} holds a run already. Change --exp_name.")
    path = _prefix(path)
    tensors = read_tensors(path)
    step = int(tensors.pop("global_step", 0))
    weights, accumulators = _renamed(tensors, path)
    config = RunConfig.from_flat(originals.POINTER_GENERATOR | dict(flags) | _sizes(weights))
    size = config.model.architecture.vocab_size
    if len(vocab := vocab.truncate(size)) < size:
        raise InputError(
            f"--vocab_path has {len(vocab):,} words, the special ones included, but {path} has"
            f" {size:,}. Give the file that it was trained with."
        )
    if (path.parent.parent / "config.txt").exists():
        _log.warning(
            "This looks like a run of RLSeq2Seq or TransferRL. They train START and STOP as UNK, so"
            " the model needs more training here before its summaries end well."
        )
    network = PointerGenerator(**config.model.flat())
    optimizer = optimizer_for(config.optimization, network)
    # The optimizer's first two variables are its step and its rate.
    for variable, slot in zip(network.variables, optimizer.variables[2:], strict=True):
        name = variable.path.removeprefix(f"{NAME}/")
        if name != "coverage_key" or config.model.coverage:
            variable.assign(_fitted(weights, name, variable.shape, path))
        if name in accumulators:
            slot.assign(_fitted(accumulators, name, variable.shape, path))
    arrays = values(by_path([*network.variables, *optimizer.variables]))
    run.check_writable()
    with locked(run.checkpoints.folder, "trainer"):
        run.write_text_files(vocab, Orthography({}, {}, capitalize=True))
        run.write_settings(config, "")
        run.checkpoints.save(Checkpoint(step, arrays, checkpoint_note(config, Result(step), True)))
    return step


def _prefix(path: Path) -> Path:
    """A folder's `checkpoint` file names paths on its author's machine, so names decide."""
    if path.is_dir():
        found = [*path.glob("*.index")] or [*path.glob("train/*.index")]
        if not found:
            raise InputError(f"{path}: no checkpoint (*.index) here, or in train/. Check the path.")
        path = max(
            found, key=lambda p: ([*map(int, re.findall("[0-9]+", p.name))], p.stat().st_mtime)
        )
        _log.info("Importing %s, the latest.", path.with_suffix(""))
    path = path.with_name(re.sub(r"\.(index|meta|data-[0-9]+-of-[0-9]+)$", "", path.name))
    if not path.with_name(f"{path.name}.index").is_file():
        raise InputError(f"{path}.index does not exist. Give a checkpoint's path, or its folder.")
    return path


def _renamed(tensors: Arrays, path: Path) -> tuple[Arrays, Arrays]:
    """The weights, and Adagrad's accumulators."""
    weights: Arrays = {}
    accumulators: Arrays = {}
    for name, array in sorted(tensors.items()):
        plain = name.removesuffix(_ACCUMULATOR)
        for older, newer in _OLDER.items():
            plain = plain.replace(older, newer)
        if plain not in _OURS:
            raise InputError(
                f"{path}: holds {name}, which See et al.'s pointer-generator has not. Only that"
                " program's checkpoints can be imported."
            )
        (accumulators if name.endswith(_ACCUMULATOR) else weights)[_OURS[plain]] = array
    for name in _THEIRS.keys() - weights.keys() - {"coverage_key", "switch/kernel", "switch/bias"}:
        raise InputError(f"{path}: lacks seq2seq/{_THEIRS[name]}. Give a whole checkpoint.")
    return weights, accumulators


def _sizes(weights: Arrays) -> dict[str, Any]:
    words, emb = weights["embedding"].shape[0], weights["embedding"].shape[-1]
    context, hidden = (
        weights["reduce_cell/kernel"].shape[0],
        weights["reduce_cell/kernel"].shape[-1],
    )
    return {
        "vocab_size": words,
        "emb_dim": emb,
        "hidden_dim": hidden,
        "enc_hidden_dim": 0 if context == 2 * hidden else context // 2,
        "pointer_gen": "switch/kernel" in weights,
        "coverage": "coverage_key" in weights,
    }


def _fitted(arrays: Arrays, name: str, shape: tuple[int, ...], path: Path) -> Any:
    """Some of theirs are convolutions' filters, with leading axes of length 1."""
    if name not in arrays or arrays[name].shape[-len(shape) :] != tuple(shape):
        raise InputError(f"{path}: seq2seq/{_THEIRS[name]} should be {shape}, to fit the rest.")
    return arrays[name].reshape(shape)
