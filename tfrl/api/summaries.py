"""Loading a summarizer, and scoring summaries."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tfrl.errors import InputError
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example, cleaned

_PLACES_SHOWN = 20


class Summarizer:
    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        beam_size: int | None = None,
        max_enc_steps: int | None = None,
        max_dec_steps: int | None = None,
        min_dec_steps: int | None = None,
    ) -> None:
        """Loads a run's best checkpoint, else its latest. The defaults are the run's."""
        from tfrl.summarizer.decoding import inference

        given = {
            "beam_size": beam_size,
            "max_enc_steps": max_enc_steps,
            "max_dec_steps": max_dec_steps,
            "min_dec_steps": min_dec_steps,
        }
        overrides = {name: value for name, value in given.items() if value is not None}
        self._summarizer = inference.Summarizer(Path(run), True, overrides, is_reused=True)

    def summarize(self, articles: Sequence[str]) -> list[str]:
        """Return a summary for each, in order. An empty article's is empty.

        A `UserWarning` says which articles or summaries were truncated, if any were.
        """
        from tfrl.summarizer.decoding.inference import truncation_notice

        examples = [Example("", cleaned(text)) for text in _texts("articles", articles)]
        if not examples:
            return []
        decoded = self._summarizer(examples)
        long, unfinished = decoded.truncated_articles, decoded.truncated_summaries
        counts = sum(long), sum(unfinished), len(examples)
        if notice := truncation_notice(*counts, self._summarizer.lengths):
            places = [str(n) for n in range(len(examples)) if long[n] or unfinished[n]]
            shown = ", ".join(places[:_PLACES_SHOWN]) + ", ..." * (len(places) > _PLACES_SHOWN)
            warnings.warn(f"{notice} Their indices: {shown}.", stacklevel=2)
        return [summary.text for summary in decoded.summaries]


def rouge(
    summaries: Sequence[str],
    references: Sequence[str | Sequence[str]],
    *,
    stem: bool = True,
    tokenizer: Literal["auto", "perl", "unicode"] = "auto",
) -> dict[str, float]:
    """Mean F1 × 100, as `rouge1`, `rouge2` and `rougeL`. Texts have a sentence per line.

    Where an example has several references, each metric takes its best.
    """
    from tfrl.text.rouge import Rouge

    written = _texts("summaries", summaries)
    if isinstance(references, str):
        raise InputError("references must be a list. Put a single text in one.")
    wanted = [_texts("references", [x] if isinstance(x, str) else x) for x in references]
    if not written or len(written) != len(wanted) or not all(wanted):
        raise InputError(f"{len(written)} summaries and {len(wanted)} references do not pair up.")
    return Rouge(wanted, RougeConfig(stem, tokenizer)).score(written).f1()


def _texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list. Put a single text in one.")
    listed = list(texts)
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(
                f"{name}[{number}] is of type {type(text).__name__}. Make it a string."
            )
    return listed
