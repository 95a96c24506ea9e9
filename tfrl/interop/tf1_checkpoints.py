"""Reads a TensorFlow 1 checkpoint of See et al.'s pointer-generator, by tfrl's variable paths."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.training.checkpoints import Arrays, read_tensors

_log = logging.getLogger(__name__)

_DECODER = "decoder/attention_decoder"
# Each variable's path within tfrl's model, and its name in their scope `seq2seq`.
_TF1_NAMES = {
    "embedding": "embedding/embedding",
    "encoder_forward/kernel": "encoder/bidirectional_rnn/fw/lstm_cell/kernel",
    "encoder_forward/bias": "encoder/bidirectional_rnn/fw/lstm_cell/bias",
    "encoder_backward/kernel": "encoder/bidirectional_rnn/bw/lstm_cell/kernel",
    "encoder_backward/bias": "encoder/bidirectional_rnn/bw/lstm_cell/bias",
    "reduce_cell/kernel": "reduce_final_st/w_reduce_c",
    "reduce_cell/bias": "reduce_final_st/bias_reduce_c",
    "reduce_hidden/kernel": "reduce_final_st/w_reduce_h",
    "reduce_hidden/bias": "reduce_final_st/bias_reduce_h",
    "decoder_input/kernel": f"{_DECODER}/Linear/Matrix",
    "decoder_input/bias": f"{_DECODER}/Linear/Bias",
    "decoder/kernel": f"{_DECODER}/lstm_cell/kernel",
    "decoder/bias": f"{_DECODER}/lstm_cell/bias",
    "attention_key/kernel": f"{_DECODER}/W_h",
    "attention_query/kernel": f"{_DECODER}/Attention/Linear/Matrix",
    "attention_query/bias": f"{_DECODER}/Attention/Linear/Bias",
    "attention_v": f"{_DECODER}/v",
    "coverage_key": f"{_DECODER}/coverage/w_c",
    "decoder_output/kernel": f"{_DECODER}/AttnOutputProjection/Linear/Matrix",
    "decoder_output/bias": f"{_DECODER}/AttnOutputProjection/Linear/Bias",
    "switch/kernel": f"{_DECODER}/calculate_pgen/Linear/Matrix",
    "switch/bias": f"{_DECODER}/calculate_pgen/Linear/Bias",
    "projection/kernel": "output_projection/w",
    "projection/bias": "output_projection/v",
}
_PATHS = {f"seq2seq/{name}": path for path, name in _TF1_NAMES.items()}
_OPTIONAL = {"coverage_key", "switch/kernel", "switch/bias"}  # For coverage, and for copying.
_ACCUMULATOR = "/Adagrad"


@dataclasses.dataclass(frozen=True)
class TF1Checkpoint:
    """A checkpoint's weights and Adagrad accumulators, by their paths within tfrl's model."""

    prefix: Path
    step: int
    weights: Arrays
    accumulators: Arrays

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a checkpoint, or a folder's latest, and refuses one of any other model."""
        prefix = _find_prefix(path)
        tensors = read_tensors(prefix)
        checkpoint = cls(prefix, int(tensors.pop("global_step", 0)), {}, {})
        for name, array in sorted(tensors.items()):
            # Early releases of TensorFlow 1 had other names for an LSTM's variables.
            weight = name.replace("cell/weights", "cell/kernel").replace("cell/biases", "cell/bias")
            weight = weight.removesuffix(_ACCUMULATOR)
            if weight not in _PATHS:
                raise InputError(
                    f"{prefix}: holds {name}, which See et al.'s pointer-generator does not have."
                    " Only that program's checkpoints can be imported."
                )
            arrays = checkpoint.accumulators if name.endswith(_ACCUMULATOR) else checkpoint.weights
            arrays[_PATHS[weight]] = array
        if missing := _TF1_NAMES.keys() - checkpoint.weights.keys() - _OPTIONAL:
            name = _TF1_NAMES[min(missing)]
            raise InputError(f"{prefix}: lacks seq2seq/{name}. Give a whole checkpoint.")
        if (prefix.parent.parent / "config.txt").exists():
            _log.warning(
                "This looks like a run of RLSeq2Seq or TransferRL. They train START and STOP as"
                " UNK, so the model needs more training here before its summaries end well."
            )
        return checkpoint

    def model_flags(self) -> dict[str, Any]:
        """Returns the flags of the model that has these weights: sizes, copying and coverage."""
        embedding, reduction = self.weights["embedding"], self.weights["reduce_cell/kernel"]
        context_dim, hidden_dim = reduction.shape[0], reduction.shape[-1]
        return {
            "vocab_size": embedding.shape[0],
            "emb_dim": embedding.shape[-1],
            "hidden_dim": hidden_dim,
            "enc_hidden_dim": 0 if context_dim == 2 * hidden_dim else context_dim // 2,
            "pointer_gen": "switch/kernel" in self.weights,
            "coverage": "coverage_key" in self.weights,
        }

    def weight(self, path: str, shape: Sequence[int]) -> NDArray[Any] | None:
        """Returns a variable's value, or None for the coverage weights of a model without them."""
        if path == "coverage_key" and path not in self.weights:
            return None
        return self._reshaped(self.weights, path, tuple(shape))

    def accumulator(self, path: str, shape: Sequence[int]) -> NDArray[Any] | None:
        """Returns a variable's Adagrad accumulator, or None if the checkpoint has none."""
        if path not in self.accumulators:
            return None
        return self._reshaped(self.accumulators, path, tuple(shape))

    def _reshaped(self, arrays: Arrays, path: str, shape: tuple[int, ...]) -> NDArray[Any]:
        # Some of their weights are convolution filters, with leading axes of length 1.
        if path not in arrays or arrays[path].shape[-len(shape) :] != shape:
            raise InputError(
                f"{self.prefix}: seq2seq/{_TF1_NAMES[path]} should be {shape}, to fit the rest."
            )
        return arrays[path].reshape(shape)


def _find_prefix(path: Path) -> Path:
    """Returns the checkpoint that a path means: one of its files, its prefix, or its folder.

    A folder's `checkpoint` file holds paths of its author's machine, so the files' names decide
    which checkpoint is the latest.
    """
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
