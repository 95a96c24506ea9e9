"""Keeping the articles that a run was trained on out of its test scores."""

import logging
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.summarizer.runs import Run
from tfrl.text.config import CorpusOptions
from tfrl.text.dataset import Dataset
from tfrl.text.examples import Example
from tfrl.text.fingerprints import Hashes, article_hashes
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)


def trained_articles(run: Run, options: CorpusOptions) -> Hashes:
    """Return the hashes of the articles that the run's weights have seen, as far as is known.

    A run of the first release recorded none, so its data is read again if it is still there.
    """
    if (recorded := run.training_articles()) is not None:
        return recorded
    if run.has_data:
        try:
            return article_hashes(Dataset(run.data_path, options).training_tokens)
        except InputError as error:
            _log.warning("The articles that %s was trained on are unknown. %s", run.path, error)
    return np.zeros(0, np.uint64)


def unseen_examples(
    run: Run, dataset: Dataset, examples: list[Example], options: CorpusOptions
) -> list[Example]:
    """Return the examples that the run was not trained on, or refuse if none are left."""
    if (resplit := resplit_dataset(run)) and dataset.path.resolve().is_relative_to(resplit):
        raise InputError(
            f"{resplit} has changed since the model of {run.path} was trained on it, so its"
            " held-out splits may hold training articles. Give other data as --data_path."
        )
    hashes = article_hashes(Tokenized.from_examples(examples, dataset.pretokenized))
    is_seen = np.isin(hashes, trained_articles(run, options))
    if is_seen.all():
        raise InputError(
            f"{run.path} was trained on all {len(examples):,} of these articles of {dataset.path},"
            " so they cannot test it. Give held-out data as --data_path, or score them as"
            " training data with --split=train."
        )
    if is_seen.any():
        counts = int(is_seen.sum()), len(examples)
        _log.warning("The run was trained on %d of the %d articles. They are left out.", *counts)
    return [example for example, seen in zip(examples, is_seen, strict=True) if not seen]


def resplit_dataset(run: Run) -> str:
    """Return the dataset whose held-out splits may hold the run's training articles, or nothing.

    That is a first-release run's own dataset, if `prepare` has changed it since.
    """
    if run.training_articles() is not None:
        return run.provenance.resplit_dataset
    folder = Path(run.data_path)
    if not run.data_path or not (folder / "dataset.json").is_file():
        return ""
    size, own = run.config.model.architecture.vocab_size, run.vocabulary
    offered = Dataset(run.data_path, CorpusOptions()).vocabulary.cut(size)
    # The same words can come from another split, but hardly with the same counts.
    has_other_counts = offered.counts.keys() == own.counts.keys() and offered.counts != own.counts
    has_other_words = run.data_vocabulary not in (None, offered.fingerprint())
    return str(folder.resolve()) if has_other_words or has_other_counts else ""
