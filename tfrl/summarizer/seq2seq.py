"""What training, search, evaluation and export know of a network and of its tokenizer.

`SummarizerRun.build_model` builds a run's network. The pointer-generator's tokenizer is
`data.WordTokenizer`, and a pretrained model's is `subwords.SubwordTokenizer`.

In shapes, B is the batch, S the article's tokens, T the summary's, M either steps or hypotheses,
K the candidates of a step, H the decoder's width, and V the number of ids that can be written.
Ids 0 to 3 are UNK, PAD, START and STOP.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import keras
import tensorflow as tf

from tfrl.nn.dropout import NO_DROPOUT, Dropout
from tfrl.text.detokenizer import Summaries
from tfrl.text.examples import Example
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, STOP

State = Any  # A `SplitState`, or a nest of tensors [B, M, ...] with an entry for each hypothesis.
Memory = Any  # A network's own named tuple of tensors. Others read only its `source`, ids [B, S].

FIRST_TOKEN = STOP + 1  # The first id that stands for text.
_HIDDEN_STREAM = 3  # A network's own uses of dropout take other random streams.
_SMALLEST_PROBABILITY = 1e-15


class DecoderOutput(NamedTuple):
    """The decoder's result at M steps or for M hypotheses, from which `probs` follows."""

    hidden: tf.Tensor  # [B, M, H], which is also the critic's state.
    attention: tf.Tensor  # [B, M, S]
    extras: Any = ()  # The network's own nest of tensors [B, M, ...], which only it reads.

    def with_dropout(self, dropout: Dropout) -> "DecoderOutput":
        """Returns a copy with dropout applied to `hidden`."""
        return self._replace(hidden=dropout.units(self.hidden, _HIDDEN_STREAM))


class SplitState(NamedTuple):
    """A decoder's state, of which beam search reorders only a part."""

    own: Any  # A nest of tensors [B, M, ...], with an entry for each hypothesis.
    shared: Any  # Any nest of tensors, such as a cache that is too large to copy at every step.


class EncodedBatch(NamedTuple):
    """A `Batch` with its articles' states, for a network that `EncodesAhead`."""

    source: tf.Tensor
    target: tf.Tensor
    states: tf.Tensor  # [B, L, W] at the L positions of an article and its prompt.


