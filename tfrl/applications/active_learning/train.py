"""Trains a selection policy, and compares it with the baselines."""

import collections
import itertools
import math
import statistics
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tfrl.applications.active_learning import data, model
from tfrl.applications.active_learning.config import ActiveLearningConfig
from tfrl.applications.active_learning.data import CorpusShares, EncodedCorpus, Sentence
from tfrl.applications.active_learning.env import (
    BASELINES,
    LabellingEnv,
    LabellingState,
    QueryStrategy,
    SeedStream,
    highest_stake,
    in_threads,
    run_episode,
)
from tfrl.applications.active_learning.learners import SCHEMES
from tfrl.applications.active_learning.tagger import write_tagger
from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.loop import LoopConfig, train_loop
from tfrl.training.processes import Map
from tfrl.training.run_dir import RunDir

_MAX_VOCAB_SIZE = 2000


class _QueryRecord(msgspec.Struct):
    """One query of a deployment episode. An episode's first record is of its initial labels."""

    chosen: list[int]  # Positions in the user's files.
    cost: int
    tokens: int
    q: float | None
    cumulative_reward: float
    valid_accuracy: float  # On the episode's reward set.
    test_accuracy: float


class _Deployment(msgspec.Struct):
    methods: dict[str, list[list[_QueryRecord]]]  # By method, episode and query.


_QUERIES = Format("tfrl active learning queries", 1, _Deployment)


def train(
    run: RunDir, config: ActiveLearningConfig, parallel_map: Map, stop: threading.Event
) -> dict[str, Any]:
    """Trains or resumes a run, and returns each method's test accuracy after deployment.

    `parallel_map` runs the fitting of CRFs.
    """
    if config.training.scheme == "rehearsal":  # It has one episode, which no flag makes longer.
        run = RunDir(run.path, run.kind._replace(length_flag=""))
    all_sentences, file_shares = data.read_corpus(config, run.split_version)
    # From here on, only the sequences that are in a share are kept, and they are numbered anew.
    positions, numbers = list(itertools.chain(*file_shares)), itertools.count()
    sentences = [all_sentences[position] for position in positions]
    shares = CorpusShares(*([next(numbers) for _ in share] for share in file_shares))
    labels = data.labels_by_frequency(sentences)
    corpus, reweight = EncodedCorpus(sentences, labels), _reweighter(config, sentences, shares)
    env = LabellingEnv(corpus, config.episode, reweight, parallel_map)
    env.check_budget(shares.train)
    if len(shares.deployment) < len(shares.train):
        env.check_budget(shares.deployment)
    with run.lock():
        network, vocabulary = _build_network(run, config, corpus, shares)
        q = model.QFunction(network, config.training.gamma)
        encoder = model.FeatureEncoder(corpus, vocabulary, len(labels), config.model)
        learner = SCHEMES[config.training.scheme](q, encoder, env, shares, config)
        run.check_data(sentences, config.data_path)
        run.save_config(config, learner.max_steps)
        if not run.is_resumed:
            vocabulary.write(run.path / "vocab")
        steps = learner.max_steps
        period = math.ceil(steps / config.training.validations)
        loop = LoopConfig(steps, log_steps=1, eval_steps=period, monitor="valid/accuracy")
        metrics = train_loop(run, learner, loop, evaluate=learner.evaluate, stop=stop).metrics()

        best = run.best()
        policy = model.GreedyStrategy(q, encoder, q.weights_of(best))
        methods = _deploy(policy, env, shares, positions, config, run.path)
        finals = {name: [x[-1].test_accuracy for x in methods[name]] for name in methods}
        finals["initial"] = [records[0].test_accuracy for records in methods["policy"]]
        means = {name: statistics.fmean(accuracies) for name, accuracies in finals.items()}
        metrics |= {"best_step": best.step, "accuracy": means.pop("policy"), **means}
        run.write_result(metrics)
    tokens = {
        name: statistics.fmean(sum(record.tokens for record in records) for records in episodes)
        for name, episodes in methods.items()
    }
    return {**metrics, "episodes": finals, "tokens": tokens}


