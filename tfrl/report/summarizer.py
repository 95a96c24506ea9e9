"""A summarizer's page: its learning curves, its scores beside Lead, and examples token by token."""

import dataclasses
import logging
import math

from tfrl.report.page import Chart, make_charts, render, series
from tfrl.summarizer.compare import compare_summaries, read_texts
from tfrl.summarizer.config import DecodeJob
from tfrl.summarizer.decode import SplitDecoder
from tfrl.summarizer.explain import explain
from tfrl.summarizer.run import Chosen, SummarizerRun
from tfrl.text.metrics import Rouge, ngram_stats
from tfrl.training.metrics import read_metrics

_log = logging.getLogger(__name__)


def summarizer_page(job: DecodeJob, max_examples: int) -> str:
    """Returns the page. It scores what `tfrl decode` wrote, and decodes first if that is needed."""
    run = SummarizerRun(job.choice.path)
    chosen = run.choose(job.choice.prefers_best)
    results = None
    if job.data.data_path or run.has_data:
        results = _results(_decoder(run, job), chosen, max_examples)
    else:
        _log.warning("The run's data is not there, so the page has only curves. Give --data_path.")
    return render(
        "summarizer.html",
        name=run.path.resolve().name,
        config=run.config,
        step=chosen.checkpoint.step,
        vocab_size=run.tokenizer.vocab_size,
        charts=_learning_curves(run),
        results=results,
    )


def _decoder(run: SummarizerRun, job: DecodeJob) -> SplitDecoder:
    """Returns the job's decoder, or the training split's if the run's own data has no other."""
    decoder = SplitDecoder(run, job, run.config.decoding)
    has_splits = decoder.dataset.path.is_dir() or decoder.dataset.has("train")
    if job.data.data_path or has_splits:
        return decoder
    _log.warning("The page scores what the run was trained on. Give other data as --data_path.")
    return SplitDecoder(run, dataclasses.replace(job, split="train"), run.config.decoding)


def _learning_curves(run: SummarizerRun) -> list[Chart]:
    train, valid = read_metrics(run.path), read_metrics(run.eval_folder)
    loss = {"training": series(train, "loss"), "validation": series(valid, "loss")}
    rouge = {"greedy": series(valid, "rougeL"), "sampled": series(valid, "sampled_rougeL")}
    reward = {
        "training, sampled": series(train, "reward"),
        "validation, greedy": series(valid, "reward"),
    }
    return make_charts(
        {
            "Loss per token": loss,
            "Validation ROUGE-L": rouge,
            "Reward": reward,
            "The critic's squared error": {"replay": series(train, "critic_loss")},
        }
    )


def _results(decoder: SplitDecoder, chosen: Chosen, max_examples: int) -> dict[str, object]:
    """Returns the template's content that needs data: scores, n-gram statistics and examples."""
    examples, folder = decoder.examples(), decoder.find_or_decode(chosen)
    lead, articles = decoder.lead(), [example.article for example in examples]
    references = [example.abstract for example in examples]
    systems = {"Lead": [lead(text) for text in articles], "Model": read_texts(folder, "decoded")}
    rouge = Rouge([[reference] for reference in references])
    evenly_spaced = examples[:: math.ceil(len(examples) / max_examples)]
    return {
        "split": decoder.split,
        "count": len(examples),
        "scoring": str(rouge),
        "lead": str(lead),
        "scores": compare_summaries(rouge, {label: [texts] for label, texts in systems.items()}),
        "ngram_stats": {
            label: ngram_stats(articles, texts)
            for label, texts in (systems | {"References": references}).items()
        },
        "examples": explain(decoder, chosen.checkpoint, evenly_spaced),
    }
