"""The ways in which a network writes summaries: sampling, and beam search.

Each is one loop that XLA can compile, over a whole batch of articles. In shapes, B is the batch,
N an article's samples or hypotheses, T the steps, K a step's candidates, and V the ids.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.nn.dropout import Seeds, draw
from tfrl.nn.ops import along_last_axis, scan
from tfrl.summarizer.config import DecodingConfig, OutputConfig
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, SplitState, State, safe_log
from tfrl.text.vocabulary import PAD, START, STOP, UNK

_Carry = tuple[State, tf.Tensor]  # A sampling loop's state, and its last tokens.
_DEAD = float("-inf")  # The score of an empty slot in a beam, and of a forbidden token.
_LOWEST_LOG_PROBABILITY, _BISECTIONS = -32.0, 22


class Rollout(NamedTuple):
    """One sampled summary of each article, with the candidates that each step chose among."""

    words: tf.Tensor  # [B, T] ids up to and including STOP, then PAD.
    taken: tf.Tensor  # [B, T] each token's index among its candidates.
    candidates: tf.Tensor  # [B, T, K] with the most probable first.
    probs: tf.Tensor  # [B, T, K] of the candidates, under the model.
    hidden: tf.Tensor  # [B, T, H] the decoder's outputs.

    @property
    def log_policy(self) -> tf.Tensor:
        """log π [B, T, K], where π is the candidates' probabilities, renormalised."""
        return tf.nn.log_softmax(safe_log(self.probs))

    @property
    def lengths(self) -> tf.Tensor:
        """Each summary's tokens, STOP included, [B]."""
        return tf.math.count_nonzero(self.words != PAD, 1, dtype=tf.int32)


class BeamResult(NamedTuple):
    """One summary of each article, with its score. Several have one more axis, after B."""

    words: tf.Tensor  # [B, T] ids without STOP, then PAD.
    score: tf.Tensor  # [B] log P / length ** length_penalty, counting START and STOP.


class Beam(NamedTuple):
    """The state of a beam search between two steps."""

    length: tf.Tensor  # [] the tokens in each live hypothesis.
    state: State
    words: tf.Tensor  # [B, N, T] the live hypotheses.
    log_probs: tf.Tensor  # [B, N] their summed log-probabilities, best first.
    finished: tf.Tensor  # [B] how many hypotheses have reached STOP.
    best_finished: BeamResult  # Each article's best few, best first, as is the next.
    best_live: BeamResult


class SearchRules(NamedTuple):
    """The settings of a search or of sampling, as Python values or as scalar tensors.

    A `DecodingConfig` fixes a program's shapes. Rules that are tensors may narrow its beam, shorten
    its summaries and change everything else, so that one compiled program serves many settings.
    """

    beam_size: Any
    max_steps: Any
    min_steps: Any
    length_penalty: Any
    avoid_trigrams: Any
    avoid_repeats: Any
    patient_search: Any
    temperature: Any
    top_p: Any

    @classmethod
    def of(cls, config: DecodingConfig, outputs: OutputConfig | None = None) -> "SearchRules":
        outputs, steps = outputs or OutputConfig(), config.lengths.max_dec_steps
        return cls(
            beam_size=max(config.beam_size, outputs.num_outputs),
            max_steps=steps,
            min_steps=min(config.min_dec_steps, steps - 1),
            length_penalty=float(config.length_penalty),
            avoid_trigrams=config.avoid_trigrams,
            avoid_repeats=config.avoid_repeats,
            patient_search=config.patient_search,
            temperature=float(outputs.temperature or 1),
            top_p=float(outputs.top_p),
        )

    def as_arguments(self) -> "SearchRules":
        """Returns the rules as arrays, which a compiled function takes as tensors."""
        dtypes = {bool: np.bool_, int: np.int32, float: np.float32}
        return SearchRules(*(np.array(value, dtypes[type(value)]) for value in self))


def is_writable(size: tf.Tensor) -> tf.Tensor:
    """Returns which of `size` ids a summary may contain or end with, [size]."""
    ids = tf.range(size)
    return (ids != UNK) & (ids != PAD) & (ids != START)


def candidate_count(model: Seq2Seq, wanted: int) -> int:
    """Returns `wanted`, limited to the number of ids that are writable for every article."""
    return min(wanted, model.vocab_size - STOP)


