"""Train an agent on TextWorld's cooking games, or watch it play one.

Without --games_dir it generates games first. It is tested on unseen ones, beside two baselines.
Started again, a run resumes."""

from pathlib import Path
from typing import Any

import msgspec

from tfrl.applications.text_games.config import RUN_KIND, TextGamesConfig
from tfrl.bin.tables import aligned
from tfrl.flags import Given, flags_for_mode, require
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests
from tfrl.training.run_dir import RunDir, RunLocation

COMMON_FLAGS = """
    config mode json log_root exp_name games_dir game seed train_games rooms ingredients epochs
    batch_size lr
"""
DEFAULT_RECIPE = "one_room"  # It repeats the settings' own defaults.
DEFAULTS = {"exp_name": RUN_KIND.command}
_MODES = {"train": tuple(TextGamesConfig().flat()), "watch": ("game", "hcp", "max_steps", "seed")}
_MISTAKEN_FOR = {"game": "games_dir", "games_dir": "game"}
_TITLES = {"": "agent", "uniform_": "uniform among candidates", "admissible_": "random admissible"}


class Options(Settings):
    mode: str = setting(
        "train", "Whether to train, or to use a trained model.", choices=("train", "watch")
    )
    location: RunLocation = RunLocation()
    config: TextGamesConfig = TextGamesConfig()
    game: str = setting("", "The .z8 file to watch the agent play.")
    processes: int = processes_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --batch_size or --update_every.")
def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "textworld")
    run_dir = RunDir(options.location.path, RUN_KIND)
    flags = flags_for_mode(given, options.mode, _MODES, run_dir.path, _MISTAKEN_FOR)
    if options.mode == "watch":
        require(game=options.game)
        return _watch(run_dir, run_dir.load_config(TextGamesConfig, flags), options)
    config = run_dir.resolve(TextGamesConfig, flags)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.text_games.train import train

        metrics = train(run_dir, config, options.processes, stop)
    rows = [["", "score", "wins", "commands"]]
    for prefix, title in _TITLES.items():
        score, wins, steps = (metrics[prefix + name] for name in ("score", "wins", "game_steps"))
        rows.append([title, f"{score:.1%}", f"{wins:.1%}", f"{steps:.1f}"])
    print(f"{run_dir.path}: the test games, at episode {metrics['best_step']:,}.\n{aligned(rows)}")
    return metrics | {"run_dir": str(run_dir.path)}


def _watch(run_dir: RunDir, config: TextGamesConfig, options: Options) -> dict[str, Any]:
    start_tensorflow(options.gpu_num)
    from tfrl.applications.text_games.model import format_transcript
    from tfrl.applications.text_games.train import watch

    result, decisions = watch(run_dir, config, Path(options.game))
    print(format_transcript(result, decisions), end="")
    choices = []
    for decision in decisions:
        texts = [candidate.text for candidate in decision.candidates]
        probs = dict(zip(texts, decision.probs, strict=True))
        choices.append({"choice": texts[decision.action], "probabilities": probs})
    return {**msgspec.to_builtins(result), "decisions": choices}
