"""`import-checkpoint`, on checkpoints with the names and shapes that TensorFlow 1 gave them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.summarizer.oracle import Oracle, random_model
from tests.support import record
from tfrl.training.checkpoints import CheckpointManager

DECODER = "decoder/attention_decoder"
NAMES = {
    "embedding/embedding": "embedding",
    "encoder/bidirectional_rnn/fw/lstm_cell/kernel": "encoder_forward/kernel",
    "encoder/bidirectional_rnn/fw/lstm_cell/bias": "encoder_forward/bias",
    "encoder/bidirectional_rnn/bw/lstm_cell/kernel": "encoder_backward/kernel",
    "encoder/bidirectional_rnn/bw/lstm_cell/bias": "encoder_backward/bias",
    "reduce_final_st/w_reduce_c": "reduce_cell/kernel",
    "reduce_final_st/bias_reduce_c": "reduce_cell/bias",
    "reduce_final_st/w_reduce_h": "reduce_hidden/kernel",
    "reduce_final_st/bias_reduce_h": "reduce_hidden/bias",
    f"{DECODER}/Linear/Matrix": "decoder_input/kernel",
    f"{DECODER}/Linear/Bias": "decoder_input/bias",
    f"{DECODER}/lstm_cell/kernel": "decoder/kernel",
    f"{DECODER}/lstm_cell/bias": "decoder/bias",
    f"{DECODER}/W_h": "attention_key/kernel",
    f"{DECODER}/v": "attention_v",
    f"{DECODER}/coverage/w_c": "coverage_key",
    f"{DECODER}/Attention/Linear/Matrix": "attention_query/kernel",
    f"{DECODER}/Attention/Linear/Bias": "attention_query/bias",
    f"{DECODER}/AttnOutputProjection/Linear/Matrix": "decoder_output/kernel",
    f"{DECODER}/AttnOutputProjection/Linear/Bias": "decoder_output/bias",
    f"{DECODER}/calculate_pgen/Linear/Matrix": "switch/kernel",
    f"{DECODER}/calculate_pgen/Linear/Bias": "switch/bias",
    "output_projection/w": "projection/kernel",
    "output_projection/v": "projection/bias",
}


def their_checkpoint(folder, oracle, older=False, **extra):
    tensors = {"global_step": np.int32(77), **extra}
    for theirs, ours in NAMES.items():
        if ours in oracle.w and (oracle.coverage or ours != "coverage_key"):
            value = np.float32(oracle.w[ours])
            value = value.reshape(1, 1, -1, 8) if theirs.endswith(("W_h", "w_c")) else value
            if older:
                theirs = theirs.replace("cell/kernel", "cell/weights").replace(
                    "cell/bias", "cell/biases"
                )
            tensors |= {f"seq2seq/{theirs}": value, f"seq2seq/{theirs}/Adagrad": value**2 + 0.1}
    tf.raw_ops.SaveV2(
        prefix=str(folder / "train" / "model.ckpt-77"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(map(tf.constant, tensors.values())),
    )
    (folder / "train" / "model.ckpt-77.meta").touch()
    (folder / "vocab").write_text("a 9\nb 8\nc 7\nd 6\ne 5\nrare 1\n")
    return {"checkpoint": folder, "vocab_path": folder / "vocab", "log_root": folder / "runs"}


@pytest.mark.parametrize(
    ("older", "flags"), [(False, {}), (True, {"coverage": False, "pointer_gen": False})]
)
def test_an_imported_model_has_its_own_losses_and_optimizer(tfrl, tmp_path, eager, older, flags):
    oracle = Oracle(random_model(**flags))
    place = their_checkpoint(tmp_path, oracle, older)
    assert tfrl("import-checkpoint", **place).json["step"] == 77
    (tmp_path / "val_000.bin").write_bytes(record("a rare b a e", "<s> rare c new </s>"))
    given = {"log_root": tmp_path / "runs", "data_path": tmp_path / "val_*", "max_dec_steps": 5}
    result = tfrl("eval", "--once", **given).json
    expected = oracle.losses([4, 9, 5, 4, 8], [9, 6, 0, 3])
    assert (result["loss"], result["coverage_loss"]) == pytest.approx(expected, rel=1e-5)
    arrays = CheckpointManager(tmp_path / "runs" / "default" / "train").latest().arrays
    (accumulator,) = (x for name, x in arrays.items() if name.endswith("attention_v_accumulator"))
    np.testing.assert_allclose(accumulator, oracle.w["attention_v"] ** 2 + 0.1, rtol=1e-5)
    tfrl("import-checkpoint", **place).refused("holds a run already")


def test_what_cannot_be_imported_is_named_and_leaves_no_run(tfrl, tmp_path):
    oracle = Oracle(random_model())
    place = their_checkpoint(tmp_path, oracle, W_d_h=np.zeros(2))
    tfrl("import-checkpoint", **place).refused("holds W_d_h")
    their_checkpoint(tmp_path, oracle)
    (tmp_path / "vocab").write_text("a 9\n")
    tfrl("import-checkpoint", **place).refused("has 5 words", "has 9")
    (tmp_path / "train" / "model.ckpt-77.data-00000-of-00001").write_bytes(b"cut")
    tfrl("import-checkpoint", **place).refused("cannot be read")
    assert not (tmp_path / "runs").exists()
    for mode in ("train", "decode"):
        tfrl("run-summarization", log_root=tmp_path, mode=mode).refused("import-checkpoint")
