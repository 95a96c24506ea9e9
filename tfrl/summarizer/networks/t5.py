"""T5 (Raffel et al. 2020), with the gated layers and the separate output layer of Flan-T5."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.nn.transformer import Linear, Norm, Stack, StackConfig, StackOutput, Visibility
from tfrl.summarizer.networks.pretrained import Names, PretrainedModel, require

# The activation of each `feed_forward_proj`.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_new", "gated-silu": "silu"}


@keras.saving.register_keras_serializable("tfrl")
class T5(PretrainedModel):
    """An encoder and a decoder that add a learned bias to each score, by the tokens' distance.

    `PretrainedModel` describes the arguments.
    """

    NAME = "t5"
    ARCHITECTURES = ("T5ForConditionalGeneration", "T5WithLMHeadModel")

    @classmethod
    def stack_configs(cls, config: Mapping[str, Any]) -> tuple[StackConfig, StackConfig]:
        feed_forward = require(config, "feed_forward_proj", *_ACTIVATIONS)
        require(config, "dense_act_fn", _ACTIVATIONS[feed_forward])
        encoder = StackConfig(
            layers=config["num_layers"],
            width=config["d_model"],
            heads=config["num_heads"],
            key_value_heads=config["num_heads"],
            head_width=config["d_kv"],
            inner_width=config["d_ff"],
            activation=_ACTIVATIONS[feed_forward],
            epsilon=config.get("layer_norm_epsilon", 1e-6),
            gated=feed_forward.startswith("gated"),
            scaled_attention=False,
        )
        layers = config.get("num_decoder_layers") or encoder.layers
        return encoder, dataclasses.replace(encoder, layers=layers, cross_attention=True)

    def build(self, input_shape: None) -> None:
        config = self.config
        is_tied = config.get("tie_word_embeddings", True)
        self.build_stacks(has_own_head=not is_tied)
        shape = config.get("relative_attention_num_buckets", 32), config["num_heads"]
        self.encoder_position_bias = self.add_weight(shape, "zeros", name="encoder_position_bias")
        self.decoder_position_bias = self.add_weight(shape, "zeros", name="decoder_position_bias")
        self.forced_tokens = [config.get("decoder_start_token_id") or 0]
        if config.get("scale_decoder_outputs", is_tied):
            self.output_scale = config["d_model"] ** -0.5

    def encoder_variables(self) -> list[keras.Variable]:
        return [*super().encoder_variables(), self.encoder_position_bias]

    def run_stack(
        self,
        stack: Stack,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        key_positions: tf.Tensor,
        visibility: Visibility,
        **inputs: Any,
    ) -> StackOutput:
        ahead = key_positions[:, None] - positions[..., None]
        limit = self.config.get("relative_attention_max_distance", 128)
        if stack is self.encoder:  # Half of its buckets are for the tokens ahead.
            table = self.encoder_position_bias
            half = table.shape[0] // 2
            buckets = _buckets(tf.abs(ahead), half, limit) + tf.where(ahead > 0, half, 0)
        else:
            table = self.decoder_position_bias
            buckets = _buckets(tf.maximum(-ahead, 0), table.shape[0], limit)
        bias = tf.transpose(tf.gather(table, buckets), [0, 3, 1, 2])
        visibility = visibility._replace(bias=visibility.bias + bias)
        return stack.forward(tf.gather(self.embedding, tokens), visibility, **inputs)

    def checkpoint_names(self) -> list[tuple[keras.Variable | Linear | Norm, Names]]:
        parts: dict[str, keras.Variable | Linear | Norm] = {}
        position_biases = self.encoder_position_bias, self.decoder_position_bias
        for stack, table in zip((self.encoder, self.decoder), position_biases, strict=True):
            assert stack
            parts[f"{stack.name}.final_layer_norm"] = stack.norm
            first = f"{stack.name}.block.0.layer.0.SelfAttention"
            parts[f"{first}.relative_attention_bias.weight"] = table
            for index, block in enumerate(stack.blocks):
                attentions = {"SelfAttention": block.self_attention}
                if stack.config.cross_attention:
                    attentions["EncDecAttention"] = block.cross_attention
                for number, (kind, layer) in enumerate(attentions.items()):
                    name = f"{stack.name}.block.{index}.layer.{number}"
                    parts[f"{name}.layer_norm"] = layer.norm
                    linears = {"q": layer.query, "k": layer.key, "v": layer.value, "o": layer.out}
                    parts |= {f"{name}.{kind}.{key}": x for key, x in linears.items()}
                layer = block.feed_forward
                name = f"{stack.name}.block.{index}.layer.{len(attentions)}"
                parts[f"{name}.layer_norm"] = layer.norm
                parts[f"{name}.DenseReluDense.wo"] = layer.down
                if stack.config.gated:
                    parts[f"{name}.DenseReluDense.wi_0"] = layer.gate
                    parts[f"{name}.DenseReluDense.wi_1"] = layer.up
                else:
                    parts[f"{name}.DenseReluDense.wi"] = layer.up
        if self.head is not None:
            parts["lm_head.weight"] = self.head
        shared = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
        return [(self.embedding, shared), *((part, (name,)) for name, part in parts.items())]


def _buckets(distances: tf.Tensor, count: int, limit: int) -> tf.Tensor:
    """Returns each distance's bucket. Half hold one distance each, and the rest grow to `limit`."""
    exact, all_distances = count // 2, np.arange(limit + 1)
    growth = np.log(np.maximum(all_distances, exact).astype(np.float32) / exact)
    shared = exact + (growth / math.log(limit / exact) * (count - exact)).astype(int)
    table = np.where(all_distances < exact, all_distances, np.minimum(shared, count - 1))
    return tf.gather(table.astype(np.int32), tf.minimum(distances, limit))
