"""The `Tokenizer` of a pretrained model, and the prompt that the model reads around an article.

A *token* is an id of Hugging Face's vocabulary, and tfrl's *id* for it is 4 more, as
`networks/pretrained.py` explains. A *piece* is a token's name in that vocabulary, such as "▁the".
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.interop.huggingface import ModelFolder
from tfrl.summarizer.config import ARTICLE
from tfrl.summarizer.seq2seq import FIRST_TOKEN
from tfrl.text.detokenizer import Summaries
from tfrl.text.examples import Example
from tfrl.text.metrics import stem
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import Batch, lookup_table
from tfrl.text.vocabulary import PAD, SPECIAL_WORDS, STOP, UNK

_log = logging.getLogger(__name__)

_CHUNK = 1000  # The examples that are tokenized at once.
_MAX_UNKNOWN_SHARE = 0.02
_PROBE = "Zebra"  # An article that shows where the prompt's tokens end and start again.
# A space that T5 writes before punctuation, because its training summaries had one.
STRAY_SPACE = r" ([.,!?]|n't|'m|'s|'ve|'re)( |$)"
_SENTENCE_BREAK = regex.compile(r"""(?<=[.!?]['"\p{Pe}\p{Pf}]?) +|(?<=[。！？])(?=\w)""")


class _Lead(NamedTuple):
    """What goes before a text, so that its first token is the one that it has after the prompt."""

    text: str
    dropped_tokens: int  # The lead's own, which the prompt has already.


class SubwordTokenizer:
    """The `Tokenizer` of a Hugging Face model. `tfrl.models.load_tokenizer` returns one.

    Text that looks like a special token, such as `<|im_end|>`, stays text in an article.

    Args:
        folder: The model's files.
        prompt: What the model reads, with `{article}` in the article's place. For a chat model it
            is the user's message.
        has_encoder: Whether the summary is a text of its own, and does not continue the prompt.

    Attributes:
        prompt_prefix: The tokens before an article, with those that the model's template adds.
        prompt_suffix: The tokens after it.
    """

    max_batch_tokens = 8192  # Their keys and values take about 1 GiB in BART-large.

    def __init__(self, folder: ModelFolder, prompt: str, has_encoder: bool) -> None:
        self.folder, self.prompt, self._tokenizer = folder, prompt, folder.read_tokenizer()
        self.vocab_size: int = FIRST_TOKEN + folder.config["vocab_size"]
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = sorted(token for token in added if added[token].special)
        last = max({*self._tokenizer.get_vocab().values()} - {*self.special_tokens})
        if FIRST_TOKEN + last >= self.vocab_size:
            raise InputError(
                f"The tokenizer of {folder.name} has more tokens than the model. Give a folder"
                " whose files belong together."
            )
        unknown = folder.tokenizer_config.get("unk_token") or "<unk>"
        self._unknown = self._tokenizer.token_to_id(
            unknown["content"] if isinstance(unknown, dict) else unknown
        )
        is_bpe = type(self._tokenizer.model).__name__ == "BPE"  # Its spaces are all meant.
        cleans_up = folder.tokenizer_config.get("clean_up_tokenization_spaces", False)
        self.removes_stray_spaces: bool = cleans_up and not is_bpe
        self._read_prompt(prompt, has_encoder)
        self._tokenizer.encode_special_tokens = True
        self._has_warned = False

    def _read_prompt(self, prompt: str, has_encoder: bool) -> None:
        """Finds the prompt's tokens, and what articles and summaries are tokenized after."""
        is_chat = self.folder.is_chat
        text = self.folder.as_chat(prompt) if is_chat else prompt
        if text.count(ARTICLE) != 1:
            raise InputError(f"The chat template of {self.folder.name} does not show the message.")
        before, after = text.split(ARTICLE)
        whole = self._tokenizer.encode(before + _PROBE + after, add_special_tokens=not is_chat)
        start, end = len(before.rstrip(" ")), len(before) + len(_PROBE)
        spans = dict(enumerate(whole.offsets))
        inside = [index for index, (left, right) in spans.items() if left < end and right > start]
        first, last = inside[0], inside[-1]
        # A token of the probe may have taken in some of the prompt's characters.
        self.prompt_prefix = whole.ids[:first] + self._tokens(before[spans[first][0] : start])
        self.prompt_suffix = self._tokens(after[: spans[last][1] - end]) + whole.ids[last + 1 :]

        self._article_lead = self._summary_lead = _Lead("", 0)
        if " " not in self._tokenizer.decode(2 * self._tokens("a")):
            self._article_lead = _Lead(" " if before.endswith(" ") else "", 0)
            self._summary_lead = _Lead("" if has_encoder or text[-1].isspace() else " ", 0)
        elif not has_encoder:  # It puts a space before any text, but a new line starts without one.
            new_line = _Lead("\n", len(self._tokens("\n")))
            self._article_lead = new_line if before.endswith("\n") else self._article_lead
            self._summary_lead = new_line if text.endswith("\n") else self._summary_lead

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _pieces(self) -> list[str]:
        """The piece of each id. PAD's is "", and so is that of an id that no text has."""
        tokens = range(self.vocab_size - FIRST_TOKEN)
        return [""] * FIRST_TOKEN + [self._tokenizer.id_to_token(token) or "" for token in tokens]

    @functools.cached_property
    def _ids(self) -> tf.lookup.StaticHashTable:
        with tf.init_scope():
            return lookup_table({x: i for i, x in enumerate(self._pieces)} | {"": PAD}, UNK)

    def tokenize(self, examples: Sequence[Example], pretokenized: bool = False) -> TokenizedCorpus:
        leads, parts = (self._article_lead, self._summary_lead), [np.zeros(0, np.int32)]
        for start in range(0, len(examples), _CHUNK):
            texts = [
                lead.text + text if text.strip() else ""
                for example in examples[start : start + _CHUNK]
                for lead, text in zip(leads, (example.article, example.abstract), strict=True)
            ]
            encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            for each, lead in zip(encoded, itertools.cycle(leads)):
                parts.append(np.array(each.ids[lead.dropped_tokens :], np.int32))
        tokens, offsets = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        if self._unknown is not None:  # T5's ordinary vocabulary holds its special tokens too.
            tokens[np.isin(tokens, self.special_tokens)] = self._unknown
            self._warn_if_unknown(np.count_nonzero(tokens == self._unknown) / max(len(tokens), 1))
        return TokenizedCorpus(self._pieces, FIRST_TOKEN + tokens, offsets, False, examples)

    def _warn_if_unknown(self, share: float) -> None:
        if share > _MAX_UNKNOWN_SHARE and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%.0f%% of the text's tokens are characters that this model can neither read nor"
                " write. BART and Llama-family models take any character.",
                100 * share,
            )

    def encode(
        self, articles: tf.Tensor, summaries: tf.Tensor, pretokenized: bool = False
    ) -> Batch:
        source, target = self._ids.lookup(articles), self._ids.lookup(summaries)
        first_pad = (target == PAD) & (tf.cumsum(tf.cast(target == PAD, tf.int32), 1) == 1)
        no_spellings = tf.zeros([*source.shape, 0], tf.bool)
        return Batch(source, tf.where(first_pad, STOP, target), no_spellings)

    def detokenize(
        self, articles: tf.Tensor, source: tf.Tensor, ids: tf.Tensor, pretokenized: bool = False
    ) -> Summaries:
        rows = np.asarray(ids)
        tokens = [(row[row >= FIRST_TOKEN] - FIRST_TOKEN).tolist() for row in rows]
        texts = [text.strip() for text in self._tokenizer.decode_batch(tokens)]
        if self.removes_stray_spaces:
            texts = [regex.sub(STRAY_SPACE, r"\1\2", text) for text in texts]
        lines = [_SENTENCE_BREAK.sub("\n", text) for text in texts]
        pieces = [self._spell(row) for row in rows]
        return Summaries(*(tf.constant(x, tf.string) for x in (texts, lines, pieces)))

    def spell(self, article: tf.Tensor, pretokenized: bool = False) -> list[str]:
        ids = self._ids.lookup(article).numpy()
        return self._spell(ids[ids != PAD])

    def _spell(self, ids: NDArray[np.int32]) -> list[str]:
        """Returns what each id adds to the text. A character of several tokens is in the last."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return [
            (stream.step(self._tokenizer, token) or "") if token >= 0 else ""
            for token in (ids - FIRST_TOKEN).tolist()
        ]

    @functools.cached_property
    def _texts(self) -> list[str]:
        """The text of each token within a sentence, with any space before it."""
        anchor = self._tokens("a")
        tokens = [[*anchor, token] for token in range(self.vocab_size - FIRST_TOKEN)]
        length = len(self._tokenizer.decode(anchor))
        return [text[length:] for text in self._tokenizer.decode_batch(tokens, False)]

    def token_names(
        self, article: tf.Tensor, source: tf.Tensor, pretokenized: bool = False
    ) -> dict[int, str]:
        """Returns each id's text, with "▁" for a space and "↵" for a line break."""
        visible = str.maketrans({" ": "▁", "\n": "↵"})
        return dict(enumerate([*SPECIAL_WORDS, *(text.translate(visible) for text in self._texts)]))

    @functools.cached_property
    def _match_table(self) -> NDArray[np.int32]:
        table = np.arange(self.vocab_size, dtype=np.int32)
        first_of: dict[str, int] = {}
        for index, text in enumerate(self._texts, FIRST_TOKEN):
            if "\ufffd" not in text:  # Otherwise it is only a part of a character.
                table[index] = first_of.setdefault(stem(text.strip().lower()), index)
        return table

    def match_ids(self, ids: tf.Tensor) -> tf.Tensor:
        """Gives one id to the tokens that differ only in case, in a space, or in their ending."""
        return tf.gather(self._match_table, ids)

    def public_ids(self, ids: Sequence[int]) -> list[int]:
        """Returns Hugging Face's ids, with the model's first end-of-text token for STOP."""
        end = int(np.atleast_1d(self.folder.config["eos_token_id"])[0])
        return [end if each == STOP else each - FIRST_TOKEN for each in ids]

    def save(self, folder: str | Path) -> None:
        """Copies the tokenizer's files into the folder."""
        self.folder.copy_tokenizer(Path(folder))
