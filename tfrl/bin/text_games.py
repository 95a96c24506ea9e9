"""Train an agent on TextWorld's cooking games, or watch it play one.

Without --games_dir it generates games first. It is tested on unseen ones, beside two baselines.
Started again, a run resumes."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.applications.text_games.config import COMMAND, RunConfig
from tfrl.bin.flags import flags_for_mode
from tfrl.bin.tables import aligned
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests
from tfrl.training.run_dir import RunLocation

DEFAULT_RECIPE = "one_room"  # The settings' own defaults.
DEFAULTS = {"exp_name": COMMAND}
_MODES = {"train": tuple(RunConfig().flat()), "watch": ("game", "hcp", "max_steps", "seed")}
_MEANT = {"game": "games_dir", "games_dir": "game"}
_TITLES = {"": "agent", "uniform_": "uniform among candidates", "admissible_": "random admissible"}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "What to do.", choices=("train", "watch"))
    location: RunLocation = RunLocation()
    config: RunConfig = RunConfig()
    game: str = setting("", "The .z8 file to watch it play.")
    processes: int = processes_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --batch_size or --update_every.")
def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "textworld")
    folder = options.location.path
    overrides = flags_for_mode(given, options.mode, _MODES, folder, _MEANT)
    if options.mode == "watch":
        return _watch(options, overrides)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.text_games.job import train

        figures = train(folder, overrides, options.processes, stop)
    rows = [["", "score", "wins", "commands"]]
    for prefix, title in _TITLES.items():
        score, wins, steps = (figures[prefix + name] for name in ("score", "wins", "game_steps"))
        rows.append([title, f"{score:.1%}", f"{wins:.1%}", f"{steps:.1f}"])
    print(f"{folder}: the test games, at episode {figures['best_step']:,}.\n{aligned(rows)}")
    return figures | {"run_dir": str(folder)}


def _watch(options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    require(game=options.game)
    start_tensorflow(options.gpu_num)
    from tfrl.applications.text_games.job import watch
    from tfrl.applications.text_games.transcripts import transcript

    outcome, decisions = watch(options.location.path, overrides, Path(options.game))
    print(transcript(outcome, decisions), end="")
    choices = [
        {
            "choice": one.candidates[one.choice].text,
            "probabilities": {
                x.text: p for x, p in zip(one.candidates, one.probabilities, strict=True)
            },
        }
        for one in decisions
    ]
    return outcome._asdict() | {"decisions": choices}
