"""Train a controller to solve arithmetic by composing learned modules, or trace its solutions.

It trains on short expressions, and is tested on longer ones and on unseen pairs of languages.
Started again, a run resumes. Tracing reads --expression, or else each line of standard input."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from tfrl.applications.recursive_learner.config import RUN_KIND, RecursiveLearnerConfig
from tfrl.applications.recursive_learner.data import LANGUAGES
from tfrl.bin.tables import aligned
from tfrl.errors import InputError
from tfrl.flags import Given, flags_for_mode
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunDir, RunLocation

_log = logging.getLogger(__name__)

COMMON_FLAGS = """
    config mode json log_root exp_name data_path expression target seed nlang maxterms max_episodes
    lr
"""
DEFAULT_RECIPE = "numerals"  # It repeats the settings' own defaults.
DEFAULTS = {"exp_name": RUN_KIND.command}
_MODES = {"train": tuple(RecursiveLearnerConfig().flat()), "trace": ("expression", "target")}
_MISTAKEN_FOR = {"data_path": "expression"}


class Options(Settings):
    mode: str = setting(
        "train", "Whether to train, or to use a trained model.", choices=("train", "trace")
    )
    location: RunLocation = RunLocation()
    config: RecursiveLearnerConfig = RecursiveLearnerConfig()
    expression: str = setting("", "The expression to trace, like 8+8*5-8 or 'two times six'.")
    target: str = setting("", f"Trace to an answer in another language: {', '.join(LANGUAGES)}.")
    gpu_num: int = gpu_setting()


@memory_advice("Lower --maxterms, --test_terms or --module_episodes.")
def run(options: Options, given: Given) -> dict[str, Any]:
    run_dir = RunDir(options.location.path, RUN_KIND)
    flags = flags_for_mode(given, options.mode, _MODES, run_dir.path, _MISTAKEN_FOR)
    if options.mode == "trace":
        return _trace(run_dir, options)
    config = run_dir.resolve(RecursiveLearnerConfig, flags)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.recursive_learner.train import train

        metrics = train(run_dir, config, stop)
    columns = {"accuracy": "learner", "gru": "direct GRU", "zero": "always 0"}
    if config.problems.nlang > 1:
        columns["seen_pairs"] = "learner on training pairs"
    rows = [["terms", *columns.values(), "learner's steps"]]
    for terms, steps in metrics["steps_by_terms"].items():
        accuracies = (f"{metrics[f'{name}_by_terms'][terms]:.1%}" for name in columns)
        rows.append([terms, *accuracies, f"{steps:.1f}"])
    print(f"{run_dir.path}: test accuracy at episode {metrics['best_step']:,}.\n{aligned(rows)}")
    return metrics | {"run_dir": str(run_dir.path)}


def _trace(run_dir: RunDir, options: Options) -> dict[str, Any]:
    """Prints each expression's solution. Only at a terminal does a bad line not end the command."""
    start_tensorflow(options.gpu_num)
    from tfrl.applications.recursive_learner.model import Tracer
    from tfrl.applications.recursive_learner.train import load_model

    tracer, traces = Tracer(load_model(run_dir)), []
    is_interactive = not options.expression and sys.stdin.isatty()
    if is_interactive:
        _log.info("Type an expression on each line, and Ctrl-D to end.")
    for number, text in enumerate([options.expression] if options.expression else _lines(), 1):
        if not text.strip():
            continue
        try:
            traces.append(tracer(text, options.target))
        except InputError as error:
            if not is_interactive:
                origin = "--expression" if options.expression else f"stdin, line {number}"
                raise InputError(f"{origin}: {error}") from None
            _log.error("%s", error)
        else:
            print(_format_trace(traces[-1]), flush=True)
    return {"traces": traces}


def _lines() -> Iterator[str]:
    """Yields the lines of standard input one at a time, as they are typed."""
    return (line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer)


def _format_trace(trace: dict[str, Any]) -> str:
    rows = [[s["expression"], s["action"], f"p = {s['probability']:.2f}"] for s in trace["steps"]]
    answer, expected = trace["answer"], trace["expected"]
    outcome = f"Answer: {answer}" if answer else "Out of steps"
    verdict = "right" if answer == expected else f"but the value is {expected}"
    return f"{aligned(rows)}\n{outcome}, {verdict}.\n"
