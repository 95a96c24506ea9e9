"""Prepare a corpus, train by maximum likelihood and then by actor-critic, and compare with Lead.

Lead is the baseline that takes an article's beginning as its summary. Each stage is a tfrl command,
which is shown above its output. Without --corpus, the task is to write a docstring's first line,
learned from the Python code that is installed. The same command resumes."""

import contextlib
import json
import logging
import math
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from tfrl.bin.main import run_command
from tfrl.bin.tables import rouge_table
from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.tables import read_json_lines, to_json_lines
from tfrl.files.writing import write_text
from tfrl.flags import Given
from tfrl.settings import Settings, differences, setting
from tfrl.text.config import PrepareConfig
from tfrl.text.docstrings import docstring_pairs
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.devices import start_tensorflow
from tfrl.training.processes import child, failure

_log = logging.getLogger(__name__)

EXAMPLE = "tfrl quickstart --corpus=articles.csv --log_root=runs/articles"

_EXAMPLES_SHOWN = 3
# A docstring's start says the most. Reading only that leaves time for three times as many steps.
_DOCSTRING_TOKENS = 32
_SAMPLE_DOCSTRING = "read rows: Opens the given file and returns a list of its rows."


class _Prepared(msgspec.Struct):
    """The flags that the folder's dataset was prepared with."""

    flags: dict[str, Any]


_FORMAT = Format("tfrl quick start", 1, _Prepared)


class Options(Settings):
    """The flags of `tfrl quickstart`."""

    corpus: str = setting("", "Your own corpus, in any form that `tfrl prepare` reads.")
    log_root: str = setting("runs/quickstart", "The folder for the dataset and both runs.")
    preparation: PrepareConfig = PrepareConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    """Runs the stages, prints examples and the scores, and returns the scores for --json."""
    root = Path(options.log_root)
    _prepare(options, given, root)
    common = {"data_path": root / "data", "log_root": root, "seed": options.preparation.seed}
    # A resumed run keeps the length that it has.
    is_new = not CheckpointManager(root / "mle" / "train").steps()
    lengths = {"max_enc_steps": _DOCSTRING_TOKENS} if is_new and not options.corpus else {}
    _stage("train", **common, exp_name="mle", config="auto", **lengths)
    rl_flags = {"init_from": root / "mle", "ac_training": True, "eval": True}
    tuned = _stage("train", **common, exp_name="actor_critic", config="auto_finetune", **rl_flags)
    with _stage_beside("decode", model=root / "mle") as finish:
        actor_critic = _stage("decode", model=root / "actor_critic")
        report = _stage("report", model=root / "actor_critic")["output"]
        mle = finish()

    examples = read_json_lines(root / "data" / "test.jsonl")
    _show_examples(examples, read_json_lines(Path(actor_critic["output_dir"], "decoded.jsonl")))
    print(f"\nROUGE F1 on {actor_critic['examples']:,} held-out examples:\n")
    lead = actor_critic["lead"]
    print(rouge_table({f"Lead ({lead['rule']})": lead, "MLE": mle, "Actor-critic": actor_critic}))
    print(f"\nOpen {report} to see what the model attends to, and the critic's Q-values.")
    _show_next_commands(root, examples[0]["article"] if options.corpus else _SAMPLE_DOCSTRING)
    metrics = ("rouge1", "rouge2", "rougeL", "words")
    return {
        "lead": lead,
        "mle": {key: mle[key] for key in metrics},
        "actor_critic": {key: actor_critic[key] for key in metrics},
        "critic_updates": tuned["critic_updates"],
        "report": report,
        "run_dir": str(root / "actor_critic"),
    }


