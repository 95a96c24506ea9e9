"""Rollouts: the model writes summaries, each feeding on its own words until its own STOP.

Beam search over many articles at once: one pure step, driven by `tf.while_loop`.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.nn.dropout import Seeds, draw
from tfrl.nn.ops import along_last_axis, scan
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, State, safe_log
from tfrl.text.vocabulary import PAD, START, STOP, UNK


class Rollout(NamedTuple):
    words: tf.Tensor  # [B, T] up to and with STOP, then PAD.
    taken: tf.Tensor  # [B, T] each word's place among its candidates.
    candidates: tf.Tensor  # [B, T, K] likeliest first.
    probabilities: tf.Tensor  # [B, T, K] under the model.
    outputs: tf.Tensor  # [B, T, H] the decoder's.

    @property
    def log_policy(self) -> tf.Tensor:
        """log π: the candidates' probabilities, renormalised."""
        return tf.nn.log_softmax(safe_log(self.probabilities))

    @property
    def lengths(self) -> tf.Tensor:
        return tf.math.count_nonzero(self.words != PAD, 1, dtype=tf.int32)


def is_writable(size: tf.Tensor) -> tf.Tensor:
    """Returns which of `size` ids a summary may contain or end with, [size]."""
    ids = tf.range(size)
    return (ids != UNK) & (ids != PAD) & (ids != START)


def candidate_count(model: Seq2Seq, wanted: int) -> int:
    """No more than the writable words that every article has."""
    return min(wanted, model.vocab_size - STOP)


