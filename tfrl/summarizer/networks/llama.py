"""Decoder-only models in the style of Llama (Touvron et al. 2023), such as SmolLM2 and Qwen2."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.nn.transformer import Linear, Norm, Stack, StackConfig, StackOutput, Visibility
from tfrl.summarizer.networks.pretrained import Names, PretrainedModel, activation_of, require


@keras.saving.register_keras_serializable("tfrl")
class Llama(PretrainedModel):
    """A decoder with rotary positions, which writes the summary as its prompt's continuation.

    `PretrainedModel` describes the arguments.
    """

    NAME = "llama"
    ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM")

    @classmethod
    def stack_configs(cls, config: Mapping[str, Any]) -> tuple[None, StackConfig]:
        for name in ("use_sliding_window", "rope_interleaved"):
            require(config, name, False)
        heads, has_biases = config["num_attention_heads"], config.get("attention_bias", False)
        decoder = StackConfig(
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            heads=heads,
            key_value_heads=config.get("num_key_value_heads") or heads,
            head_width=config.get("head_dim") or config["hidden_size"] // heads,
            inner_width=config["intermediate_size"],
            activation=activation_of(config, "hidden_act", "silu"),
            epsilon=config.get("rms_norm_eps", 1e-6),
            gated=True,
            query_key_value_bias=has_biases or config["model_type"] == "qwen2",
            output_bias=has_biases and config["model_type"] != "qwen2",
            feed_forward_bias=config.get("mlp_bias", False),
        )
        _frequencies(config, decoder.head_width)  # It refuses other kinds of rotation.
        return None, decoder

    def build(self, input_shape: None) -> None:
        self.build_stacks(has_own_head=not self.config.get("tie_word_embeddings", False))
        self._frequencies = _frequencies(self.config, self.decoder.config.head_width)

    def run_stack(
        self,
        stack: Stack,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        key_positions: tf.Tensor,
        visibility: Visibility,
        **inputs: Any,
    ) -> StackOutput:
        angles = tf.cast(positions, tf.float32)[:, None, :, None] * self._frequencies
        visibility = visibility._replace(rotation=(tf.cos(angles), tf.sin(angles)))
        return stack.forward(tf.gather(self.embedding, tokens), visibility, **inputs)

    def checkpoint_names(self) -> list[tuple[keras.Variable | Linear | Norm, Names]]:
        parts: dict[str, keras.Variable | Linear | Norm] = {"model.norm": self.decoder.norm}
        for index, block in enumerate(self.decoder.blocks):
            name, attention, mlp = f"model.layers.{index}", block.self_attention, block.feed_forward
            parts |= {
                f"{name}.input_layernorm": attention.norm,
                f"{name}.self_attn.q_proj": attention.query,
                f"{name}.self_attn.k_proj": attention.key,
                f"{name}.self_attn.v_proj": attention.value,
                f"{name}.self_attn.o_proj": attention.out,
                f"{name}.post_attention_layernorm": mlp.norm,
                f"{name}.mlp.gate_proj": mlp.gate,
                f"{name}.mlp.up_proj": mlp.up,
                f"{name}.mlp.down_proj": mlp.down,
            }
        embedding: Names = ("model.embed_tokens.weight",)
        if self.head is None:
            embedding += ("lm_head.weight",)
        else:
            parts["lm_head.weight"] = self.head
        return [(self.embedding, embedding), *((part, (name,)) for name, part in parts.items())]


def _frequencies(config: Mapping[str, Any], head_width: int) -> NDArray[np.float32]:
    """Returns the angle by which each pair of a head's units turns per position, [C / 2]."""
    # `transformers` 5 writes `rope_parameters`, and earlier versions wrote the other names.
    rope = {**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    require(rope, "partial_rotary_factor", 1.0)
    kind = require(rope, "rope_type" if "rope_type" in rope else "type", "default", "llama3")
    frequencies = rope.get("rope_theta", 10_000.0) ** (-np.arange(0, head_width, 2) / head_width)
    if kind == "llama3":  # Slow rotations are slowed down further, to reach longer texts.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, limits, [1 / rope["factor"], 1.0])
    return np.asarray(frequencies, np.float32)
