"""`decode`'s output folder, which keeps each page of summaries as soon as it is finished.

Summarizing a held-out split, scoring it beside Lead, and writing the originals' files.

Continuous decoding: one random article after another, for the originals' attention viewer.
"""

import contextlib
import dataclasses
import functools
import hashlib
import html
import itertools
import json
import logging
import shutil
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from tfrl.critic.pairing import ReadOnlyCritic
from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.files import appending
from tfrl.files.documents import Damaged, DictFormat
from tfrl.files.guards import check_links, locked
from tfrl.files.tables import to_json_lines
from tfrl.files.writing import write_text
from tfrl.interop.decode_outputs import RESULTS, decode_prefix
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import DecodeJob, RewardConfig
from tfrl.summarizer.data import EVAL_BATCH_SIZE, DataLoader, TextBatch
from tfrl.summarizer.guided_decoding import GuidedSearch
from tfrl.summarizer.inference import Decoded, Search, compile_beam_search, decode_batches
from tfrl.summarizer.rewards import load_reward
from tfrl.summarizer.run import Chosen, SummarizerRun, unseen_examples
from tfrl.summarizer.seq2seq import Seq2Seq, p_gen
from tfrl.text import tokenizer
from tfrl.text.batching import BatchIndices
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.metrics import MEASURES, Lead, Rouge, RougeScores, best_lead, count_words
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.metrics import StepTimer, warm_median
from tfrl.training.processes import stop_requests

_log = logging.getLogger(__name__)

_KINDS = ("reference", "decoded")
_NOTE, _NOTE_FILE = DictFormat("tfrl decoding", 1, {"task": str, "first": int}), "task.json"


class _Page(msgspec.Struct):
    task: str
    start: int
    summaries: list[str]
    rewards: list[float]
    seconds: float
    first: int = 0
    truncated_articles: int = 0
    truncated_summaries: int = 0


def folder_for(usual: Path, task: str, first: int) -> Path:
    """Return the folder with the usual name if it is free or this task's, and otherwise another.

    `task` is a digest of the model, the data and the settings, and `first` the first example.
    """
    other = usual.with_name(f"{usual.name}_{task[:8]}" + (f"_from{first}" if first else ""))
    if other.exists():
        return other
    is_finished, note = (usual / RESULTS).is_file(), _note(usual)
    if note is None:  # It is new, or of the first release, which did not say what it decoded.
        return other if is_finished else usual
    # As in the originals, --decode_after continues an unfinished folder.
    is_own = note["task"] == task and (note["first"] == first or not is_finished)
    return usual if is_own else other


def holds_result(folder: Path, task: str | None = None) -> bool:
    """Whether the folder has the summaries of all its examples, and of `task` if that is given."""
    note = _note(folder)
    if note is None or note["first"] or not (folder / RESULTS).is_file():
        return False
    return task in (None, note["task"])


def _note(folder: Path) -> dict[str, Any] | None:
    try:
        return _NOTE.read(folder / _NOTE_FILE) if (folder / _NOTE_FILE).is_file() else None
    except Damaged:
        return None


class DecodedFolder:
    """`task` stands for the model, the data and the settings: only its own pages are taken up."""

    def __init__(self, path: Path, examples: list[Example], first: int, task: str) -> None:
        """Files are numbered from `first`."""
        self._path, self._examples, self._first, self._task = path, examples, first, task
        self._journal = path / "unfinished.jsonl"
        self._pages: list[_Page] = []
        self._is_started = False
        self.summaries: list[str] = []
        for row in appending.complete_rows(self._journal):
            try:
                page = msgspec.convert(row, _Page)
            except msgspec.ValidationError:
                break
            if (page.task, page.first, page.start) == (task, first, len(self.summaries)):
                self._pages.append(page)
                self.summaries += page.summaries
        if self.summaries:
            _log.info("Resuming after %d articles.", len(self.summaries))

    @property
    def rewards(self) -> list[float]:
        return [reward for page in self._pages for reward in page.rewards]

    @property
    def seconds(self) -> list[float]:
        """Of each page."""
        return [page.seconds for page in self._pages]

    @property
    def truncated(self) -> tuple[int, int]:
        """How many articles, and how many summaries."""
        articles = sum(page.truncated_articles for page in self._pages)
        return articles, sum(page.truncated_summaries for page in self._pages)

    def add(self, decoded: Decoded, seconds: float) -> None:
        self._start()
        summaries = [summary.lines for summary in decoded.summaries]
        truncated = sum(decoded.truncated_articles), sum(decoded.truncated_summaries)
        start = len(self.summaries)
        page = _Page(
            self._task, start, summaries, decoded.rewards, seconds, self._first, *truncated
        )
        self._write_texts(page)
        appending.append_row(self._journal, msgspec.to_builtins(page))
        self._pages.append(page)
        self.summaries += summaries

    def finish(self, scores: RougeScores) -> None:
        self._start()
        abstracts = [example.abstract for example in self._examples]
        for kind, texts in zip(_KINDS, (abstracts, self.summaries), strict=True):
            rows = ({"id": e.id, "text": x} for e, x in zip(self._examples, texts, strict=True))
            write_text(self._path / f"{kind}.jsonl", to_json_lines(rows))
        write_text(self._path / RESULTS, _results(scores))
        self._journal.unlink()

    def _start(self) -> None:
        """An earlier result stays until there is something to take its place."""
        if self._is_started:
            return
        for name in (RESULTS, *(f"{kind}.jsonl" for kind in _KINDS)):
            (self._path / name).unlink(missing_ok=True)
        _NOTE.write(self._path / _NOTE_FILE, {"task": self._task, "first": self._first})
        appending.write_rows(self._journal, msgspec.to_builtins(self._pages))
        for kind in _KINDS:
            if not self._first and not self._pages:  # Otherwise this goes on from what is there.
                shutil.rmtree(self._path / kind, ignore_errors=True)
            (self._path / kind).mkdir(exist_ok=True)
        for page in self._pages:  # These files are not synced, so a power cut may have cost some.
            self._write_texts(page)
        self._is_started = True

    def _write_texts(self, page: _Page) -> None:
        scratch = self._path / ".text"
        for place, summary in enumerate(page.summaries, page.start):
            for kind, text in zip(_KINDS, (self._examples[place].abstract, summary), strict=True):
                scratch.unlink(missing_ok=True)
                scratch.write_text(text, encoding="utf-8")
                scratch.replace(self._path / kind / f"{self._first + place:06d}_{kind}.txt")