def top_k(values: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `tf.math.top_k` of [B, N, V], computed on two axes, as XLA's CPU kernel needs."""
    best, indices = tf.math.top_k(tf.reshape(values, [-1, tf.shape(values)[-1]]), k)
    shape = [-1, values.shape[1], k]
    return tf.reshape(best, shape), tf.reshape(indices, shape)


def top_candidates(probs: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the probabilities and the ids of the most probable writable tokens, [B, N, K]."""
    return top_k(tf.where(is_writable(tf.shape(probs)[-1]), probs, -1.0), count)


def roll_out(
    model: Seq2Seq,
    memory: Memory,
    candidates: int,
    noise: tf.Tensor,
    prefix: tf.Tensor | None = None,
) -> Rollout:
    """Samples one summary of each article, drawing each token from the top `candidates`.

    `noise` [B, T] is uniform on [0, 1), and an example's sample depends on its own row alone.
    Where `prefix` [B, T] is not PAD, its token is written instead, and `taken` means nothing.
    """
    count = candidate_count(model, candidates)

    def step(carry: _Carry, inputs: tuple[tf.Tensor, tf.Tensor]) -> tuple[_Carry, Rollout]:
        (state, previous), (noise_t, forced) = carry, inputs
        state, output = model.decode_step(memory, state, previous[:, None])
        probs, ids = (x[:, 0] for x in top_candidates(model.probs(memory, output), count))
        cumulative = tf.cumsum(probs, -1)
        passed = cumulative[:, :-1] <= noise_t[:, None] * cumulative[:, -1:]
        taken = tf.math.count_nonzero(passed, -1, dtype=tf.int32)
        token = tf.where(forced == PAD, tf.gather(ids, taken, batch_dims=1), forced)
        token = _pad_after_stop(previous, token)
        return (state, token), Rollout(token, taken, ids, probs, output.hidden[:, 0])

    prefix = tf.fill(tf.shape(noise), PAD) if prefix is None else prefix
    start = model.initial_state(memory, 1, tf.shape(noise)[1]), tf.fill(tf.shape(noise)[:1], START)
    _, steps = scan(step, start, (tf.transpose(noise), tf.transpose(prefix)))
    return Rollout(*(tf.experimental.numpy.swapaxes(x, 0, 1) for x in steps))


def sample(
    model: Seq2Seq, memory: Memory, samples: int, greedy: bool, steps: int, seeds: Seeds
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns summaries drawn from all writable tokens, then the greedy one if asked.

    It also returns each token's log-probability among the writable ones. Both are [B, N, T].
    """

    def step(carry: _Carry, time: tf.Tensor) -> tuple[_Carry, tuple[tf.Tensor, tf.Tensor]]:
        state, previous = carry
        state, output = model.decode_step(memory, state, previous)
        probs = model.probs(memory, output)
        probs = tf.where(is_writable(tf.shape(probs)[-1]), probs, 0.0)
        best = [top_k(probs[:, samples:], 1)[1][..., 0]] if greedy else []
        tokens = tf.concat([draw(seeds, time, probs[:, :samples]), *best], 1)
        log_policy = safe_log(tf.gather(probs, tokens, batch_dims=2) / tf.reduce_sum(probs, -1))
        tokens = _pad_after_stop(previous, tokens)
        return (state, tokens), (tokens, log_policy)

    hypotheses = samples + 1 if greedy else samples
    first = tf.fill([tf.shape(memory.source)[0], hypotheses], START)
    start = model.initial_state(memory, hypotheses, steps), first
    words, log_policy = scan(step, start, tf.range(steps))[1]
    return tf.transpose(words, [1, 2, 0]), tf.transpose(log_policy, [1, 2, 0])


def sample_outputs(
    model: Seq2Seq,
    memory: Memory,
    config: DecodingConfig,
    outputs: OutputConfig,
    seeds: Seeds,
    rules: SearchRules | None = None,
) -> BeamResult:
    """Returns --num_outputs samples of each article, which obey the same limits as a search."""
    count, rules = outputs.num_outputs, rules or SearchRules.of(config, outputs)

    def step(beam: Beam, is_live: tf.Tensor) -> tuple[Beam, tf.Tensor]:
        state, _, probs = decode_step(model, memory, beam)
        allowed = mask_forbidden(probs, beam, memory.source, rules)
        weights = tf.nn.softmax(masked_log(allowed) / rules.temperature)
        tokens = draw(seeds, beam.length, nucleus(weights, rules.top_p))
        tokens = tf.where(tf.reduce_any(allowed > 0, -1), tokens, STOP)
        gains = tf.where(is_live, safe_log(tf.gather(probs, tokens, batch_dims=2)), 0.0)
        is_live &= tokens != STOP
        is_written = is_live[..., None] & (tf.range(beam.words.shape[2]) == beam.length)
        words = tf.where(is_written, tokens[..., None], beam.words)
        beam = beam._replace(length=beam.length + 1, state=state, words=words)
        return beam._replace(log_probs=beam.log_probs + gains), is_live

    def should_go_on(beam: Beam, is_live: tf.Tensor) -> tf.Tensor:
        return (beam.length < rules.max_steps) & tf.reduce_any(is_live)

    # The samples are the hypotheses of a beam that never reorders them.
    start = initial_beam(model, memory, dataclasses.replace(config, beam_size=count))
    start = start._replace(log_probs=tf.zeros_like(start.log_probs))
    all_live = tf.ones_like(start.log_probs, tf.bool)
    beam, is_live = tf.while_loop(should_go_on, step, (start, all_live))
    lengths = tf.math.count_nonzero(beam.words != PAD, -1, dtype=tf.float32)
    lengths += tf.where(is_live, 1.0, 2.0)
    return BeamResult(beam.words, beam.log_probs / lengths**rules.length_penalty)


def nucleus(probs: tf.Tensor, mass: float | tf.Tensor) -> tf.Tensor:
    """Zeroes all but the likeliest tokens that add up to `mass` (Holtzman et al. 2020).

    It finds their smallest probability by bisection, since sorting a vocabulary takes far longer.
    """
    if not tf.is_tensor(mass) and mass >= 1:
        return probs

    def halve(enough: tf.Tensor, too_high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (enough + too_high) / 2
        kept = tf.reduce_sum(tf.where(probs >= tf.exp(middle), probs, 0.0), -1, keepdims=True)
        return tf.where(kept >= mass, middle, enough), tf.where(kept >= mass, too_high, middle)

    zeros = tf.zeros_like(probs[..., :1])
    bounds = zeros + _LOWEST_LOG_PROBABILITY, zeros
    enough, _ = tf.while_loop(lambda *_: True, halve, bounds, maximum_iterations=_BISECTIONS)
    return tf.where((probs >= tf.exp(enough)) | (mass >= 1), probs, 0.0)


def _pad_after_stop(previous: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    return tf.where((previous == STOP) | (previous == PAD), PAD, tokens)


def beam_search(model: Seq2Seq, memory: Memory, config: DecodingConfig) -> BeamResult:
    """Returns each article's best finished hypothesis, or without one its best unfinished."""
    return first_output(n_best(model, memory, config, 1))


def n_best(
    model: Seq2Seq,
    memory: Memory,
    config: DecodingConfig,
    outputs: int,
    rules: SearchRules | None = None,
) -> BeamResult:
    """Returns each article's best `outputs` hypotheses, from a beam that is at least that wide."""
    config = dataclasses.replace(config, beam_size=max(config.beam_size, outputs))
    rules = rules or SearchRules.of(config)

    def step(beam: Beam) -> tuple[Beam]:
        state, _, probs = decode_step(model, memory, beam)
        # At most N extensions are STOP, so the best 2N hold all that `extend` can reach.
        count = min(2 * config.beam_size, probs.shape[-1] or model.vocab_size + 1)
        best, ids = top_k(mask_forbidden(probs, beam, memory.source, rules), count)
        return (extend(beam, state, ids, masked_log(best), rules),)

    start = initial_beam(model, memory, config, outputs)
    (beam,) = tf.while_loop(lambda beam: should_continue(beam, rules), step, (start,))
    return best_hypotheses(beam)


def initial_beam(model: Seq2Seq, memory: Memory, config: DecodingConfig, outputs: int = 1) -> Beam:
    """Returns a beam with one empty hypothesis for each article, which keeps `outputs` results."""
    size, steps = config.beam_size, config.lengths.max_dec_steps
    batch_size = tf.shape(memory.source)[0]
    no_result = BeamResult(
        tf.fill([batch_size, outputs, steps], PAD), tf.fill([batch_size, outputs], _DEAD)
    )
    return Beam(
        length=tf.constant(0),
        state=model.initial_state(memory, size, steps),
        words=tf.fill([batch_size, size, steps], PAD),
        log_probs=tf.tile([[0.0] + [_DEAD] * (size - 1)], [batch_size, 1]),
        finished=tf.zeros([batch_size], tf.int32),
        best_finished=no_result,
        best_live=no_result,
    )


def should_continue(beam: Beam, rules: SearchRules) -> tf.Tensor:
    """Returns whether steps are left, and some article's search is not over."""
    is_open = (beam.finished < rules.beam_size) & (beam.log_probs[:, 0] > _DEAD)
    return (beam.length < rules.max_steps) & tf.reduce_any(is_open)


def decode_step(
    model: Seq2Seq, memory: Memory, beam: Beam
) -> tuple[State, DecoderOutput, tf.Tensor]:
    """Returns each hypothesis's next state, its output, and its next token's distribution."""
    state, output = model.decode_step(memory, beam.state, _recent(beam, 1))
    return state, output, model.probs(memory, output)


def masked_log(probs: tf.Tensor) -> tf.Tensor:
    """Returns log-probabilities, with −∞ for the tokens that `mask_forbidden` has zeroed."""
    return tf.where(probs > 0, safe_log(probs), _DEAD)


def extend(beam: Beam, state: State, ids: tf.Tensor, gains: tf.Tensor, rules: SearchRules) -> Beam:
    """Returns the next beam. It takes extensions best first, until N are live or N have finished.

    `ids` [B, N, K] are each hypothesis's candidates, `gains` what each adds to the hypothesis's
    log-probability, and `state` is from `decode_step`.
    """
    _, size, count = ids.shape
    totals = tf.reshape(beam.log_probs[..., None] + gains, [-1, size * count])
    totals, ranking = tf.math.top_k(totals, min(2, count) * size)
    parents = ranking // count
    ids = _gather(tf.reshape(ids, [-1, size * count]), ranking)

    stops = (ids == STOP) & (totals > _DEAD)
    lives = (ids != STOP) & (totals > _DEAD)
    reached = _count_before(lives) < rules.beam_size
    reached &= beam.finished[:, None] + _count_before(stops) < rules.beam_size
    stops, lives = stops & reached, lives & reached
    normalizer = tf.cast(beam.length + 2, tf.float32) ** rules.length_penalty

    ended = BeamResult(_gather(beam.words, parents), tf.where(stops, totals / normalizer, _DEAD))
    outputs = beam.best_finished.score.shape[1]
    all_finished = _joined(beam.best_finished, ended)

    totals, kept = tf.math.top_k(tf.where(lives, totals, _DEAD), size)
    parents = _gather(parents, kept)
    at_end = tf.range(beam.words.shape[2]) == beam.length
    extended = tf.where(at_end, _gather(ids, kept)[..., None], _gather(beam.words, parents))
    leaders = BeamResult(extended[:, :outputs], totals[:, :outputs] / normalizer)
    best_finished = _top(all_finished, all_finished.score, outputs)
    finished = beam.finished + tf.reduce_sum(tf.cast(stops, tf.int32), -1)
    if rules.patient_search is not False:
        # A confident model's other hypotheses are poor ones, which often end before its best does.
        is_promising = (leaders.score[:, 0] > best_finished.score[:, 0]) & rules.patient_search
        finished = tf.where(is_promising, tf.minimum(finished, rules.beam_size - 1), finished)
    return Beam(
        length=beam.length + 1,
        state=_reorder(state, parents),
        words=extended,
        log_probs=totals,
        finished=finished,
        best_finished=best_finished,
        best_live=_where(leaders.score[:, :1] > _DEAD, leaders, beam.best_live),
    )


def _reorder(state: State, parents: tf.Tensor) -> State:
    """Gives each hypothesis the state of its parent, [B, N]."""
    if isinstance(state, SplitState):
        return state._replace(own=_reorder(state.own, parents))
    return tf.nest.map_structure(lambda x: _gather(x, parents), state)


def best_hypotheses(beam: Beam) -> BeamResult:
    """Returns each article's best finished hypotheses, and if they are too few its best unfinished.

    An article may have too few in all. The remaining results then have a score of −∞.
    """
    both = _joined(beam.best_finished, beam.best_live)
    count = both.score.shape[1]
    in_order = tf.where(both.score > _DEAD, 0.0, -count) - tf.range(count, dtype=tf.float32)
    best = _top(both, in_order, count // 2)
    return best._replace(words=tf.where(best.score[..., None] > _DEAD, best.words, PAD))


def first_output(results: BeamResult) -> BeamResult:
    """Returns the first of each article's several summaries."""
    return BeamResult(results.words[:, 0], results.score[:, 0])


def mask_forbidden(
    probs: tf.Tensor, beam: Beam, source: tf.Tensor, rules: SearchRules
) -> tf.Tensor:
    """Zeroes `probs` [B, N, V] at special tokens, an early STOP and the repeats to be avoided."""
    size = tf.shape(probs)[-1]
    allowed = is_writable(size) & ((tf.range(size) != STOP) | (beam.length >= rules.min_steps))
    probs = tf.where(allowed, probs, 0.0)
    blocked = []
    if rules.avoid_trigrams is not False and beam.words.shape[2] >= 4:
        blocked.append(tf.where(rules.avoid_trigrams, _trigram_repeats(beam), PAD))
    if rules.avoid_repeats is not False:
        blocked.append(tf.where(rules.avoid_repeats, _immediate_repeats(beam, source), PAD))
    if not blocked:
        return probs
    ids = tf.concat(blocked, -1)
    return tf.tensor_scatter_nd_update(probs, along_last_axis(ids), tf.zeros_like(ids, tf.float32))


def _trigram_repeats(beam: Beam) -> tf.Tensor:
    """Returns the tokens that would repeat a trigram, and PAD elsewhere, [B, N, T - 2]."""
    first, second, third = beam.words[..., :-2], beam.words[..., 1:-1], beam.words[..., 2:]
    repeats = (first == _recent(beam, 2)[..., None]) & (second == _recent(beam, 1)[..., None])
    return tf.where(repeats, third, PAD)


def _immediate_repeats(beam: Beam, source: tf.Tensor) -> tf.Tensor:
    """Returns the tokens that would complete "a a" and "a b a b", or PAD for each, [B, N, 2]."""
    last, second, third = (_recent(beam, back) for back in (1, 2, 3))
    doubles = ~_article_has(source, [last, last])
    doubles_pair = (third == last) & ~_article_has(source, [last, second, last, second])
    return tf.stack([tf.where(doubles, last, PAD), tf.where(doubles_pair, second, PAD)], -1)


def _article_has(source: tf.Tensor, phrase: list[tf.Tensor]) -> tf.Tensor:
    """Returns whether each hypothesis's phrase, a list of tokens [B, N], is in its article."""
    padded = tf.pad(source, [[0, 0], [0, len(phrase)]], constant_values=PAD)[:, None]
    matches = [
        padded[..., offset : offset - len(phrase)] == token[..., None]
        for offset, token in enumerate(phrase)
    ]
    return tf.reduce_any(tf.reduce_all(tf.stack(matches), 0), -1)


def _recent(beam: Beam, back: int) -> tf.Tensor:
    """Returns each hypothesis's token `back` places from its end, or START, [B, N]."""
    token = tf.gather(beam.words, tf.maximum(beam.length - back, 0), axis=2)
    return tf.where(beam.length >= back, token, START)


def _count_before(flags: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(flags, tf.int32), -1, exclusive=True)


def _gather(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, indices, axis=1, batch_dims=1)


def _where(condition: tf.Tensor, yes: BeamResult, no: BeamResult) -> BeamResult:
    words = tf.where(condition[..., None], yes.words, no.words)
    return BeamResult(words, tf.where(condition, yes.score, no.score))


def _joined(first: BeamResult, second: BeamResult) -> BeamResult:
    return BeamResult(*(tf.concat(parts, 1) for parts in zip(first, second, strict=True)))


def _top(results: BeamResult, keys: tf.Tensor, count: int) -> BeamResult:
    """Returns the `count` results with the highest keys. Of equal ones, the earlier comes first."""
    indices = tf.math.top_k(keys, count).indices
    return BeamResult(_gather(results.words, indices), _gather(results.score, indices))
