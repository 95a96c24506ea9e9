import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import tfrl as package
from tests.rules.graphs import QUICK, planted, write
from tests.support import serving, toy_pairs, write_jsonl

DOCS = Path(__file__).parents[2] / "docs"


def test_the_docs_examples_print_what_they_say(tfrl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", toy_pairs(300))
    graph = [("alice" if head == "person0" else head, *rest) for head, *rest in planted()]
    flags = {"datadir": write(tmp_path / "people.tsv", graph), "relations": "lives in", **QUICK}
    assert tfrl("neural-lp", exp_name="people", **flags).status == 0
    pages = "".join(
        (DOCS / name).read_text() for name in ("reference/python.md", "how-to/summarize.md")
    )
    examples, names = re.findall(r"(?s)```python\n(.*?)```", pages), {}
    assert len(examples) == 4
    with serving(tmp_path) as (_, address):
        for example in examples:
            if "serving/mine" in example:
                assert tfrl("export", model="runs/mine", output_dir="serving/mine").status == 0
            capsys.readouterr()
            exec(example.replace("127.0.0.1:50051", address), names)
            assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example)


def test_only_loading_a_model_imports_tensorflow():
    script = """
import sys, tfrl
assert not {"numpy", "grpc"} & sys.modules.keys()
assert all(getattr(tfrl, name).__name__ == name for name in tfrl.__all__)
assert tfrl.rouge(["a b"], [["c", "a b"]])["rougeL"] == 100
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_summarize_returns_strings_and_warns_of_what_it_truncated(model, eager):
    short, summarizer = "Later, we saw Zork buy eggs.", package.Summarizer(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*truncated")
        assert summarizer.summarize([short]) == ["Zork has eggs"]
    with pytest.warns(UserWarning, match=r"1 of 2 articles were truncated .* 12 tokens.*: 1\.$"):
        assert summarizer.summarize([short, f"{short} {short}"])[0] == "Zork has eggs"
    with pytest.warns(UserWarning, match="1 of 1 summaries were truncated at 2 tokens"):
        package.Summarizer(model, max_dec_steps=2, beam_size=1).summarize(["We saw Zork buy eggs."])


def test_misuse_raises_an_input_error(model, eager):
    summarizer = package.Summarizer(model)
    assert summarizer.summarize([]) == []
    for misuse, cause in [
        (lambda: summarizer.summarize("One text."), "must be a list"),
        (lambda: summarizer.summarize(["a", None]), r"articles\[1\] is of type NoneType"),
        (lambda: package.Summarizer(model, beam_size=0), "at least 1"),
        (lambda: package.Summarizer(model / "absent"), "has no checkpoint"),
        (lambda: package.rouge(["a"], ["a", "b"]), "do not pair up"),
        (lambda: package.Rules(model), "has no model.npz"),
        (lambda: package.train("data", hiden_dim=3), "^Unknown command line flag 'hiden_dim'"),
    ]:
        with pytest.raises(package.InputError, match=cause):
            misuse()