def _prepare(options: Options, given: Given, root: Path) -> None:
    """Prepares the dataset, but only once per folder: resumed runs must see the same splits."""
    record, preparation = root / "quickstart.json", options.preparation.flat()
    asked = {"corpus": options.corpus, **preparation}
    if record.exists():
        if changes := differences(_FORMAT.read(record).flags, asked):
            raise InputError(f"{root} holds another quick start: its {changes}. Change --log_root.")
        return
    flags = {name: value for name, value in given.values.items() if name in preparation}
    corpus = options.corpus or str(root / "docstrings.jsonl")
    if not options.corpus:
        _log.info("Collecting docstrings from the installed Python code.")
        write_text(Path(corpus), to_json_lines(docstring_pairs()))
        flags = {"group_field": "file", "test_fraction": 0.1} | flags
    with _stage_beside("prepare", input=corpus, output_dir=root / "data", **flags) as finish:
        # Meanwhile, this imports TensorFlow for the later stages. `prepare` cannot run in this
        # process, because it would hide the GPU from them.
        start_tensorflow(gpu=0)
        result = finish()
    if not all(result["splits"].values()):
        raise InputError(f"{corpus}: too few examples to train, validate and test. Give more.")
    if not result["lead"]:
        raise InputError(f"{corpus}: no column of summaries is recognized. Give --abstract_field.")
    _FORMAT.write(record, _Prepared(asked))


def _stage(command: str, **flags: object) -> dict[str, Any]:
    """Shows a tfrl command, runs it in this process, and returns its --json result."""
    words = _show_command(command, flags)
    with contextlib.redirect_stdout(sys.stderr):
        return run_command(command, words)[0]


@contextlib.contextmanager
def _stage_beside(command: str, **flags: object) -> Iterator[Callable[[], dict[str, Any]]]:
    """Runs a tfrl command as a child process, while the block does other work.

    It yields a function that waits for the command, prints its output, and returns its result.
    """
    with (
        tempfile.TemporaryFile("w+") as log,
        child(command, {**flags, "json": True}, subprocess.PIPE, log.fileno()) as process,
    ):

        def finish() -> dict[str, Any]:
            _show_command(command, flags)
            lines = [line.rstrip() for line in process.stdout or ()]
            status = process.wait()
            log.seek(0)
            sys.stderr.write(log.read())
            if status:
                raise failure(status, f"`tfrl {command}` failed")
            print("\n".join(lines[:-1]), file=sys.stderr)
            return dict(json.loads(lines[-1]))

        yield finish


def _show_command(command: str, flags: dict[str, object]) -> list[str]:
    """Prints a command as a user would type it, and returns its arguments."""
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
    print(f"\n$ tfrl {command} {shlex.join(words)}", file=sys.stderr, flush=True)
    return words


def _show_examples(examples: list[dict[str, Any]], summaries: list[dict[str, Any]]) -> None:
    """Prints a few evenly spaced summaries, each with its article and its reference."""
    by_id = {example["id"]: example for example in examples}
    for summary in summaries[:: math.ceil(len(summaries) / _EXAMPLES_SHOWN)]:
        print()
        example = by_id[summary["id"]]
        texts = example["article"], example["abstract"], summary["text"]
        for label, text in zip(("Article:", "Reference:", "Summary:"), texts, strict=True):
            line = " ".join(text.split())
            shown = line if len(line) <= 260 else f"{line[:256]} ..."
            print(textwrap.fill(f"{label:11}{shown}", 100, subsequent_indent=" " * 11))


def _show_next_commands(root: Path, article: str) -> None:
    """Prints commands that use the new model, as the user can type them in the current folder."""
    program = sys.argv[0].removeprefix(f"{Path.cwd()}/")
    tfrl = program if Path(program).name == "tfrl" else "tfrl"
    tfrl, folder, model = (shlex.quote(str(path)) for path in (tfrl, root, root / "actor_critic"))
    text = shlex.quote(" ".join(article.split())[:120])
    print(
        f"""
Try next:
  echo {text} | {tfrl} summarize --model={model}
  {tfrl} critic-server --log_root={folder} --exp_name=actor_critic &
  {tfrl} critic-query --critic_address=127.0.0.1:50051 --model={model} --article={text}
  {tfrl} quickstart --corpus=YOURS.csv --log_root=runs/yours"""
    )
