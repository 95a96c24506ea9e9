"""Which triples a checkpoint was trained on, so that none of them is ever scored as a test triple.

A checkpoint holds a hash of each triple that it or an earlier checkpoint of its line was trained
on. Those of tfrl 0.1 hold only a fingerprint of their whole dataset, which was split by a shuffle.
"""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.rules.asking.reasoner import Reasoner
from tfrl.rules.config import DataConfig
from tfrl.rules.data import dataset
from tfrl.rules.data.dataset import Dataset
from tfrl.rules.data.graph import Ints
from tfrl.rules.data.sources import Source
from tfrl.rules.data.triples import Triples
from tfrl.rules.run_settings import read_flags
from tfrl.training.checkpoints import Checkpoint

_log = logging.getLogger(__name__)

TRAINED = "data/trained"  # The name of a checkpoint's array of hashes.
_NOTHING: Ints = np.zeros(0, np.int64)


def load_for(config: DataConfig, checkpoint: Checkpoint | None) -> Dataset:
    """Load a graph with the checkpoint's ids, and with its splits if it trained on that graph."""
    if checkpoint is None:
        return dataset.load(config)
    note = checkpoint.metadata
    if note.get("shuffled", True) and (same := _read_as_shuffled(config, checkpoint)):
        return same
    return dataset.load(config, note["relations"], note["words"])


def trained_triples(data: Dataset, origin: Checkpoint | None, origin_run: Path) -> Ints:
    """Return the hashes of the dataset's training triples, and of those that `origin` has seen."""
    inherited = _NOTHING
    if origin and TRAINED in origin.arrays:
        inherited = origin.arrays[TRAINED]
    elif origin and origin.metadata["data"] != data.fingerprint():
        inherited = _recovered(origin, origin_run)
    return np.union1d(inherited, _training_hashes(data))


def without_trained(data: Dataset, trained: Ints, place: str) -> Dataset:
    """Take the triples with these hashes out of the test set."""
    test = data.splits["test"]
    is_seen = np.isin(data.hashes(test), trained)
    if is_seen.all():
        raise InputError(
            f"{place}: the model was trained on every test triple, so they cannot test it. Give a"
            " test file of other triples, or train a new run without --from_model_ckpt."
        )
    if is_seen.any():
        message = "The model was trained on %d of the %d test triples, which are not scored."
        _log.warning(message, is_seen.sum(), len(test))
    return dataclasses.replace(data, splits=data.splits | {"test": test[~is_seen]})


def _training_hashes(data: Dataset) -> Ints:
    return np.union1d(data.hashes(data.edges, are_edges=True), data.hashes(data.splits["train"]))


def _read_as_shuffled(config: DataConfig, checkpoint: Checkpoint) -> Dataset | None:
    """Return `_as_shuffled` of the files that tfrl 0.1 read."""
    try:
        return _as_shuffled(dataset.read(config, exact_names=True), config, checkpoint)
    except InputError:
        return None


def _as_shuffled(source: Source, config: DataConfig, checkpoint: Checkpoint) -> Dataset | None:
    """Return the graph as tfrl 0.1 split it, if that is what the checkpoint was trained on."""
    note = checkpoint.metadata
    try:
        data = dataset.build(source, config, note["relations"], note["words"], shuffled=True)
    except InputError:
        return None
    return data if data.fingerprint() == note["data"] else None


def _recovered(checkpoint: Checkpoint, run: Path) -> Ints:
    """Work out the training triples of a checkpoint that does not list them.

    They come from its run's data or, if that has changed, from the graph in the run's `model.npz`.
    """
    config = DataConfig.from_flat(read_flags(run))
    if config.datadir and (same := _read_as_shuffled(config, checkpoint)):
        return _training_hashes(same)
    try:
        model = Reasoner.read(run)
    except InputError:
        _log.warning("%s no longer tells what it was trained on, which may be test triples.", run)
        return _NOTHING
    columns = zip((model.entities, model.relations, model.entities), model.triples.T, strict=True)
    triples = Triples(*([names[number] for number in ids] for names, ids in columns))
    # That graph includes the held-out triples if the run cut them from one file.
    if same := _as_shuffled(Source({}, {"train": triples}, {}), config, checkpoint):
        return _training_hashes(same)
    return dataset.triple_hashes(model.triples, model.entities, model.relations)
