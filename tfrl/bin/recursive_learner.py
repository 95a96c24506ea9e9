"""Train a controller to solve arithmetic by composing learnt modules, or trace its solutions.

It trains on short expressions, and is tested on longer ones and on unseen pairs of languages.
Started again, a run resumes. Tracing reads --expression, or else each line of standard input."""

import dataclasses
import logging
import sys
from typing import Any

from tfrl.applications.recursive_learner.config import COMMAND, RunConfig
from tfrl.applications.recursive_learner.languages import NAMES
from tfrl.bin.flags import flags_for_mode
from tfrl.bin.tables import aligned
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunLocation

_log = logging.getLogger(__name__)

DEFAULT_RECIPE = "numerals"  # The settings' own defaults.
DEFAULTS = {"exp_name": COMMAND}
_MODES = {"train": tuple(RunConfig().flat()), "trace": ("expression", "target")}
_MEANT = {"data_path": "expression"}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "What to do.", choices=("train", "trace"))
    location: RunLocation = RunLocation()
    config: RunConfig = RunConfig()
    expression: str = setting("", "What to trace, like 8+8*5-8 or 'two times six'.")
    target: str = setting("", f"The answer's language, if another: {', '.join(NAMES)}.")
    gpu_num: int = gpu_setting()


@memory_advice("Lower --maxterms, --test_terms or --module_episodes.")
def run(options: Options, given: Given) -> dict[str, Any]:
    folder = options.location.path
    overrides = flags_for_mode(given, options.mode, _MODES, folder, _MEANT)
    if options.mode == "trace":
        return _trace(options)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.recursive_learner.job import train

        figures = train(folder, overrides, stop)
    columns = {"accuracy": "learner", "gru": "direct GRU", "zero": "always 0"}
    if len({score["pair"] for score in figures["scores"]}) > 1:
        columns["seen_pairs"] = "learner on training pairs"
    rows = [["terms", *columns.values(), "learner's steps"]]
    for terms, steps in figures["steps_by_terms"].items():
        shares = (f"{figures[f'{name}_by_terms'][terms]:.1%}" for name in columns)
        rows.append([terms, *shares, f"{steps:.1f}"])
    print(f"{folder}: test accuracy at episode {figures['best_step']:,}.\n{aligned(rows)}")
    return figures | {"run_dir": str(folder)}


def _trace(options: Options) -> dict[str, Any]:
    start_tensorflow(options.gpu_num)
    from tfrl.applications.recursive_learner.job import tracer

    trace, traces = tracer(options.location.path), []
    if is_typed := not options.expression and sys.stdin.isatty():
        _log.info("Type an expression on each line, and Ctrl-D to end.")
    texts = [options.expression] if options.expression else _lines()
    for number, text in ((n, line) for n, line in enumerate(texts, 1) if line.strip()):
        try:
            traces.append(trace(text, options.target))
        except InputError as error:
            if not is_typed:
                place = "--expression" if options.expression else f"stdin, line {number}"
                raise InputError(f"{place}: {error}") from None
            _log.error("%s", error)
        else:
            print(_shown(traces[-1]), flush=True)
    return {"traces": traces}


def _lines() -> Any:
    """One at a time, as they are typed."""
    return (line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer)


def _shown(trace: dict[str, Any]) -> str:
    rows = [[s["expression"], s["action"], f"p = {s['probability']:.2f}"] for s in trace["steps"]]
    answer, expected = trace["answer"], trace["expected"]
    verdict = "right" if answer == expected else f"but the value is {expected}"
    return f"{aligned(rows)}\n{f'Answer: {answer}' if answer else 'Out of steps'}, {verdict}.\n"
