"""What T5, BART and Llama share: a Transformer from Hugging Face, as a `Seq2Seq`.

The weights keep Hugging Face's vocabulary, whose ids are called *tokens* here. `Seq2Seq` needs its
own four special ids in front, so a token's *id* is 4 more than the token. STOP stands for all the
model's end-of-text tokens, and UNK, PAD and START have probability 0.

In shapes, B is the batch, S the article's tokens, L those with the prompt's, M the decoder's
positions, N the hypotheses, T the steps, D the model's width, and V the tokens.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.nn.dropout import NO_DROPOUT, Dropout, next_seeds
from tfrl.nn.ops import log_softmax_at, matmul
from tfrl.nn.transformer import (
    ACTIVATIONS,
    MASKED,
    KeysValues,
    Linear,
    Norm,
    Stack,
    StackConfig,
    StackOutput,
    Visibility,
    mask_bias,
    unit_rms,
)
from tfrl.summarizer.seq2seq import (
    FIRST_TOKEN,
    DecoderOutput,
    EncodedBatch,
    SplitState,
    target_log_probs,
)
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, STOP

_CRITIC_STATE_WIDTH = 128
_ENCODER_STREAM, _DECODER_STREAM = 1000, 2000  # The first of each stack's random streams.
# Checkpoints may hold these copies and constants, which `transformers` does not read either.
_UNUSED_WEIGHTS = (
    *("lm_head.weight", "rotary_emb.inv_freq", "coder.version"),
    "EncDecAttention.relative_attention_bias.weight",
)

# A weight's names in a Hugging Face checkpoint. Files differ in which of the tied ones they keep.
Names = tuple[str, ...]


class Unsupported(InputError):
    """A model's config or weights are not ones that this code can compute."""


class Memory(NamedTuple):
    """What all the hypotheses of an article share."""

    source: tf.Tensor  # [B, S] the article's ids.
    keys_values: list[KeysValues]  # Each decoder block's, of the article in its prompt.
    mask: tf.Tensor  # [B, L] false at padding.
    start: tf.Tensor  # [B, 1] the token that the decoder reads for START.
    first_position: tf.Tensor  # [B, 1] the position of the decoder's first input.
    projection: tf.Tensor  # [D, V] the output layer.


class Cache(NamedTuple):
    """The keys and values of all N hypotheses' steps so far. Slot t × N + n is step t of n.

    Beam search never reorders them. Each hypothesis instead has a mask of its ancestors' slots.
    """

    step: tf.Tensor  # []
    keys_values: list[KeysValues]


