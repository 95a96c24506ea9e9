"""A summarizer's page: its learning curves, its scores beside Lead, and examples token by token."""

import contextlib
import dataclasses
import logging
import math

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.local_server import NoCritic, ReadOnlyCritic
from tfrl.report.page import Chart, Content, make_charts, render, series
from tfrl.summarizer import critic_features
from tfrl.summarizer.compare import compare_summaries, read_texts
from tfrl.summarizer.config import DecodeJob
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decode import SplitDecoder
from tfrl.summarizer.decoding import Rollout, beam_search, roll_out
from tfrl.summarizer.run import Chosen, SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq, p_gen
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example
from tfrl.text.metrics import ngram_stats
from tfrl.text.vocabulary import PAD
from tfrl.training.metrics import read_metrics

_log = logging.getLogger(__name__)

_CANDIDATES_SHOWN = 6
_MIN_ATTENTION = 0.005  # Smaller weights are left out, which keeps the page small.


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
        run.path,
        config=run.config,
        step=chosen.checkpoint.step,
        vocab_size=run.tokenizer.vocab_size,
        base_model=run.provenance.base_model,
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


def _results(decoder: SplitDecoder, chosen: Chosen, max_examples: int) -> Content:
    """Returns the template's content that needs data: scores, n-gram statistics and examples."""
    examples, folder = decoder.examples, decoder.find_or_decode(chosen)
    lead, articles = decoder.lead, [example.article for example in examples]
    references = [example.abstract for example in examples]
    systems = {"Lead": [lead(text) for text in articles], "Model": read_texts(folder, "decoded")}
    evenly_spaced = examples[:: math.ceil(len(examples) / max_examples)]
    return {
        "split": decoder.split,
        "count": len(examples),
        "scoring": str(decoder.rouge),
        "lead": str(lead),
        "scores": compare_summaries(decoder.rouge, {name: [systems[name]] for name in systems}),
        "ngram_stats": {
            label: ngram_stats(articles, texts)
            for label, texts in (systems | {"References": references}).items()
        },
        **_explain(decoder, decoder.run.load_model(chosen.checkpoint), evenly_spaced),
    }


def _explain(decoder: SplitDecoder, model: Seq2Seq, examples: list[Example]) -> Content:
    """Summarizes a few examples as one batch, without compiling, and describes each token.

    A token has its `p_gen`, its `attention` as pairs of a position in the article and a weight, and
    its `candidates`, which are the likeliest tokens and the one that was taken.
    """
    loader, actor = decoder.loader(examples), decoder.run.config.objective.actor
    width = min(int(loader.corpus.article_lengths.max()), decoder.config.lengths.max_enc_steps)
    batch = loader.batch(BatchIndices(np.arange(len(examples)), width))
    memory = model.encode(batch.tensors)
    ids, _ = beam_search(model, memory, decoder.config)
    (output,) = model.decode(memory, [ids])
    # The whole summary is forced as the prefix, so nothing is sampled.
    rollout = roll_out(model, memory, actor.candidates, tf.zeros_like(ids, tf.float32), prefix=ids)
    q = _q_values(decoder, model, batch, rollout)

    taken, pieces = ids.numpy(), batch.render(ids).pieces.numpy()
    attention, p_gens = output.attention.numpy(), p_gen(model, output).numpy()
    candidate_ids, probs = rollout.candidates.numpy(), rollout.probs.numpy()

    def explain_token(row: int, step: int, names: dict[int, str]) -> Content:
        weights = enumerate(attention[row, step].tolist())
        return {
            "text": pieces[row, step].decode(),
            "p_gen": p_gens[row, step].item(),
            "attention": [(index, round(x, 3)) for index, x in weights if x >= _MIN_ATTENTION],
            "candidates": [
                {
                    "token": names[token_id],
                    "probability": probs[row, step, k],
                    "q": None if q is None else q[row, step, k],
                    "is_taken": token_id == taken[row, step],
                }
                for k, token_id in enumerate(candidate_ids[row, step].tolist())
                if k < _CANDIDATES_SHOWN or token_id == taken[row, step]
            ],
        }

    def explain_example(row: int) -> Content:
        names, length = batch.token_names(row), np.count_nonzero(taken[row] != PAD)
        return {
            "id": examples[row].id,
            "article": batch.tokenizer.spell(batch.pieces[row], batch.corpus.pretokenized),
            "is_truncated": batch.is_truncated[row],
            "reference": examples[row].abstract,
            "summary": [explain_token(row, step, names) for step in range(length)],
        }

    return {"examples": list(map(explain_example, range(batch.size))), "has_q": q is not None}


def _q_values(
    decoder: SplitDecoder, model: Seq2Seq, batch: TextBatch, rollout: Rollout
) -> NDArray[np.float32] | None:
    """Returns the Q-values [B, T, K] of a rollout's candidates, or None without a critic."""
    run, server = decoder.run, decoder.job.critic
    if not server.critic_address and not run.config.objective.actor.ac_training:
        return None
    schema = critic_features.schema(model, run.config)
    query = critic_features.rollout_query(schema, batch.tensors, rollout, batch.tokenizer.match_ids)
    with contextlib.closing(ReadOnlyCritic(run.path, schema, server)) as critic:
        try:
            return critic.estimate(query).q
        except NoCritic as error:
            _log.warning("The page has no Q-values. %s", error)
            return None
