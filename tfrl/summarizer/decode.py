"""Summarizes a held-out split, and scores it beside the Lead baseline, as `tfrl decode` does.

The summaries go to an output folder within the run's. Each batch is recorded there as soon as it
is done, so that a decoding that was stopped can resume. With `--continuous`, random articles are
shown instead, and nothing is scored.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.local_server import ReadOnlyCritic
from tfrl.errors import InputError, Interrupted
from tfrl.files.documents import Damaged, Format
from tfrl.files.guards import check_links, locked
from tfrl.files.tables import to_json_lines
from tfrl.files.writing import append_row, complete_rows, write_rows, write_text
from tfrl.interop import decode_outputs
from tfrl.interop.decode_outputs import RESULTS
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.guided_decoding import GuidedSearch
from tfrl.summarizer.inference import (
    DecodedBatch,
    Output,
    Search,
    check_can_rank,
    compile_search,
    count_truncated,
    decode_batches,
)
from tfrl.summarizer.jobs import DecodeJob
from tfrl.summarizer.output_files import explaining_progress
from tfrl.summarizer.rewards import Reward, mean_of_scored
from tfrl.summarizer.run import Chosen, SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq, p_gen
from tfrl.text import tokenizer
from tfrl.text.batching import BatchIndices
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.metrics import Lead, Rouge, RougeScores, best_lead, count_words
from tfrl.text.tokenized import TokenizedCorpus, article_hashes
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.metrics import StepTimer, warm_median
from tfrl.training.processes import stop_requests

_log = logging.getLogger(__name__)

_RELOAD_SECONDS, _PAUSE_SECONDS = 60, 1  # Of continuous decoding.


class SplitDecoder:
    """Decodes one split of a dataset with any checkpoint of a run."""

    def __init__(
        self,
        run: SummarizerRun,
        job: DecodeJob,
        config: DecodingConfig,
        reward: Reward | None = None,
    ) -> None:
        """Opens the job's data, or else the run's own. Any `reward` is averaged beside ROUGE."""
        self.run, self.job, self.config, self._reward = run, job, config, reward
        check_links(run.path)
        if reward and job.outputs.num_outputs > 1:
            check_can_rank(reward.config)
        objective = run.config.objective
        if objective.transfers and not job.data.data_path:
            target = objective.transfer.target.partial_data_path
            self.dataset = Dataset(target, run.reading(job.data))
        else:
            self.dataset = run.dataset(job.data)
        self.split = "train" if job.split == "train" else self.dataset.name_of(job.split)

    def decode(self, chosen: Chosen) -> dict[str, Any]:
        """Summarizes and scores the examples, and returns what `tfrl decode --json` prints.

        It resumes an unfinished decoding of the same examples, weights and settings.
        """
        examples, rouge = self.examples, self.rouge
        if self._reward:
            self._reward.check_data(examples, self.dataset.path)
        metrics: dict[str, Any] = {}
        if rouge:
            leads = [self.lead(example.article) for example in examples]
            lead_metrics = rouge.score(leads).f1() | {"words": count_words(leads)}
            metrics["lead"] = lead_metrics | {"rule": str(self.lead)}

        path, identity = self._destination(chosen)
        with (
            self._load(chosen.checkpoint) as (_, search),
            locked(path, "`tfrl decode`", "--decode_name"),
        ):
            folder = _OutputFolder(path, examples, identity)
            with explaining_progress(folder.summaries, len(examples), path):
                self._summarize(search, folder)
                scores = rouge.score(folder.summaries) if rouge else None
                folder.finish(scores)

        metrics |= scores.f1() if scores else {}
        metrics |= {"words": count_words(folder.summaries)} | folder.mean_rewards()
        batch_seconds = warm_median([record.seconds for record in folder.records])
        return metrics | {
            "examples": len(examples),
            "split": self.split,
            "truncated_articles": sum(record.truncated_articles for record in folder.records),
            "truncated_summaries": sum(record.truncated_summaries for record in folder.records),
            "step": chosen.checkpoint.step,
            "seconds_per_article": batch_seconds / len(folder.records[0].summaries),
            "output_dir": str(path),
        }

    def find_or_decode(self, chosen: Chosen) -> Path:
        """Returns the output folder of this checkpoint's summaries, and decodes only if needed."""
        path, identity = self._destination(chosen)
        if is_complete(path) and _read_identity(path) == identity:
            return path
        return Path(self.decode(chosen)["output_dir"])

    def decode_continuously(self, stop: threading.Event) -> int:
        """Logs random articles' summaries until `stop` is set, and returns how many it logged.

        Each replaces the attention visualizer's file. The checkpoint is reloaded every minute.
        """
        run, width = self.run, self.config.lengths.max_enc_steps
        steps = self.config.lengths.max_dec_steps
        # Nothing is scored, so articles that training has seen need not be left out.
        loader = self.loader(self.dataset.examples(self.job.split))
        rng = np.random.default_rng(run.config.training.seed)
        rows, count = itertools.cycle(rng.permutation(len(loader))), 0
        while not stop.is_set():
            reload_at = time.monotonic() + _RELOAD_SECONDS
            with self._load(run.choose(self.job.choice.prefers_best).checkpoint) as (model, search):
                while time.monotonic() < reload_at and not stop.is_set():
                    row = next(rows)
                    batch = loader.batch(BatchIndices(np.array([row]), width))
                    ids = tf.reshape(search(batch.tensors).words, [-1, steps])[:1]
                    _write_attention(run, model, batch, ids)
                    texts = *loader.corpus.pair(row), batch.detokenize(ids)[0].text
                    _log.info("\nARTICLE: %s\nREFERENCE: %s\nSUMMARY: %s", *texts)
                    count += 1
                    stop.wait(_PAUSE_SECONDS)
        return count

    @functools.cached_property
    def examples(self) -> list[Example]:
        """The examples to decode: the split's, after the first `decode_after`."""
        examples, _ = self._usable_split
        if self.job.decode_after >= len(examples):
            raise InputError(f"--decode_after skips all {len(examples):,} examples. Lower it.")
        return examples[self.job.decode_after :]

    @functools.cached_property
    def rouge(self) -> Rouge | None:
        """The scorer of these examples' summaries, unless they are prompts alone."""
        if self.examples[0].is_prompt:
            return None
        if self.job.all_references:
            return Rouge([[example.abstract, *example.references] for example in self.examples])
        return Rouge([[example.abstract] for example in self.examples])

    @functools.cached_property
    def lead(self) -> Lead:
        """The Lead baseline with the length that scores best on the validation split."""
        if self.dataset.has("valid") and not (valid := self.dataset.examples("valid"))[0].is_prompt:
            return best_lead(valid)[0]
        _log.info(
            "There is no valid split, so Lead's length is chosen on the same examples that it is"
            " scored on."
        )
        return best_lead(self.examples)[0]

    def loader(self, examples: list[Example]) -> DataLoader:
        """Returns a loader of some of the dataset's examples."""
        corpus = self.run.tokenizer.tokenize(examples, self.dataset.pretokenized)
        return DataLoader(self.run.tokenizer, corpus, self.config.lengths)

    @contextlib.contextmanager
    def _load(self, checkpoint: Checkpoint) -> Iterator[tuple[Seq2Seq, Search]]:
        """Provides a checkpoint's model and its search. A guided one's critic closes afterwards."""
        job, model = self.job, self.run.load_model(checkpoint)
        if not job.guided:
            yield model, compile_search(model, self.config, job.outputs)
            return
        schema = critic_features.schema(model, self.run.config)
        with contextlib.closing(ReadOnlyCritic(self.run.path, schema, job.critic)) as critic:
            search = GuidedSearch(model, self.config, schema, critic.estimate, job.critic_weight)
            yield model, search

    @functools.cached_property
    def _usable_split(self) -> tuple[list[Example], TokenizedCorpus]:
        """The split and its tokens. A held-out one lacks the articles that training has seen."""
        examples = self.dataset.examples(self.job.split)
        corpus = self.run.tokenizer.tokenize(examples, self.dataset.pretokenized)
        if self.split == "train":
            return examples, corpus
        # A run knows its articles by their words, whatever its own tokens are.
        words = TokenizedCorpus.from_examples(examples, self.dataset.pretokenized)
        rows = self._unseen_rows(words)
        return [examples[row] for row in rows], corpus.take(rows)

    def _unseen_rows(self, corpus: TokenizedCorpus) -> NDArray[np.intp]:
        """Returns the rows that the run was not trained on, and refuses if there are none."""
        run, data_path = self.run, self.dataset.path
        resplit = run.resplit_dataset()
        if resplit and data_path.resolve().is_relative_to(resplit):
            raise InputError(
                f"{resplit} has changed since the model of {run.path} was trained on it, so its"
                " held-out splits may hold training articles. Give other data as --data_path."
            )
        is_seen = np.isin(article_hashes(corpus), run.trained_articles(self.job.data.reading))
        if is_seen.all():
            raise InputError(
                f"{run.path} was trained on all {len(corpus):,} of these articles of {data_path},"
                " so they cannot test it. Give held-out data as --data_path, or score them as"
                " training data with --split=train."
            )
        if is_seen.any():
            _log.warning(
                "The run was trained on %d of the %d articles. They are left out.",
                np.count_nonzero(is_seen),
                len(corpus),
            )
        return np.flatnonzero(~is_seen)

    def _fingerprint(self, checkpoint: Checkpoint) -> str:
        """Returns a digest of everything that decides the summaries and their scores.

        Output folders store it, so newer options are added only when they are in use.
        """
        job, (examples, _) = self.job, self._usable_split
        settings = self.config.in_use(), job.critic_weight if job.guided else False
        reward = self._reward.name if self._reward else None
        texts = [(x.id, x.article, x.abstract, x.references, x.group) for x in examples]
        inputs: list[object] = [settings, reward, self.dataset.pretokenized, texts]
        inputs += job.outputs.in_use()
        if self._reward and self._reward.config.is_users:
            inputs += [example.other_cells for example in examples if example.other_cells]
        if job.guided and job.critic.critic_id:
            inputs.append(job.critic.critic_id)
        if job.all_references:
            inputs.append("all references")
        digest = hashlib.sha256(json.dumps(inputs).encode())
        for _, array in sorted(checkpoint.arrays.items()):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def _destination(self, chosen: Chosen) -> tuple[Path, "_Identity"]:
        """Returns this decoding's output folder and its identity.

        The folder has RLSeq2Seq's name, or a longer one if another decoding has that.
        """
        identity = _Identity(self._fingerprint(chosen.checkpoint), self.job.decode_after)
        label = self.job.decode_name or ("guided" if self.job.guided else chosen.folder)
        usual = self.run.path / decode_outputs.folder_name(
            self.split, label, self.config.flat(), chosen.folder, chosen.checkpoint.step
        )
        ending = f"_from{identity.first}" if identity.first else ""
        longer = usual.with_name(f"{usual.name}_{identity.fingerprint[:8]}{ending}")
        if longer.exists():
            return longer, identity
        stored, is_finished = _read_identity(usual), (usual / RESULTS).is_file()
        if stored is None:  # It is new, or of the first release, which did not say what it decoded.
            return (longer if is_finished else usual), identity
        # As in the originals, --decode_after continues an unfinished folder.
        continues = stored.fingerprint == identity.fingerprint and not is_finished
        return (usual if stored == identity or continues else longer), identity

    def _summarize(self, search: Search, folder: "_OutputFolder") -> None:
        """Adds the batches that the folder lacks. A signal stops it after the current one."""
        _, corpus = self._usable_split
        corpus = corpus.take(np.arange(self.job.decode_after, len(corpus)))
        loader, timer = DataLoader(self.run.tokenizer, corpus, self.config.lengths), StepTimer()
        with stop_requests() as stop:
            for batch in decode_batches(search, loader, self._reward, len(folder.summaries)):
                folder.add(batch, timer.lap())
                if stop.is_set():
                    raise Interrupted("Stopped.")


