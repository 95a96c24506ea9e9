"""One solution, step by step, in words."""

from typing import Any

import numpy as np

from tfrl.applications.recursive_learner import languages
from tfrl.applications.recursive_learner.config import MOST_TERMS
from tfrl.applications.recursive_learner.episodes import Episodes, play
from tfrl.applications.recursive_learner.expressions import value
from tfrl.applications.recursive_learner.modules import FIRST_TRANSLATOR, IDENTITY, STOP, Modules
from tfrl.applications.recursive_learner.networks import Model
from tfrl.applications.recursive_learner.problems import WINDOW, posed
from tfrl.errors import InputError
from tfrl.training.distribute import compiled


class Tracer:
    def __init__(self, model: Model, nlang: int) -> None:
        self._modules, self._known = model.modules, languages.NAMES[:nlang]
        self._play = compiled(lambda problems: play(model, problems))

    def __call__(self, text: str, target: str) -> dict[str, Any]:
        """An `=` and what follows it are ignored. No target means the expression's own language."""
        symbols, source = languages.parse(text.partition("=")[0])
        for name in (languages.NAMES[source], target := target or languages.NAMES[source]):
            if name not in self._known:
                raise InputError(
                    f"The run knows {', '.join(self._known)}, but not {name}. Use one of those,"
                    " or train with a higher --nlang."
                )
        if (terms := len(symbols) // 2 + 1) > MOST_TERMS:
            raise InputError(f"The expression has {terms} terms. Give at most {MOST_TERMS}.")
        pair = languages.Pair(source, languages.NAMES.index(target))
        problem = posed([[*symbols, value(symbols)]], [pair], terms)
        episode = Episodes(*map(np.asarray, self._play(problem)))
        steps = [self._step(episode, time) for time in range(episode.steps[0])]
        return {
            "steps": steps,
            "answer": steps[-1]["expression"] if episode.stopped[0] else None,
            "expected": languages.WORDS[problem.answers[0]],
        }

    def _step(self, episode: Episodes, time: int) -> dict[str, Any]:
        tokens = episode.vectors[time, 0, : episode.lengths[time, 0]].argmax(-1).tolist()
        return {
            "expression": languages.spelt(tokens),
            "action": _described(int(episode.actions[time, 0]), tokens, self._modules),
            "probability": float(np.exp(episode.log_probabilities[time, 0])),
        }


def _described(action: int, tokens: list[int], modules: Modules) -> str:
    if action == STOP:
        return "stop" if len(tokens) == 1 else "stop, too early"
    if action < modules.first_reducer:
        return "identity" if action == IDENTITY else f"translator {action - FIRST_TRANSLATOR + 1}"
    start, reducer = divmod(action - modules.first_reducer, modules.reducers)
    if len(tokens) < WINDOW:
        return "reduce, with nothing left"
    return f"reducer {reducer + 1} on {languages.spelt(tokens[start : start + WINDOW])}"
