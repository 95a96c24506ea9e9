"""Summarizing a held-out split, scoring it beside Lead, and writing the originals' files."""

import dataclasses
import logging
import shutil
from pathlib import Path

from tfrl.files.atomic import write_text
from tfrl.files.tables import json_lines
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.inference import Texts, summarize
from tfrl.summarizer.runs import Chosen, Run
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.lead import best_lead
from tfrl.text.rouge import MEASURES, Rouge, Scores, count_words
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Report:
    model: dict[str, float]  # ROUGE, and the mean number of words.
    lead: dict[str, float]
    lead_rule: str
    scoring: str
    examples: int
    step: int
    seconds_per_article: float
    output_dir: Path


def decode(
    run: Run,
    chosen: Chosen,
    config: DecodingConfig,
    dataset: Dataset,
    split: str,
    all_references: bool,
) -> Report:
    examples = dataset.examples(split)
    if dataset.has("valid"):
        lead = best_lead(dataset.examples("valid"))
    else:
        _log.info("There is no valid split, so Lead is sized on the examples that it is scored on.")
        lead = best_lead(examples)
    texts = Texts(run, Tokenized.from_examples(examples, dataset.pretokenized), config.lengths)
    summaries, seconds = summarize(run.load_model(chosen.checkpoint), texts, config)

    rouge = Rouge([(e.abstract, *(e.references if all_references else ())) for e in examples])
    written = [summary.lines for summary in summaries]
    leads = [lead(example.article) for example in examples]
    scores = rouge.score(written)
    folder = run.path / _folder_name(split, chosen, config)
    _write(folder, examples, written, scores)
    return Report(
        model=scores.f1() | {"words": count_words(written)},
        lead=rouge.score(leads).f1() | {"words": count_words(leads)},
        lead_rule=str(lead),
        scoring=str(rouge),
        examples=len(examples),
        step=chosen.checkpoint.step,
        seconds_per_article=seconds,
        output_dir=folder,
    )


def _folder_name(split: str, chosen: Chosen, config: DecodingConfig) -> str:
    """As RLSeq2Seq names it."""
    lengths = config.lengths
    sizes = (
        f"{lengths.max_enc_steps}maxenc_{config.beam_size}beam"
        f"_{config.min_dec_steps}mindec_{lengths.max_dec_steps}maxdec"
    )
    split = "val" if split == "valid" else split
    return f"decode_{split}_{chosen.folder}_{sizes}_{chosen.folder}-ckpt-{chosen.checkpoint.step}"


def _write(folder: Path, examples: list[Example], written: list[str], scores: Scores) -> None:
    """`ROUGE_results.txt` comes last, so it marks a whole folder."""
    (folder / "ROUGE_results.txt").unlink(missing_ok=True)
    for kind, texts in (("reference", [e.abstract for e in examples]), ("decoded", written)):
        shutil.rmtree(folder / kind, ignore_errors=True)
        (folder / kind).mkdir(parents=True)
        for number, text in enumerate(texts):
            (folder / kind / f"{number:06d}_{kind}.txt").write_text(text, encoding="utf-8")
        rows = ({"id": e.id, "text": text} for e, text in zip(examples, texts, strict=True))
        write_text(folder / f"{kind}.jsonl", json_lines(rows))

    means, (low, high) = scores.values.mean(0), scores.interval()
    lines = []
    for row, metric in enumerate("12l"):
        lines += ["", f"ROUGE-{metric}:"]
        for column, measure in reversed(list(enumerate(MEASURES))):
            at = row, column
            lines.append(
                f"rouge_{metric}_{measure}: {means[at]:.4f}"
                f" with confidence interval ({low[at]:.4f}, {high[at]:.4f})"
            )
    write_text(folder / "ROUGE_results.txt", "\n".join(lines) + "\n")
