"""The tutorials' commands run, and the worked example and the scoreboard have the right numbers."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.pretrained.tiny import MODELS
from tfrl.rl.losses import all_action_loss
from tfrl.summarizer.rewards import progress
from tfrl.text.vocabulary import STOP

DOCS = Path(__file__).parents[1] / "docs"
SHORT_TRAINING = {"max_iter": 4, "hidden_dim": 8, "beam_size": 1, "eval_examples": 8}


def test_the_tutorials_run(tfrl, tmp_path, monkeypatch, capsys, eager):
    """It skips the installation, reads only one package, and trains tiny models briefly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    names = "first_summarizer.md", "own_reward.md"
    page = "".join((DOCS / "tutorials" / name).read_text() for name in names)
    for name, code in re.findall(r"(?s)Save this[^`]* as\s`(.*?)`.*?```python\n(.*?)```", page):
        Path(name).write_text(re.sub(r'\["keras", .*\]', '["nltk"]', code))
    _, *commands = re.findall(r"(?s)```sh\n(.*?)```", page)

    outputs = {}
    for command in commands:
        *echo, (program, name, *flags) = map(shlex.split, command.replace("\\\n", "").split("|"))
        if name == "make_csv.py":
            subprocess.run([sys.executable, name], check=True)
        elif program == "pip":
            continue
        elif program == "python":
            exec(Path(name).read_text(), {})
            outputs[name] = capsys.readouterr().out
        else:
            shortening = SHORT_TRAINING if name == "train" else {}
            if (download := "--init_from=hf://google-t5/t5-small") in flags:
                flags = [flag for flag in flags if flag not in (download, "--max_iter=100")]
                shortening = {"init_from": MODELS / "t5", "max_iter": 1, "eval": False}
            if "--ac_training" in flags:
                flags.remove("--max_iter=300")
                shortening = {"max_iter": 1, "critic_warmup_batches": 0, "eval": False}
            outcome = tfrl(name, *flags, stdin=echo[0][1] if echo else "", **shortening)
            assert outcome.status == 0, outcome.err
            outputs[name] = outcome.out

    for name, shown in [
        ("prepare", "would truncate"),
        ("train", "s per step"),
        ("decode", "ROUGE-L"),
    ]:
        assert shown in page and shown in outputs[name]
    assert Path("runs/first/report.html").exists()
    assert "five_words" in Path("runs/short/report.html").read_text()
    del sys.modules["my_rewards"]
    first, _ = outputs["call_model.py"].splitlines()
    assert first and outputs["summarize"].splitlines()[0] == first


def test_the_rule_tutorial_runs(tfrl, tmp_path, monkeypatch):
    """It tries only the first settings, and trains briefly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tfrl.rules.auto._SEARCH_SHARE", 0)
    monkeypatch.setattr("tfrl.rules.auto._TRIAL_STEPS", 2)
    page = (DOCS / "tutorials" / "explained_links.md").read_text()
    for name, text in re.findall(r"(?s)Save this[^`]* as\s`(.*?)`.*?```\w+\n(.*?)```", page):
        Path(name).write_text(text)
    subprocess.run([sys.executable, "make_graph.py"], check=True)
    _, (_, *training), *questions = map(shlex.split, re.findall(r"(?s)```sh\n(.*?)```", page))
    assert tfrl(*training, max_epoch=5).status == 0
    printed = [tfrl(*flags).out for _, *flags in questions]
    answer = re.search(r"1\. town\d+: ", page)[0]
    assert printed[0].startswith(answer) and printed[-1].startswith(answer)
    assert "person50,speaks,town2" in Path("doubtful.csv").read_text()
    assert Path("new_links.csv").exists()


def lcs_score(summary):
    ids = {word: STOP + 1 + n for n, word in enumerate(["png", "image", "library", "for", "small"])}
    reference = tf.constant([[ids["png"], ids["image"], ids["library"], STOP]])
    words = tf.constant([[ids[word] for word in summary.split()]])
    _, after = progress(reference, words, words[..., None])
    return float(after.score[0, -1, 0])


def test_the_critics_worked_example():
    page = (DOCS / "explanation" / "critic.md").read_text().replace("−", "-")
    number = r" (-?\d\.\d+) \|"
    steps = re.findall(rf"(?m)^\| ([a-z ]+) \| \d \|{number}{number}$", page)
    scores = [lcs_score(prefix) for prefix, _, _ in steps]
    assert len(steps) == 3
    shown = np.array([step[1:] for step in steps], float)
    np.testing.assert_allclose(shown.T, [scores, np.diff(scores, prepend=0)], atol=0.005)

    choices = re.findall(rf"(?m)^\| (\w+) \|{number}{number} ([a-z ]+) \|{number}$", page)
    for word, _, reward, summary, q in choices:
        expected = [lcs_score(word), lcs_score(summary)]
        assert [float(reward), float(q)] == pytest.approx(expected, abs=0.005)
    policy, q = (tf.constant([[[float(row[i]) for row in choices]]]) for i in (1, 4))
    assert f"mean Q-value is {float(tf.reduce_sum(policy * q)):.2f}" in " ".join(page.split())
    logits = tf.math.log(policy)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = all_action_loss(logits, q, tf.constant([[0]]), q[..., 0])
    is_favored = tape.gradient(loss, logits)[0, 0].numpy() < 0
    assert [row[0] for row in np.array(choices)[is_favored]] == ["png", "small"]


def test_each_figure_of_the_scoreboard_is_on_the_page_that_its_row_links_to():
    def figures(text):
        return {x.rstrip(".,") for x in re.findall(r"\d[\d.,]*", text)}

    page = (DOCS / "reference" / "scoreboard.md").read_text()
    rows = re.findall(r"(?m)^\| \[.*?\]\((\w+\.md).*?\).*?\|(.*)\|.*\|$", page)
    assert len(rows) == page.count("\n| [")
    for name, cells in rows:
        assert figures(cells) <= figures((DOCS / "reference" / name).read_text()), cells
    for script in re.findall(r"benchmarks/\w+\.py", page):
        assert (DOCS.parent / script).is_file()
