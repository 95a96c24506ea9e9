"""The files that pointer-generator and RLSeq2Seq write when they decode, which their tools read.

An output folder has a text file per example in `decoded/` and in `reference/`, as pyrouge expects,
and the scores in `ROUGE_results.txt`. Continuous decoding writes the attention visualizer's input.
"""

import html
import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tfrl.files.writing import write_text

if TYPE_CHECKING:  # Commands import this module for their --help, and ROUGE loads slowly.
    from tfrl.text.metrics import RougeScores

RESULTS = "ROUGE_results.txt"  # It is written last, so it marks a finished folder.
ATTENTION_FILE = Path("decode", "attn_vis_data.json")  # Within the run's folder.
_TEXT_FOLDERS = ("reference", "decoded")
_SIZES = "{max_enc_steps}maxenc_{beam_size}beam_{min_dec_steps}mindec_{max_dec_steps}maxdec"


def folder_name(split: str, label: str, flags: Mapping[str, object], source: str, step: int) -> str:
    """Returns RLSeq2Seq's name for an output folder, given the decoding `flags`.

    `source` is the checkpoint's folder, "train" or "eval". RLSeq2Seq writes that word twice, and
    `label` stands in the first place.
    """
    return f"{_prefix(split)}{label}_{_SIZES.format_map(flags)}_{source}-ckpt-{step}"


def find_folders(run: Path, split: str, step: int) -> list[Path]:
    """Returns a run's output folders for this split and step, also those with a longer name."""
    pattern = f"{_prefix(split)}*-ckpt-{step}"
    return [*run.glob(pattern), *run.glob(f"{pattern}_*")]


def _prefix(split: str) -> str:
    return f"decode_{'val' if split == 'valid' else split}_"


def make_text_folders(folder: Path, clear: bool) -> None:
    """Creates `reference/` and `decoded/`. With `clear`, the files that they held are removed."""
    for kind in _TEXT_FOLDERS:
        if clear:
            shutil.rmtree(folder / kind, ignore_errors=True)
        (folder / kind).mkdir(exist_ok=True)


def write_example(folder: Path, number: int, reference: str, summary: str) -> None:
    """Writes one example's two text files. Each appears whole, but is not synced to the disk."""
    scratch = folder / ".text"
    for kind, text in zip(_TEXT_FOLDERS, (reference, summary), strict=True):
        scratch.unlink(missing_ok=True)
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(folder / kind / f"{number:06d}_{kind}.txt")


def write_results(folder: Path, scores: "RougeScores") -> None:
    """Writes the mean scores and their 95% intervals, as the originals' `rouge_log` does."""
    means, (low, high) = scores.values.mean(0), scores.interval()
    lines = []
    for row, metric in enumerate("12l"):
        lines += ["", f"ROUGE-{metric}:"]
        for column, measure in ((2, "f_score"), (1, "recall"), (0, "precision")):
            lines.append(
                f"rouge_{metric}_{measure}: {means[row, column]:.4f}"
                f" with confidence interval ({low[row, column]:.4f}, {high[row, column]:.4f})"
            )
    write_text(folder / RESULTS, "\n".join(lines) + "\n")


def write_attention(
    path: Path,
    *,
    article: Sequence[str],
    reference: Sequence[str],
    summary: Sequence[str],
    vocabulary: Collection[str] | None,
    attention: list[list[float]],
    p_gens: list[list[float]],
) -> None:
    """Writes the attention visualizer's input for one example, whose texts are given as words.

    `attention` is [summary, article], and `p_gens` is [summary, 1]. A word outside the vocabulary
    is marked `__so__`, or `!!__so__!!` if the article does not have it either.
    """

    def marked(word: str) -> str:
        if vocabulary is not None and word not in vocabulary:
            word = f"__{word}__" if word in article else f"!!__{word}__!!"
        return html.escape(word)

    content = {
        "article_lst": [marked(word) for word in article],
        "decoded_lst": [html.escape(word) for word in summary],
        "abstract_str": " ".join(marked(word) for word in reference),
        "attn_dists": attention,
        "p_gens": p_gens,
    }
    write_text(path, json.dumps(content))
