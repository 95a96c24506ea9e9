"""The tiny models that `make_fixtures.py` wrote."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np

from tests.support import read_jsonl
from tfrl.interop.huggingface import open_model
from tfrl.summarizer.config import Lengths, PretrainedConfig
from tfrl.summarizer.data import DataLoader
from tfrl.summarizer.pretrained import Pretrained
from tfrl.text.examples import Example

MODELS = Path(__file__).parent / "models"
VARIANTS = sorted(folder.name for folder in MODELS.iterdir())
FAMILIES = ["t5", "bart", "smollm"]


def expected(variant):
    """The examples, each with what `transformers` computed for it."""
    rows = read_jsonl(MODELS / variant / "expected.jsonl")
    ends = np.cumsum([len(row["target"]) + 1 for row in rows])
    logits = np.split(np.load(MODELS / variant / "logits.npy"), ends[:-1])
    return [row | {"logits": own} for row, own in zip(rows, logits, strict=True)]


def load(folder, precision="float32", **options):
    """Returns the model and its tokenizer. `folder` is a variant's name or a path."""
    pretrained, config = Pretrained(open_model(str(MODELS / folder))), PretrainedConfig(**options)
    return pretrained.load(config, precision), pretrained.tokenizer(config.prompt)


shared = functools.cache(load)  # For tests that change nothing.


def batch_of(tokenizer, rows, lengths=Lengths(450, 24)):  # noqa: B008
    corpus = tokenizer.tokenize([Example("", row["article"], row["summary"]) for row in rows])
    return next(DataLoader(tokenizer, corpus, lengths).in_order())


def edited(variant, folder, file="config.json", **changes):
    """Copies a variant, and changes a JSON file's values. None removes one."""
    shutil.copytree(MODELS / variant, folder)
    content = json.loads((folder / file).read_text()) | changes
    removed = [name for name, value in changes.items() if value is None]
    (folder / file).write_text(json.dumps({k: v for k, v in content.items() if k not in removed}))
    return folder
