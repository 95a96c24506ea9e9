"""`tfrl COMMAND`: finds the command, parses its flags, and turns failures into messages."""

import importlib.metadata
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from tfrl.bin.flags import module_of, parser_of
from tfrl.bin.help import help_text
from tfrl.errors import Error, InputError, OutOfMemory, explained
from tfrl.training.devices import memory_advice
from tfrl.training.processes import stop_with_parent

COMMANDS = {
    "quickstart": "Train and compare a small summarizer in a few minutes.",
    "prepare": "Turn a corpus into a dataset folder.",
    "train": "Train a summarizer, by maximum likelihood or by reinforcement learning.",
    "eval": "Follow a run's checkpoints, and keep the best.",
    "decode": "Summarize a held-out split, and score it beside Lead.",
    "summarize": "Summarize files or standard input.",
    "export": "Write a summarizer as a SavedModel, from raw strings to summaries.",
    "report": "Show a run as one HTML page.",
    "rouge": "Score summaries against references.",
    "compare": "Compare groups of runs, with intervals over seeds and examples.",
    "run-summarization": "Run a command line of pointer-generator, RLSeq2Seq or TransferRL.",
    "import-checkpoint": "Turn a TensorFlow 1 pointer-generator checkpoint into a run.",
    "critic-server": "Train the Double DQN critic, and serve its Q-values over gRPC.",
    "critic-status": "Show a critic server's health, updates, loss, replay size and lag.",
    "critic-query": "Show the critic's Q-values for the next word of a summary.",
    "neural-lp": "Learn rules from a knowledge graph, with Neural-LP or DRUM.",
    "ask": "Answer questions with a rule model, and show the proofs.",
    "dqn": "Train a DQN or Double DQN agent on a Gymnasium environment.",
    "ppo": "Train a PPO agent, with discrete or continuous actions.",
    "impala": "Train an IMPALA learner, with actor processes that reach it over gRPC.",
    "impala-actor": "Play for an IMPALA learner, from any host.",
    "language-model": "Train a word-level language model, score sentences, or generate.",
    "active-learning": "Learn which sequences are worth labelling, and pick them from a pool.",
    "text-games": "Train an agent on TextWorld's cooking games, and watch it play.",
    "recursive-learner": "Learn arithmetic by composing modules, and trace its solutions.",
    "evolve": "Evolve readable programs for several Gymnasium or Atari tasks at once.",
}


def main() -> NoReturn:
    name, *arguments = sys.argv[1:] or [""]
    _log_to_stderr(name)
    stop_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a script.
    try:
        with memory_advice("Input is read whole, so give less of it at once."):
            _run(name, arguments)
        sys.stdout.flush()
    except OutOfMemory as error:
        _fail(name, str(error), error.exit_status, os._exit)
    except KeyboardInterrupt:
        _fail(name, "Interrupted.", 1)
    except BrokenPipeError:  # The reader has seen enough; Python would report it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        failure = explained(error)
        _fail(name, str(failure), failure.exit_status)
    sys.exit(0)


def _run(name: str, arguments: list[str]) -> None:
    if name in ("--help", "-h", "help"):
        print(_overview())
    elif name == "--version":
        print("tfrl", importlib.metadata.version("tfrl"))
    elif name not in COMMANDS:
        raise InputError(f"{f'No command is named {name!r}. ' if name else ''}{_overview()}")
    else:
        command = module_of(name)
        if {"--help", "-h", "--helpfull"} & set(arguments):
            print(help_text(name, is_full="--helpfull" in arguments))
            return
        given = parser_of(name).parse(arguments)
        options = command.Options.from_flat(getattr(command, "DEFAULTS", {}) | given.values)
        result = command.run(options, given)
        if given.json:
            print(json.dumps(result))


def _overview() -> str:
    lines = "".join(f"\n  {name:19}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"Usage: tfrl COMMAND [--flag=value ...]\n{lines}\n\n`tfrl COMMAND --help` lists its flags."
    )


def _fail(
    name: str, message: str, status: int, leave: Callable[[int], NoReturn] = sys.exit
) -> NoReturn:
    print(f"tfrl{f' {name}' if name in COMMANDS else ''}: {message}", file=sys.stderr, flush=True)
    leave(status)


class _Handler(logging.Handler):
    """Writes around progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


def _log_to_stderr(name: str) -> None:
    handler = _Handler()
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # Another process's bar may be on this line.
    layout = clear + "[%(command)s] %(message)s"
    handler.setFormatter(logging.Formatter(layout, defaults={"command": name}))
    for package in ("tfrl", "tfrl_server"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
