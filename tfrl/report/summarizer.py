"""A summarizer's page: its learning curves, its scores beside Lead, and examples token by token."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.local_server import NoCritic, ReadOnlyCritic
from tfrl.report.page import Chart, Content, make_charts, render, series
from tfrl.summarizer import critic_features
from tfrl.summarizer.compare import compare_summaries, read_texts
from tfrl.summarizer.config import LCS
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decode import SplitDecoder
from tfrl.summarizer.decoding import Rollout, beam_search, roll_out
from tfrl.summarizer.inference import compile_beam_search, decode_batch
from tfrl.summarizer.jobs import DecodeJob
from tfrl.summarizer.rewards import Reward, load_reward, mean_of_scored
from tfrl.summarizer.run import Chosen, SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq, p_gen
from tfrl.text.batching import BatchIndices
from tfrl.text.examples import Example
from tfrl.text.metrics import Rouge, count_words, ngram_stats
from tfrl.text.vocabulary import PAD
from tfrl.training.compiling import traced
from tfrl.training.metrics import read_metrics

_log = logging.getLogger(__name__)

_CANDIDATES_SHOWN = 6
_COMPARED = 128  # The most articles that are summarized before and after RL, without compiling.
_MIN_ATTENTION = 0.005  # Smaller weights are left out, which keeps the page small.


def summarizer_page(job: DecodeJob, max_examples: int, reward_flags: Mapping[str, Any]) -> str:
    """Returns the page. It scores what `tfrl decode` wrote, and decodes first if that is needed.

    `reward_flags` are those that the command line gives. Without them, no user's function is run.
    """
    run = SummarizerRun(job.choice.path)
    chosen = run.choose(job.choice.prefers_best)
    results, settings = None, run.config_with(reward_flags).objective.reward
    reward = load_reward(settings, reward_flags.get("reward_function"))
    if job.data.data_path or run.has_data:
        results = _results(_decoder(run, job), chosen, max_examples, reward)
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
        unscored_reward=None if reward else settings.reward_function,
        critic_sees_reference=run.config.objective.reward.name == LCS,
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
    search = "beam search" if any("rouge_drop" in row for row in valid) else "greedy"
    rouge = {search: series(valid, "rougeL"), "sampled": series(valid, "sampled_rougeL")}

    def both(name: str, decoding: str = search) -> dict[str, Any]:
        labelled = {"training, sampled": train, f"validation, {decoding}": valid}
        return {label: series(rows, name) for label, rows in labelled.items()}

    names = dict.fromkeys(name for row in train[-1:] for name in row if name.startswith("reward/"))
    each_reward = {f"Reward: {x.removeprefix('reward/')}": both(x) for x in names if len(names) > 1}
    return make_charts(
        {
            "Loss per token": loss,
            "Validation ROUGE-L": rouge,
            "Reward": both("reward"),
            **each_reward,
            "KL divergence from the start, in nats per summary": both("kl", "sampled"),
            "Tokens per sample": {"training": series(train, "sample_length")},
            "Entropy per token, in nats": {"training": series(train, "entropy")},
            "The critic's squared error": {"replay": series(train, "critic_loss")},
        }
    )


def _results(
    decoder: SplitDecoder, chosen: Chosen, max_examples: int, reward: Reward | None
) -> Content:
    """Returns the template's content that needs data: scores, n-gram statistics and examples."""
    run, examples, folder = decoder.run, decoder.examples, decoder.find_or_decode(chosen)
    articles = [example.article for example in examples]
    systems = {"Model": read_texts(folder, "decoded")}
    content: Content = {"split": decoder.split, "count": len(examples), "scores": None}
    if rouge := decoder.rouge:
        systems = {"Lead": [decoder.lead(text) for text in articles]} | systems
        scores = compare_summaries(rouge, {name: [systems[name]] for name in systems})
        content |= {"scoring": str(rouge), "lead": str(decoder.lead), "scores": scores}
        systems["References"] = [example.abstract for example in examples]
    content["ngram_stats"] = {label: ngram_stats(articles, x) for label, x in systems.items()}

    shown, model = _evenly_spaced(examples, max_examples), run.load_model(chosen.checkpoint)
    content |= _explain(decoder, model, shown)
    models, has_start = {}, run.config.objective.rl_method and run.has_start
    if has_start:
        models = {"Before RL": run.load_model(run.start()), "After RL": model}
    elif reward and reward.config.is_users:
        models = {"Model": model}
    if reward and reward.config.built_in and not decoder.rouge:
        reward = None
    compared = shown + [x for x in _evenly_spaced(examples, _COMPARED) if x not in shown]
    content["stages"] = {k: _stage(decoder, x, compared, reward) for k, x in models.items()}
    return content


def _evenly_spaced(examples: list[Example], most: int) -> list[Example]:
    return examples[:: math.ceil(len(examples) / most)]


def _stage(
    decoder: SplitDecoder, model: Seq2Seq, examples: list[Example], reward: Reward | None
) -> Content:
    """Returns one model's `summaries` of the examples, each one's `scores`, and their `means`."""
    if reward:
        reward.check_data(examples, decoder.dataset.path)
    search = compile_beam_search(model, decoder.config, traced)
    batches = [decode_batch(search, x, reward) for x in decoder.loader(examples).in_order()]
    lines = [text for batch in batches for text in batch.lines]
    scores = {
        name.removeprefix("reward/"): [x for batch in batches for x in batch.rewards[name]]
        for name in batches[0].rewards
        if name != "reward" or len(batches[0].rewards) != 2  # One function's is the total.
    }
    if decoder.rouge:
        f1 = 100 * Rouge([[example.abstract] for example in examples]).score(lines).values[..., -1]
        scores |= dict(zip(("ROUGE-1", "ROUGE-2", "ROUGE-L"), f1.T.tolist(), strict=True))
    means = {name: mean_of_scored(values) for name, values in scores.items()}
    return {"summaries": lines, "scores": scores, "means": means | {"Words": count_words(lines)}}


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
