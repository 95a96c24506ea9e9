"""Training from Python.

Loading a summarizer, and scoring summaries.

Asking a rule model.

Acting with a trained agent.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tfrl.errors import Error, InputError
from tfrl.rules.ask import Answer, Answerer, question
from tfrl.rules.config import AnswerConfig, TripleOptions
from tfrl.rules.reasoner import Reasoner
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example
from tfrl.text.patterns import clean_text
from tfrl.training.processes import child

_FAILURE = "tfrl train: "  # How its message starts.


class Trained(NamedTuple):
    run_dir: Path
    step: int
    loss: float | None
    seconds_per_step: float


def train(
    data_path: str | os.PathLike[str], **flags: str | float | bool | os.PathLike[str]
) -> Trained:
    """Runs `tfrl train` with these flags, as a process that leaves this one's TensorFlow alone."""
    given, last = {"data_path": data_path, **flags, "json": True}, ""
    with child("train", given, subprocess.PIPE, subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        for line in process.stderr:
            sys.stderr.write(line)
            if line.startswith(_FAILURE) or last:
                last += line.removeprefix(_FAILURE)
        output, status = process.stdout.read(), process.wait()
    if status:
        kind = InputError if status == InputError.exit_status else Error
        raise kind(last.strip() or f"Training ended with status {status}.")
    result = json.loads(output.splitlines()[-1])
    return Trained(Path(result["run_dir"]), *(result[name] for name in Trained._fields[1:]))


_PLACES_SHOWN = 20


class Summarizer:
    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        beam_size: int | None = None,
        max_enc_steps: int | None = None,
        max_dec_steps: int | None = None,
        min_dec_steps: int | None = None,
    ) -> None:
        """Loads a run's best checkpoint, else its latest. The defaults are the run's."""
        from tfrl.summarizer import inference

        given = {
            "beam_size": beam_size,
            "max_enc_steps": max_enc_steps,
            "max_dec_steps": max_dec_steps,
            "min_dec_steps": min_dec_steps,
        }
        overrides = {name: value for name, value in given.items() if value is not None}
        self._summarizer = inference.Summarizer(Path(run), True, overrides, is_reused=True)

    def summarize(self, articles: Sequence[str]) -> list[str]:
        """Return a summary for each, in order. An empty article's is empty.

        A `UserWarning` says which articles or summaries were truncated, if any were.
        """
        from tfrl.summarizer.inference import truncation_notice

        examples = [Example("", clean_text(text)) for text in _texts("articles", articles)]
        if not examples:
            return []
        decoded = self._summarizer(examples)
        long, unfinished = decoded.truncated_articles, decoded.truncated_summaries
        counts = sum(long), sum(unfinished), len(examples)
        if notice := truncation_notice(*counts, self._summarizer.lengths):
            places = [str(n) for n in range(len(examples)) if long[n] or unfinished[n]]
            shown = ", ".join(places[:_PLACES_SHOWN]) + ", ..." * (len(places) > _PLACES_SHOWN)
            warnings.warn(f"{notice} Their indices: {shown}.", stacklevel=2)
        return [summary.text for summary in decoded.summaries]


def rouge(
    summaries: Sequence[str],
    references: Sequence[str | Sequence[str]],
    *,
    stem: bool = True,
    tokenizer: Literal["auto", "perl", "unicode"] = "auto",
) -> dict[str, float]:
    """Mean F1 × 100, as `rouge1`, `rouge2` and `rougeL`. Texts have a sentence per line.

    Where an example has several references, each metric takes its best.
    """
    from tfrl.text.metrics import Rouge

    written = _texts("summaries", summaries)
    if isinstance(references, str):
        raise InputError("references must be a list. Put a single text in one.")
    wanted = [_texts("references", [x] if isinstance(x, str) else x) for x in references]
    if not written or len(written) != len(wanted) or not all(wanted):
        raise InputError(f"{len(written)} summaries and {len(wanted)} references do not pair up.")
    return Rouge(wanted, RougeConfig(stem, tokenizer)).score(written).f1()


def _texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list. Put a single text in one.")
    listed = list(texts)
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(
                f"{name}[{number}] is of type {type(text).__name__}. Make it a string."
            )
    return listed


class Rules:
    def __init__(
        self, run: str | os.PathLike[str], *, graph: str | os.PathLike[str] | None = None
    ) -> None:
        """Loads a `neural-lp` run. With `graph`, its rules apply to those triples instead."""
        self._model = Reasoner.read(Path(run))
        if graph is not None:
            self._model = self._model.on_graph(Path(graph), TripleOptions())

    def ask(
        self, relation: str, *, head: str = "", tail: str = "", top_k: int = 10
    ) -> list[Answer]:
        """The best entities for the end that is left out. With both ends, that link is judged."""
        if not (head or tail):
            raise InputError("Give a head, a tail, or both.")
        asked = question(self._model, head, relation, tail, "Rules.ask")
        [(_, answers)] = Answerer(self._model, AnswerConfig(top_k)).answer(asked)
        return answers


class Policy:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        """Loads the best checkpoint of a `dqn`, `ppo` or `impala` run."""
        from tfrl.agents.config import COMMANDS
        from tfrl.agents.policy import load_best_policy
        from tfrl.training.run_dir import RunDir

        self._policy, _ = load_best_policy(RunDir.open(Path(run), *COMMANDS))

    def act(self, observation: ArrayLike) -> Any:
        """The best action, ready for `env.step`. Rows of observations give an array of actions."""
        spaces = self._policy.spaces
        refusal = f"An observation must be {spaces.observations} finite numbers"
        try:
            given = np.asarray(observation, np.float32)
        except (TypeError, ValueError):
            raise InputError(f"{refusal}, but is a {type(observation).__name__}.") from None
        if given.ndim > 2 or given.shape[-1:] != (spaces.observations,):
            raise InputError(f"{refusal}, but has the shape {given.shape}.")
        if not np.isfinite(given).all():
            raise InputError(f"{refusal}, but holds NaN or infinity.")
        actions = spaces.to_env_actions(self._policy.greedy(np.atleast_2d(given)))
        return actions[0] if given.ndim == 1 else np.array(actions)
