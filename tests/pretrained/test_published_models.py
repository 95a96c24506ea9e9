"""Published models against `transformers`. It downloads 2.5 GB, and needs the `peers` extra."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support import write_jsonl

pytestmark = pytest.mark.long

ARTICLES = [
    "The harbor authority closed the northern pier on Monday after inspectors found cracks in four"
    " of its supports. Ferries to the islands will leave from the southern pier until the repairs"
    " end in June, and the last boat of the day will run 30 minutes earlier.\nFishing crews said"
    " that the detour adds an hour to each trip, and asked the city to lower their fees. The mayor,"
    " Zoë Andrés, called the request “reasonable”, but said that the council must first find the"
    " 2.4 million euros that the repairs will cost. Engineers had warned of the damage in 2019,"
    " when a storm tore away part of the deck, but the work was put off three times.",
    "This library reads and writes compressed archives, and has bindings for C++ and Python.",
]
STEPS = 16
GREEDY = {"beam_size": 1, "min_dec_steps": 0, "max_dec_steps": STEPS, "avoid_trigrams": False}
PROMPTS = {
    "google-t5/t5-small": "summarize: {}",
    "google/flan-t5-small": "summarize: {}",
    "facebook/bart-large-cnn": "{}",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "Summarize this text.\n\n{}",
}


def transformers_texts(model, prompt, **options):
    job = {"prompts": [prompt.format(article) for article in ARTICLES], "options": options}
    command = [sys.executable, "-P", Path(__file__).with_name("peer.py"), model]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def summarize(tfrl, tmp_path):
    file = write_jsonl(tmp_path / "articles.jsonl", [{"article": text} for text in ARTICLES])
    return lambda **flags: tfrl("summarize", file, **GREEDY, **flags).json["summaries"]


@pytest.mark.parametrize("name", PROMPTS)
def test_greedy_text_is_that_of_transformers_also_after_training_and_export(
    tfrl, summarize, tmp_path, name, eager
):
    options = {"num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}
    options |= {"max_new_tokens": STEPS + ("bart" in name), "forced_eos_token_id": None}
    published = summarize(model=f"hf://{name}")
    assert any(published)  # Without their own rules, some models write only special tokens.
    assert published == transformers_texts(name, PROMPTS[name], **options)

    pairs = [{"article": text, "abstract": "Pier shut, archives read"} for text in ARTICLES]
    flags = {"init_from": f"hf://{name}", "data_path": write_jsonl(tmp_path / "train.jsonl", pairs)}
    flags |= {"lora_rank": 4, "lr": 0.003, "batch_size": 1, "max_iter": 4, "max_enc_steps": 200}
    assert tfrl("train", log_root=tmp_path, **flags).json["step"] == 4
    tuned = summarize(log_root=tmp_path)
    assert tuned != published
    export = {"log_root": tmp_path, "output_dir": tmp_path / "out", "format": "huggingface"}
    folder = tfrl("export", **export, **GREEDY).json["output_dir"]
    assert transformers_texts(folder, PROMPTS[name]) == tuned  # By its own generation config.


def test_t5s_saved_model_writes_the_same_text(tfrl, summarize, tmp_path):
    model = "hf://google-t5/t5-small"
    folder = tfrl("export", model=model, output_dir=tmp_path / "out", **GREEDY).json["output_dir"]
    loaded = tf.saved_model.load(folder)
    served = loaded.signatures["serving_default"](articles=tf.constant(ARTICLES))
    assert [text.decode() for text in served["summaries"].numpy()] == summarize(model=model)
