"""Evolution's settings, under the names that Parkboyoung11/MFEA-Atari gives them."""

import dataclasses

from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMAND = "evolve"
LONGEST_HEAD = 100


@dataclasses.dataclass(frozen=True)
class Search(Settings):
    pop_size: int = setting(20, "Parents per task.", at_least=2)
    num_iter: int = setting(50, "Generations.", at_least=1)
    rmp: float = setting(1.0, "How often parents of two tasks mate.", at_least=0, at_most=1)
    h_adf: int = setting(3, "A subfunction's head length.", at_least=1, at_most=LONGEST_HEAD)
    playoff_episodes: int = setting(10, "Per final parent, to choose the champion.", at_least=1)
    test_episodes: int = setting(30, "Fresh ones that score a champion.", at_least=1)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    benchmark: str = setting("classic", "A YAML file, or one of classic and atari.")
    files: FileOptions = FileOptions()
    instances: str = setting("", "Only these of the benchmark's, with commas between them.")
    repeats: int = setting(3, "Use seeds 1 to this, if the benchmark lists none.", at_least=1)
    h_main: int = setting(
        10, "The head length of a task that gives none.", at_least=1, at_most=LONGEST_HEAD
    )
    max_steps: int = setting(18_000, "Cut episodes to this, if they last so long.", at_least=1)
    search: Search = Search()
    seed: int = seed_setting()

    def instance_names(self) -> list[str]:
        return [name.strip() for name in self.instances.split(",") if name.strip()]


RUN_KIND = RunKind(
    COMMAND,
    fixed=(*Search().flat(), "instances", "repeats", "h_main", "max_steps", "seed"),
    outputs=("results/*-seed*.json",),
)
