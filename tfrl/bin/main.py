"""The `tfrl` program, which runs a command or prints its help, and turns failures into messages.

A command is a module with a docstring, a `Settings` class named `Options` and
`run(options, given)`, which returns what `--json` prints. It imports TensorFlow only inside `run`.
It may also have:

- `DEFAULT_RECIPE`, which says what applies without `--config`, if it takes that flag.
- `ARGUMENTS`, which shows what it takes beside flags.
- `DEFAULTS`, which replace the defaults that its settings declare.
- `FROM_RUN`, the names of the flags whose defaults are a run's own settings.
- `EXAMPLE`, a command line for its help.
- `COMMON_FLAGS`, the names of the flags that `--help` shows, separated by spaces. Their order is
  that of the help's groups. Without it, `--help` shows every flag.
"""

import importlib
import io
import json
import os
import sys
import textwrap
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from tfrl import __version__
from tfrl.errors import Error, InputError, OutOfMemory, explained
from tfrl.flags import FlagParser
from tfrl.training.devices import memory_advice
from tfrl.training.metrics import logging_to_stderr
from tfrl.training.processes import stop_with_parent

COMMANDS = {
    "quickstart": "Train and compare a small summarizer in a few minutes.",
    "prepare": "Turn a corpus into a dataset folder.",
    "train": "Train a summarizer, by maximum likelihood or by reinforcement learning.",
    "eval": "Score a run's checkpoints on validation data, and keep the best.",
    "decode": "Summarize a held-out split, and compare its ROUGE with the Lead baseline.",
    "summarize": "Summarize files or standard input.",
    "serve": "Serve summaries, Q-values or proofs over gRPC and HTTP.",
    "export": "Write a summarizer or an agent's policy as a SavedModel.",
    "report": "Show a run as one HTML page.",
    "rouge": "Score summaries against references.",
    "compare": "Compare groups of runs, with intervals over seeds and examples.",
    "run-summarization": "Run a command line of pointer-generator, RLSeq2Seq or TransferRL.",
    "import-checkpoint": "Turn a TensorFlow 1 pointer-generator checkpoint into a run.",
    "critic-server": "Train the Double DQN critic, and serve its Q-values over gRPC.",
    "critic-status": "Show a critic server's health, progress and schema.",
    "critic-query": "Show the critic's Q-values for the next word of a summary.",
    "neural-lp": "Learn rules from a knowledge graph, with Neural-LP or DRUM.",
    "ask": "Answer questions with a rule model, and show the proofs.",
    "dqn": "Train a DQN or Double DQN agent on a Gymnasium environment.",
    "ppo": "Train a PPO agent, with discrete or continuous actions.",
    "impala": "Train an IMPALA learner, with actor processes that reach it over gRPC.",
    "impala-actor": "Run one actor for an IMPALA learner, on any machine.",
    "language-model": "Train a word-level language model, score sentences, or generate.",
    "active-learning": "Learn which sequences are worth labelling, and pick them from a pool.",
    "text-games": "Train an agent on TextWorld's cooking games, and watch it play.",
    "recursive-learner": "Learn arithmetic by composing modules, and trace its solutions.",
    "evolve": "Evolve readable programs for several Gymnasium or Atari tasks at once.",
}
_MEMORY_ADVICE = "Some input is read whole, so give less of it at once."
_WIDTH = 100
_DESCRIPTION_COLUMN = 31


def main() -> NoReturn:
    """Runs the command line, and exits with 0, with 2 for bad input or usage, or else with 1."""
    name, *arguments = sys.argv[1:] or [""]
    stop_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a script.
    try:
        with logging_to_stderr(name), memory_advice(_MEMORY_ADVICE):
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
        print("tfrl", __version__)
    elif name not in COMMANDS:
        raise InputError(f"No command is named {name!r}. {_overview()}" if name else _overview())
    elif {"--help", "-h", "--helpfull"} & set(arguments):
        print(help_text(name, is_full="--helpfull" in arguments))
    else:
        result, is_wanted = run_command(name, arguments)
        if is_wanted:
            print(json.dumps(result))


