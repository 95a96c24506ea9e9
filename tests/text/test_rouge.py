"""ROUGE, the Lead baseline, and `tfrl rouge`."""

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from tests.support import write_jsonl
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example
from tfrl.text.metrics import Lead, Rouge, best_lead


def test_summary_level_rouge_l_takes_the_union_over_sentences():
    """Lin 2004, section 3.2: the union covers four of the reference's five words."""
    scores = Rouge([["w1 w2 w3 w4 w5"]]).score(["w1 w2 w6 w7 w8\nw1 w3 w8 w9 w5"])
    np.testing.assert_allclose(scores.values[0, 2], [0.4, 0.8, 0.64 / 1.2])


@pytest.mark.parametrize("stem", [True, False])
def test_english_matches_the_librarys_own_tokenizer(stem):
    rng = np.random.default_rng(0)
    words = ["Runs", "running", "run", "was", "wa", "U.S.", "it's", "café", "-", "\n", "x_1", "42"]
    texts = [" ".join(rng.choice(words, 12)) for _ in range(100)]
    peer = RougeScorer(["rouge1", "rouge2", "rougeLsum"], use_stemmer=stem)
    expected = [
        list(peer.score(a, b).values()) for a, b in zip(texts[:50], texts[50:], strict=True)
    ]
    rouge = Rouge([[text] for text in texts[:50]], RougeConfig(stem, "perl"))
    np.testing.assert_allclose(rouge.score(texts[50:]).values, expected)


@pytest.mark.parametrize("text", ["今天天气很好", "Привет, мир", "สวัสดีครับ", "déjà vu à Genève"])
def test_identical_text_in_any_script_scores_100(text):
    rouge = Rouge([[text]])
    assert rouge.tokenizer == "unicode"
    assert rouge.score([text]).f1() == {"rouge1": 100, "rouge2": 100, "rougeL": 100}


def test_a_rare_accent_leaves_a_corpus_english():
    assert Rouge([["a plain sentence of English"]] * 99 + [["a café"]]).tokenizer == "perl"


def test_the_best_of_several_references_counts():
    assert Rouge([["far off", "a b c d"]]).score(["a b"]).f1()["rouge1"] == pytest.approx(200 / 3)


def test_lead_takes_the_size_and_unit_that_score_best():
    letters = "a b c d e f g h i j k l"
    assert best_lead([Example("", letters, "a x c d e f g")])[0] == Lead(7, "word")
    texts = [("A b. C d e f! G h.", "a b c d e f"), ("A. B.\nC d e f g.", "a b")]
    assert best_lead([Example("", *pair) for pair in texts])[0] == Lead(2, "sentence")
    assert Lead(3, "word")("今天天气") == "今天天"


def test_the_command_reads_lines_and_json(tfrl, tmp_path):
    (decoded := tmp_path / "decoded.txt").write_text("cats sleeping\n\n", "utf-16")
    reference = write_jsonl(tmp_path / "ref.jsonl", [{"text": "cat sleeps here"}, {"text": "x"}])
    assert tfrl("rouge", decoded=decoded, reference=reference).json["rouge1"] == pytest.approx(40)
    assert tfrl("rouge", "--nostem", decoded=decoded, reference=reference).json["rouge1"] == 0
    decoded.write_text("one line")
    tfrl("rouge", decoded=decoded, reference=reference).refused("has 1 summaries", "has 2")


def test_against_gives_a_paired_interval(tfrl, tmp_path):
    """The systems swing from 0 to 100 together, and the first wins one example in five."""
    files = {"reference": ["a"] * 200, "decoded": list("aabba") * 40, "against": list("aabbb") * 40}
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    result = tfrl("rouge", **{name: tmp_path / name for name in files}).json
    difference, error = result["difference"], 100 * (0.2 * 0.8 / 200) ** 0.5
    assert (result["rouge1"], result["against"]["rouge1"]) == pytest.approx((60, 40))
    assert difference["rouge1"] == pytest.approx(20)
    assert difference["intervals"]["rouge1"] == pytest.approx(
        [20 - 1.96 * error, 20 + 1.96 * error], abs=0.7
    )
    (tmp_path / "against").write_text("a")
    tfrl("rouge", **{name: tmp_path / name for name in files}).refused("against has 1 summaries")


@pytest.mark.parametrize(
    "layout",
    ["{}<q>{}", "{} .<n>{}", "<t> {} </t> <t> {} </t>", "<s>{}</s><s>{}</s>", "{} [X_SEP] {}"],
)
def test_sentence_markers_end_sentences_and_are_no_words(tfrl, tmp_path, layout):
    sentences = ["rain is due", "the match was called off"]
    (decoded := tmp_path / "a.txt").write_text(layout.format(*sentences))
    (reference := tmp_path / "b.txt").write_text(layout.format(*reversed(sentences)))
    result = tfrl("rouge", decoded=decoded, reference=reference).json
    assert (result["rougeL"], result["words"]) == (100, 8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,summary\nfirst,cats sleep\nsecond,dogs bark\n"),
        ("a.json", '{"summary": "cats sleep", "text": "An article"}\n{"text": "dogs bark"}\n'),
    ],
)
def test_only_the_summaries_of_a_table_are_scored(tfrl, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (reference := tmp_path / "b.txt").write_text("cats sleep\ndogs bark\n")
    assert tfrl("rouge", decoded=tmp_path / name, reference=reference).json["rouge1"] == 100


def test_text_beside_a_headline_is_not_taken_for_the_summary(tfrl, tmp_path):
    (table := tmp_path / "a.csv").write_text("text,Headline\nA long article.,Short\n")
    tfrl("rouge", decoded=table, reference=table).refused("`text` or in `headline`")
