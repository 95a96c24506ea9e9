"""The pages, in headless Chromium."""

import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.rules.graphs import QUICK, planted, write
from tests.support import toy_pairs, write_jsonl
from tfrl.report.page import make_charts, series
from tfrl.text.metrics import ngram_stats

SCRIPT = "<script>document.title='run'</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("It needs Chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Afterwards, the page has asked for nothing else and shown no error."""
    page, events = browser.new_page(), []
    for kind in ("request", "pageerror", "console", "dialog"):
        page.on(kind, lambda event: events.append(event))

    def open_page(outcome):
        page.goto(f"file://{outcome.json['output']}")
        return page

    yield open_page
    assert len(events) == 1, events


def most_attended(example):
    """Returns the article's brightest word, going by the colour that is drawn."""
    alphas = example.locator(".article span").evaluate_all(
        "spans => spans.map(s => [+getComputedStyle(s).backgroundColor.match(/([\\d.]+)\\)/)[1],"
        " s.textContent])"
    )
    return max(alphas)[1]


def test_pointing_at_a_word_shows_its_source_and_the_critics_values(tfrl, model, opened, eager):
    flags = {"log_root": model.parent, "max_iter": 152, "critic_warmup_batches": 8, "lr": 1e-6}
    assert tfrl("train", "--ac_training", **flags).json["critic_updates"]
    rows = list(toy_pairs(4, seed=5))
    rows[1] = {"id": SCRIPT, "article": SCRIPT, "abstract": SCRIPT}
    own = {"model": model, "data_path": write_jsonl(model / "rows.jsonl", rows)}
    page, decoded = opened(tfrl("report", **own)), tfrl("decode", **own).json

    assert (
        f"{decoded['rougeL']:.2f}" in page.locator("#rouge tr", has_text="Model").first.inner_text()
    )
    assert f"{decoded['lead']['rougeL']:.2f}" in page.locator("#rouge tr").nth(1).inner_text()
    assert page.locator("#ngram-stats tr").count() == 4
    assert page.locator("figure").count() == 5

    example, (name, _, thing) = page.locator(".example").first, rows[0]["abstract"].split()
    assert example.locator(".summary").inner_text() == rows[0]["abstract"]
    words, shown = example.locator(".summary span"), example.locator(".choice:visible")
    words.nth(2).hover()
    assert shown.locator(".taken th").inner_text() == thing
    words.nth(0).focus()
    assert most_attended(example) == name
    title, header, best, *_ = filter(None, shown.inner_text().splitlines())
    assert float(title.split()[-1]) < 0.5  # A name can only be copied.
    assert (header.split(), best.split()[0]) == (["Word", "P", "Q"], name.lower())
    assert 0.4 < float(best.split()[2]) < 1.2  # It earns 0.5 itself, and at most 1 in all.

    assert page.title() == "default · tfrl"
    assert page.locator(".example").nth(1).inner_text().count(SCRIPT) == 2
    assert page.locator("img").count() == 0


def test_a_run_without_its_dataset_still_shows_its_curves(tfrl, model, opened):
    settings = model / "settings.json"
    settings.write_text(settings.read_text().replace('"data_path": "', '"data_path": "/gone'))
    outcome = tfrl("report", model=model, output=model / "page.html")
    assert "Give --data_path" in outcome.err
    assert len(opened(outcome).locator("polyline").get_attribute("points").split()) > 50
    tfrl("report", model=model, output=model / "vocab").refused("must end in .html")


def test_a_rule_runs_page_has_its_ranks_rules_and_proofs(tfrl, tmp_path, opened):
    graph = write(tmp_path / "graph.tsv", planted(prefix="<script>"))
    flags = {"datadir": graph, "relations": "lives in", "log_root": tmp_path, "exp_name": "run"}
    mrr = tfrl("neural-lp", **flags, **QUICK).json["mrr"]
    page = opened(tfrl("report", model=tmp_path / "run"))
    assert page.locator(".ranks td").first.inner_text() == f"{mrr:.3f}"
    rule = "lives in(X, Y) <- works at(X, A), hosts(Y, A)"
    assert page.locator("#rules tr").nth(1).inner_text().startswith(rule)
    assert "works at(<script>person" in page.locator(".link").first.inner_text()
    assert (page.locator("script").count(), page.locator("polyline").count()) == (0, 4)

    table, shown = tmp_path / "run/rules.csv", page.locator("#rules").inner_text()
    clean = table.read_text("utf-8")
    with table.open("w", encoding="utf-8-sig", newline="") as saved:
        csv.writer(saved, delimiter=";").writerows(csv.reader(clean.splitlines()))
    body = Path(tfrl("report", model=tmp_path / "run").json["output"]).read_text("utf-8")
    page.set_content(body)
    assert page.locator("#rules").inner_text() == shown
    table.write_text(clean.replace("support", "mine"), "utf-8")
    tfrl("report", model=tmp_path / "run").refused("rules.csv, line 2: no 'support'")
    assert tfrl("neural-lp", **flags, **QUICK).json["mrr"] == mrr
    assert table.read_text("utf-8") == clean


def test_curves_lie_between_round_ticks():
    rows = [{"step": 50, "loss": 3.3}, {"step": 100}, {"step": 200, "loss": 1.5}]
    (chart,) = make_charts(
        {"Loss": {"a": series(rows, "loss")}, "None": {"b": series(rows, "other")}}
    )
    assert [label for _, label in chart.y_ticks] == ["1.5", "2", "2.5", "3", "3.5"]
    assert chart.curves["a"] == [(25, 90), (100, 0)]
    (flat,) = make_charts({"Flat": {"a": series([{"step": 1, "loss": 0}], "loss")}})
    assert flat.curves["a"] == [(25, 0)]


def test_ngram_stats_count_repeats_and_novelty():
    found = ngram_stats(["A b c.", "x"], ["a B c a b c d", ""])
    assert found == pytest.approx((3.5, 3 / 7, 1 / 5, 1 / 7, 2 / 6, 3 / 5))


def test_an_agents_page_has_its_result_and_curves(tfrl, tmp_path, opened):
    flags = {"steps": 1024, "pre_step": 9999, "validations": 4, "eval_episodes": 3}
    result = tfrl("dqn", log_root=tmp_path, **flags).json
    (settings := Path(result["run_dir"], "settings.json")).write_text(
        settings.read_text().replace("CartPole-v1", SCRIPT)
    )
    page = opened(tfrl("report", model=result["run_dir"]))
    assert f"return\t{result['return']:.4g}\n" in page.locator("#result").inner_text()
    assert SCRIPT in page.locator("#settings").inner_text()
    curves = page.locator("figure").first.locator("polyline")
    training, validation = (x.get_attribute("points").split() for x in curves.all())
    assert len(training) > len(validation) == 4