def _write_attention(run: SummarizerRun, model: Seq2Seq, batch: TextBatch, ids: tf.Tensor) -> None:
    """Writes the visualizer's file for a batch of one article, whose summary is `ids` [1, T]."""
    corpus, names = batch.corpus, batch.token_names(0)
    (output,) = model.decode(model.encode(batch.tensors), [ids])
    width, length = np.count_nonzero(batch.tensors.source != PAD), np.count_nonzero(ids != PAD)

    def words(pieces: tf.Tensor) -> list[str]:
        if run.pretrained:
            return [piece.strip() for piece in run.tokenizer.spell(pieces[0])]
        padded = tokenizer.words(pieces[0], corpus.pretokenized).numpy()
        return [word.decode() for word in padded if word]

    decode_outputs.write_attention(
        run.path / decode_outputs.ATTENTION_FILE,
        article=words(batch.pieces),
        reference=words(corpus.abstracts(batch.rows, corpus.abstract_lengths[batch.rows[0]])),
        summary=[names[token_id] for token_id in ids[0, :length].numpy().tolist()],
        vocabulary=None if run.pretrained else set(run.vocabulary.words),
        attention=output.attention[0, :length, :width].numpy().tolist(),
        p_gens=p_gen(model, output)[0, :length].numpy().tolist(),
    )


