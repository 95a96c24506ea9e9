"""Continuous decoding: one random article after another, for the originals' attention viewer."""

import html
import itertools
import json
import logging
import threading
import time
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.files.atomic import write_text
from tfrl.summarizer.decoding.job import Decoder
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.pages import Page, Texts
from tfrl.text import tokenizer
from tfrl.text.batching import Rows
from tfrl.text.special import PAD
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)

_RELOAD_SECONDS, _PAUSE_SECONDS = 60, 1


def watch(decoder: Decoder, stop: threading.Event) -> dict[str, Any]:
    """Until it is stopped. It takes up a newer checkpoint once a minute."""
    run, lengths = decoder.run, decoder.config.lengths
    examples = decoder.dataset.examples(decoder.job.split)  # Nothing is scored, so any will do.
    texts = Texts(run, Tokenized.from_examples(examples, decoder.dataset.pretokenized), lengths)
    rows = itertools.cycle(np.random.default_rng(run.config.training.seed).permutation(len(texts)))
    output, count = run.path / "decode" / "attn_vis_data.json", 0
    while not stop.is_set():
        until = time.monotonic() + _RELOAD_SECONDS
        with decoder.loaded() as (_, model, search):
            while time.monotonic() < until and not stop.wait(_PAUSE_SECONDS * bool(count)):
                page = texts.page(Rows(np.array([row := next(rows)]), lengths.max_enc_steps))
                words = search(page.batch).words
                write_text(output, json.dumps(_attention(model, run.vocabulary.words, page, words)))
                shown = *texts.tokens.pair(row), page.written(words)[0].text
                _log.info("\nARTICLE: %s\nREFERENCE: %s\nSUMMARY: %s", *shown)
                count += 1
    return {"examples": count, "output_dir": str(output.parent)}


def _attention(
    model: PointerGenerator, vocabulary: list[str], page: Page, words: tf.Tensor
) -> dict[str, Any]:
    """Unknown words are marked `__so__`, and `!!__so__!!` if they cannot be copied."""
    tokens, source = page.texts.tokens, page.batch.source
    (emission,) = model.follow(model.encode(page.batch), [words])
    width, steps = (int(np.sum(ids != PAD)) for ids in (source, words))
    article, abstract = (
        [word.decode() for word in tokenizer.words(pieces[0], tokens.pretokenized).numpy() if word]
        for pieces in (
            page.pieces,
            tokens.abstracts(page.rows, tokens.abstract_lengths[page.rows[0]]),
        )
    )
    known, names = set(vocabulary), page.names(0)

    def marked(word: str) -> str:
        mark = "{}" if word in known else "__{}__" if word in article else "!!__{}__!!"
        return html.escape(mark.format(word))

    return {
        "article_lst": list(map(marked, article)),
        "decoded_lst": [html.escape(names[word]) for word in words[0, :steps].numpy().tolist()],
        "abstract_str": " ".join(map(marked, abstract)),
        "attn_dists": emission.attention[0, :steps, :width].numpy().tolist(),
        "p_gens": tf.sigmoid(emission.switch[0, :steps]).numpy().tolist(),
    }
