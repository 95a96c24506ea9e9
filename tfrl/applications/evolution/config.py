"""Evolution's settings, under the names that Parkboyoung11/MFEA-Atari gives them."""

from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting

COMMAND = "evolve"
MAX_HEAD = 100  # The most symbols in a gene's head.


class SearchConfig(Settings):
    """One evolutionary search, and how its champion is chosen and tested."""

    TITLE = "Search"
    ON_RESUME = "fixed"

    pop_size: int = setting(20, "Parents per task.", at_least=2)
    num_iter: int = setting(50, "Generations to evolve.", at_least=1)
    rmp: float = setting(
        1.0, "The probability that two parents of different tasks mate.", at_least=0, at_most=1
    )
    mutations: float = setting(
        7.0, "The mean number of positions that are redrawn in a child.", at_least=0
    )
    h_adf: int = setting(3, "The head length of a subfunction.", at_least=1, at_most=MAX_HEAD)
    playoff_episodes: int = setting(
        10, "Episodes that each final parent plays, to choose the champion.", at_least=1
    )
    test_episodes: int = setting(30, "Fresh episodes that score a champion.", at_least=1)


class EvolutionConfig(Settings):
    """The benchmark to run, and the search for each of its instances."""

    ON_RESUME = "fixed"

    benchmark: str = setting(
        "classic",
        "A YAML file, or a shipped benchmark: classic, atari or regression.",
        on_resume="free",
    )
    files: FileOptions = FileOptions()
    instances: str = setting("", "Use only these instances of the benchmark, separated by commas.")
    repeats: int = setting(
        3, "If the benchmark lists no seeds, use the seeds from 1 to this number.", at_least=1
    )
    h_main: int = setting(
        10,
        "The default head length, which is the maximum number of function calls in a formula.",
        at_least=1,
        at_most=MAX_HEAD,
    )
    max_steps: int = setting(18_000, "Truncate an episode after this many steps.", at_least=1)
    search: SearchConfig = SearchConfig()
    seed: int = seed_setting("fixed")

    def instance_names(self) -> list[str]:
        """Returns the names in --instances. An empty list means all of the benchmark's."""
        return [name.strip() for name in self.instances.split(",") if name.strip()]
