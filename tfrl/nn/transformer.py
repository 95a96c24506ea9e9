"""The Transformer's layers (Vaswani et al. 2017), with the options that T5, BART and Llama need.

One `Stack` of blocks is an encoder or a decoder. It takes M *positions* of each example, and a mask
says what each of them sees. They can therefore be one text, several texts end to end, or the next
token of each of several hypotheses.

In shapes, B is the batch, M the positions, L the positions that they attend to, D the model's
width, H the attention heads, G the heads that have keys and values, and C a head's width.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import keras
import tensorflow as tf

from tfrl.nn.dropout import NO_DROPOUT, Dropout
from tfrl.nn.ops import matmul

# By their names in a Hugging Face config.json.
ACTIVATIONS = {
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "silu": lambda x: x * tf.sigmoid(x),
}
MASKED = -1e9  # A score or a logit whose softmax is exactly 0.
_LORA_SCALE = 2.0  # α / r in Hu et al. 2022.
_SUBLAYERS = 3  # Of a block. Each has a random stream for dropout.

# The cosines and sines of rotary position embeddings, each [B, 1, M, C / 2].
Rotation = tuple[tf.Tensor, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class StackConfig:
    """The sizes and options of a stack of blocks."""

    layers: int
    width: int
    heads: int
    key_value_heads: int  # Fewer than `heads` in grouped-query attention.
    head_width: int
    inner_width: int  # Of the feed-forward layer.
    activation: str
    epsilon: float
    gated: bool = False  # Whether a second product gates the feed-forward layer (Shazeer 2020).
    scaled_attention: bool = True  # Whether scores are divided by √C.
    rms_norm: bool = True  # Otherwise it is layer normalization, with a mean and a bias.
    norm_first: bool = True  # Otherwise the norm follows each residual sum.
    query_key_value_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    cross_attention: bool = False
    lora_rank: int = 0
    precision: str = "float32"


class KeysValues(NamedTuple):
    """What one attention layer reads of L positions."""

    keys: tf.Tensor  # [B, G, L, C]
    values: tf.Tensor  # [B, G, L, C]


class Visibility(NamedTuple):
    """What each position attends to. A bias is added to the scores, and is `MASKED` to hide one."""

    bias: tf.Tensor  # [B, H, M, L] for the stack's own positions. Any axis may have size 1.
    memory_bias: tf.Tensor | None = None  # The same for the memory's positions.
    rotation: Rotation | None = None
    first_slot: tf.Tensor | None = None  # [] where in the cache the M positions are written.


class StackOutput(NamedTuple):
    """A stack's result."""

    states: tf.Tensor  # [B, M, D]
    cache: list[KeysValues]  # Each block's, with these positions.
    attention: tf.Tensor | None  # [B, M, L] over the memory: the mean of all heads and blocks.


def mask_bias(is_visible: tf.Tensor) -> tf.Tensor:
    """Returns the bias [B, 1, M, L] that hides the positions where [B, M, L] is false."""
    return tf.where(is_visible, 0.0, MASKED)[:, None]


class Linear(keras.layers.Layer):
    """x W + b, and with a `lora_rank` also a trainable low-rank term 2 x A B (Hu et al. 2022).

    Keras's own LoRA adds A B to W before the product, which makes the backward pass compute the
    gradient of the whole W. That gradient is a third of a training step.
    """

    def __init__(self, name: str, inputs: int, units: int, use_bias: bool, config: StackConfig):
        super().__init__(name=name)
        self.units, self.use_bias = units, use_bias
        self._rank, self._precision = config.lora_rank, config.precision
        self.build((None, inputs))

    def build(self, input_shape: tuple[None, int]) -> None:
        inputs = input_shape[-1]
        self.kernel = self.add_weight((inputs, self.units), "glorot_uniform", name="kernel")
        if self.use_bias:
            self.bias = self.add_weight((self.units,), "zeros", name="bias")
        self.adapters = []
        if self._rank:
            uniform = keras.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5)
            self.adapters = [
                self.add_weight((inputs, self._rank), uniform, name="lora_a"),
                self.add_weight((self._rank, self.units), "zeros", name="lora_b"),
            ]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = matmul(inputs, tf.cast(tf.convert_to_tensor(self.kernel), self._precision))
        if self.adapters:
            down, up = map(tf.convert_to_tensor, self.adapters)
            outputs += matmul(matmul(inputs, down), _LORA_SCALE * up)
        return outputs + self.bias if self.use_bias else outputs

    def merged_kernel(self) -> tf.Tensor:
        """Returns the kernel that computes the same without the low-rank term."""
        kernel = tf.convert_to_tensor(self.kernel)
        return kernel + _LORA_SCALE * tf.matmul(*self.adapters) if self.adapters else kernel