def run_command(name: str, arguments: list[str]) -> tuple[dict[str, Any], bool]:
    """Runs a command, and returns its result and whether --json asks for that."""
    command, given = module_of(name), parser_of(name).parse(arguments)
    options = command.Options.from_flat(getattr(command, "DEFAULTS", {}) | given.values)
    return command.run(options, given), given.json


def _overview() -> str:
    commands = "\n".join(f"  {name:19}{purpose}" for name, purpose in COMMANDS.items())
    hint = "`tfrl COMMAND --help` shows a command's common flags, and `--helpfull` all of them."
    return f"Usage: tfrl COMMAND [--flag=value ...]\n\n{commands}\n\n{hint}"


def _print_error(name: str, message: Error | str) -> None:
    program = f"tfrl {name}" if name in COMMANDS else "tfrl"
    print(f"{program}: {message}", file=sys.stderr, flush=True)


def module_of(command: str) -> ModuleType:
    """Imports the module of a command."""
    return importlib.import_module(f"tfrl.bin.{command.replace('-', '_')}")


def parser_of(command: str) -> FlagParser:
    """Returns the parser of a command's flags."""
    module = module_of(command)
    default_recipe = getattr(module, "DEFAULT_RECIPE", "")
    return FlagParser(command, module.Options, default_recipe, hasattr(module, "ARGUMENTS"))


class FlagHelp(NamedTuple):
    """How one flag is shown, in the help and in docs/reference/flags.md."""

    name: str
    spelling: str
    default: str  # Empty if there is none to show.
    description: str


def flag_groups(command: str) -> dict[str, list[FlagHelp]]:
    """Returns all of a command's flags by their groups' titles, with the common groups first."""
    module = module_of(command)
    declarations = {flag.name: flag for flag in parser_of(command).declarations()}
    groups: dict[str, list[FlagHelp]] = {declarations[x].group: [] for x in common_flags(command)}
    for name, flag in declarations.items():
        spelling = f"--[no]{name}" if flag.kind is bool else f"--{name}"
        default = getattr(module, "DEFAULTS", {}).get(name, flag.default)
        if name in getattr(module, "FROM_RUN", ()):
            default = "the run's"
        shown = FlagHelp(name, spelling, "" if default == () else str(default), flag.description)
        groups.setdefault(flag.group, []).append(shown)
    return groups


def common_flags(command: str) -> list[str]:
    """Returns the names of a command's common flags, or nothing if it singles out none."""
    return str(getattr(module_of(command), "COMMON_FLAGS", "")).split()


def help_text(command: str, is_full: bool) -> str:
    """Returns a command's help: its usage, description and example, and then its flags.

    Unless `is_full` is set, a command that has common flags shows only those.
    """
    module, common = module_of(command), common_flags(command)
    usage = f"Usage: tfrl {command} [--flag=value ...] {getattr(module, 'ARGUMENTS', '')}"
    sections = [usage.strip(), str(module.__doc__).strip()]
    if hasattr(module, "EXAMPLE"):
        sections.append(f"Example:\n{textwrap.indent(module.EXAMPLE, '  ')}")
    hidden = 0
    for title, flags in flag_groups(command).items():
        shown = [flag for flag in flags if is_full or not common or flag.name in common]
        hidden += len(flags) - len(shown)
        if shown:
            sections.append("\n".join([f"{title}:", *map(_entry, shown)]))
    if hidden:
        sections.append(f"`tfrl {command} --helpfull` shows {hidden} more flags.")
    return "\n\n".join(sections)


def _entry(flag: FlagHelp) -> str:
    start = f"  {flag.spelling} ".ljust(_DESCRIPTION_COLUMN)
    default = f" (default: {flag.default})" if flag.default else ""
    return textwrap.fill(
        start + flag.description + default,
        _WIDTH,
        subsequent_indent=" " * _DESCRIPTION_COLUMN,
        break_on_hyphens=False,
    )
