"""BART (Lewis et al. 2020)."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfrl.nn.transformer import Linear, Norm, Stack, StackConfig, StackOutput, Visibility
from tfrl.summarizer.networks.pretrained import Names, PretrainedModel, activation_of, require

_POSITION_OFFSET = 2  # The first two rows of a position table are never read.
OUTPUT_BIAS = "final_logits_bias"  # Some checkpoints lack it, and it is then zero.


@keras.saving.register_keras_serializable("tfrl")
class Bart(PretrainedModel):
    """An encoder and a decoder with learned positions, which normalize after each residual sum.

    `PretrainedModel` describes the arguments.
    """

    NAME = "bart"
    ARCHITECTURES = ("BartForConditionalGeneration", "BartModel")

    @classmethod
    def stack_configs(cls, config: Mapping[str, Any]) -> tuple[StackConfig, StackConfig]:
        for name in ("normalize_before", "add_final_layer_norm", "static_position_embeddings"):
            require(config, name, False)
        for name in ("normalize_embedding", "tie_word_embeddings"):
            require(config, name, True)

        def stack(side: str) -> StackConfig:
            heads = config[f"{side}_attention_heads"]
            return StackConfig(
                layers=config[f"{side}_layers"],
                width=config["d_model"],
                heads=heads,
                key_value_heads=heads,
                head_width=config["d_model"] // heads,
                inner_width=config[f"{side}_ffn_dim"],
                activation=activation_of(config, "activation_function", "gelu"),
                epsilon=1e-5,
                rms_norm=False,
                norm_first=False,
                query_key_value_bias=True,
                output_bias=True,
                feed_forward_bias=True,
                cross_attention=side == "decoder",
            )

        return stack("encoder"), stack("decoder")

    def build(self, input_shape: None) -> None:
        config = self.config
        self.build_stacks(has_own_head=False)
        shape = _POSITION_OFFSET + config["max_position_embeddings"], config["d_model"]
        self.encoder_positions = self.add_weight(shape, "glorot_uniform", name="encoder_positions")
        self.decoder_positions = self.add_weight(shape, "glorot_uniform", name="decoder_positions")
        shape = 1, config["vocab_size"]
        self.logits_bias = self.add_weight(shape, "zeros", trainable=False, name="logits_bias")
        self.optional_weights = (OUTPUT_BIAS,)
        self.forced_tokens = [config.get("decoder_start_token_id", 2)]
        if (first := config.get("forced_bos_token_id")) is not None:
            self.forced_tokens.append(first)

    def output_bias(self) -> tf.Tensor:
        return self.logits_bias[0]

    def encoder_variables(self) -> list[keras.Variable]:
        return [*super().encoder_variables(), self.encoder_positions]

    def run_stack(
        self,
        stack: Stack,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        key_positions: tf.Tensor,
        visibility: Visibility,
        **inputs: Any,
    ) -> StackOutput:
        embedded = tf.gather(self.embedding, tokens)
        if self.config.get("scale_embedding"):
            embedded *= math.sqrt(stack.config.width)
        table = self.encoder_positions if stack is self.encoder else self.decoder_positions
        embedded += tf.gather(table, _POSITION_OFFSET + positions)
        return stack.forward(embedded, visibility, **inputs)

    def checkpoint_names(self) -> list[tuple[keras.Variable | Linear | Norm, Names]]:
        parts: dict[str, keras.Variable | Linear | Norm] = {}
        tables = self.encoder_positions, self.decoder_positions
        for stack, table in zip((self.encoder, self.decoder), tables, strict=True):
            assert stack
            parts[f"{stack.name}.embed_positions.weight"] = table
            parts[f"{stack.name}.layernorm_embedding"] = stack.norm
            for index, block in enumerate(stack.blocks):
                name, attentions = f"{stack.name}.layers.{index}", {}
                attentions["self_attn"] = block.self_attention
                if stack.config.cross_attention:
                    attentions["encoder_attn"] = block.cross_attention
                for kind, layer in attentions.items():
                    parts[f"{name}.{kind}_layer_norm"] = layer.norm
                    linears = {"q": layer.query, "k": layer.key, "v": layer.value, "out": layer.out}
                    parts |= {f"{name}.{kind}.{key}_proj": x for key, x in linears.items()}
                parts[f"{name}.final_layer_norm"] = block.feed_forward.norm
                parts[f"{name}.fc1"] = block.feed_forward.up
                parts[f"{name}.fc2"] = block.feed_forward.down
        shared = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
        # A checkpoint of `BartModel` has no "model." before its names.
        return [
            (self.embedding, (*(f"model.{name}" for name in shared), *shared)),
            (self.logits_bias, (OUTPUT_BIAS,)),
            *((part, (f"model.{name}", name)) for name, part in parts.items()),
        ]
