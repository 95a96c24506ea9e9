"""The three families against `transformers`, and their own parts against plainer ways."""

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from scipy import special

from tests.pretrained.tiny import FAMILIES, VARIANTS, batch_of, edited, expected, load, shared
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.decoding import beam_search
from tfrl.summarizer.encoding import ArticleEncoder, CachingEncoder
from tfrl.summarizer.inference import compile_beam_search
from tfrl.summarizer.seq2seq import FIRST_TOKEN
from tfrl.text.vocabulary import PAD, START, STOP


def all_logits(model, output):
    """The logits [B, M, V] in Hugging Face's vocabulary. The end tokens' are merged in STOP's."""
    ids = tf.zeros_like(output.hidden[..., :1], tf.int32) + tf.range(model.vocab_size)
    return model.candidate_logits(output, ids).numpy()


def assert_matches(model, memory, outputs, rows):
    """`outputs` are the decoder's along the rows' targets, each for some steps."""
    logits = np.concatenate([all_logits(model, output) for output in outputs], 1)
    probs = np.concatenate([model.probs(memory, output) for output in outputs], 1)
    for index, row in enumerate(rows):
        theirs = row["logits"].astype(float)
        of_ends = special.logsumexp(theirs[:, model.end_tokens], 1, keepdims=True)
        theirs[:, model.end_tokens] = -1e9
        wanted = np.concatenate([np.full((len(theirs), STOP), -1e9), of_ends, theirs], 1)
        np.testing.assert_allclose(logits[index, : len(wanted)], wanted, rtol=0, atol=1e-4)
        np.testing.assert_allclose(probs[index, : len(wanted)], special.softmax(wanted, 1), 2e-4)


def assert_teacher_forcing_matches(variant, model, tokenizer):
    rows = expected(variant)
    batch = batch_of(tokenizer, rows).tensors
    memory = model.encode(batch)
    assert_matches(model, memory, model.decode(memory, [batch.target]), rows)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_prompt_and_the_summary_have_the_tokens_of_transformers(variant):
    _, tokenizer = shared(variant)
    rows = expected(variant)
    batch = batch_of(tokenizer, rows).tensors
    for row, source, target in zip(rows, batch.source.numpy(), batch.target.numpy(), strict=True):
        article = (source[source != PAD] - FIRST_TOKEN).tolist()
        assert tokenizer.prompt_prefix + article + tokenizer.prompt_suffix == row["inputs"]
        assert target[target != PAD].tolist() == [*(FIRST_TOKEN + x for x in row["target"]), STOP]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_padded_batch_has_the_logits_of_transformers(variant):
    assert_teacher_forcing_matches(variant, *shared(variant))


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_steps_have_the_logits_of_transformers(variant):
    (model, tokenizer), rows = shared(variant), expected(variant)
    batch = batch_of(tokenizer, rows).tensors
    memory, steps = model.encode(batch), max(len(row["logits"]) for row in rows)
    state, previous, outputs = model.initial_state(memory, 2, steps), tf.fill([3], START), []
    for step in range(steps):
        # The first hypothesis writes something else, which the second must not see.
        other = tf.fill([3], 20 + step if step else START)
        state, output = model.decode_step(memory, state, tf.stack([other, previous], 1))
        outputs.append(tf.nest.map_structure(lambda x: x[:, 1:], output))
        previous = batch.target[:, step]
    assert_matches(model, memory, outputs, rows)


