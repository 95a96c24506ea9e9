"""Pretrained word vectors in the text formats of GloVe, word2vec and fastText."""

import pytest

from tfrl.errors import InputError
from tfrl.text.vocabulary import Vocabulary, read_embeddings

VOCABULARY = Vocabulary(dict.fromkeys(["the", "paris", "é", "absent", "7"], 1))
GLOVE = "The 9 9\nthe 1 2\nthe end 8 8\nParis -3 4e-1\nother 5 5\né 6 7\n7 0 1\n"


def read(tmp_path, content, width=2):
    (tmp_path / "vectors.txt").write_bytes(content)
    return read_embeddings(tmp_path / "vectors.txt", VOCABULARY, width)


@pytest.mark.parametrize(
    "content",
    [
        GLOVE.encode(),
        f"7 2\n{GLOVE}".encode(),
        f"7 2\n{GLOVE}".replace("\n", " \r\n\r\n").encode("utf-16"),
        GLOVE.replace(" ", "\t").encode("utf-8-sig"),
    ],
    ids=["glove", "word2vec", "fasttext on windows", "tabs"],
)
def test_each_format_gives_the_same_table(tmp_path, content):
    expected = [[0, 0]] * 4 + [[1, 2], [-3, 0.4], [6, 7], [0, 0], [0, 1]]
    assert read(tmp_path, content).tolist() == [pytest.approx(row) for row in expected]


@pytest.mark.parametrize(
    ("text", "width", "cause"),
    [
        (GLOVE, 1, "line 1: 2 numbers after the word, not 1. Give --emb_dim=2"),
        (f"7 2\n{GLOVE}", 3, "line 2: 2 numbers after the word, not 3. Give --emb_dim=2"),
        ("a 1 2\nthe 1\n", 2, "line 2: 1 numbers"),
        ("a 1 2\nthe 1 nan\n", 2, "line 2: not a word and finite numbers"),
        ("a 1 2\n", 2, "none of the vocabulary's words"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, width, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text.encode(), width)
