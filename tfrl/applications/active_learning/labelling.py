"""The user's own labelling loop: each round fits a tagger, and selects what to label next.

Only the selector `policy` needs a trained run, or TensorFlow.
"""

import collections
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pycrfsuite

from tfrl.applications.active_learning import data
from tfrl.applications.active_learning.config import ActiveLearningConfig
from tfrl.applications.active_learning.data import EncodedCorpus, Floats, Sentence
from tfrl.applications.active_learning.env import LabellingEnv, LabellingState
from tfrl.applications.active_learning.tagger import CRFTagger, crf_features, write_tagger
from tfrl.errors import InputError
from tfrl.files.documents import Count, Damaged, Format
from tfrl.files.reading import read_bytes
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.run_dir import RunDir

_log = logging.getLogger(__name__)

TAGGER_FILE, _CURVE_FILE = "tagger.crfsuite", "curve.json"
_FOLDS = 5


class CurvePoint(msgspec.Struct):
    """One round of labelling."""

    sequences: Count
    tokens: Count
    accuracy: float | None  # One sequence is too few to measure it.


class _Progress(msgspec.Struct):
    # Digests of the first round's sequences. Every round is scored on those, since the ones that
    # a selector adds are harder, and would make the curve fall.
    scored: list[str]
    curve: list[CurvePoint]
    tagger: str  # The digest of the tagger's file. CRFsuite may crash on a damaged one.


_PROGRESS = Format("tfrl labelling progress", 1, _Progress)


def tagger_folder(run: RunDir, name: str) -> Path:
    """Returns where a tagger and its curve are kept. A run may have several, for one policy."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"--tagger={name} is no name. Use letters, digits and hyphens.")
    return run.path / "labelling" / name


def finish_round(folder: Path, labelled: Sequence[Sentence]) -> list[CurvePoint]:
    """Fits and saves a tagger on all the labels, and returns the curve with this round's point."""
    file = folder / _CURVE_FILE
    digests = [_digest(" ".join(sentence.tokens).encode()) for sentence in labelled]
    progress = _PROGRESS.read(file) if file.exists() else _Progress(sorted({*digests}), [], "")
    if not {*digests} & {*progress.scored}:
        raise InputError(
            f"--labelled has none of the sequences that {file.parent} began with. Give all your"
            " labelled sequences, or give --tagger a new name."
        )
    corpus = EncodedCorpus(labelled, data.labels_by_frequency(labelled))
    accuracy = _cross_validated_accuracy(corpus, digests, progress.scored)
    point = CurvePoint(len(labelled), int(corpus.lengths.sum()), accuracy)
    if progress.curve and progress.curve[-1].sequences == point.sequences:
        progress.curve.pop()  # The round is repeated, perhaps with corrected labels.
    elif progress.curve and progress.curve[-1].sequences > point.sequences:
        _log.warning("The last round had more labelled sequences. The tagger now has only these.")
    progress.curve.append(point)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_tagger(corpus, range(len(labelled)), folder / TAGGER_FILE)
    progress.tagger = _digest(read_bytes(folder / TAGGER_FILE))
    _PROGRESS.write(file, progress)
    return progress.curve


def _cross_validated_accuracy(
    corpus: EncodedCorpus, digests: Sequence[str], scored: Sequence[str]
) -> float | None:
    """Tags each fifth of the `scored` sequences with a CRF that is fitted to all other labels."""
    fold_of = {digest: number % _FOLDS for number, digest in enumerate(scored)}
    folds, accuracies = np.array([fold_of.get(digest, -1) for digest in digests]), list[float]()
    for fold in range(_FOLDS):
        held_out, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if len(held_out) and len(others):
            accuracies += CRFTagger(corpus, others).accuracies(held_out).tolist()
    return float(np.mean(accuracies)) if accuracies else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def tag(folder: Path, sentences: Sequence[Sentence]) -> list[Sentence]:
    """Returns the sequences with the labels that the last round's tagger gives them."""
    path, file = folder / TAGGER_FILE, folder / _CURVE_FILE
    remedy = "Give --mode=select your labelled sequences as --labelled, which fits one."
    if not (path.exists() and file.exists()):
        raise InputError(f"{folder} has no tagger of your labels. {remedy}")
    model, tagger = read_bytes(path), pycrfsuite.Tagger()
    if _digest(model) != _PROGRESS.read(file).tagger:
        raise Damaged(f"{path} is not the tagger that was saved. {remedy}")
    corpus = EncodedCorpus([Sentence(sentence.tokens) for sentence in sentences], [])
    with tagger.open_inmemory(model):
        return [
            Sentence(x.tokens, tuple(tagger.tag(crf_features(corpus, n, corpus.feature_name))))
            for n, x in enumerate(sentences)
        ]