def _results(scores: RougeScores) -> str:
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
    return "\n".join(lines) + "\n"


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
        self.job, self.run = job, SummarizerRun(job.choice.path)
        self.config, objective = self.run.config_with(overrides).decoding, self.run.config.objective
        check_links(self.run.path)
        if objective.transfers and not job.data.data_path:
            self.dataset = Dataset(objective.transfer.target.partial_data_path, job.data.reading)
        else:
            self.dataset = self.run.dataset(job.data)
        self.split = "train" if job.split == "train" else self.dataset.name_of(job.split)
        self.reward = None
        if "reward_function" in overrides:
            self.reward = load_reward(
                RewardConfig.from_flat(overrides), overrides.get("reward_function")
            )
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
    def loaded(self) -> Iterator[tuple[Chosen, Seq2Seq, Search]]:
        job, chosen = self.job, self.run.choose(self.job.choice.prefers_best)
        model = self.run.load_model(chosen.checkpoint)
        if not job.guided:
            yield chosen, model, compile_beam_search(model, self.config)
            return
        schema = critic_features.schema(model, self.run.config)
        with contextlib.closing(ReadOnlyCritic(self.run.path, schema, job.critic)) as critic:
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
        seconds_per_article=warm_median(folder.seconds) / min(EVAL_BATCH_SIZE, len(examples)),
        output_dir=path,
    )


def _fill(
    folder: DecodedFolder,
    decoder: Decoder,
    examples: list[Example],
    search: Search,
    stop: threading.Event,
) -> None:
    tokens = TokenizedCorpus.from_examples(examples, decoder.dataset.pretokenized)
    texts, timer = DataLoader(decoder.run.tokenizer, tokens, decoder.config.lengths), StepTimer()
    for page in decode_batches(search, texts, decoder.reward, len(folder.summaries)):
        folder.add(page, timer.lap())
        if stop.is_set():
            raise Interrupted("Stopped.")


_RELOAD_SECONDS, _PAUSE_SECONDS = 60, 1


def watch(decoder: Decoder, stop: threading.Event) -> dict[str, Any]:
    """Until it is stopped. It takes up a newer checkpoint once a minute."""
    run, lengths = decoder.run, decoder.config.lengths
    examples = decoder.dataset.examples(decoder.job.split)  # Nothing is scored, so any will do.
    texts = DataLoader(
        run.tokenizer,
        TokenizedCorpus.from_examples(examples, decoder.dataset.pretokenized),
        lengths,
    )
    rows = itertools.cycle(np.random.default_rng(run.config.training.seed).permutation(len(texts)))
    output, count = run.path / "decode" / "attn_vis_data.json", 0
    while not stop.is_set():
        until = time.monotonic() + _RELOAD_SECONDS
        with decoder.loaded() as (_, model, search):
            while time.monotonic() < until and not stop.wait(_PAUSE_SECONDS * bool(count)):
                page = texts.batch(
                    BatchIndices(np.array([row := next(rows)]), lengths.max_enc_steps)
                )
                words = search(page.tensors).words
                write_text(output, json.dumps(_attention(model, run.vocabulary.words, page, words)))
                shown = *texts.corpus.pair(row), page.detokenize(words)[0].text
                _log.info("\nARTICLE: %s\nREFERENCE: %s\nSUMMARY: %s", *shown)
                count += 1
    return {"examples": count, "output_dir": str(output.parent)}


def _attention(
    model: Seq2Seq, vocabulary: list[str], page: TextBatch, words: tf.Tensor
) -> dict[str, Any]:
    """Unknown words are marked `__so__`, and `!!__so__!!` if they cannot be copied."""
    tokens, source = page.corpus, page.tensors.source
    (output,) = model.decode(model.encode(page.tensors), [words])
    width, steps = (int(np.sum(ids != PAD)) for ids in (source, words))
    article, abstract = (
        [word.decode() for word in tokenizer.words(pieces[0], tokens.pretokenized).numpy() if word]
        for pieces in (
            page.pieces,
            tokens.abstracts(page.rows, tokens.abstract_lengths[page.rows[0]]),
        )
    )
    known, names = set(vocabulary), page.token_names(0)

    def marked(word: str) -> str:
        mark = "{}" if word in known else "__{}__" if word in article else "!!__{}__!!"
        return html.escape(mark.format(word))

    return {
        "article_lst": list(map(marked, article)),
        "decoded_lst": [html.escape(names[word]) for word in words[0, :steps].numpy().tolist()],
        "abstract_str": " ".join(map(marked, abstract)),
        "attn_dists": output.attention[0, :steps, :width].numpy().tolist(),
        "p_gens": p_gen(model, output)[0, :steps].numpy().tolist(),
    }
