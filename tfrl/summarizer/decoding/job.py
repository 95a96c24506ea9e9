"""Summarizing a held-out split, scoring it beside Lead, and writing the originals' files."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import statistics
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.critic.consultant import Consultant
from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.run.checkpoints import Checkpoint
from tfrl.run.folder import check_links, locked
from tfrl.run.progress import StepTimer, warm_median
from tfrl.run.signals import stop_requests
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.actor_critic.guided_search import GuidedSearch
from tfrl.summarizer.decoding.folder import DecodedFolder, folder_for, holds_result
from tfrl.summarizer.decoding.inference import Search, by_page, plain_search
from tfrl.summarizer.held_out import unseen_examples
from tfrl.summarizer.jobs import DecodeJob
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives.config import RewardConfig
from tfrl.summarizer.originals import decode_prefix
from tfrl.summarizer.pages import PAGE_SIZE, Texts
from tfrl.summarizer.rewards.paying import allowed_reward
from tfrl.summarizer.runs import Chosen, Run
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.lead import Lead, best_lead
from tfrl.text.rouge import Rouge, count_words
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Report:
    model: dict[str, float]  # ROUGE, and the mean number of words.
    lead: dict[str, float]
    lead_rule: str
    scoring: str
    examples: int
    truncated_articles: int
    truncated_summaries: int
    step: int
    seconds_per_article: float
    output_dir: Path


class Decoder:
    """A job's run, data and search."""

    def __init__(self, job: DecodeJob, overrides: Mapping[str, Any]) -> None:
        self.job, self.run = job, Run(job.choice.path)
        self.config, objective = self.run.config_with(overrides).decoding, self.run.config.objective
        check_links(self.run.path)
        if objective.transfers and not job.data.data_path:
            self.dataset = Dataset(objective.transfer.target.partial_data_path, job.data.reading)
        else:
            self.dataset = self.run.dataset(job.data)
        self.split = "train" if job.split == "train" else self.dataset.name_of(job.split)
        self.reward = None
        if "reward_function" in overrides:
            self.reward = allowed_reward(RewardConfig.from_flat(overrides), overrides)
        for name in ("critic_weight", "critic_id"):
            if name in overrides and not job.guided:
                raise InputError(f"--{name} needs --guided. Add that, or leave this out.")

    @functools.cached_property
    def _whole_split(self) -> list[Example]:
        """A held-out split is without the articles that the run was trained on."""
        examples = self.dataset.examples(self.job.split)
        if self.split == "train":
            return examples
        return unseen_examples(self.run, self.dataset, examples, self.job.data.reading)

    def examples(self) -> list[Example]:
        examples = self._whole_split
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
        if not job.guided:
            yield chosen, model, plain_search(model, self.config)
            return
        schema = critic_inputs.schema(model, self.run.config)
        with contextlib.closing(Consultant(self.run.path, schema, job.critic)) as critic:
            search = GuidedSearch(model, self.config, schema, critic.estimate, job.critic_weight)
            yield chosen, model, search

    def folder(self, chosen: Chosen) -> Path:
        """As RLSeq2Seq names it. A label stands where it first says `train` or `eval`.

        If another decoding has that name, part of this one's digest is added.
        """
        config, lengths = self.config, self.config.lengths
        sizes = (
            f"{lengths.max_enc_steps}maxenc_{config.beam_size}beam"
            f"_{config.min_dec_steps}mindec_{lengths.max_dec_steps}maxdec"
        )
        label = self.job.decode_name or ("guided" if self.job.guided else chosen.folder)
        name = f"{label}_{sizes}_{chosen.folder}-ckpt-{chosen.checkpoint.step}"
        usual = self.run.path / (decode_prefix(self.split) + name)
        return folder_for(usual, self.task(chosen.checkpoint), self.job.decode_after)

    def task(self, checkpoint: Checkpoint) -> str:
        """A digest of all that decides the summaries and their scores."""
        settings = self.config.in_use(), self.job.guided and self.job.critic_weight
        reward = self.reward and self.reward.name
        asked = [settings, reward, self.dataset.pretokenized, self._whole_split]
        if self.job.guided and self.job.critic.critic_id:
            asked.append(self.job.critic.critic_id)
        if self.job.all_references:
            asked.append("all references")
        digest = hashlib.sha256(json.dumps(asked).encode())
        for _, array in sorted(checkpoint.arrays.items()):
            digest.update(array.tobytes())
        return digest.hexdigest()


def current_decoding(decoder: Decoder) -> Path:
    """Return the folder of this model's summaries of this data, decoding it first if need be."""
    chosen = decoder.run.choose(decoder.job.choice.prefers_best)
    if holds_result(folder := decoder.folder(chosen), decoder.task(chosen.checkpoint)):
        return folder
    return decode(decoder).output_dir


def decode(decoder: Decoder) -> Report:
    job, examples = decoder.job, decoder.examples()
    lead = decoder.lead(examples)
    leads = [lead(example.article) for example in examples]
    rouge = Rouge([(e.abstract, *(e.references if job.all_references else ())) for e in examples])
    lead_figures = rouge.score(leads).f1() | {"words": count_words(leads)}
    with decoder.loaded() as (chosen, _, search):
        path, task = decoder.folder(chosen), decoder.task(chosen.checkpoint)
        with locked(path, "`tfrl decode`", "--decode_name"):
            folder = DecodedFolder(path, examples, job.decode_after, task)
            try:
                with stop_requests() as stop:
                    _fill(folder, decoder, examples, search, stop)
                scores = rouge.score(folder.summaries)
                folder.finish(scores)
            except (Error, OSError) as error:
                kept = f"{len(folder.summaries):,} of {len(examples):,} articles are kept in {path}"
                addition = f"{kept}, and the same command goes on from there."
                raise explained(error, addition * bool(folder.summaries)) from error

    reward = {"reward": statistics.fmean(folder.rewards)} if folder.rewards else {}
    return Report(
        model=scores.f1() | {"words": count_words(folder.summaries)} | reward,
        lead=lead_figures,
        lead_rule=str(lead),
        scoring=str(rouge),
        examples=len(examples),
        truncated_articles=folder.truncated[0],
        truncated_summaries=folder.truncated[1],
        step=chosen.checkpoint.step,
        seconds_per_article=warm_median(folder.seconds) / min(PAGE_SIZE, len(examples)),
        output_dir=path,
    )


def _fill(
    folder: DecodedFolder,
    decoder: Decoder,
    examples: list[Example],
    search: Search,
    stop: threading.Event,
) -> None:
    tokens = Tokenized.from_examples(examples, decoder.dataset.pretokenized)
    texts, timer = Texts(decoder.run, tokens, decoder.config.lengths), StepTimer()
    for page in by_page(search, texts, decoder.reward, len(folder.summaries)):
        folder.add(page, timer.lap())
        if stop.is_set():
            raise Interrupted("Stopped.")
