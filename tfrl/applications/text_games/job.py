"""Training the text-game agent in its run folder, and playing with its best checkpoint."""

import statistics
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.applications.text_games import games
from tfrl.applications.text_games.config import COMMAND, RUN_KIND, RunConfig
from tfrl.applications.text_games.episode import Outcome
from tfrl.applications.text_games.network import Network
from tfrl.applications.text_games.observations import Observer, met_vocabulary
from tfrl.applications.text_games.playing import (
    Decision,
    Player,
    admissible_outcome,
    uniform_outcome,
)
from tfrl.applications.text_games.trainer import TEST, Trainer
from tfrl.applications.text_games.transcripts import transcript
from tfrl.files.documents import DictFormat
from tfrl.files.writing import write_text
from tfrl.text.splits import SPLITS
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.checkpoints import by_path
from tfrl.training.processes import workers
from tfrl.training.solo import Plan, RunDir, absolute, fit

_PLAYS = DictFormat("tfrl text game plays", 1)
_LOGGED_ROWS = 50


def train(
    folder: Path, overrides: Mapping[str, Any], processes: int, stop: threading.Event
) -> dict[str, float]:
    """Returns the best checkpoint's figures on the test games, and the baselines'."""
    run = RunDir(folder)
    flags = absolute({**run.earlier_flags(COMMAND), **overrides}, "games_dir", "embedding")
    config = RunConfig.from_flat(flags)
    if config.games_dir:
        version = run.split_version(COMMAND)
        orders, splits = [], games.found_in(Path(config.games_dir), config.seed, version)
    else:
        orders = games.planned(folder / "games", config.generation, config.seed)
        splits = {name: [x.path for x in orders if x.split == name] for name in SPLITS}
    names = {split: [path.name for path in paths] for split, paths in splits.items()}
    with run.owned(RUN_KIND):
        note = run.data_note(COMMAND, names, config.games_dir or "the generator")
        run.settle(RUN_KIND, config, steps := len(splits["train"]) * config.training.epochs)
        with workers(processes) as mapped:
            games.generate(orders, mapped, stop)
        network, vocabulary = _network(run, config, splits["train"])
        player = Player(network, Observer(vocabulary), config.rules, config.training.batch_size)
        logs, validations = (-(-steps // n) for n in (_LOGGED_ROWS, config.training.validations))
        plan = Plan(steps, logs, validations, "score", "--lr")
        figures = fit(run, Trainer(network, player, splits, config), plan, note, stop)
        (best := run.best()).restore(by_path(network.variables))
        figures |= {"best_step": best.step, **_test(player, splits["test"], config, folder)}
        run.write_result(figures)
    return figures


def watch(folder: Path, overrides: Mapping[str, Any], game: Path) -> tuple[Outcome, list[Decision]]:
    run = RunDir(folder)
    config = RunConfig.from_flat({**run.flags(COMMAND), **overrides})
    games.metadata(game)
    best, vocabulary = run.best(), Vocabulary.read(folder / "vocab", "utf-8")
    best.restore(by_path((network := Network(config.architecture, len(vocabulary))).variables))
    player = Player(network, Observer(vocabulary), config.rules, 1)
    return next(player.outcomes([game], 1, [config.seed, TEST]))


def _network(run: RunDir, config: RunConfig, paths: Sequence[Path]) -> tuple[Network, Vocabulary]:
    if is_new := not run.checkpoints.steps():
        met_vocabulary(paths, config.rules, config.seed).write(run.path / "vocab")
    vocabulary = Vocabulary.read(run.path / "vocab", "utf-8")
    network = Network(config.architecture, len(vocabulary), config.seed)
    if is_new and config.embedding:
        width, encoding = config.architecture.emb_dim, config.files.encoding
        network.embedding.assign(
            read_embeddings(Path(config.embedding), vocabulary, width, encoding)
        )
    return network, vocabulary


def _test(
    player: Player, paths: Sequence[Path], config: RunConfig, folder: Path
) -> dict[str, float]:
    played = list(player.outcomes(paths, config.plays, [config.seed, TEST]))
    write_text(folder / "transcripts.txt", "\n".join(transcript(*x) for x in played[: len(paths)]))
    outcomes, random = {"agent": [one for one, _ in played]}, np.random.default_rng(config.seed)
    for name, play in (("uniform", uniform_outcome), ("admissible", admissible_outcome)):
        outcomes[name] = [play(x, config.rules, random) for x in paths for _ in range(config.plays)]
    _PLAYS.write(
        folder / "plays.json", {k: [x._asdict() for x in some] for k, some in outcomes.items()}
    )
    figures = {}
    for name, some in outcomes.items():
        prefix = f"{name}_".removeprefix("agent_")
        figures[f"{prefix}score"] = statistics.fmean(x.score / x.maximum for x in some)
        figures[f"{prefix}wins"] = statistics.fmean(x.result == "won" for x in some)
        figures[f"{prefix}game_steps"] = statistics.fmean(x.steps for x in some)
    return figures
