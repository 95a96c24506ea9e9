"""Loads and calls a reward function of the user's, and explains its failures.

A function has one of two forms. One takes the three lists `articles`, `summaries` and `references`.
The other is TRL's, and takes `prompts`, `completions` and the data's other columns by keyword.
"""

import asyncio
import dataclasses
import functools
import inspect
import operator
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.text.columns import PROMPT
from tfrl.text.examples import Example, is_conversation
from tfrl.training.imports import users_module

Function = Callable[..., Any]
_SHOWN_CHARACTERS = 300


class Completion(NamedTuple):
    """A summary to be scored."""

    example: Example
    text: str
    ids: list[int]  # With the token that ends it, unless it was truncated.


@dataclasses.dataclass
class TrainerState:
    """The fields of TRL's `trainer_state` that rewards use for their schedules."""

    global_step: int = 0
    max_steps: int = 1


@dataclasses.dataclass
class Context:
    """What a function in TRL's form may read, and may log."""

    trainer_state: TrainerState
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    extras: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # A value per summary.

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[f"user/{name}"] = float(value)

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        self.extras[str(column)] = [str(value) for value in values]


class RewardFunction:
    """One function of the user's, under its name as a --reward_function."""

    def __init__(self, name: str, function: Function | None = None) -> None:
        """Without `function`, it imports the one that `name` gives as `module:function`."""
        self.name, self._function = name, function or _imported(name)
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except (TypeError, ValueError):  # Native code need not have a signature.
            parameters = []
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = {parameter.name for parameter in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._takes_keywords = _takes_keywords(named, self._takes_any)
        self._columns: list[str] = []  # Of all the data. A batch's rows may lack some of them.

    def __call__(self, completions: Sequence[Completion], context: Context) -> NDArray[np.float64]:
        """Returns each summary's reward, with NaN where the function has returned None."""
        try:
            values = self._call(completions, context)
        except Exception as error:
            for completion in completions:  # Find one that fails alone.
                try:
                    self._call([completion], context)
                except Exception as own:
                    raise self._failure(f"raised {own!r}", completion) from own
            cause = f"raised {error!r} on a batch that starts"
            raise self._failure(cause, completions[0]) from error
        if values.shape != (len(completions),):
            raise InputError(
                f"The reward {self.name} must return one number per summary, but gave the shape"
                f" {list(values.shape)} for {len(completions)}."
            )
        rewards = np.full(len(values), np.nan)
        for index, (value, completion) in enumerate(zip(values, completions, strict=True)):
            if value is not None:
                rewards[index] = self._number(value, completion)
        return rewards

    def _number(self, value: Any, completion: Completion) -> float:
        try:
            if np.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self._failure(f"gave {str(value)[:_SHOWN_CHARACTERS]}", completion)

    def _call(self, completions: Sequence[Completion], context: Context) -> NDArray[np.object_]:
        if self._takes_keywords:
            keywords = _keywords(completions, context)
            keywords = {name: [None] * len(completions) for name in self._columns} | keywords
            asked = keywords if self._takes_any else self._names & keywords.keys()
            result = self._function(**{name: keywords[name] for name in asked})
        else:
            result = self._function(
                [each.example.article for each in completions],
                [each.text for each in completions],
                [each.example.abstract for each in completions],
            )
        if inspect.isawaitable(result):
            result = _awaited(result)
        return np.asarray(result.tolist() if hasattr(result, "tolist") else result, object)

    def check_columns(self, columns: set[str], example: Example) -> None:
        """Notes the data's other columns, and refuses a function that needs one that it lacks."""
        # In `(prompts, completions, answer)`, the third name decides: a column, or the references.
        first_two = ["prompts", "completions"]
        if self._required[:2] == first_two and columns & self._names.difference(first_two):
            self._takes_keywords = True
        if not self._takes_keywords:
            return
        self._columns = sorted({*self._columns, *columns})
        always = _keywords([Completion(example, "", [])], Context(TrainerState()))
        known = dict.fromkeys([*always, *self._columns])
        if missing := [name for name in self._required if name not in known]:
            raise InputError(
                f"The reward {self.name} takes `{missing[0]}`, but the data has no such column. It"
                f" can take {', '.join(known)}. Rename the argument, or add the column and prepare"
                " the data again."
            )

    def _failure(self, what: str, completion: Completion) -> Error:
        example = completion.example
        texts = {"article": example.article, "summary": completion.text}
        if example.abstract:
            texts["reference"] = example.abstract
        shown = "".join(f"\n  {label}: {x[:_SHOWN_CHARACTERS]!r}" for label, x in texts.items())
        return Error(f"The reward {self.name} {what} with{shown}\nFix it, and start again.")


def _takes_keywords(parameters: Sequence[inspect.Parameter], takes_any: bool) -> bool:
    """Tells whether a function has TRL's form, given its named parameters and any `**kwargs`."""
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    has_trl_name = bool({"prompts", "completions", "completion_ids"} & {x.name for x in parameters})
    if len(names) < 3:
        return takes_any or has_trl_name
    if takes_any:
        return has_trl_name
    # `(prompts, completions, references)` names the three lists, in their order.
    return names[0] in ("completions", "completion_ids") or "completion_ids" in names


def _keywords(completions: Sequence[Completion], context: Context) -> dict[str, Any]:
    """Returns the arguments that TRL's `GRPOTrainer` would give, and the row's id and reference."""
    examples = [each.example for each in completions]
    rows = [example.columns for example in examples]
    prompts: list[Any] = [example.article for example in examples]
    texts: list[Any] = [each.text for each in completions]
    for index, row in enumerate(rows):
        if is_conversation(row.get(PROMPT)):
            prompts[index] = row.pop(PROMPT)
            texts[index] = [{"role": "assistant", "content": texts[index]}]
    names = dict.fromkeys(name for row in rows for name in row)
    keywords: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
    if any(example.abstract for example in examples):
        keywords["abstract"] = [example.abstract for example in examples]
    return keywords | {
        "id": [example.id for example in examples],
        "article": [example.article for example in examples],
        "prompts": prompts,
        "completions": texts,
        "completion_ids": [list(each.ids) for each in completions],
        "trainer_state": context.trainer_state,
        "log_metric": context.log_metric,
        "log_extra": context.log_extra,
    }


def _awaited(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop()).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all calls, since a client stays bound to its first.

    It has a thread of its own, because a notebook's main thread is running a loop already.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _imported(name: str) -> Function:
    module, _, attribute = name.partition(":")
    try:
        function: Function = operator.attrgetter(attribute)(users_module(module))
    except Exception as error:
        raise InputError(
            f"--reward_function={name} cannot be loaded: {error!r}. The module must be in the"
            " current folder, or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise InputError(f"--reward_function={name} is not a function.")
    return function


def name_functions(rewards: object) -> tuple[list[str], Mapping[str, Function]]:
    """Names the rewards of a Python call, which are one string or callable, or a list of them.

    It returns each one's name as a --reward_function, and the callables by those names.
    """
    names: list[str] = []
    functions: dict[str, Function] = {}
    for reward in rewards if isinstance(rewards, list | tuple) else [rewards]:
        if not callable(reward):
            names.append(str(reward))
            continue
        source = reward.func if isinstance(reward, functools.partial) else reward
        module = re.sub(r"[^\w.]", "_", getattr(source, "__module__", None) or "__main__")
        own = re.sub(r"\W", "", getattr(source, "__name__", type(source).__name__))
        name = f"{module}:{own}"
        if name in names:  # Two lambdas, or two partials of one function.
            name += f"_{len(names) + 1}"
        names.append(name)
        functions[name] = reward
    return names, functions
