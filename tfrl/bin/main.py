"""The `tfrl` program, which runs a command with its flags, and turns failures into messages."""

import importlib.metadata
import io
import json
import logging
import os
import sys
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
    """Runs the command line, and exits with 0, with 2 for bad input or usage, or else with 1."""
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
        _print_error(name, error)
        os._exit(error.exit_status)  # XLA may crash in its clean-up after a failed allocation.
    except KeyboardInterrupt:
        _print_error(name, "Interrupted.")
        sys.exit(1)
    except BrokenPipeError:  # The reader has seen enough; Python would report it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        failure = explained(error)
        _print_error(name, failure)
        sys.exit(failure.exit_status)
    sys.exit(0)


def _run(name: str, arguments: list[str]) -> None:
    if name in ("--help", "--helpfull", "-h", "help"):
        print(_overview())
    elif name == "--version":
        print("tfrl", importlib.metadata.version("tfrl"))
    elif name not in COMMANDS:
        raise InputError(f"No command is named {name!r}. {_overview()}" if name else _overview())
    elif {"--help", "-h", "--helpfull"} & set(arguments):
        print(help_text(name, is_full="--helpfull" in arguments))
    else:
        command, given = module_of(name), parser_of(name).parse(arguments)
        options = command.Options.from_flat(getattr(command, "DEFAULTS", {}) | given.values)
        result = command.run(options, given)
        if given.json:
            print(json.dumps(result))


def _overview() -> str:
    commands = "\n".join(f"  {name:19}{purpose}" for name, purpose in COMMANDS.items())
    hint = "`tfrl COMMAND --help` shows a command's common flags, and `--helpfull` all of them."
    return f"Usage: tfrl COMMAND [--flag=value ...]\n\n{commands}\n\n{hint}"


def _print_error(name: str, message: Error | str) -> None:
    program = f"tfrl {name}" if name in COMMANDS else "tfrl"
    print(f"{program}: {message}", file=sys.stderr, flush=True)


class _TqdmHandler(logging.Handler):
    """Writes log messages to stderr without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


def _log_to_stderr(name: str) -> None:
    handler = _TqdmHandler()
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # Another process's bar may be on this line.
    layout = clear + "[%(command)s] %(message)s"
    handler.setFormatter(logging.Formatter(layout, defaults={"command": name}))
    for package in ("tfrl", "tfrl_server"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