class Seq2Seq(Protocol):
    """A network that can be trained and decoded as a summarizer. It is also a built `keras.Model`.

    Every method must compile with XLA, and none may change a variable.
    """

    vocab_size: int  # A network that copies may also write an article's ids beyond this.
    hidden_size: int  # H

    @property
    def variables(self) -> list[keras.Variable]:
        """All the weights. A checkpoint stores those that `networks.checkpointed` picks."""

    @property
    def trainable_variables(self) -> list[keras.Variable]: ...

    def count_params(self) -> int: ...

    def encode(self, batch: Batch, dropout: Dropout = NO_DROPOUT) -> Memory:
        """Encodes the articles, once for all their hypotheses. It does not read the targets."""

    def decode(
        self, memory: Memory, targets: list[tf.Tensor], dropout: Dropout = NO_DROPOUT
    ) -> list[DecoderOutput]:
        """Returns the outputs before each token of each target [B, T], by teacher forcing.

        An output at a target's padding is finite, but means nothing.
        """

    def initial_state(self, memory: Memory, hypotheses: int, max_steps: int | tf.Tensor) -> State:
        """Returns the state from which each article's hypotheses start."""

    def decode_step(
        self, memory: Memory, state: State, previous_ids: tf.Tensor
    ) -> tuple[State, DecoderOutput]:
        """Advances each hypothesis by its last token [B, M], which at first is START."""

    def probs(self, memory: Memory, output: DecoderOutput) -> tf.Tensor:
        """Returns the next token's whole distribution, [B, M, V]."""

    def log_probs(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, mask: tf.Tensor
    ) -> tf.Tensor:
        """Returns the log-probabilities of `ids` [B, M, K] as the next token, [B, M, K].

        Where `mask` [B, M] is false, the result is finite and means nothing. A target can have ids
        from `vocab_size` on, which a network that cannot copy takes for UNK.
        """

    def auxiliary_losses(self, output: DecoderOutput, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the network's own losses along a target, each [B], by the name of its metric.

        `mask` [B, T] is false at padding. Training weights each loss by --cov_loss_wt.
        """


@runtime_checkable
class TakesEmbeddings(Protocol):
    """A network whose decoder can be fed a mixture of tokens, as scheduled sampling requires."""

    embedding: keras.Variable  # [vocab_size, E]

    def embed(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the embeddings [..., E] of `ids`."""

    def decode_embedded(
        self, memory: Memory, state: State, previous: tf.Tensor
    ) -> tuple[State, DecoderOutput]:
        """Does what `decode_step` does, given the last tokens' embeddings [B, M, E]."""


@runtime_checkable
class Copies(Protocol):
    """A network that chooses between generating a token and copying one from the article."""

    def p_gen(self, output: DecoderOutput) -> tf.Tensor:
        """Returns the probability of generating, [B, M, 1]."""

    def without_copying(self, output: DecoderOutput) -> DecoderOutput:
        """Returns the output whose distribution is the generator's alone."""


@runtime_checkable
class EncodesAhead(Protocol):
    """A network whose `encode` also takes an `EncodedBatch`, and then skips most of its work."""

    def article_states(self, source: tf.Tensor) -> tf.Tensor:
        """Returns the states [B, L, W] of articles [B, S], where L − S is the same for any S."""


@runtime_checkable
class ScoresCandidates(Protocol):
    """A network that can score some tokens without computing its whole distribution."""

    def candidate_logits(self, output: DecoderOutput, ids: tf.Tensor) -> tf.Tensor:
        """Returns the log-probabilities of `ids` [B, M, K], plus any one number for each [B, M]."""


class Tokenizer(Protocol):
    """Turns texts into a network's ids, and the ids that it writes into text.

    A *piece* is a token as the text spells it. Tensors of pieces are padded with "".
    `pretokenized` text was split at its spaces by another tool, as in the originals' .bin files.
    """

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_batch_tokens(self) -> int | None:
        """The most article and summary tokens that its network should decode at once, if any."""

    def tokenize(self, examples: Sequence[Example], pretokenized: bool = False) -> TokenizedCorpus:
        """Splits the articles and their summaries into pieces."""

    def encode(
        self, articles: tf.Tensor, summaries: tf.Tensor, pretokenized: bool = False
    ) -> Batch:
        """Returns the ids of articles' pieces [B, S] and of their summaries' pieces [B, T]."""

    def detokenize(
        self, articles: tf.Tensor, source: tf.Tensor, ids: tf.Tensor, pretokenized: bool = False
    ) -> Summaries:
        """Returns the text of `ids` [B, T], which may end in STOP and padding.

        `articles` and `source` [B, S] are the pieces and the ids of the summarized articles.
        """

    def spell(self, article: tf.Tensor, pretokenized: bool = False) -> list[str]:
        """Returns the text of each of an article's pieces [S], with any space before it."""

    def token_names(
        self, article: tf.Tensor, source: tf.Tensor, pretokenized: bool = False
    ) -> dict[int, str]:
        """Returns a label for each id that a summary of one article [S] can have."""

    def match_ids(self, ids: tf.Tensor) -> tf.Tensor:
        """Maps the ids that a reward takes as equal, such as one word's cases, to one id."""

    def public_ids(self, ids: Sequence[int]) -> list[int]:
        """Returns a summary's ids, which may end in STOP, as a user's reward gets them."""

    def save(self, folder: Path) -> None:
        """Writes the tokenizer's files into a run's folder."""


def p_gen(model: Seq2Seq, output: DecoderOutput) -> tf.Tensor:
    """Returns the probability of generating rather than copying, [B, M, 1], for any network."""
    if isinstance(model, Copies):
        return model.p_gen(output)
    return tf.ones_like(output.hidden[..., :1])


def target_log_probs(
    model: Seq2Seq, memory: Memory, output: DecoderOutput, target: tf.Tensor
) -> tf.Tensor:
    """Returns the log-probability of each token of `target` [B, T], given the outputs along it."""
    return model.log_probs(memory, output, target[..., None], target != PAD)[..., 0]


def candidate_logits(
    model: Seq2Seq, memory: Memory, output: DecoderOutput, ids: tf.Tensor, mask: tf.Tensor
) -> tf.Tensor:
    """Returns logits [B, M, K] whose softmax is the distribution renormalised over `ids`."""
    if isinstance(model, ScoresCandidates):
        return model.candidate_logits(output, ids)
    return model.log_probs(memory, output, ids, mask)


def mean_over_tokens(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns each row's mean [B] of the `values` [B, T] at which `mask` is true."""
    weights = tf.cast(mask, tf.float32)
    return tf.reduce_sum(weights / tf.reduce_sum(weights, 1, keepdims=True) * values, 1)


def shift_right(ids: tf.Tensor) -> tf.Tensor:
    """Returns the decoder's inputs for time-major `ids` [T, ...]: START, then all but the last."""
    return tf.concat([tf.zeros_like(ids[:1]) + START, ids[:-1]], 0)


def safe_log(probs: tf.Tensor) -> tf.Tensor:
    """Returns a logarithm that is finite at zero."""
    return tf.math.log(probs + _SMALLEST_PROBABILITY)