def _reweighter(
    config: ActiveLearningConfig, sentences: Sequence[Sentence], shares: CorpusShares
) -> data.Reweighter:
    """Returns what weighs rewards towards --target_path, or else towards the deployment share."""
    target = [sentences[index] for index in shares.deployment]
    if config.target_path:
        target = data.read_unlabelled(config.target_path, config)
    texts = {data.normalized_text(sentences[index]) for index in shares.train}
    method = config.training.reweight
    if method == "frequency" and texts.isdisjoint(map(data.normalized_text, target)):
        raise InputError(
            "No training sequence occurs in the target set, so --reweight=frequency cannot work."
            " Give --reweight=ngrams."
        )
    return data.make_reweighter(method, target)


def _build_network(
    run: RunDir, config: ActiveLearningConfig, corpus: EncodedCorpus, shares: CorpusShares
) -> tuple[model.SelectionQNetwork, Vocabulary]:
    """Returns the initial network and its vocabulary. A new run's is the words that it repeats."""
    if run.is_resumed:
        vocabulary = Vocabulary.read(run.path / "vocab", "utf-8")
    else:
        words = (corpus.lexicon[word] for index in shares.train for word in corpus.words[index])
        counts = collections.Counter(words)
        repeated = {word: count for word, count in counts.items() if count > 1}
        vocabulary = Vocabulary.from_counts(repeated or counts).truncate(_MAX_VOCAB_SIZE)
    num_labels = len(corpus.label_names)
    network = model.SelectionQNetwork(config.model, len(vocabulary), num_labels, config.seed)
    if config.embedding and not run.is_resumed:
        path, width, encoding = Path(config.embedding), config.model.emb_dim, config.files.encoding
        network.embedding.assign(read_embeddings(path, vocabulary, width, encoding))
    return network, vocabulary


def _deploy(
    policy: QueryStrategy,
    env: LabellingEnv,
    shares: CorpusShares,
    positions: Sequence[int],
    config: ActiveLearningConfig,
    folder: Path,
) -> dict[str, list[list[_QueryRecord]]]:
    """Plays the policy and the baselines from the same starts, on a share that training never met.

    It writes the records that it returns, and the policy's first tagger, into `folder`.
    `positions` maps the index of a sequence to its position in the user's files.
    """
    strategies = {"policy": policy, **BASELINES}
    if config.model.use_stakes:  # It shows how much the policy adds to its best input.
        strategies["stakes"] = highest_stake

    def records(start: LabellingState, strategy: QueryStrategy) -> Iterator[_QueryRecord]:
        for query, state in run_episode(start, strategy):
            chosen = [query.sequence] if query else list(state.labelled)
            yield _QueryRecord(
                chosen=[positions[index] for index in chosen],
                cost=int(env.costs[chosen].sum()),
                tokens=int(env.corpus.lengths[chosen].sum()),
                q=query.q if query else None,
                cumulative_reward=state.accuracy - start.accuracy,
                valid_accuracy=state.accuracy,
                test_accuracy=float(state.tagger.accuracies(shares.test).mean()),
            )

    def play(number: int) -> dict[str, list[_QueryRecord]]:
        start = env.reset(shares.deployment, [config.seed, SeedStream.DEPLOYMENT, number])
        return {name: list(records(start, strategy)) for name, strategy in strategies.items()}

    episodes = in_threads(play, config.episode_test)
    methods = {name: [episode[name] for episode in episodes] for name in strategies}
    _QUERIES.write(folder / "queries.json", _Deployment(methods))
    chosen = [positions.index(x) for record in episodes[0]["policy"] for x in record.chosen]
    write_tagger(env.corpus, chosen, folder / "tagger.crfsuite")
    return methods
