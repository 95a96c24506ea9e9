"""A played game as text to read."""

import textwrap
from collections.abc import Sequence

from tfrl.applications.text_games.episode import Outcome
from tfrl.applications.text_games.playing import Decision


def transcript(outcome: Outcome, decisions: Sequence[Decision]) -> str:
    lines = [outcome.game, "", _wrapped(decisions[0].prompt), ""]
    for one in decisions:
        for n in (-one.probabilities).argsort(kind="stable"):
            mark = ">" if n == one.choice else " "
            lines.append(f"{mark} {one.probabilities[n]:6.1%}  {one.candidates[n].text}")
        lines += ["", _wrapped(one.reply), ""]
    result = f"{outcome.result.capitalize()}: {outcome.score} of {outcome.maximum} points"
    return "\n".join([*lines, f"{result} in {outcome.steps} commands.", ""])


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line.strip(), 100) for line in text.splitlines() if line.strip())