@pytest.mark.parametrize("variant", FAMILIES)
def test_the_compiled_search_writes_the_greedy_text_of_transformers(variant):
    (model, tokenizer), rows = shared(variant), expected(variant)
    config = DecodingConfig(Lengths(250, 6), beam_size=1, min_dec_steps=0, avoid_trigrams=False)
    batch = batch_of(tokenizer, rows)
    ids = compile_beam_search(model, config)(batch.tensors).words
    assert (ids.numpy() - FIRST_TOKEN).tolist() == [row["greedy"] for row in rows]
    assert [x.text for x in batch.detokenize(ids)] == [row["greedy_text"] for row in rows]


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("flan_t5", {"tie_word_embeddings": False, "scale_decoder_outputs": None}),
        ("t5", {"tie_word_embeddings": None, "scale_decoder_outputs": None}),
        ("smollm", {"rope_parameters": None, "rope_theta": 100, "head_dim": None}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_means_the_same(variant, changes, tmp_path):
    assert_teacher_forcing_matches(variant, *load(edited(variant, tmp_path / "m", **changes)))


def test_bart_loads_from_a_checkpoint_without_its_head(tmp_path):
    folder = edited("bart", tmp_path / "m", architectures=["BartModel"])
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    bias = weights.pop("final_logits_bias")
    bare = {name.removeprefix("model."): array for name, array in weights.items()}
    safetensors.numpy.save_file(bare, folder / "model.safetensors")
    model, tokenizer = load(folder)
    assert not np.any(model.logits_bias)
    model.logits_bias.assign(bias)
    assert_teacher_forcing_matches("bart", model, tokenizer)


@pytest.mark.parametrize("variant", ["t5", "bart", "qwen2"])
def test_several_targets_at_once_and_chosen_ids_get_their_own_probabilities(variant):
    model, tokenizer = shared(variant)
    batch = batch_of(tokenizer, expected(variant)).tensors
    memory, targets = model.encode(batch), [batch.target, batch.target[::-1]]
    for target, output in zip(targets, model.decode(memory, targets), strict=True):
        (alone,), mask = model.decode(memory, [target]), (target != PAD).numpy()
        ids = tf.stack([target, 0 * target + STOP, 0 * target + START], -1)
        wanted = np.take_along_axis(model.probs(memory, alone).numpy(), ids.numpy(), -1)
        log_probs = model.log_probs(memory, output, ids, target != PAD).numpy()
        np.testing.assert_allclose(np.exp(log_probs[mask]), wanted[mask], 1e-4)
        assert output.hidden.shape == (3, 24, 128)
        np.testing.assert_allclose(np.sum(output.attention, -1), 1, 1e-5)
        assert not np.any(output.attention.numpy() * (batch.source == PAD).numpy()[:, None])


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_beam_scores_its_summary_as_teacher_forcing_does(variant):
    """The cache is never reordered, so this fails if a hypothesis reads another's slots."""
    model, tokenizer = shared(variant)
    batch = batch_of(tokenizer, expected(variant)).tensors
    config = DecodingConfig(Lengths(250, 5), beam_size=5, min_dec_steps=5, length_penalty=0)
    ids, scores = beam_search(model, model.encode(batch), config)
    assert np.all(ids != PAD)
    np.testing.assert_allclose(scores, np.sum(model(batch._replace(target=ids)), 1), 1e-5)


@pytest.mark.parametrize("variant", FAMILIES)
def test_lora_starts_as_the_model_and_merges_into_it(variant):
    model, tokenizer = load(variant, lora_rank=2)
    assert {x.name for x in model.trainable_variables} == {"lora_a", "lora_b"}
    batch = batch_of(tokenizer, expected(variant)).tensors
    before = shared(variant)[0](batch)
    np.testing.assert_allclose(model(batch), before, atol=1e-6)
    rng = np.random.default_rng(0)
    for variable in model.trainable_variables:
        variable.assign(rng.normal(0, 0.2, variable.shape))
    merged, _ = load(variant)
    merged.load_hugging_face_weights(model.hugging_face_weights())
    assert np.abs(model(batch) - before).max() > 0.1
    np.testing.assert_allclose(merged(batch), model(batch), atol=1e-4)


@pytest.mark.parametrize("variant", ["t5", "bart"])
def test_a_frozen_encoder_depends_on_no_trainable_weight(variant):
    model, tokenizer = load(variant, freeze_encoder=True)
    batch = batch_of(tokenizer, expected(variant)).tensors
    states, before = model.article_states(batch.source), model(batch)
    for variable in model.trainable_variables:
        variable.assign(variable * 1.5)
    np.testing.assert_array_equal(model.article_states(batch.source), states)
    assert np.abs(model(batch) - before).max() > 0.1


def test_a_caching_encoder_encodes_each_article_once(tmp_path, monkeypatch):
    model, tokenizer = shared("t5")
    rows, encode, encoded = expected("t5"), ArticleEncoder.states, []
    monkeypatch.setattr(ArticleEncoder, "states", lambda *x: encoded.append(1) or encode(*x))
    encoder = CachingEncoder(model, tmp_path)
    for some in (rows[:2], rows[::-1], rows[1:2]):
        batch = batch_of(tokenizer, some).tensors
        np.testing.assert_allclose(model(encoder(batch)), model(batch), atol=1e-5)
    assert len(encoded) == 3
    assert not list(tmp_path.iterdir())
    encoder.close()


def test_bfloat16_is_close_but_not_equal():
    (model, tokenizer), (rounded, _) = shared("smollm"), load("smollm", "bfloat16")
    batch = batch_of(tokenizer, expected("smollm")).tensors
    assert 1e-4 < np.abs(rounded(batch) - model(batch)).max() < 0.1