class Norm(keras.layers.Layer):
    """RMS normalization (Zhang and Sennrich 2019), or layer normalization."""

    def __init__(self, name: str, config: StackConfig) -> None:
        super().__init__(name=name)
        self.use_bias, self._epsilon = not config.rms_norm, config.epsilon
        self.build((None, config.width))

    def build(self, input_shape: tuple[None, int]) -> None:
        self.scale = self.add_weight(input_shape[-1:], "ones", name="scale")
        if self.use_bias:
            self.bias = self.add_weight(input_shape[-1:], "zeros", name="bias")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not self.use_bias:
            return unit_rms(inputs, self._epsilon) * self.scale
        centered = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
        return unit_rms(centered, self._epsilon) * self.scale + self.bias


def unit_rms(inputs: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Scales the last axis to a root mean square of 1."""
    return inputs * tf.math.rsqrt(tf.reduce_mean(tf.square(inputs), -1, keepdims=True) + epsilon)


class _Composite(keras.layers.Layer):
    """A layer whose `build` makes its parts, so that their weights' paths start with its name."""

    def __init__(self, name: str, config: StackConfig) -> None:
        super().__init__(name=name)
        self.config = config
        self.build(None)


class FeedForward(_Composite):
    """The two products that are applied to each position, with the norm of their sublayer."""

    def build(self, input_shape: None) -> None:
        config = self.config
        width, inner, bias = config.width, config.inner_width, config.feed_forward_bias
        self.norm = Norm("norm", config)
        self.up = Linear("up", width, inner, bias, config)
        if config.gated:
            self.gate = Linear("gate", width, inner, bias, config)
        self.down = Linear("down", inner, width, bias, config)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        activation = ACTIVATIONS[self.config.activation]
        if self.config.gated:
            return self.down(activation(self.gate(inputs)) * self.up(inputs))
        return self.down(activation(self.up(inputs)))


class Attention(_Composite):
    """Multi-head attention, with the norm of its sublayer."""

    def build(self, input_shape: None) -> None:
        config = self.config
        width, bias = config.width, config.query_key_value_bias
        all_heads = config.heads * config.head_width
        shared_heads = config.key_value_heads * config.head_width
        self.norm = Norm("norm", config)
        self.query = Linear("query", width, all_heads, bias, config)
        self.key = Linear("key", width, shared_heads, bias, config)
        self.value = Linear("value", width, shared_heads, bias, config)
        self.out = Linear("out", all_heads, width, config.output_bias, config)

    def keys_values(self, inputs: tf.Tensor, rotation: Rotation | None = None) -> KeysValues:
        """Returns the keys and values of `inputs` [B, L, D]."""
        keys, values = self._split_heads(self.key(inputs)), self._split_heads(self.value(inputs))
        return KeysValues(_rotate(keys, rotation), values)

    def attend(
        self,
        inputs: tf.Tensor,
        sources: list[tuple[KeysValues, tf.Tensor]],
        rotation: Rotation | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Attends from `inputs` [B, M, D] to all the sources at once, each with its bias.

        It returns the output [B, M, D], and the heads' mean weights on the first source [B, M, L].
        """
        config = self.config
        queries = _rotate(self._split_heads(self.query(inputs)), rotation)
        if config.scaled_attention:
            queries /= math.sqrt(config.head_width)
        # The heads that share keys are stacked as more positions, so the keys are not repeated.
        queries = _regroup(queries, config.key_value_heads)
        scores = [
            _regroup(tf.matmul(queries, source.keys, transpose_b=True), config.heads) + bias
            for source, bias in sources
        ]
        lengths = [_size(each, -1) for each in scores]
        weights = tf.split(tf.nn.softmax(tf.concat(scores, -1)), lengths, -1)
        context = tf.add_n(
            [
                tf.matmul(_regroup(part, config.key_value_heads), source.values)
                for part, (source, _) in zip(weights, sources, strict=True)
            ]
        )
        context = tf.transpose(_regroup(context, config.heads), [0, 2, 1, 3])
        shape = _size(inputs, 0), _size(inputs, 1), config.heads * config.head_width
        return self.out(tf.reshape(context, shape)), tf.reduce_mean(weights[0], 1)

    def _split_heads(self, inputs: tf.Tensor) -> tf.Tensor:
        """Turns [B, M, heads × C] into [B, heads, M, C]."""
        width = self.config.head_width
        shape = _size(inputs, 0), _size(inputs, 1), inputs.shape[2] // width, width
        return tf.transpose(tf.reshape(inputs, shape), [0, 2, 1, 3])


class Block(_Composite):
    """Self-attention, any cross-attention, and a feed-forward layer, each with a residual sum."""

    def build(self, input_shape: None) -> None:
        self.self_attention = Attention("self_attention", self.config)
        if self.config.cross_attention:
            self.cross_attention = Attention("cross_attention", self.config)
        self.feed_forward = FeedForward("feed_forward", self.config)

    def forward(
        self,
        states: tf.Tensor,
        visibility: Visibility,
        memory: KeysValues | None,
        cache: KeysValues | None,
        dropout: Dropout,
        stream: int,
    ) -> tuple[tf.Tensor, KeysValues, tf.Tensor]:
        """Returns the new states, the keys and values, and the weights on any memory."""
        norm_first = self.config.norm_first

        def before(layer: Attention | FeedForward, states: tf.Tensor) -> tf.Tensor:
            return layer.norm(states) if norm_first else states

        def after(layer: Attention | FeedForward, total: tf.Tensor) -> tf.Tensor:
            return total if norm_first else layer.norm(total)

        layer, inputs = self.self_attention, before(self.self_attention, states)
        own = layer.keys_values(inputs, visibility.rotation)
        if cache is not None:
            own = _write(cache, own, visibility.first_slot)
        sources = [(own, visibility.bias)]
        if memory is not None and not self.config.cross_attention:
            sources.insert(0, (memory, visibility.memory_bias))
        change, weights = layer.attend(inputs, sources, visibility.rotation)
        states = after(layer, states + dropout.units(change, stream))

        if self.config.cross_attention:
            assert memory is not None
            layer, inputs = self.cross_attention, before(self.cross_attention, states)
            change, weights = layer.attend(inputs, [(memory, visibility.memory_bias)])
            states = after(layer, states + dropout.units(change, stream + 1))

        change = self.feed_forward(before(self.feed_forward, states))
        return after(self.feed_forward, states + dropout.units(change, stream + 2)), own, weights


class Stack(_Composite):
    """A sequence of blocks, and one more norm: last if the blocks normalize first, else first."""

    def build(self, input_shape: None) -> None:
        self.blocks = [Block(f"block_{index}", self.config) for index in range(self.config.layers)]
        self.norm = Norm("norm", self.config)

    def forward(
        self,
        embedded: tf.Tensor,
        visibility: Visibility,
        memory: list[KeysValues] | None = None,
        cache: list[KeysValues] | None = None,
        dropout: Dropout = NO_DROPOUT,
        first_stream: int = 0,
    ) -> StackOutput:
        """Runs the blocks on `embedded` [B, M, D].

        Args:
            embedded: The positions' embeddings.
            visibility: What each of them attends to.
            memory: Each block's keys and values of a text that came before. A block reads them by
                cross-attention if it has that, and otherwise by its self-attention.
            cache: Each block's keys and values of earlier calls, with free slots for these.
            dropout: It applies to each sublayer's output.
            first_stream: The first of the random streams that dropout takes, three for each block.
        """
        states = embedded if self.config.norm_first else self.norm(embedded)
        new_cache, weights = [], []
        for index, block in enumerate(self.blocks):
            states, own, block_weights = block.forward(
                states,
                visibility,
                memory[index] if memory else None,
                cache[index] if cache else None,
                dropout,
                first_stream + _SUBLAYERS * index,
            )
            new_cache.append(own)
            weights.append(block_weights)
        states = self.norm(states) if self.config.norm_first else states
        return StackOutput(states, new_cache, tf.add_n(weights) / len(weights) if memory else None)

    def empty_cache(self, batch_size: int | tf.Tensor, slots: int | tf.Tensor) -> list[KeysValues]:
        """Returns a cache with room for so many positions of each example."""
        shape = batch_size, self.config.key_value_heads, slots, self.config.head_width
        return [KeysValues(tf.zeros(shape), tf.zeros(shape)) for _ in self.blocks]


def _write(cache: KeysValues, new: KeysValues, first_slot: tf.Tensor) -> KeysValues:
    """Returns the cache with `new` in consecutive slots. The scatter works in place."""
    axes = [tf.range(_size(new.keys, axis)) for axis in range(3)]
    rows, heads, slots = tf.meshgrid(*axes, indexing="ij")
    indices = tf.stack([rows, heads, first_slot + slots], -1)
    return KeysValues(
        tf.tensor_scatter_nd_update(cache.keys, indices, new.keys),
        tf.tensor_scatter_nd_update(cache.values, indices, new.values),
    )


def _rotate(heads: tf.Tensor, rotation: Rotation | None) -> tf.Tensor:
    """Applies any rotary position embeddings (Su et al. 2021), which pair unit i with i + C / 2."""
    if rotation is None:
        return heads
    (first, second), (cos, sin) = tf.split(heads, 2, -1), rotation
    return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)


def _regroup(heads: tf.Tensor, count: int) -> tf.Tensor:
    """Reshapes [B, heads, M, W] to `count` heads, by moving heads to or from the positions."""
    if heads.shape[1] == count:
        return heads
    positions = _size(heads, 2) * heads.shape[1] // count
    return tf.reshape(heads, [_size(heads, 0), count, positions, _size(heads, 3)])


def _size(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    """Returns an axis's length, as a number if it is known while tracing."""
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]
