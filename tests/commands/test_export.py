"""An exported SavedModel gives what `summarize` gives, also without tfrl."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.support import TINY, toy_pairs, write_jsonl

ARTICLES = [
    *(row["article"] for row in toy_pairs(5, seed=7)),
    "",
    "Today,<br />we saw <t> ERR_0x5F </t> buy boats.",
    " \n\u200b",
    "Later, we saw Жук buy cars. " * 50,
    "Today, we saw \ufffd buy drums.",
]
CLIENT = """
import json, sys
sys.modules["tfrl"] = None
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
texts = [text.encode().replace("\\ufffd".encode(), b"\\xff") for text in json.load(sys.stdin)]
for batch in (texts, texts[:1], []):
    found = serve(tf.constant(batch, tf.string))
    print(json.dumps([[x.decode() for x in found["summaries"].numpy()], *(found[x].numpy().tolist() for x in ("scores", "truncated"))]))
"""  # noqa: E501


def summarized(tfrl, model, **flags):
    source = write_jsonl(model / "in.jsonl", ({"article": text} for text in ARTICLES))
    return tfrl("summarize", source, model=model, **flags).json


def test_a_process_without_tfrl_gets_what_summarize_gives(tfrl, model, tmp_path):
    flags = {"beam_size": 3, "min_dec_steps": 4}
    (tmp_path / "out" / "7").mkdir(parents=True)
    exported = tfrl("export", model=model, output_dir=tmp_path / "out", **flags).json["output_dir"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["7", "8"]
    command = [sys.executable, "-c", CLIENT, exported]
    output = subprocess.check_output(command, input=json.dumps(ARTICLES), text=True)
    (summaries, scores, truncated), alone, nothing = map(json.loads, output.splitlines())

    expected = summarized(tfrl, model, **flags)
    assert summaries == expected["summaries"]
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert (summaries[5], summaries[7], scores[5]) == ("", "", 0)
    assert truncated == [number == 8 for number in range(len(ARTICLES))]
    assert summaries[6].startswith("ERR_0x5F has ")
    assert (alone[0], nothing) == (summaries[:1], [[], [], []])
    tfrl("export", model=model, output_dir=model / "vocab").refused("is a file")


@pytest.mark.parametrize(
    "options",
    [
        [
            "--intradecoder",
            "--use_temporal_attention",
            "--share_decoder_weights",
            "--word_features",
        ],
        pytest.param(["--matrix_attention", "--nopointer_gen"], marks=pytest.mark.long),
    ],
)
def test_the_models_options_export_too(tfrl, data, tmp_path, options, eager):
    trained = tfrl("train", *options, data_path=data, log_root=tmp_path, max_iter=1, **TINY).json
    exported = tfrl("export", model=trained["run_dir"], output_dir=tmp_path / "out").json
    serve = tf.saved_model.load(exported["output_dir"]).signatures["serving_default"]
    found = [text.decode() for text in serve(tf.constant(ARTICLES))["summaries"].numpy()]
    assert found == summarized(tfrl, tmp_path / "default")["summaries"]
    unfinished = serve(tf.constant(["a b c d e f g", ""]))  # It has not yet learnt to stop.
    words = len(unfinished["summaries"][0].numpy().split())
    assert unfinished["summary_truncated"].numpy().tolist() == [words == 5, False]
