"""Training a selection policy in its run folder, and deploying its best checkpoint."""

import collections
import itertools
import statistics
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.applications.active_learning import corpus
from tfrl.applications.active_learning.config import COMMAND, RUN_KIND, RunConfig
from tfrl.applications.active_learning.corpus import Shares
from tfrl.applications.active_learning.deployment import deploy
from tfrl.applications.active_learning.environment import Setting
from tfrl.applications.active_learning.inputs import Encoder
from tfrl.applications.active_learning.network import QNetwork
from tfrl.applications.active_learning.q_function import QFunction
from tfrl.applications.active_learning.reweighting import Weigh, text_of, weigher
from tfrl.applications.active_learning.schemes import SCHEMES
from tfrl.applications.active_learning.selection import Policy
from tfrl.applications.active_learning.sheet import Sentence, Sheet, ranked_labels, word_of
from tfrl.errors import InputError
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.processes import Map
from tfrl.training.solo import Plan, RunDir, absolute, fit

_MOST_WORDS = 2000


def train(
    folder: Path, overrides: Mapping[str, Any], mapped: Map, stop: threading.Event
) -> dict[str, Any]:
    """Returns each method's test accuracy at the end of the deployment episodes."""
    run = RunDir(folder)
    flags = {**run.earlier_flags(COMMAND), **overrides}
    (
        config := RunConfig.from_flat(absolute(flags, "data_path", "target_path", "embedding"))
    ).check()
    every, in_corpus = corpus.read_corpus(config, run.split_version(COMMAND))
    places, counter = [place for share in in_corpus for place in share], itertools.count()
    sentences = [every[place] for place in places]
    shares = Shares(*([next(counter) for _ in share] for share in in_corpus))
    sheet = Sheet(sentences, labels := ranked_labels(sentences))
    setting = Setting(sheet, config.spending, _weigher(config, sentences, shares), mapped)
    setting.check(shares.train)
    if len(shares.deployment) < len(shares.train):
        setting.check(shares.deployment)
    with run.owned(RUN_KIND):
        is_new = not run.earlier_flags(COMMAND)
        vocabulary = _vocabulary(run, [sentences[n] for n in shares.train], is_new)
        network = QNetwork(config.architecture, len(vocabulary), len(labels), config.seed)
        if is_new and config.embedding:
            width, encoding = config.architecture.emb_dim, config.files.encoding
            network.embedding.assign(
                read_embeddings(Path(config.embedding), vocabulary, width, encoding)
            )
        q = QFunction(network, config.training.gamma)
        encoder = Encoder(sheet, vocabulary, len(labels), config.architecture)
        scheme = SCHEMES[config.training.scheme](q, encoder, setting, shares, config)
        note = {**run.data_note(COMMAND, sentences, config.data_path), "labels": labels}
        is_one_episode = config.training.scheme == "rehearsal"  # No flag makes that longer.
        kind = RUN_KIND._replace(length_flag="") if is_one_episode else RUN_KIND
        run.settle(kind, config, scheme.steps)
        if is_new:
            vocabulary.write(folder / "vocab")
        every_steps = -(-scheme.steps // config.training.validations)
        figures = fit(
            run, scheme, Plan(scheme.steps, 1, every_steps, "accuracy", "--lr"), note, stop
        )
        policy = Policy(q, encoder, q.stored(best := run.best()))
        rows = deploy(policy, setting, shares, places, config, folder)
        finals = {name: [one[-1]["test_accuracy"] for one in some] for name, some in rows.items()}
        finals["initial"] = [one[0]["test_accuracy"] for one in rows["policy"]]
        means = {name: statistics.fmean(some) for name, some in finals.items()}
        figures |= {"best_step": best.step, "accuracy": means.pop("policy"), **means}
        run.write_result(figures)
    tokens = {k: np.mean([sum(r["tokens"] for r in one) for one in x]) for k, x in rows.items()}
    return {**figures, "episodes": finals, "tokens": tokens}


def _vocabulary(run: RunDir, sentences: Sequence[Sentence], is_new: bool) -> Vocabulary:
    if not is_new:
        return Vocabulary.read(run.path / "vocab", "utf-8")
    counts = collections.Counter(word_of(token) for one in sentences for token in one.tokens)
    repeated = {word: count for word, count in counts.items() if count > 1}
    return Vocabulary.from_counts(repeated or counts).truncate(_MOST_WORDS)


def _weigher(config: RunConfig, sentences: Sequence[Sentence], shares: Shares) -> Weigh:
    target = [sentences[place] for place in shares.deployment]
    if config.target_path:
        target = corpus.read_unlabelled(config.target_path, config)
    judges = {text_of(sentences[place]) for place in shares.train}
    if config.training.reweight == "frequency" and judges.isdisjoint(map(text_of, target)):
        raise InputError("No training sequence is also a target one. Give --reweight=ngrams.")
    return weigher(config.training.reweight, target)
