"""A network that shares only `Seq2Seq` with the pointer-generator goes through every command."""

import re
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tfrl as package
from tests.support import TINY, logged, toy_pairs, write_jsonl
from tfrl import models
from tfrl.nn.dropout import NO_DROPOUT
from tfrl.summarizer import networks
from tfrl.summarizer.seq2seq import DecoderOutput, shift_right
from tfrl.text.vocabulary import PAD, UNK


class Memory(NamedTuple):
    source: tf.Tensor  # [B, S]
    embedded: tf.Tensor  # [B, S, H]


class BigramAttention(keras.Model):
    """Predicts a word from the last one and from attention over the article. It cannot copy."""

    def __init__(self, vocab_size, hidden_size=24):
        super().__init__(name="bigram")
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.build(None)

    def build(self, input_shape):
        shape = self.vocab_size, self.hidden_size
        self.of_article = self.add_weight(shape, "glorot_uniform", name="of_article")
        self.of_summary = self.add_weight(shape, "glorot_uniform", name="of_summary")
        self.head = keras.layers.Dense(self.vocab_size, name="head")
        self.head.build((None, self.hidden_size))

    def encode(self, batch, dropout=NO_DROPOUT):
        return Memory(batch.source, tf.gather(self.of_article, self._known(batch.source)))

    def decode(self, memory, targets, dropout=NO_DROPOUT):
        inputs = [tf.transpose(shift_right(tf.transpose(target))) for target in targets]
        return [self._output(memory, ids).with_dropout(dropout) for ids in inputs]

    def initial_state(self, memory, hypotheses, max_steps):
        return ()

    def decode_step(self, memory, state, previous_ids):
        return state, self._output(memory, previous_ids)

    def probs(self, memory, output):
        return tf.nn.softmax(self.head(output.hidden))

    def log_probs(self, memory, output, ids, mask):
        log_probs = tf.nn.log_softmax(self.head(output.hidden))
        return tf.gather(log_probs, self._known(ids), batch_dims=2)

    def auxiliary_losses(self, output, mask):
        return {}

    def _known(self, ids):
        return tf.where(ids < self.vocab_size, ids, UNK)

    def _output(self, memory, previous_ids):
        query = tf.gather(self.of_summary, self._known(previous_ids))
        scores = tf.matmul(query, memory.embedded, transpose_b=True)
        attention = tf.nn.softmax(tf.where(memory.source[:, None] != PAD, scores, -1e9))
        return DecoderOutput(tf.tanh(query + attention @ memory.embedded), attention)


def test_it_trains_is_evaluated_and_decodes(tfrl, tmp_path, monkeypatch):
    # A new network changes only these two names.
    monkeypatch.setattr(networks, "build_model", lambda _, size, *rest: BigramAttention(size))
    monkeypatch.setattr(networks, "WEIGHTS", ("bigram/",))
    rows = [row | {"abstract": f"They got {row['abstract'].split()[-1]}"} for row in toy_pairs(300)]
    data, mle, tuned = tmp_path / "data", tmp_path / "mle", tmp_path / "tuned"
    assert tfrl("prepare", input=write_jsonl(tmp_path / "a.jsonl", rows), output_dir=data).json
    flags = TINY | {"data_path": data, "log_root": tmp_path, "max_enc_steps": 14}

    assert tfrl("train", exp_name="mle", max_iter=120, **flags).json["loss"] < 0.2
    assert tfrl("eval", "--once", log_root=tmp_path, exp_name="mle").json["rougeL"] > 90

    # `train` starts the critic's server as a process, and reaches it over gRPC.
    flags |= {"init_from": mle, "ac_training": True, "critic_warmup_batches": 5, "lr": 0.001}
    assert tfrl("train", exp_name="tuned", max_iter=10, **flags).json["critic_updates"] > 0
    assert any(row["policy_loss"] for row in logged(tuned))
    before, after = models.load(mle), models.load(tuned)
    assert isinstance(after, BigramAttention)
    assert not np.array_equal(before.head.kernel, after.head.kernel)
    critic = models.load(tuned, critic=True)
    assert critic.schema.state_width == after.hidden_size

    assert tfrl("decode", model=tuned).json["rougeL"] > 90
    article = "Today again, we saw Ada buy boats."
    assert package.Summarizer(tuned).summarize([article]) == ["They got boats"]
    assert tfrl("export", model=tuned, output_dir=tmp_path / "exported").status == 0


def test_only_the_builder_and_the_public_module_know_the_pointer_generator():
    root = Path(package.__file__).parent
    pattern = re.compile(r"PointerGenerator|pointer_generator\b|import.*attention_decoder")
    knowing = [path for path in root.rglob("*.py") if pattern.search(path.read_text())]
    outside = [path for path in knowing if path.parent != root / "summarizer" / "networks"]
    assert outside == [root / "models.py"]
