"""What a resumed run may not change, beside its architecture."""

from pathlib import Path

from tfrl.errors import InputError
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.runs import Run
from tfrl.text.dataset import Dataset
from tfrl.text.vocabulary import Vocabulary


def check_reward(run: Run, trained: RunConfig, asked: RunConfig) -> None:
    """A run that comes from maximum likelihood may take up any."""
    before, after = (config.objective.reward.reward_function for config in (trained, asked))
    if trained.objective.policy and asked.objective.policy and before != after:
        raise InputError(
            f"The run {run.path} differs: its reward_function is {before}, not {after}. Give that"
            f" one, or change --exp_name and give --init_from={run.path}."
        )


def check_vocabulary(run: Run, job: TrainingJob, dataset: Dataset | None) -> None:
    size = run.config.model.architecture.vocab_size
    if job.vocab_path:
        given = Vocabulary.read(Path(job.vocab_path), job.data.reading.files.encoding)
        if clash := run.vocabulary.difference(given.cut(size)):
            raise InputError(
                f"{job.vocab_path} is not the vocabulary of {run.path}, whose {clash}."
                " Leave it out."
            )
    elif (
        dataset
        and not job.keep_vocabulary
        and run.data_vocabulary not in (None, offered_words(dataset, size))
        and dataset.has_vocabulary
        and (clash := run.vocabulary.difference(dataset.vocabulary.cut(size)))
    ):
        raise InputError(
            f"{dataset.path} has another vocabulary than {run.path}, whose {clash}. Add"
            f" --keep_vocabulary, or change --exp_name and give --init_from={run.path}."
        )


def offered_words(dataset: Dataset, size: int) -> str:
    """Their fingerprint. A run that began with other words may go on with this same data."""
    return dataset.vocabulary.cut(size).fingerprint() if dataset.has_vocabulary else ""
