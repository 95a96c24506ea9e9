"""What `decode` and `summarize` write, with a model that has learnt the toy task."""

import csv
import re
from pathlib import Path

import pytest

from tests.support import read_jsonl, toy_pairs, write_jsonl

NEW = list(toy_pairs(40, seed=99))


def test_decode_beats_lead_and_writes_the_originals_files(tfrl, model, data):
    outcome = tfrl("decode", model=model, beam_size=3)
    result, folder = outcome.json, Path(outcome.json["output_dir"])
    assert result["rougeL"] > 95 > 50 > result["lead"]["rougeL"] > 0
    assert "Lead (first" in outcome.out
    assert "model.ckpt-150, the latest" in outcome.err
    assert folder == model / "decode_test_train_12maxenc_3beam_1mindec_5maxdec_train-ckpt-150"

    references = [row["abstract"] for row in read_jsonl(data / "test.jsonl")]
    assert [path.read_text() for path in sorted((folder / "reference").iterdir())] == references
    assert len(list((folder / "decoded").iterdir())) == result["examples"] == len(references)
    line = re.search(
        r"rouge_l_f_score: (\S+) with conf", (folder / "ROUGE_results.txt").read_text()
    )
    assert float(line[1]) == pytest.approx(result["rougeL"] / 100, abs=1e-4)
    scored = tfrl("rouge", decoded=folder / "decoded.jsonl", reference=folder / "reference.jsonl")
    assert scored.json["rouge2"] == result["rouge2"]


def test_other_references_count_only_on_request(tfrl, model):
    rows = [row | {"abstract": "unrelated", "references": [row["abstract"]]} for row in NEW]
    flags = {"model": model, "data_path": write_jsonl(model / "rows.jsonl", rows)}
    assert tfrl("decode", **flags).json["rouge1"] == 0
    assert tfrl("decode", "--all_references", **flags).json["rouge1"] > 95


def test_summarize_copies_unknown_names_with_their_case(tfrl, model):
    outcome = tfrl("summarize", model=model, stdin="Today later, we saw McZed_9 buy drums.\n")
    assert outcome.json["summaries"] == ["McZed_9 has drums"]


def test_rows_keep_their_order_and_ids_and_stay_text(tfrl, model):
    rows = [{"id": row["id"], "article": row["article"]} for row in NEW]
    rows.insert(33, {"id": "=empty()", "article": ""})
    source, output = write_jsonl(model / "in.jsonl", rows), model / "out.csv"
    summaries = tfrl("summarize", source, model=model, output=output).json["summaries"]
    assert summaries[:33] + summaries[34:] == [row["abstract"] for row in NEW]
    written = list(csv.reader(output.read_text().splitlines()))
    assert written[1] == ["toy-0", NEW[0]["abstract"]]
    assert written[34] == ["'=empty()", ""]


def test_a_folder_gives_its_files_and_their_rows_in_order(tfrl, model, tmp_path, eager):
    names = ["ERR_0x5F", "v2.3.1", "https://a.example/x?y=1", "Bo", "Cy", "Di"]
    texts = [f"Today later, we saw {name} buy eggs." for name in names]
    (folder := tmp_path / "in" / "more").mkdir(parents=True)
    (folder.parent / "article.txt").write_text(
        texts[0].replace("Today", "Today there again somehow") + " And so on.", "utf-16"
    )
    (folder.parent / "b.src").write_text(f"{texts[1]}\n\n<t> {texts[2]} </t>\n")
    (folder.parent / "b.tgt").write_text("not an article")
    (folder / "c.csv").write_text(f'Text\n"{texts[3]}"\n""\n"{texts[4]}"\n')
    (folder / "d.story").write_text(f"{texts[5]}\n\n@highlight\n\nunseen")
    outcome = tfrl("summarize", folder.parent, model=model, output=tmp_path / "out.jsonl")
    rows = read_jsonl(tmp_path / "out.jsonl")
    expected = [*names[:2], "", *names[2:4], "", *names[4:]]
    assert [row["summary"] for row in rows] == [name and f"{name} has eggs" for name in expected]
    assert [Path(row["id"]).name for row in rows[2::2]] == ["b.src:2", "c.csv:2", "c.csv:4"]
    assert "1 of 8 articles were truncated" in outcome.err
    assert "alike" not in outcome.err


def test_summaries_that_are_all_alike_get_a_warning(tfrl, model, eager):
    lines = "".join(f"{NEW[0]['article']} and so on and on, {number}\n" for number in range(9))
    assert "1 distinct ones for 9" in tfrl("summarize", "--lines", model=model, stdin=lines).err


def test_summarize_refuses_what_would_lose_work(tfrl, model):
    source = write_jsonl(model / "in.jsonl", NEW)
    tfrl("summarize", source, model=model, output=source).refused("would destroy it")
    tfrl("summarize", model / "absent.txt", model=model).refused("absent.txt: No such file")
    tfrl("summarize", model=model, stdin=" \n").refused("no text to summarize")
