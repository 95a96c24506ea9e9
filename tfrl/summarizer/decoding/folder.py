"""`decode`'s output folder, which keeps each page of summaries as soon as it is finished."""

import logging
import shutil
from pathlib import Path
from typing import Any

import msgspec

from tfrl.files import journal
from tfrl.files.atomic import write_text
from tfrl.files.documents import Damaged, Format
from tfrl.files.tables import json_lines
from tfrl.summarizer.decoding.inference import Decoded
from tfrl.summarizer.originals import RESULTS
from tfrl.text.examples import Example
from tfrl.text.rouge import MEASURES, Scores

_log = logging.getLogger(__name__)

_KINDS = ("reference", "decoded")
_NOTE, _NOTE_FILE = Format("tfrl decoding", 1, {"task": str, "first": int}), "task.json"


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
        for row in journal.whole_rows(self._journal):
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
        journal.add(self._journal, msgspec.to_builtins(page))
        self._pages.append(page)
        self.summaries += summaries

    def finish(self, scores: Scores) -> None:
        self._start()
        abstracts = [example.abstract for example in self._examples]
        for kind, texts in zip(_KINDS, (abstracts, self.summaries), strict=True):
            rows = ({"id": e.id, "text": x} for e, x in zip(self._examples, texts, strict=True))
            write_text(self._path / f"{kind}.jsonl", json_lines(rows))
        write_text(self._path / RESULTS, _results(scores))
        self._journal.unlink()

    def _start(self) -> None:
        """An earlier result stays until there is something to take its place."""
        if self._is_started:
            return
        for name in (RESULTS, *(f"{kind}.jsonl" for kind in _KINDS)):
            (self._path / name).unlink(missing_ok=True)
        _NOTE.write(self._path / _NOTE_FILE, {"task": self._task, "first": self._first})
        journal.start(self._journal, msgspec.to_builtins(self._pages))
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


def _results(scores: Scores) -> str:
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
