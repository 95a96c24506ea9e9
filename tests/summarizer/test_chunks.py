"""Long articles are divided into chunks that fit, and that lose nothing."""

import random

import pytest

from tests.pretrained.tiny import MODELS
from tfrl import models
from tfrl.summarizer.chunks import chunks_of
from tfrl.summarizer.data import WordTokenizer
from tfrl.text.examples import Example

WORDS = WordTokenizer.from_pairs([("a b", "a"), ("a b", "b")])


def test_chunks_are_whole_sentences_of_even_lengths():
    sentences = [f"This is number {n}." for n in range(6)]  # Each has five tokens.
    halves = [" ".join(sentences[:3]), " ".join(sentences[3:])]
    assert chunks_of([" ".join(sentences), "Short.", ""], WORDS, 25) == [halves, ["Short."], [""]]


@pytest.mark.parametrize("name", ["words", "t5", "bart"])
def test_any_text_is_divided_whole_and_within_the_limit(name):
    tokenizer = WORDS if name == "words" else models.load_tokenizer(MODELS / name)
    rng = random.Random(0)
    units = ["we saw", " ", " ", ". ", "\n", "eggs", "a-b-c-d-e-f", "漢字漢字漢字", "。", '?" ']
    articles = ["x" + "".join(rng.choices(units, k=rng.randrange(200))) for _ in range(15)]
    articles += ["a-" * 300, "word " * 300]
    for article, chunks in zip(articles, chunks_of(articles, tokenizer, 20), strict=True):
        assert "".join("".join(chunks).split()) == "".join(article.split())
        lengths = tokenizer.tokenize([Example("", chunk) for chunk in chunks]).article_lengths
        assert 0 < lengths.min() <= lengths.max() <= 20