def likeliest(probabilities: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Of the writable words: probabilities and ids. [B, N, V + S] -> [B, N, K] each."""
    return top_k(tf.where(is_writable(tf.shape(probabilities)[-1]), probabilities, -1.0), count)


def roll_out(
    model: Seq2Seq,
    memory: Memory,
    candidates: int,
    noise: tf.Tensor,
    prefix: tf.Tensor | None = None,
) -> Rollout:
    """Each word is sampled from the K likeliest.

    noise: uniform on [0, 1), [B, T]; an example's sample depends on its own row alone.
    Where `prefix` [B, T] is not PAD, its word is written instead, and `taken` means nothing.
    """
    count = candidate_count(model, candidates)

    def step(carried: tuple[State, tf.Tensor], inputs: Any) -> Any:
        (state, previous), (chance, forced) = carried, inputs
        state, output = model.decode_step(memory, state, previous[:, None])
        everything = model.probs(memory, output)
        probabilities, words = (x[:, 0] for x in likeliest(everything, count))
        cumulative = tf.cumsum(probabilities, -1)
        passed = cumulative[:, :-1] <= chance[:, None] * cumulative[:, -1:]
        taken = tf.math.count_nonzero(passed, -1, dtype=tf.int32)
        word = tf.where(forced == PAD, tf.gather(words, taken, batch_dims=1), forced)
        word = _unless_ended(previous, word)
        return (state, word), Rollout(word, taken, words, probabilities, output.hidden[:, 0])

    prefix = tf.fill(tf.shape(noise), PAD) if prefix is None else prefix
    start = model.initial_state(memory, 1, tf.shape(noise)[1]), tf.fill(tf.shape(noise)[:1], START)
    _, steps = scan(step, start, (tf.transpose(noise), tf.transpose(prefix)))
    return Rollout(*(tf.experimental.numpy.swapaxes(x, 0, 1) for x in steps))


def sample(
    model: Seq2Seq, memory: Memory, drawn: int, greedy: bool, steps: int, seeds: Seeds
) -> tf.Tensor:
    """Summaries drawn from all the writable words, then perhaps the greedy one. [B, N, T]."""

    def step(carried: tuple[State, tf.Tensor], time: tf.Tensor) -> Any:
        state, previous = carried
        state, output = model.decode_step(memory, state, previous)
        p = model.probs(memory, output)
        p = tf.where(is_writable(tf.shape(p)[-1]), p, 0.0)
        best = [top_k(p[:, drawn:], 1)[1][..., 0]] if greedy else []
        word = _unless_ended(previous, tf.concat([draw(seeds, time, p[:, :drawn]), *best], 1))
        return (state, word), word

    first = tf.fill([tf.shape(memory.source)[0], drawn + greedy], START)
    start = model.initial_state(memory, drawn + greedy, steps), first
    return tf.transpose(scan(step, start, tf.range(steps))[1], [1, 2, 0])


def _unless_ended(previous: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
    return tf.where((previous == STOP) | (previous == PAD), PAD, word)


_DEAD = float("-inf")


class BeamResult(NamedTuple):
    words: tf.Tensor  # [B, T] without STOP, then PAD.
    score: tf.Tensor  # [B] log P / length ** length_penalty, counting START and STOP.


class Beam(NamedTuple):
    length: tf.Tensor  # [] words in each live hypothesis.
    state: State
    words: tf.Tensor  # [B, N, T]
    totals: tf.Tensor  # [B, N] summed log-probabilities, best first; −∞ marks an empty slot.
    finished: tf.Tensor  # [B] how many hypotheses have reached STOP.
    best_finished: BeamResult
    best_live: BeamResult


def beam_search(model: Seq2Seq, memory: Memory, config: DecodingConfig) -> BeamResult:
    """The best finished hypothesis of each article, or without one its best unfinished."""

    def advance(beam: Beam) -> tuple[Beam]:
        state, _, probabilities = decode_step(model, memory, beam)
        # At most N extensions are STOP, so the best 2N hold all that the walk can reach.
        each = min(2 * config.beam_size, probabilities.shape[-1] or model.vocab_size + 1)
        best, words = top_k(without_forbidden(probabilities, beam, memory.source, config), each)
        return (extend(beam, state, words, masked_log(best), config.length_penalty),)

    (beam,) = tf.while_loop(
        lambda b: should_continue(b, config), advance, (start(model, memory, config),)
    )
    return outcome(beam)


def should_continue(beam: Beam, config: DecodingConfig) -> tf.Tensor:
    is_open = (beam.finished < config.beam_size) & (beam.totals[:, 0] > _DEAD)
    return (beam.length < config.lengths.max_dec_steps) & tf.reduce_any(is_open)


def outcome(beam: Beam) -> BeamResult:
    return _choose(beam.finished > 0, beam.best_finished, beam.best_live)


def decode_step(
    model: Seq2Seq, memory: Memory, beam: Beam
) -> tuple[State, DecoderOutput, tf.Tensor]:
    """Each hypothesis's next state, and its next word's distribution."""
    state, output = model.decode_step(memory, beam.state, _recent(beam, 1))
    return state, output, model.probs(memory, output)


def masked_log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.where(probabilities > 0, safe_log(probabilities), _DEAD)


def extend(
    beam: Beam, state: State, words: tf.Tensor, gains: tf.Tensor, length_penalty: float
) -> Beam:
    """Walk the extensions from the best down, until N are live or N have finished in all.

    words, and what each adds to its hypothesis's total: [B, N, K].
    """
    _, size, each = words.shape
    totals = beam.totals[..., None] + gains
    totals, ranking = tf.math.top_k(tf.reshape(totals, [-1, size * each]), min(2, each) * size)
    parents = ranking // each
    words = _pick(tf.reshape(words, [-1, size * each]), ranking)

    stops = (words == STOP) & (totals > _DEAD)
    lives = (words != STOP) & (totals > _DEAD)
    reached = (_count_before(lives) < size) & (beam.finished[:, None] + _count_before(stops) < size)
    stops, lives = stops & reached, lives & reached
    tokens = tf.cast(beam.length + 2, tf.float32) ** length_penalty

    first_stop = tf.argmax(tf.cast(stops, tf.int32), -1)
    ended = BeamResult(
        _pick(beam.words, _pick(parents, first_stop)), _pick(totals, first_stop) / tokens
    )
    improves = tf.reduce_any(stops, -1) & (ended.score > beam.best_finished.score)

    totals, kept = tf.math.top_k(tf.where(lives, totals, _DEAD), size)
    parents = _pick(parents, kept)
    at_end = tf.range(beam.words.shape[2]) == beam.length
    extended = tf.where(at_end, _pick(words, kept)[..., None], _pick(beam.words, parents))
    leader = BeamResult(extended[:, 0], totals[:, 0] / tokens)
    return Beam(
        length=beam.length + 1,
        state=tf.nest.map_structure(lambda x: _pick(x, parents), state),
        words=extended,
        totals=totals,
        finished=beam.finished + tf.reduce_sum(tf.cast(stops, tf.int32), -1),
        best_finished=_choose(improves, ended, beam.best_finished),
        best_live=_choose(leader.score > _DEAD, leader, beam.best_live),
    )


def top_k(values: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`tf.math.top_k` for [B, N, V], on two axes, which is what XLA's CPU kernel takes."""
    best, indices = tf.math.top_k(tf.reshape(values, [-1, tf.shape(values)[-1]]), k)
    shape = [-1, values.shape[1], k]
    return tf.reshape(best, shape), tf.reshape(indices, shape)


def start(model: Seq2Seq, memory: Memory, config: DecodingConfig) -> Beam:
    size, steps = config.beam_size, config.lengths.max_dec_steps
    batch = tf.shape(memory.source)[0]
    nothing = BeamResult(tf.fill([batch, steps], PAD), tf.fill([batch], _DEAD))
    return Beam(
        length=tf.constant(0),
        state=model.initial_state(memory, size, steps),
        words=tf.fill([batch, size, steps], PAD),
        totals=tf.tile([[0.0] + [_DEAD] * (size - 1)], [batch, 1]),
        finished=tf.zeros([batch], tf.int32),
        best_finished=nothing,
        best_live=nothing,
    )


def without_forbidden(
    probabilities: tf.Tensor, beam: Beam, source: tf.Tensor, config: DecodingConfig
) -> tf.Tensor:
    """Zero for special tokens, for an early STOP and for the repeats that `config` avoids."""
    size = tf.shape(probabilities)[-1]
    shortest = min(config.min_dec_steps, config.lengths.max_dec_steps - 1)
    allowed = is_writable(size) & ((tf.range(size) != STOP) | (beam.length >= shortest))
    probabilities = tf.where(allowed, probabilities, 0.0)
    blocked = []
    if config.avoid_trigrams and config.lengths.max_dec_steps >= 4:
        blocked.append(_trigram_repeats(beam))
    if config.avoid_repeats:
        blocked.append(_immediate_repeats(beam, source))
    if not blocked:
        return probabilities
    words = tf.concat(blocked, -1)
    zeros = tf.zeros_like(words, tf.float32)
    return tf.tensor_scatter_nd_update(probabilities, along_last_axis(words), zeros)


def _trigram_repeats(beam: Beam) -> tf.Tensor:
    """The words that would repeat a trigram, and PAD elsewhere. [B, N, T - 2]."""
    first, second, third = beam.words[..., :-2], beam.words[..., 1:-1], beam.words[..., 2:]
    repeats = (first == _recent(beam, 2)[..., None]) & (second == _recent(beam, 1)[..., None])
    return tf.where(repeats, third, PAD)


def _immediate_repeats(beam: Beam, source: tf.Tensor) -> tf.Tensor:
    """The words that would complete "a a" and "a b a b", or PAD for each. [B, N, 2]."""
    last, second, third = (_recent(beam, back) for back in (1, 2, 3))
    doubles = ~_article_has(source, [last, last])
    doubles_pair = (third == last) & ~_article_has(source, [last, second, last, second])
    return tf.stack([tf.where(doubles, last, PAD), tf.where(doubles_pair, second, PAD)], -1)


def _article_has(source: tf.Tensor, phrase: list[tf.Tensor]) -> tf.Tensor:
    """Whether each article [B, S] has its hypotheses' phrases, given as words [B, N] in turn."""
    padded = tf.pad(source, [[0, 0], [0, len(phrase)]], constant_values=PAD)[:, None]
    matches = [
        padded[..., place : place - len(phrase)] == word[..., None]
        for place, word in enumerate(phrase)
    ]
    return tf.reduce_any(tf.reduce_all(tf.stack(matches), 0), -1)


def _recent(beam: Beam, back: int) -> tf.Tensor:
    """Each hypothesis's word `back` places from its end, or START. [B, N]."""
    word = tf.gather(beam.words, tf.maximum(beam.length - back, 0), axis=2)
    return tf.where(beam.length >= back, word, START)


def _count_before(flags: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(flags, tf.int32), -1, exclusive=True)


def _pick(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, indices, axis=1, batch_dims=1)


def _choose(condition: tf.Tensor, yes: BeamResult, no: BeamResult) -> BeamResult:
    return BeamResult(
        tf.where(condition[:, None], yes.words, no.words), tf.where(condition, yes.score, no.score)
    )
