"""Summarizing a held-out split, scoring it beside Lead, and writing the originals' files."""

import contextlib
import dataclasses
import logging
import shutil
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.critic.consultant import Consultant
from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.files.tables import json_lines
from tfrl.summarizer import critic_inputs
from tfrl.summarizer.guidance import GuidedSearch
from tfrl.summarizer.inference import Search, plain_search, summarize
from tfrl.summarizer.jobs import DecodeJob
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives.config import RewardConfig
from tfrl.summarizer.originals import RESULTS, decode_prefix
from tfrl.summarizer.pages import Texts
from tfrl.summarizer.rewards import allowed_reward
from tfrl.summarizer.runs import Chosen, Run
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.lead import Lead, best_lead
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


class Decoder:
    """A job's run, data and search."""

    def __init__(self, job: DecodeJob, overrides: Mapping[str, Any]) -> None:
        self.job, self.run = job, Run(job.choice.path)
        self.config, objective = self.run.config_with(overrides).decoding, self.run.config.objective
        own = (
            objective.transfer.target.partial_data_path
            if objective.transfers
            else self.run.data_path
        )
        self.dataset = Dataset(job.data.data_path or own, job.data.reading)
        self.split = self.dataset.name_of(job.split)
        # A file that is no set of splits stands for them all.
        self.is_seen = not job.data.data_path and not self.dataset.has(job.split)
        self.is_seen &= not self.dataset.path.is_dir()
        if self.is_seen:
            _log.warning("%s is what the run was trained on. Give other data as --data_path.", own)
        self.reward = None
        if "reward_function" in overrides:
            self.reward = allowed_reward(RewardConfig.from_flat(overrides), overrides)
        if "critic_weight" in overrides and not job.is_guided:
            raise InputError("--critic_weight needs --guided. Add that, or leave this out.")

    def examples(self) -> list[Example]:
        examples = self.dataset.examples(self.job.split)
        if self.job.decode_after >= len(examples):
            raise InputError(f"--decode_after skips all {len(examples):,} examples. Lower it.")
        return examples[self.job.decode_after :]

    def lead(self, examples: list[Example]) -> Lead:
        if self.dataset.has("valid"):
            return best_lead(self.dataset.examples("valid"))[0]
        _log.info("There is no valid split, so Lead is sized on the examples that it is scored on.")
        return best_lead(examples)[0]

    @contextlib.contextmanager
    def loaded(self) -> Iterator[tuple[Chosen, PointerGenerator, Search]]:
        job, chosen = self.job, self.run.choose(self.job.choice.prefers_best)
        model = self.run.load_model(chosen.checkpoint)
        if not job.is_guided:
            yield chosen, model, plain_search(model, self.config)
            return
        schema = critic_inputs.schema(model, self.run.config)
        with contextlib.closing(Consultant(self.run.path, schema, job.critic)) as critic:
            search = GuidedSearch(model, self.config, schema, critic.estimate, job.critic_weight)
            yield chosen, model, search

    def folder(self, chosen: Chosen) -> Path:
        """As RLSeq2Seq names it. A label stands where it first says `train` or `eval`."""
        config, lengths = self.config, self.config.lengths
        sizes = (
            f"{lengths.max_enc_steps}maxenc_{config.beam_size}beam"
            f"_{config.min_dec_steps}mindec_{lengths.max_dec_steps}maxdec"
        )
        label = self.job.decode_name or ("guided" if self.job.is_guided else chosen.folder)
        name = f"{label}_{sizes}_{chosen.folder}-ckpt-{chosen.checkpoint.step}"
        return self.run.path / (decode_prefix(self.split) + name)


def decode(decoder: Decoder) -> Report:
    job, dataset, examples = decoder.job, decoder.dataset, decoder.examples()
    lead = decoder.lead(examples)
    tokens = Tokenized.from_examples(examples, dataset.pretokenized)
    texts = Texts(decoder.run, tokens, decoder.config.lengths)
    with decoder.loaded() as (chosen, _, search):
        summaries, _, rewards, seconds = summarize(search, texts, decoder.reward)

    rouge = Rouge([(e.abstract, *(e.references if job.all_references else ())) for e in examples])
    written = [summary.lines for summary in summaries]
    leads = [lead(example.article) for example in examples]
    scores = rouge.score(written)
    _write(decoder.folder(chosen), examples, written, scores, job.decode_after)
    reward = {"reward": statistics.fmean(rewards)} if rewards else {}
    return Report(
        model=scores.f1() | {"words": count_words(written)} | reward,
        lead=rouge.score(leads).f1() | {"words": count_words(leads)},
        lead_rule=str(lead),
        scoring=str(rouge),
        examples=len(examples),
        step=chosen.checkpoint.step,
        seconds_per_article=seconds,
        output_dir=decoder.folder(chosen),
    )


def _write(
    folder: Path, examples: list[Example], written: list[str], scores: Scores, first: int
) -> None:
    (folder / RESULTS).unlink(missing_ok=True)
    for kind, texts in (("reference", [e.abstract for e in examples]), ("decoded", written)):
        if not first:  # Otherwise this goes on from what is there.
            shutil.rmtree(folder / kind, ignore_errors=True)
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for number, text in enumerate(texts, first):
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
    write_text(folder / RESULTS, "\n".join(lines) + "\n")