class PretrainedModel(keras.Model):
    """The base of `T5`, `Bart` and `Llama`. It implements `Seq2Seq`.

    A new instance has random weights. `tfrl.models.load("hf://OWNER/NAME")` returns one with the
    pretrained weights, and with the prompt that suits it.

    Args:
        config: The content of the model's `config.json`.
        prompt_prefix: The tokens that the model reads before each article, in Hugging Face's ids.
        prompt_suffix: The tokens that it reads after each article.
        lora_rank: If not 0, only low-rank adapters of the blocks' matrices are trainable.
        freeze_encoder: Whether the encoder, and the embeddings that it reads, are not trainable.
        dropout: The share of each sublayer's outputs that `call(..., training=True)` drops.
        precision: "float32" or "bfloat16", for the large matrix products. All else is float32.
    """

    NAME: ClassVar[str]  # The default name, with which its variables' paths start.
    ARCHITECTURES: ClassVar[tuple[str, ...]]  # What a config.json may list as `architectures`.

    # A family's `build` sets these.
    encoder: Stack | None = None
    decoder: Stack
    optional_weights: Names = ()  # A checkpoint may lack these.
    forced_tokens: Sequence[int] = ()  # The decoder's first inputs. The last stands for START.
    output_scale: float = 1.0

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        prompt_prefix: Sequence[int] = (),
        prompt_suffix: Sequence[int] = (),
        lora_rank: int = 0,
        freeze_encoder: bool = False,
        dropout: float = 0.0,
        precision: str = "float32",
        name: str | None = None,
        **keras_options: Any,
    ) -> None:
        super().__init__(name=name or self.NAME, **keras_options)
        if self.compute_dtype != "float32" or precision not in ("float32", "bfloat16"):
            raise ValueError('The dtype must be float32, and precision "float32" or "bfloat16".')
        if not 0 <= dropout < 1:
            raise ValueError("dropout must be at least 0, and below 1.")
        self.config = dict(config)
        self.prompt_prefix, self.prompt_suffix = list(prompt_prefix), list(prompt_suffix)
        self.lora_rank, self.freeze_encoder = lora_rank, freeze_encoder
        self.dropout, self.precision = dropout, precision
        self.end_tokens = np.atleast_1d(config["eos_token_id"]).tolist()
        self.vocab_size, self.hidden_size = FIRST_TOKEN + config["vocab_size"], _CRITIC_STATE_WIDTH
        self.build(None)
        self._freeze()
        width = self.decoder.config.width
        # A saved critic depends on these values, and NumPy keeps only RandomState's stream fixed.
        directions = np.random.RandomState(0).normal(size=(width, self.hidden_size))
        self._critic_projection = (directions / np.sqrt(width)).astype(np.float32)

    def get_config(self) -> dict[str, Any]:
        names = "name", "lora_rank", "freeze_encoder", "dropout", "precision"
        return {name: getattr(self, name) for name in names} | {
            "config": dict(self.config),
            "prompt_prefix": list(self.prompt_prefix),
            "prompt_suffix": list(self.prompt_suffix),
        }

    # What a family defines, beside `build`.

    @classmethod
    def stack_configs(cls, config: Mapping[str, Any]) -> tuple[StackConfig | None, StackConfig]:
        """Returns the encoder's and the decoder's settings, or refuses an unsupported option."""
        raise NotImplementedError

    def run_stack(
        self,
        stack: Stack,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        key_positions: tf.Tensor,
        visibility: Visibility,
        **inputs: Any,
    ) -> StackOutput:
        """Embeds `tokens` [B, M], adds the family's kind of positions, and runs the stack.

        `positions` [B, M] are those of the tokens, and `key_positions` [B, L] those that their
        self-attention reads. Both may have one row for all. `inputs` go to `Stack.forward`.
        """
        raise NotImplementedError

    def checkpoint_names(self) -> list[tuple[keras.Variable | Linear | Norm, Names]]:
        """Returns every weight or layer with its names in Hugging Face's checkpoints."""
        raise NotImplementedError

    def build_stacks(self, has_own_head: bool) -> None:
        """Creates the embeddings, the stacks, and an output layer unless the embeddings are it."""
        encoder, decoder = self.stack_configs(self.config)
        options: dict[str, Any] = {"lora_rank": self.lora_rank, "precision": self.precision}
        shape = self.config["vocab_size"], decoder.width
        self.embedding = self.add_weight(shape, "glorot_uniform", name="embedding")
        if encoder:
            self.encoder = Stack("encoder", dataclasses.replace(encoder, **options))
        self.decoder = Stack("decoder", dataclasses.replace(decoder, **options))
        self.head = self.add_weight(shape, "glorot_uniform", name="head") if has_own_head else None
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(name="dropout")

    def output_bias(self) -> tf.Tensor:
        """Returns what is added to the logits, [V]."""
        return tf.zeros(self.config["vocab_size"])

    def encoder_variables(self) -> list[keras.Variable]:
        """Returns every variable that the encoder's states depend on."""
        if not self.encoder:
            raise ValueError("This model has no encoder to freeze.")
        return [self.embedding, *self.encoder.variables]

    def _freeze(self) -> None:
        frozen = [x for x in self.weights if self.lora_rank and not x.name.startswith("lora_")]
        for variable in frozen + (self.encoder_variables() if self.freeze_encoder else []):
            variable.trainable = False

    # Weights in Hugging Face's layout, in which a kernel is [outputs, inputs].

    def load_hugging_face_weights(
        self, arrays: Mapping[str, NDArray[Any]], only_frozen: bool = False
    ) -> None:
        """Assigns the weights, one at a time. Adapters are left as they are."""
        named = self._named_weights()
        unknown = arrays.keys() - {name for _, names, _ in named for name in names}
        if unknown := {name for name in unknown if not name.endswith(_UNUSED_WEIGHTS)}:
            raise Unsupported(
                f"its weights have {min(unknown)}, for which config.json has no place"
            )
        for variable, names, layer in named:
            if only_frozen and variable.trainable:
                continue
            if (name := next((name for name in names if name in arrays), None)) is None:
                if names[0] in self.optional_weights:
                    continue
                raise Unsupported(f"its weights lack {names[0]}")
            array = arrays[name].T if layer else arrays[name]
            if array.shape != tuple(variable.shape):
                raise Unsupported(f"the shape of {name} is not the one that config.json implies")
            variable.assign(array.astype(np.float32, copy=False))

    def hugging_face_weights(self, only_frozen: bool = False) -> dict[str, NDArray[np.float32]]:
        """Returns all weights with any adapters merged in, or the frozen ones as they are."""
        arrays = {}
        for variable, names, layer in self._named_weights():
            if not (only_frozen and variable.trainable):
                value = layer.merged_kernel() if layer and not only_frozen else variable
                arrays[names[0]] = (tf.transpose(value) if layer else value).numpy()
        return arrays

    def _named_weights(self) -> list[tuple[keras.Variable, Names, Linear | None]]:
        """Returns each weight with its names, and with its layer if it is a kernel."""
        weights: list[tuple[keras.Variable, Names, Linear | None]] = []
        for part, names in self.checkpoint_names():
            if not isinstance(part, Linear | Norm):
                weights.append((part, names, None))
                continue
            main, layer = (part.kernel, part) if isinstance(part, Linear) else (part.scale, None)
            weights.append((main, tuple(f"{name}.weight" for name in names), layer))
            if part.use_bias:
                weights.append((part.bias, tuple(f"{name}.bias" for name in names), None))
        return weights

    # `Seq2Seq`.

    def call(self, batch: Batch, training: bool = False) -> tf.Tensor:
        """Returns the log-probability of each target token, [B, T], which is 0 at padding."""
        dropout = NO_DROPOUT
        if training and self.dropout:
            dropout = Dropout(self.dropout, 0.0, next_seeds(self.seed_generator))
        memory = self.encode(batch, dropout)
        (output,) = self.decode(memory, [batch.target], dropout)
        return target_log_probs(self, memory, output, batch.target)

    def article_states(self, source: tf.Tensor) -> tf.Tensor:
        """Returns the encoder's output [B, L, D], or without one the decoder's keys and values."""
        output = self._read(source, NO_DROPOUT)
        if self.encoder:
            return output.states
        by_position = tf.transpose(tf.concat(tf.nest.flatten(output.cache), 1), [0, 2, 1, 3])
        return tf.reshape(by_position, tf.concat([tf.shape(by_position)[:2], [-1]], 0))

    def encode(self, batch: Batch | EncodedBatch, dropout: Dropout = NO_DROPOUT) -> Memory:
        """Returns the keys and values that the decoder reads of each article in its prompt."""
        tokens, lengths = self._in_prompt(batch.source)
        self._check_positions(tokens.shape[1])
        if self.encoder:
            if isinstance(batch, EncodedBatch):
                states = batch.states
            else:
                states = self._read(batch.source, dropout).states
            blocks = self.decoder.blocks
            keys_values = [block.cross_attention.keys_values(states) for block in blocks]
            start, first_position = tf.zeros_like(lengths) + self.forced_tokens[-1], 0 * lengths
        else:
            if isinstance(batch, EncodedBatch):
                keys_values = self._keys_values_in(batch.states)
            else:
                keys_values = self._read(batch.source, dropout).cache
            lengths = tf.maximum(lengths - 1, 0)  # The prompt's last token is the summary's START.
            start, first_position = tf.gather(tokens, lengths, batch_dims=1), lengths
        projection = tf.cast(tf.transpose(self._output_embedding()), self.precision)
        mask = tf.range(tf.shape(tokens)[1]) < lengths
        return Memory(batch.source, keys_values, mask, start, first_position, projection)

    def decode(
        self, memory: Memory, targets: list[tf.Tensor], dropout: Dropout = NO_DROPOUT
    ) -> list[DecoderOutput]:
        """Teacher-forces N targets [B, T] in one pass, in which they lie end to end."""
        forced = self.forced_tokens[:-1]
        first = tf.concat([*(0 * memory.start + token for token in forced), memory.start], 1)
        inputs = [tf.concat([first, self._tokens(target[:, :-1])], 1) for target in targets]
        tokens, length = tf.concat(inputs, 1), tf.shape(inputs[0])[1]
        index = tf.range(len(targets) * length)[None]
        owner, steps = index // length, index % length
        is_visible = (owner[..., None] == owner) & (steps[..., None] >= steps)
        visibility = Visibility(mask_bias(is_visible))
        result = self._run_decoder(memory, tokens, steps, steps, visibility, dropout=dropout)
        parts = [tf.split(x, len(targets), 1) for x in self._output(memory, result)]
        return [
            DecoderOutput(*(x[:, len(forced) :] for x in fields))
            for fields in zip(*parts, strict=True)
        ]

    def initial_state(
        self, memory: Memory, hypotheses: int, max_steps: int | tf.Tensor
    ) -> SplitState:
        """Returns a cache that holds the forced tokens, and each hypothesis's mask of it."""
        forced = self.forced_tokens[:-1]
        rows, slots = tf.shape(memory.source)[0], (len(forced) + max_steps) * hypotheses
        cache = Cache(tf.constant(0), self.decoder.empty_cache(rows, slots))
        state = SplitState(tf.zeros([rows, hypotheses, slots], tf.bool), cache)
        for token in forced:
            state, _ = self._advance(memory, state, tf.fill([rows, hypotheses], token))
        return state

    def decode_step(
        self, memory: Memory, state: SplitState, previous_ids: tf.Tensor
    ) -> tuple[SplitState, DecoderOutput]:
        """Advances each hypothesis by its last token, [B, N]."""
        tokens = tf.where(previous_ids == START, memory.start, self._tokens(previous_ids))
        return self._advance(memory, state, tokens)

    def probs(self, memory: Memory, output: DecoderOutput) -> tf.Tensor:
        """Returns the probability of every id, [B, M, 4 + V]."""
        probs = tf.nn.softmax(matmul(output.extras, memory.projection) + self.output_bias())
        stop = tf.reduce_sum(tf.gather(probs, self.end_tokens, axis=-1), -1, keepdims=True)
        is_end = np.isin(np.arange(self.config["vocab_size"]), self.end_tokens)
        special = tf.pad(stop, [[0, 0], [0, 0], [STOP, 0]])
        return tf.concat([special, tf.where(is_end, 0.0, probs)], -1)

    def log_probs(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, mask: tf.Tensor
    ) -> tf.Tensor:
        """Returns the log-probabilities of `ids` [B, M, K]. Only rows in `mask` are projected."""
        tokens, bias = self._with_end_tokens(ids), self.output_bias()
        values = log_softmax_at(output.extras, memory.projection, bias, tokens, mask)
        return tf.where(mask[..., None], self._of_ids(values, ids), 0.0)

    def candidate_logits(self, output: DecoderOutput, ids: tf.Tensor) -> tf.Tensor:
        """Returns the logits of `ids` [B, M, K], from their rows of the output layer alone."""
        tokens = self._with_end_tokens(ids)
        rows = tf.gather(self._output_embedding(), tokens)
        logits = tf.reduce_sum(rows * output.extras[:, :, None], -1)
        return self._of_ids(logits + tf.gather(self.output_bias(), tokens), ids)

    def auxiliary_losses(self, output: DecoderOutput, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        return {}

    def _check_positions(self, needed: int | None) -> None:
        """Refuses too long a text, for which a compiled lookup would repeat the last position."""
        if needed and needed > (limit := self.config.get("max_position_embeddings", needed)):
            raise InputError(f"The model has {limit:,} positions, and a text needs {needed:,}.")

    def _output_embedding(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.embedding if self.head is None else self.head)

    def _tokens(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns each id's token. Any special id gives the first end-of-text token."""
        return tf.where(ids >= FIRST_TOKEN, ids - FIRST_TOKEN, self.end_tokens[0])

    def _with_end_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the tokens of `ids` [B, M, K], followed by all the end-of-text tokens."""
        return tf.concat([self._tokens(ids), 0 * ids[..., :1] + self.end_tokens], -1)

    def _of_ids(self, values: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Turns the logits or log-probabilities of `_with_end_tokens(ids)` into those of `ids`."""
        values, of_ends = tf.split(values, [-1, len(self.end_tokens)], -1)
        values = tf.where(ids == STOP, tf.reduce_logsumexp(of_ends, -1, keepdims=True), values)
        is_end = tf.reduce_any(ids[..., None] - FIRST_TOKEN == self.end_tokens, -1)
        return tf.where((ids < STOP) | is_end, MASKED, values)

    def _in_prompt(self, source: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the tokens of prefix, article, suffix and padding [B, L], and lengths [B, 1]."""
        before, after = len(self.prompt_prefix), len(self.prompt_suffix)
        tokens = tf.pad(self._tokens(source), [[0, 0], [before, after]])
        position = tf.range(tf.shape(tokens)[1])
        length = tf.math.count_nonzero(source != PAD, 1, keepdims=True, dtype=tf.int32)
        in_article = (position >= before) & (position < before + length)
        prompt = tf.constant([*self.prompt_prefix, *self.prompt_suffix, 0])  # The last one pads.
        index = tf.minimum(tf.where(position < before, position, position - length), before + after)
        tokens = tf.where(in_article, tokens, tf.gather(prompt, tf.maximum(index, 0)))
        return tokens, before + length + after

    def _read(self, source: tf.Tensor, dropout: Dropout) -> StackOutput:
        """Runs the encoder, or else the decoder, over each article within the prompt."""
        tokens, lengths = self._in_prompt(source)
        positions = tf.range(tf.shape(tokens)[1])[None]
        if self.encoder:
            stack, is_visible = self.encoder, (positions < lengths)[:, None]
        else:
            stack, is_visible = self.decoder, positions[..., None] >= positions
        visibility = Visibility(mask_bias(is_visible))
        dropout = NO_DROPOUT if self.freeze_encoder else dropout
        options = {"dropout": dropout, "first_stream": _ENCODER_STREAM}
        return self.run_stack(stack, tokens, positions, positions, visibility, **options)

    def _keys_values_in(self, states: tf.Tensor) -> list[KeysValues]:
        """Takes the decoder's keys and values out of what `article_states` returned."""
        shape = *states.shape[:2], -1, self.decoder.config.head_width
        heads = tf.transpose(tf.reshape(states, shape), [0, 2, 1, 3])
        by_block = tf.split(heads, len(self.decoder.blocks), 1)
        return [KeysValues(*tf.split(both, 2, 1)) for both in by_block]

    def _advance(
        self, memory: Memory, state: SplitState, tokens: tf.Tensor
    ) -> tuple[SplitState, DecoderOutput]:
        (ancestors, cache), count = state, tokens.shape[1]
        slots, first_slot = tf.range(tf.shape(ancestors)[2])[None], cache.step * count
        ancestors |= slots == first_slot + tf.range(count)[:, None]
        visibility = Visibility(mask_bias(ancestors), first_slot=first_slot)
        steps, key_steps = tf.fill([1, count], cache.step), slots // count
        result = self._run_decoder(
            memory, tokens, steps, key_steps, visibility, cache=cache.keys_values
        )
        state = SplitState(ancestors, Cache(cache.step + 1, result.cache))
        return state, self._output(memory, result)

    def _run_decoder(
        self,
        memory: Memory,
        tokens: tf.Tensor,
        steps: tf.Tensor,
        key_steps: tf.Tensor,
        visibility: Visibility,
        **inputs: Any,
    ) -> StackOutput:
        """Runs the decoder on the memory. Steps, [1, M] and [1, L], count from its first input."""
        if not self.encoder:
            steps, key_steps = steps + memory.first_position, key_steps + memory.first_position
        visibility = visibility._replace(memory_bias=mask_bias(memory.mask[:, None]))
        inputs |= {"memory": memory.keys_values, "first_stream": _DECODER_STREAM}
        return self.run_stack(self.decoder, tokens, steps, key_steps, visibility, **inputs)

    def _output(self, memory: Memory, result: StackOutput) -> DecoderOutput:
        """Returns the output, whose `extras` are the states that the output layer reads.

        Its `hidden` goes to the critic's replay, so it is a small random projection of those.
        """
        assert result.attention is not None
        states, first = result.states, len(self.prompt_prefix)
        hidden = matmul(unit_rms(states, 1e-6), tf.constant(self._critic_projection))
        attention = result.attention[..., first : first + tf.shape(memory.source)[1]]
        attention = tf.where(memory.source[:, None] != PAD, attention, 0.0)
        attention = tf.math.divide_no_nan(attention, tf.reduce_sum(attention, -1, keepdims=True))
        return DecoderOutput(hidden, attention, self.output_scale * states)


def require(config: Mapping[str, Any], name: str, *supported: Any) -> Any:
    """Returns an option of config.json if it is supported. The first value is the default."""
    if (value := config.get(name, supported[0])) not in supported:
        raise Unsupported(f"its config.json has {name}={value!r}, which tfrl does not support")
    return value


def activation_of(config: Mapping[str, Any], name: str, default: str) -> str:
    """Returns the name of an activation function that tfrl has."""
    return str(require(config, name, default, *ACTIVATIONS))
