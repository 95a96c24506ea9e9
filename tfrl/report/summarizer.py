"""A summarizer's page: curves, scores beside Lead, and examples word by word."""

import dataclasses
import logging
from typing import Any

from tfrl.report.page import Chart, make_charts, render, series
from tfrl.summarizer.compare import compare_summaries, read_texts
from tfrl.summarizer.config import DecodeJob
from tfrl.summarizer.decode import Decoder, current_decoding
from tfrl.summarizer.explain import explain
from tfrl.summarizer.run import Chosen, SummarizerRun
from tfrl.text.metrics import Rouge, ngram_stats
from tfrl.training.metrics import read_metrics

_log = logging.getLogger(__name__)


def summarizer_page(job: DecodeJob, shown: int) -> str:
    """It scores `decode`'s summaries, and first makes them if the run has none of this data."""
    run = SummarizerRun(job.choice.path)
    chosen = run.choose(job.choice.prefers_best)
    content = {
        "name": run.path.resolve().name,
        "config": run.config,
        "step": chosen.checkpoint.step,
        "words": len(run.vocabulary),
        "charts": _curves(run),
        "results": None,
    }
    if job.data.data_path or run.has_data:
        content["results"] = _results(_decoder(job), chosen, shown)
    else:
        _log.warning("The run's data is not there, so the page has only curves. Give --data_path.")
    return render("summarizer.html", **content)


def _decoder(job: DecodeJob) -> Decoder:
    """A run whose own data is one file has no held-out split, so its page shows training rows."""
    decoder = Decoder(job, {})
    has_splits = decoder.dataset.path.is_dir() or decoder.dataset.has("train")
    if job.data.data_path or has_splits:
        return decoder
    _log.warning("The page scores what the run was trained on. Give other data as --data_path.")
    return Decoder(dataclasses.replace(job, split="train"), {})


def _curves(run: SummarizerRun) -> list[Chart]:
    train, valid = read_metrics(run.path), read_metrics(run.eval_folder)

    def both(name: str) -> dict[str, Any]:
        return {"training": series(train, name), "validation": series(valid, name)}

    rouge = {"greedy": series(valid, "rougeL"), "sampled": series(valid, "sampled_rougeL")}
    reward = {
        "training, sampled": series(train, "reward"),
        "validation, greedy": series(valid, "reward"),
    }
    return make_charts(
        {
            "Loss per token": both("loss"),
            "Validation ROUGE-L": rouge,
            "Reward": reward,
            "The critic's squared error": {"replay": series(train, "critic_loss")},
        }
    )


def _results(decoder: Decoder, chosen: Chosen, shown: int) -> dict[str, Any]:
    examples, folder = decoder.examples(), current_decoding(decoder)
    lead, articles = decoder.lead(examples), [example.article for example in examples]
    references = [example.abstract for example in examples]
    systems = {"Lead": [lead(text) for text in articles], "Model": read_texts(folder, "decoded")}
    rouge = Rouge([[reference] for reference in references])
    some = examples[:: -(-len(examples) // shown)]
    return {
        "split": decoder.split,
        "count": len(examples),
        "scoring": str(rouge),
        "lead": str(lead),
        "scores": compare_summaries(rouge, {label: [x] for label, x in systems.items()}),
        "habits": {
            label: ngram_stats(articles, summaries)
            for label, summaries in (systems | {"References": references}).items()
        },
        "examples": explain(decoder, chosen.checkpoint, some),
    }
