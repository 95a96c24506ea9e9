"""The Python API, which the package's top level exports. See docs/reference/python.md.

Each function imports what it needs when it is called, so that only some of them load TensorFlow.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from tfrl.errors import Error, InputError, explained
from tfrl.files.writing import scratch_beside
from tfrl.flags import FlagParser
from tfrl.summarizer.config import OutputConfig
from tfrl.summarizer.jobs import MEMORY_ADVICE, ModelChoice, TrainingJob, TrainOptions
from tfrl.summarizer.reward_functions import Function, name_functions
from tfrl.text.columns import PROMPT
from tfrl.text.config import RougeConfig
from tfrl.text.examples import Example, clean_text
from tfrl.training.devices import (
    borrowed_tensorflow,
    import_keras,
    memory_advice,
    take_gpu_memory_on_demand,
)
from tfrl.training.metrics import logging_to_stderr
from tfrl.training.processes import child, stop_requests

if TYPE_CHECKING:
    import keras

    from tfrl.summarizer.inference import Output, SummaryResult

Rewards = str | Function | Sequence[str | Function]
_FAILURE = "tfrl train: "  # How the command's error message starts.


class Trained(NamedTuple):
    """What `train` returns."""

    run_dir: Path
    step: int
    loss: float | None  # The last step's negative log-likelihood per token.
    seconds_per_step: float


def train(
    data_path: str | os.PathLike[str] | Iterable[Any],
    *,
    callbacks: "Sequence[keras.callbacks.Callback]" = (),
    reward_function: Rewards | None = None,
    **flags: str | float | bool | os.PathLike[str] | Sequence[float],
) -> Trained:
    """Trains a summarizer in this process, as `tfrl train` does. The same call resumes a run.

    Args:
        data_path: A corpus's path, or the corpus itself: a pandas DataFrame, dicts, (article,
            summary) pairs, or with `reward_function` a list of prompts. Rows are stored in the
            run's folder, with some held out for validation and for testing.
        callbacks: Keras callbacks. `on_train_batch_end` gets each step's metrics.
        reward_function: The reward of RL: a callable, a name that `--reward_function` takes, or a
            list of them. With a callable, the eval job is a thread of this process.
        **flags: The flags of `tfrl train`, such as `exp_name`, `config` or `max_iter`.

    Raises:
        InputError: A flag or the data is wrong.
        Error: Training failed. The message says which step is saved.
    """
    parser = FlagParser("train", TrainOptions, default_recipe="sized to the corpus")
    flags = {name: value for name, value in flags.items() if value is not None}
    functions = _add_rewards(flags, reward_function)
    # Without a reward, a list of strings is more likely to be a list of files, and is refused.
    if reward_function is not None and isinstance(data_path, list | tuple):
        data_path = [{PROMPT: row} if isinstance(row, str) else row for row in data_path]
    job = TrainOptions.from_flat(parser.parse_keywords(flags).values).job
    # TensorFlow can split its CPU, or join other workers, only before its first op.
    needs_new_tensorflow = job.placement.cpu_devices > 1 or job.placement.strategy == "multi_worker"
    try:
        with logging_to_stderr("train"), memory_advice(MEMORY_ADVICE):
            import_keras()
            from tfrl.training.loop import check_callbacks

            check_callbacks(callbacks, "lr and lr_decay")
            with _corpus_path(data_path, job) as path:
                flags["data_path"] = path
                if needs_new_tensorflow and not (callbacks or functions):
                    return _train_in_child(flags)
                given = parser.parse_keywords(flags)
                return _train_here(job, given.values, bool(given.recipe), callbacks, functions)
    except OSError as error:
        raise explained(error) from error


def _add_rewards(flags: dict[str, Any], rewards: Rewards | None) -> Mapping[str, Function]:
    """Writes the rewards and their weights into `flags` as text, and returns the callables."""
    if isinstance(weights := flags.get("reward_weights"), list | tuple):
        flags["reward_weights"] = ",".join(map(str, weights))
    if rewards is None:
        return {}
    names, functions = name_functions(rewards)
    flags["reward_function"] = ",".join(names)
    return functions


def _train_here(
    job: TrainingJob,
    given: Mapping[str, Any],
    has_recipe: bool,
    callbacks: Sequence[Any],
    functions: Mapping[str, Function],
) -> Trained:
    from tfrl.summarizer import resolve
    from tfrl.summarizer import train as training
    from tfrl.training.distribute import join

    with borrowed_tensorflow(job.placement):
        cluster = join(job.placement)
        with stop_requests(passes_on=True) as stop:
            plan = resolve.resolve_training(given, has_recipe, cluster, functions)
            result = training.train(plan, cluster, stop, callbacks)
    return Trained(job.location.path, result.step, result.loss, result.seconds_per_step)


def _train_in_child(flags: Mapping[str, Any]) -> Trained:
    """Runs `tfrl train` as a process of its own, and passes on its log and its error."""
    message = ""
    with child("train", {**flags, "json": True}, subprocess.PIPE, subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        for line in process.stderr:
            sys.stderr.write(line)
            if line.startswith(_FAILURE) or message:
                message += line.removeprefix(_FAILURE)
        output, status = process.stdout.read(), process.wait()
    if status:
        kind = InputError if status == InputError.exit_status else Error
        raise kind(message.strip() or f"Training ended with status {status}.")
    result = json.loads(output.splitlines()[-1])
    return Trained(Path(result["run_dir"]), *(result[name] for name in Trained._fields[1:]))


@contextlib.contextmanager
def _corpus_path(corpus: Any, job: TrainingJob) -> Iterator[str | os.PathLike[str]]:
    """Yields a path as it is, and stores rows as the dataset `RUN/data/DIGEST`.

    Each corpus has a folder of its own, so a call that is refused leaves the run's data alone.
    """
    if isinstance(corpus, str | os.PathLike):
        yield corpus
        return
    from tfrl.summarizer.run import SummarizerRun
    from tfrl.text.preparation import prepare_rows

    run = SummarizerRun(job.location.path)
    if job.placement.strategy != "multi_worker":  # There, the chief may own the folder by now.
        run.check_writable()
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "dataset")
        prepare_rows(corpus, prepared, job.data.reading)
        splits = sorted(prepared.glob("*.jsonl"))
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in splits)).hexdigest()
        folder = run.path / "data" / digest[:16]
        if is_new := not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with scratch_beside(folder) as copy:
                shutil.copytree(prepared, copy)
                try:
                    copy.rename(folder)
                except OSError:
                    if not folder.exists():  # Otherwise another worker has stored the same rows.
                        raise
    try:
        yield folder
    except InputError:
        stored = SummarizerRun(run.path)
        if is_new and not (stored.is_resumed and Path(stored.data_path) == folder.absolute()):
            shutil.rmtree(folder)
        raise


_INDICES_SHOWN = 20


class Summarizer:
    """A trained summarizer, which is loaded once and can then be called any number of times."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        decode_from: Literal["eval", "train"] = "eval",
        beam_size: int | None = None,
        max_enc_steps: int | None = None,
        max_dec_steps: int | None = None,
        min_dec_steps: int | None = None,
        length_penalty: float | None = None,
        avoid_trigrams: bool | None = None,
        avoid_repeats: bool | None = None,
        patient_search: bool | None = None,
        prompt: str | None = None,
        by_chunks: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        num_outputs: int = 1,
        seed: int = 0,
        reward_function: Rewards | None = None,
        reward_weights: Sequence[float] = (),
    ) -> None:
        """Loads a model. The options are `tfrl summarize`'s, and None keeps the model's own value.

        Args:
            run: A run's folder, or a pretrained model as `hf://OWNER/NAME` or as a folder.
            decode_from: "eval" takes the best checkpoint if there is one, and "train" the latest.
            beam_size: The hypotheses that are kept per article. 1 is greedy decoding.
            max_enc_steps: Articles are truncated to this many tokens.
            max_dec_steps: Summaries are truncated to this many tokens.
            min_dec_steps: The fewest tokens that a summary may have.
            length_penalty: Summaries rank by log-probability over their length to this power.
            avoid_trigrams: Whether no three tokens in a row may occur twice in a summary.
            avoid_repeats: Whether a token or a pair of tokens may not follow itself, unless it
                does so in the article.
            patient_search: Whether the search goes on while an unfinished summary scores best.
            prompt: What a pretrained model reads, with `{article}` in the article's place.
            by_chunks: Whether an article that is longer than `max_enc_steps` is divided into
                chunks, whose summaries are joined, one on each line. Otherwise it is truncated.
            temperature: If it is above 0, summaries are sampled at this temperature.
            top_p: Below 1, they are sampled among the likeliest tokens that add up to this.
            num_outputs: The number of summaries of each article that `outputs` returns.
            seed: The same articles and the same seed give the same samples.
            reward_function: Your own rewards, as for `train`. They rank an article's summaries.
            reward_weights: The weight of each of those rewards.
        """
        import_keras()
        take_gpu_memory_on_demand()
        from tfrl.summarizer import inference
        from tfrl.summarizer.loading import load_model, reward_config
        from tfrl.summarizer.rewards import Reward

        options = {
            "beam_size": beam_size,
            "max_enc_steps": max_enc_steps,
            "max_dec_steps": max_dec_steps,
            "min_dec_steps": min_dec_steps,
            "length_penalty": length_penalty,
            "avoid_trigrams": avoid_trigrams,
            "avoid_repeats": avoid_repeats,
            "patient_search": patient_search,
            "prompt": prompt,
        }
        given = {name: value for name, value in options.items() if value is not None}
        model = load_model(os.fspath(run), given, ModelChoice(decode_from=decode_from).prefers_best)
        flags: dict[str, Any] = {"reward_weights": tuple(reward_weights)}
        functions, reward = _add_rewards(flags, reward_function), None
        if flags.get("reward_function"):
            reward = Reward(reward_config(os.fspath(run), flags), functions)
        outputs = OutputConfig(temperature, top_p, num_outputs, seed)
        self._summarizer = inference.Summarizer(
            model, outputs, reward, fixed_shapes=True, by_chunks=by_chunks
        )

    @overload
    def summarize(
        self, articles: Sequence[str], *, return_scores: Literal[False] = False
    ) -> list[str]: ...

    @overload
    def summarize(
        self, articles: Sequence[str], *, return_scores: Literal[True]
    ) -> tuple[list[str], list[float]]: ...

    @overload
    def summarize(
        self, articles: Sequence[str], *, return_scores: bool
    ) -> list[str] | tuple[list[str], list[float]]: ...

    def summarize(
        self, articles: Sequence[str], *, return_scores: bool = False
    ) -> list[str] | tuple[list[str], list[float]]:
        """Returns a summary of each article, in order, or with `return_scores` also their scores.

        A score is the summary's log-probability, divided by its length to the power
        `length_penalty`. An empty article has an empty summary, whose score is 0. A `UserWarning`
        says which articles or summaries were truncated, if any were.
        """
        results = self._results(articles)
        summaries = [result.summary for result in results]
        return (summaries, [result.score for result in results]) if return_scores else summaries

    def outputs(self, articles: Sequence[str]) -> "list[list[Output]]":
        """Returns each article's `num_outputs` summaries, as (summary, score, reward) tuples.

        They are ranked by any reward, and otherwise by the search. Samples stay as they were drawn.
        `summarize` returns the first of each.
        """
        return [result.outputs for result in self._results(articles)]

    def _results(self, articles: Sequence[str]) -> "list[SummaryResult]":
        from tfrl.summarizer.inference import count_truncated, truncation_notice, warn_if_alike

        examples = [Example("", clean_text(text)) for text in _texts("articles", articles)]
        batches = self._summarizer.summarize(examples) if examples else ()
        results = [result for batch in batches for result in batch]
        warn_if_alike(examples, [result.summary for result in results])
        lengths = self._summarizer.config.lengths
        if notice := truncation_notice(count_truncated(results), len(results), lengths):
            indices = [
                str(index)
                for index, result in enumerate(results)
                if result.is_article_truncated or result.is_summary_truncated
            ]
            if len(indices) > _INDICES_SHOWN:
                indices[_INDICES_SHOWN:] = ["..."]
            warnings.warn(f"{notice} Their indices: {', '.join(indices)}.", stacklevel=3)
        return results


def rouge(
    summaries: Sequence[str],
    references: Sequence[str | Sequence[str]],
    *,
    stem: bool = True,
    tokenizer: Literal["auto", "perl", "unicode"] = "auto",
) -> dict[str, float]:
    """Returns mean F1 × 100, as `rouge1`, `rouge2` and `rougeL`. Texts have a sentence per line.

    Where an example has several references, each metric takes its best.
    """
    from tfrl.text.metrics import Rouge

    written = _texts("summaries", summaries)
    if isinstance(references, str):
        raise InputError("references must be a list. Put a single text in one.")
    wanted = [_texts("references", [x] if isinstance(x, str) else x) for x in references]
    if not written or len(written) != len(wanted) or not all(wanted):
        raise InputError(f"{len(written)} summaries and {len(wanted)} references do not pair up.")
    return Rouge(wanted, RougeConfig(stem, tokenizer)).score(written).f1()


def _texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError(f"{name} must be a list. Put a single text in one.")
    listed = list(texts)
    for number, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(
                f"{name}[{number}] is of type {type(text).__name__}. Make it a string."
            )
    return listed
