"""Text to pieces and ids, the vocabulary, and ids back to text."""

import itertools
import unicodedata

import numpy as np
import pytest
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.text import tokenizer
from tfrl.text.detokenizer import Detokenizer, Orthography
from tfrl.text.examples import Example, is_blank
from tfrl.text.tokenized import TokenizedCorpus, article_hashes, corpus_digest
from tfrl.text.tokenizer import Encoder, spellings
from tfrl.text.vocabulary import PAD, STOP, UNK, Vocabulary


def words(text):
    return [w.decode() for w in tokenizer.words(tokenizer.split(tf.constant([text]))[0]).numpy()]


def pieces(texts, width=None):
    return tokenizer.split(tf.constant(texts)).to_tensor(shape=[len(texts), width])


def vocabulary(text):
    return Vocabulary(dict.fromkeys(text.split(), 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's a non-free (C++) tool.", "it 's a non - free ( c++ ) tool ."),
        ("ERR_0x5F in v2.3.1, at 10:30...", "err_0x5f in v2.3.1 , at 10:30 ..."),
        (
            "See https://a.example/x?y=1. Or a@b.example!",
            "see https://a.example/x?y=1 . or a@b.example !",
        ),
        ("$1,250.50\u00a0each\x00now", "$ 1,250.50 each now"),
        ("Привет, МИР! Élan", "привет , мир ! élan"),
        ("我爱TensorFlow。", "我 爱 tensorflow 。"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
        (" \n\t ", ""),
    ],
)
def test_words(text, expected):
    assert words(text) == expected.split()


def test_pieces_lose_nothing_but_blanks():
    rng = np.random.default_rng(0)
    alphabet = list("aZé9_.,'\"-`@:/+ \n\t\x01\x1c\u200b\u3000中ก\u0301😀İß")
    texts = ["".join(rng.choice(alphabet, rng.integers(12))) for _ in range(500)]
    for text, row in zip(texts, tokenizer.split(tf.constant(texts)).to_list(), strict=True):
        blanked = "".join(" " if c in "\t\x01\x1c\u200b\u3000" else c for c in text)
        assert b"".join(row).decode() == blanked.rstrip()
        assert is_blank(text) == (not row)


def test_unknown_words_are_numbered_per_article_by_first_appearance():
    encode = Encoder(vocabulary("the saw"))  # 4 and 5, so V is 6.
    articles = pieces(["Zed saw the Yak, zed", "the yak", "the"], 6)
    source, target, _ = encode(articles, pieces(["yak saw Ox", "the YAK zed the the", "ox"], 4))
    assert source.numpy().tolist() == [[6, 5, 4, 7, 8, 6], [4, 6, *[PAD] * 4], [4, *[PAD] * 5]]
    assert target.numpy().tolist() == [[7, 5, UNK, STOP], [4, 6, UNK, 4], [UNK, STOP, PAD, PAD]]


def test_a_word_that_truncation_cut_off_cannot_be_a_target():
    tokens = TokenizedCorpus.from_examples([Example("", "the yak saw zed", "zed yak")])
    rows = np.array([0])
    batch = Encoder(vocabulary("the saw"))(tokens.articles(rows, 3), tokens.abstracts(rows, 3))
    assert batch.target.numpy().tolist() == [[UNK, 6, STOP]]


def test_decomposed_accents_have_the_same_id():
    text = pieces(["café " + unicodedata.normalize("NFD", "CAFÉ")])
    assert Encoder(vocabulary("café"))(text, text).source.numpy().tolist() == [[4, 4]]


def test_tokenized_text_keeps_its_tokens_and_cannot_smuggle_in_special_ones():
    tokens = TokenizedCorpus.from_examples(
        [Example("", "US us 1\u00a01/2 [STOP] [PAD]", "x")], True
    )
    rows = np.array([0])
    encode = Encoder(Vocabulary({"us": 3, "US": 2, "1\u00a01/2": 1}), pretokenized=True)
    batch = encode(tokens.articles(rows, 6), tokens.abstracts(rows, 2))
    assert batch.source.numpy().tolist() == [[5, 4, 6, UNK, UNK, PAD]]


def test_a_word_of_one_example_stays_out_of_the_vocabulary():
    examples = [Example("", "Ann Ann Ann the cat", "ann"), Example("", "The dog", "the Cat")]
    assert TokenizedCorpus.from_examples(examples).vocabulary().counts == {"the": 3, "cat": 2}


def test_vocab_files_split_at_ascii_spaces_and_skip_what_is_wrong(tmp_path, caplog):
    path = tmp_path / "vocab"
    path.write_bytes("the 9\r\nThe 8\r\n1\u00a01/2 7\r\nthe 6\r\nlone\r\n[UNK] 5\r\nend 1".encode())
    assert Vocabulary.read(path).words[4:] == ["the", "The", "1\u00a01/2", "end"]
    assert "repeat a word, from line 4" in caplog.text
    truncated = Vocabulary.read(path).truncate(6)
    assert truncated.words == ["[UNK]", "[PAD]", "[START]", "[STOP]", "the", "The"]
    path.write_text("no counts here\n")
    with pytest.raises(InputError, match="no words"):
        Vocabulary.read(path)


CORPUS = [
    Example("", "This is a GNU tool for the command-line. This runs, like this.", "A GNU tool"),
    Example("", 'This is a "GNU" tool (for Python), or this!', "A command-line tool - for Python"),
    Example("", 'Python runs (this) "for" the 好 的, or is it!', "The tool."),
    Example("", "好 的 it, a like", "A command-line tool"),
]


def render(article, summary, corpus=CORPUS):
    tokens = TokenizedCorpus.from_examples(corpus)
    known = tokens.vocabulary()
    source, target, _ = Encoder(known)(pieces([article]), pieces([summary]))
    assert UNK not in target.numpy()
    write = Detokenizer(known, Orthography.learn(tokens, known))
    return [text.numpy()[0].decode() for text in write(pieces([article]), source, target)[:2]]


@pytest.mark.parametrize(
    ("article", "summary", "expected"),
    [
        (
            "X",
            "a gnu command - line tool ( for python ) .",
            "A GNU command-line tool (for Python).",
        ),
        ("X", 'the " gnu " tool - for this', 'The "GNU" tool - for this'),
        ("This fixes ERR_0x5F in v2.3.1.", "for this err_0x5f", "For this ERR_0x5F"),
        ("Use McCoy's re-try/undo.", "mccoy 's re - try / undo tool", "McCoy's re-try/undo tool"),
        ("Deep-learning is a machine", "machine - learning tool", "Machine-learning tool"),
        ("A rule-based tool is driven", "a rule - driven tool", "A rule-driven tool"),
        ("Run gcc -Wall now", "a tool - wall", "A tool -Wall"),
        ("Both pre- and post-war", "a pre - and post - war tool", "A pre- and post-war tool"),
        ("An iPhone app", "iphone tool", "iPhone tool"),
        ("note: This runs", "a tool for this", "A tool for this"),
        ("Он видел Москву.", "видел москву", "Видел Москву"),
        ("今天天气，很好。", "天 气 的 今 天 。", "天气的今天。"),
    ],
)
def test_summaries_get_their_case_and_spacing_back(article, summary, expected):
    assert render(article, summary)[0] == expected


def test_after_a_lower_case_corpus_the_article_decides():
    corpus = [Example("", "a tool", "a tool")] * 2
    assert render("Ask Ann", "a ann tool", corpus)[0] == "A Ann tool"
    assert render("ask ann", "a ann tool", corpus)[0] == "a ann tool"


def test_rouge_gets_a_sentence_per_line():
    assert render("X", "it runs . this is it !") == [
        "It runs. This is it!",
        "It runs.\nThis is it!",
    ]


def test_spellings_keep_what_lower_case_ids_lose():
    def marked(pieces, pretokenized):
        features = spellings(tf.constant([pieces]), pretokenized).numpy()[0]
        return ["".join(itertools.compress("CIDLA", row)) for row in features]

    written = ["See", " the", " iPod", "'s", " Ж7", ".", " \nNASA", " the", ""]
    assert marked(written, False) == ["CA", "", "I", "A", "CD", "A", "CIL", "", ""]
    assert marked(["the", "US", "."], True) == ["", "CI", ""]


def test_the_stored_hashes_never_change():
    """Run folders hold such values, and compare them with new ones when they resume."""
    corpus = TokenizedCorpus.from_examples(CORPUS[2:])
    assert article_hashes(corpus).tolist() == [17223139834582246605, 14408735685975594266]
    digest = "b787446ea722b00a12089a945770f572ae530b622812465a5de7ad6c1c38923f"
    assert corpus_digest(corpus) == digest
