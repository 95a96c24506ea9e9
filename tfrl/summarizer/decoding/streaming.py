"""Summaries of users' articles, a batch at a time, for a job that can stop and resume."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tfrl.errors import InputError
from tfrl.files.resumable import is_unfinished
from tfrl.run.checkpoints import Checkpoint
from tfrl.run.folder import check_output
from tfrl.run.moved import may_be_moved_data, namesakes
from tfrl.summarizer.decoding.inference import by_page, plain_search
from tfrl.summarizer.pages import PAGE_SIZE, Texts
from tfrl.summarizer.runs import WEIGHTS, Run, config_of
from tfrl.text.examples import Example
from tfrl.text.sources import SPLITS, is_dataset, matches
from tfrl.text.tokenized import Tokenized

_RUN_ENTRIES = ("config.txt", "metrics.jsonl", "train", "eval", "dqn", "decode", "decode_*")


class Result(msgspec.Struct):
    """What is made of one article."""

    summary: str
    score: float  # Log-probability per token, or 0 for an empty article.
    is_article_truncated: bool
    is_summary_truncated: bool


class SummaryStream:
    """A run's model with the articles that it is to summarize."""

    def __init__(
        self,
        run: Run,
        checkpoint: Checkpoint,
        overrides: Mapping[str, Any],
        examples: Sequence[Example],
        pretokenized: bool,
    ) -> None:
        self._run, self._examples, self._pretokenized = run, examples, pretokenized
        self._checkpoint = checkpoint
        self.config = run.config_with(overrides).decoding

    def task(self) -> str:
        """Return a digest of everything that decides the summaries."""
        model = config_of(self._checkpoint).model
        settings = model.flat(), self.config.flat(), self._pretokenized, PAGE_SIZE
        digest = hashlib.sha256(json.dumps(settings).encode())
        for name in ("vocab", "orthography.json"):
            digest.update((self._run.path / name).read_bytes())
        for name, array in sorted(self._checkpoint.arrays.items()):
            if name.startswith(WEIGHTS):
                digest.update(array.tobytes())
        for example in self._examples:
            digest.update(json.dumps(example.article).encode())
        return digest.hexdigest()

    def batches(self, done: int = 0) -> Iterator[list[Result]]:
        """Yield the results in order, after the `done` articles that earlier batches held.

        The batches and their padding do not depend on `done`, so neither do the results.
        """
        search = plain_search(self._run.load_model(self._checkpoint), self.config)
        tokens = Tokenized.from_examples(self._examples, self._pretokenized)
        for page in by_page(search, Texts(self._run, tokens, self.config.lengths), done=done):
            texts = [summary.text for summary in page.summaries]
            columns = texts, page.scores, page.truncated_articles, page.truncated_summaries
            yield [Result(*row) for row in zip(*columns, strict=True)]


def check_run_output(output: Path, run: Run) -> None:
    """Refuse an output that would replace the run's own files, its data or a prepared dataset's.

    Other tables and text files in the run's folder are the user's, such as an earlier output. Data
    that is no longer where the run stored it is recognised by its name, its folder's or a split's.
    """
    paths = [path for pattern in _RUN_ENTRIES for path in run.path.glob(pattern)]
    if is_dataset(folder := output.resolve().parent):
        paths += [folder / f"{split}.jsonl" for split in SPLITS]
    target, gone = run.config.objective.transfer.target.partial_data_path, []
    for pattern in filter(None, (run.data_path, target, run.provenance.eval_data_path)):
        try:
            paths += matches(pattern)
        except InputError:
            gone.append(pattern)  # A run can summarize without its data.
    check_output(output, paths)
    if output.is_file() and not is_unfinished(output):
        for pattern in gone:
            if namesakes(pattern, output) or output.stem.lower() in SPLITS:
                raise may_be_moved_data(output, pattern)
