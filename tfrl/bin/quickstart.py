"""Prepare a corpus, train by maximum likelihood, go on by actor-critic, and compare both with Lead.

Each stage is a tfrl command of its own, and is shown as it starts. Without --corpus, the task is to
write a docstring's first line, learnt from the Python code that is installed. Started again, it
resumes."""

import dataclasses
import json
import logging
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from tfrl.bin.tables import rouge_table
from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.tables import read_json_lines, to_json_lines
from tfrl.files.writing import write_text
from tfrl.flags import Given
from tfrl.settings import Settings, differences, setting
from tfrl.text.config import PrepareConfig
from tfrl.text.docstrings import docstring_pairs
from tfrl.training.processes import child, failure

_log = logging.getLogger(__name__)

_FORMAT = DictFormat("tfrl quick start", 1, {"flags": dict[str, Any]})
_EXAMPLES_SHOWN = 3
_SAMPLE_DOCSTRING = "read rows: Opens the given file and returns a list of its rows."


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    corpus: str = setting("", "Anything that `tfrl prepare` reads.")
    log_root: str = setting("runs/quickstart", "The folder for the dataset and both runs.")
    preparation: PrepareConfig = PrepareConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    root = Path(options.log_root)
    _prepare(options, given, root)
    common = {"data_path": root / "data", "log_root": root, "seed": options.preparation.seed}
    _stage("train", **common, exp_name="mle", config="auto")
    tuned = _stage(
        "train",
        **common,
        exp_name="actor_critic",
        config="auto_finetune",
        init_from=root / "mle",
        ac_training=True,
        eval=True,
    )
    before, after = (_stage("decode", model=root / name) for name in ("mle", "actor_critic"))
    page = _stage("report", model=root / "actor_critic")["output"]

    examples = read_json_lines(root / "data" / "test.jsonl")
    _show_examples(examples, read_json_lines(Path(after["output_dir"], "decoded.jsonl")))
    print(f"\nROUGE F1 on {after['examples']:,} held-out examples:\n")
    lead = after["lead"]
    print(rouge_table({f"Lead ({lead['rule']})": lead, "MLE": before, "Actor-critic": after}))
    print(f"\nOpen {page} to see what the model attends to, and the critic's Q-values.")
    _show_next_commands(root, examples[0]["article"] if options.corpus else _SAMPLE_DOCSTRING)
    kept = ("rouge1", "rouge2", "rougeL", "words")
    return {
        "lead": lead,
        "mle": {key: before[key] for key in kept},
        "actor_critic": {key: after[key] for key in kept},
        "critic_updates": tuned["critic_updates"],
        "report": page,
        "run_dir": str(root / "actor_critic"),
    }


def _prepare(options: Options, given: Given, root: Path) -> None:
    """Once per folder, because runs that are resumed must see the same splits."""
    record = root / "quickstart.json"
    asked = {"corpus": options.corpus, **options.preparation.flat()}
    if record.exists():
        earlier = _FORMAT.read(record)
        if clash := differences(earlier["flags"], asked):
            raise InputError(f"{root} holds another quick start: its {clash}. Change --log_root.")
        return
    flags = {
        name: value for name, value in given.values.items() if name in options.preparation.flat()
    }
    if not (corpus := options.corpus):
        _log.info("Collecting docstrings from the installed Python code.")
        corpus = str(root / "docstrings.jsonl")
        write_text(Path(corpus), to_json_lines(docstring_pairs()))
        flags = {"group_field": "file", "test_fraction": 0.1} | flags
    account = _stage("prepare", input=corpus, output_dir=root / "data", **flags)
    if not all(account["splits"].values()):
        raise InputError(f"{corpus}: too few examples to train, validate and test. Give more.")
    _FORMAT.write(record, {"flags": asked})


def _stage(command: str, **flags: Any) -> dict[str, Any]:
    words = (f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items())
    print(f"\n$ tfrl {command} {shlex.join(words)}", file=sys.stderr, flush=True)
    with child(command, {**flags, "json": True}, subprocess.PIPE) as process:
        *account, result = [line.rstrip() for line in process.stdout or ()] or [""]
        if status := process.wait():
            raise failure(status, f"`tfrl {command}` failed")
    print("\n".join(account), file=sys.stderr)
    return dict(json.loads(result))


def _show_examples(examples: list[dict[str, Any]], summaries: list[dict[str, Any]]) -> None:
    by_id = {example["id"]: example for example in examples}
    pairs = [(by_id[summary["id"]], summary) for summary in summaries]
    for example, summary in pairs[:: -(-len(pairs) // _EXAMPLES_SHOWN)]:
        print()
        texts = example["article"], example["abstract"], summary["text"]
        for label, text in zip(("Article", "Reference", "Summary"), texts, strict=True):
            line = " ".join(text.split())
            shown = line if len(line) <= 260 else f"{line[:256]} ..."
            print(textwrap.fill(f"{label + ':':11}{shown}", 100, subsequent_indent=" " * 11))


def _show_next_commands(root: Path, article: str) -> None:
    program = sys.argv[0] if Path(sys.argv[0]).name == "tfrl" else "tfrl"
    tfrl, folder, model = (
        shlex.quote(str(x)) for x in (_short(program), root, root / "actor_critic")
    )
    text = shlex.quote(" ".join(article.split())[:120])
    print(
        f"""
Try next:
  echo {text} | {tfrl} summarize --model={model}
  {tfrl} critic-server --log_root={folder} --exp_name=actor_critic &
  {tfrl} critic-query --critic_address=127.0.0.1:50051 --model={model} --article={text}
  {tfrl} quickstart --corpus=YOURS.csv --log_root=runs/yours"""
    )


def _short(program: str) -> str:
    """The command as the user can type it from here."""
    path = Path(program)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else program