class _Identity(msgspec.Struct):
    """Says which decoding an output folder holds."""

    fingerprint: str = msgspec.field(name="task")  # Of the model, the data and the settings.
    first: int  # The number of its first example, which is --decode_after.


class _BatchRecord(msgspec.Struct):
    """A finished batch, as a row of an output folder's journal."""

    fingerprint: str = msgspec.field(name="task")
    start: int  # The number of summaries before it.
    summaries: list[str]
    rewards: list[float]
    seconds: float
    first: int = 0
    truncated_articles: int = 0
    truncated_summaries: int = 0
    named_rewards: dict[str, list[float]] = {}  # Each function's own, by its metric's name.
    outputs: list[list[Output]] = []  # If an article has several summaries.


_IDENTITY, _IDENTITY_FILE = Format("tfrl decoding", 1, _Identity), "task.json"


def is_complete(folder: Path) -> bool:
    """Tells whether an output folder is finished, and holds a split from its first example on."""
    identity = _read_identity(folder)
    return identity is not None and identity.first == 0 and (folder / RESULTS).is_file()


def _read_identity(folder: Path) -> _Identity | None:
    file = folder / _IDENTITY_FILE
    try:
        return _IDENTITY.read(file) if file.is_file() else None
    except Damaged:
        return None


class _OutputFolder:
    """The summaries that one decoding has written so far.

    Until it is finished, a journal records each batch. Only records of the same identity resume.
    """

    def __init__(self, path: Path, examples: list[Example], identity: _Identity) -> None:
        self._path, self._examples, self._identity = path, examples, identity
        self._journal = path / "unfinished.jsonl"
        self._is_started = False
        self.records: list[_BatchRecord] = []
        self.summaries: list[str] = []
        for row in complete_rows(self._journal):
            try:
                record = msgspec.convert(row, _BatchRecord)
            except msgspec.ValidationError:
                break
            is_own = _Identity(record.fingerprint, record.first) == identity
            if is_own and record.start == len(self.summaries):
                self.records.append(record)
                self.summaries += record.summaries
        if self.summaries:
            _log.info("Resuming after %d articles.", len(self.summaries))

    def add(self, batch: DecodedBatch, seconds: float) -> None:
        """Writes the next batch's text files, and then records it in the journal."""
        self._start()
        has_several = any(len(result.outputs) > 1 for result in batch.results)
        record = _BatchRecord(
            fingerprint=self._identity.fingerprint,
            start=len(self.summaries),
            summaries=batch.lines,
            rewards=batch.rewards.get("reward", []),
            named_rewards={name: x for name, x in batch.rewards.items() if name != "reward"},
            outputs=[result.outputs for result in batch.results] if has_several else [],
            seconds=seconds,
            first=self._identity.first,
            **count_truncated(batch.results),
        )
        self._write_texts(record)
        append_row(self._journal, msgspec.to_builtins(record))
        self.records.append(record)
        self.summaries += record.summaries

    def mean_rewards(self) -> dict[str, float]:
        """Returns the mean of each reward that applies to any summary, by its metric's name."""
        rewards: dict[str, list[float]] = collections.defaultdict(list)
        for record in self.records:
            for name, values in {"reward": record.rewards, **record.named_rewards}.items():
                rewards[name] += values
        means = {name: mean_of_scored(values) for name, values in rewards.items()}
        return {name: mean for name, mean in means.items() if not math.isnan(mean)}

    def finish(self, scores: RougeScores | None) -> None:
        """Writes all the texts as JSON Lines and then the scores, and removes the journal."""
        self._start()
        references = [example.abstract for example in self._examples]
        for kind, texts in (("reference", references), ("decoded", self.summaries)):
            pairs = zip(self._examples, texts, strict=True)
            rows = ({"id": example.id, "text": text} for example, text in pairs)
            write_text(self._path / f"{kind}.jsonl", to_json_lines(rows))
        listed = (
            {"id": self._examples[index].id, "rank": rank, **output._asdict()}
            for record in self.records
            for index, outputs in enumerate(record.outputs, record.start)
            for rank, output in enumerate(outputs, 1)
        )
        if text := to_json_lines(listed):
            write_text(self._path / "outputs.jsonl", text)
        if scores:
            decode_outputs.write_results(self._path, scores)
        else:  # The file also marks the folder as finished.
            write_text(self._path / RESULTS, "There are no references, so there is no ROUGE.\n")
        self._journal.unlink()

    def _start(self) -> None:
        """Takes the folder over. An earlier result stays until there is something to replace it."""
        if self._is_started:
            return
        for name in (RESULTS, "reference.jsonl", "decoded.jsonl", "outputs.jsonl"):
            (self._path / name).unlink(missing_ok=True)
        _IDENTITY.write(self._path / _IDENTITY_FILE, self._identity)
        write_rows(self._journal, msgspec.to_builtins(self.records))
        is_continued = self._identity.first > 0 or bool(self.records)
        decode_outputs.make_text_folders(self._path, clear=not is_continued)
        for record in self.records:  # The text files are not synced, so a power cut may lose some.
            self._write_texts(record)
        self._is_started = True

    def _write_texts(self, record: _BatchRecord) -> None:
        for index, summary in enumerate(record.summaries, record.start):
            reference = self._examples[index].abstract
            decode_outputs.write_example(self._path, record.first + index, reference, summary)