def select(
    run: RunDir,
    config: ActiveLearningConfig,
    selector: str,
    unlabelled: Sequence[Sentence],
    labelled: Sequence[Sentence],
    count: int,
) -> list[dict[str, Any]]:
    """Returns the position, tokens and any Q-value of the sequences to label next, best first.

    Repeats, and sequences that are labelled already, are passed over. A `count` of 0 means one
    sequence, or `config.episode.init` random ones while nothing is labelled.
    """
    positions: dict[tuple[str, ...], int] = {}
    for position, sentence in enumerate(unlabelled):
        positions.setdefault(sentence.tokens, position)
    done = {sentence.tokens for sentence in labelled}
    pool = [tokens for tokens in positions if tokens not in done]
    if not pool:
        raise InputError("Every sequence of --pool is labelled already. Give another pool.")
    if not labelled:
        _log.info("With nothing labelled there is no tagger yet, so these are drawn at random.")
    if not labelled or selector == "random":
        order = np.random.default_rng(config.seed).permutation(len(pool))
        ranked = [(n, None) for n in order[: count or (1 if labelled else config.episode.init)]]
    else:
        labels = data.labels_by_frequency(labelled)
        if selector == "policy":
            labels = _align_labels(run.best().metadata["labels"], labels)
        corpus = EncodedCorpus([*map(Sentence, pool), *labelled], labels)
        env = LabellingEnv(corpus, config.episode, data.make_reweighter("none", []))
        state = _selection_state(env, len(pool))
        candidates = state.candidates if selector == "policy" else np.arange(len(pool))
        if selector == "policy":
            scores = _q_values(run, config, state)
        elif selector == "stakes":
            scores = (state.stakes / corpus.lengths)[: len(pool)]
        else:
            scores = -np.concatenate([tagging.confidence for _, tagging in state.tag_pool()])
        order = np.argsort(-scores, kind="stable")[: count or 1]
        ranked = [
            (candidates[n], scores[n].item() if selector == "policy" else None) for n in order
        ]
    return [{"index": positions[pool[n]], "tokens": pool[n], "q": value} for n, value in ranked]


def _q_values(run: RunDir, config: ActiveLearningConfig, state: LabellingState) -> Floats:
    from tfrl.applications.active_learning import model

    best, vocabulary = run.best(), Vocabulary.read(run.path / "vocab", "utf-8")
    num_labels = len(best.metadata["labels"])
    q = model.QFunction(model.SelectionQNetwork(config.model, len(vocabulary), num_labels), 0)
    encoder = model.FeatureEncoder(state.env.corpus, vocabulary, num_labels, config.model)
    return model.GreedyStrategy(q, encoder, q.weights_of(best)).values(state)


def _selection_state(env: LabellingEnv, pool_size: int) -> LabellingState:
    """Returns the state in which all of the corpus but its first `pool_size` rows is labelled.

    Once the budget is spent, each query is taken for the last.
    """
    spent, costs, budget = env.costs[pool_size:].sum(), env.costs[:pool_size], env.config.budget
    if budget < spent + costs.min():
        budget = int(spent + costs.max())
    labelled = tuple(range(pool_size, len(env.costs)))
    return LabellingState(env, range(pool_size), labelled, (), np.zeros(0), budget)


def _align_labels(trained: Sequence[str], own: Sequence[str]) -> list[str]:
    """Orders a user's labels so that each keeps its trained column. New ones take unused ones."""
    new = collections.deque(label for label in own if label not in trained)
    if new:
        _log.warning("The policy was trained without the labels %s.", ", ".join(new))
    return [x if x in own or not new else new.popleft() for x in trained] + list(new)
