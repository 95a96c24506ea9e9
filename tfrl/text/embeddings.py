"""Pretrained word vectors in the text formats of GloVe, word2vec and fastText."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.reading import read_text, suffix
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


def read_embeddings(
    path: Path, vocabulary: Vocabulary, width: int, encoding: str = ""
) -> NDArray[np.float32]:
    """[V, width]. A word that the file lacks takes another case of itself, or else zeros."""
    if suffix(path) == ".bin":
        raise InputError(f"{path}: binary vectors are not read. Give the text (.vec or .txt) file.")
    wanted = {word.lower() for word in vocabulary.words}
    exact: dict[str, NDArray[np.float32]] = {}
    folded: dict[str, NDArray[np.float32]] = {}
    lines = enumerate(read_text(path, encoding).replace("\t", " ").split("\n"), 1)
    rows = ((number, line.strip(" ")) for number, line in lines if line.strip())
    is_first = True
    for number, line in rows:
        place, fields = f"{path}, line {number}", line.split(" ", 1)
        if is_first and all(field.isdecimal() for field in fields) and width > 1:
            continue  # word2vec's header: words and width.
        if is_first or fields[0].lower() in wanted:
            word, vector = _row(line, width, place, is_first)
            exact.setdefault(word, vector)
            folded.setdefault(word.lower(), vector)
        is_first = False
    found = [exact.get(word, folded.get(word.lower())) for word in vocabulary.words]
    count = sum(vector is not None for vector in found)
    if not count:
        raise InputError(f"{path}: holds none of the vocabulary's words. Check the file.")
    _log.info("%s has vectors for %d of %d words.", path, count, len(vocabulary.counts))
    return np.stack([np.zeros(width, np.float32) if v is None else v for v in found])


def _row(line: str, width: int, place: str, is_first: bool) -> tuple[str, NDArray[np.float32]]:
    """Later words may hold spaces, as some of GloVe's do. The first row shows the width."""
    fields = [field for field in line.split(" ") if field]
    if len(fields) <= width or (is_first and len(fields) > width + 1):
        remedy = f"Give --emb_dim={len(fields) - 1}" if is_first and fields[2:] else "Mend the line"
        raise InputError(
            f"{place}: {len(fields) - 1} numbers after the word, not {width}. {remedy}."
        )
    try:
        return " ".join(fields[:-width]), np.asarray_chkfinite(fields[-width:], np.float32)
    except ValueError as error:
        raise InputError(f"{place}: not a word and finite numbers ({error}). Mend it.") from None
