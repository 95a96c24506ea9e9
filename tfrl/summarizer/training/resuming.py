"""What a resumed run may not change, beside its architecture."""

from pathlib import Path

import msgspec

from tfrl.errors import InputError
from tfrl.run.folder import refuse_unused_changes
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.runs import Provenance, Run
from tfrl.summarizer.training.trainer import Result
from tfrl.text.dataset import Dataset
from tfrl.text.fingerprints import corpus_digest
from tfrl.text.vocabulary import Vocabulary


def provenance(resumed: Run | None, job: TrainingJob) -> Provenance:
    """Record where a new run starts from. A resumed run refuses another starting point."""
    starts = {
        name: [path, str(Path(path).resolve())] if path else []
        for name, path in (("init_from", job.init_from), ("embedding", job.embedding))
    }
    record = resumed.provenance if resumed else Provenance(starts)
    for name, asked in starts.items():
        recorded = record.starts.get(name, asked)
        if asked and not set(asked) & set(recorded):
            was = f"with --{name}={recorded[-1]}" if recorded else f"without --{name}"
            raise InputError(
                f"The run {job.location.path} was started {was}, so it cannot take"
                f" --{name}={asked[0]}. Leave that out to resume it, or change --exp_name."
            )
    if job.eval_data_path:
        path = str(Path(job.eval_data_path).absolute())
        return msgspec.structs.replace(record, eval_data_path=path)
    return record


def check_unchanged(
    run: Run, job: TrainingJob, config: RunConfig, dataset: Dataset | None, result: Result
) -> None:
    """Refuse a change to a finished run, since no step would be trained with it."""
    # Another architecture has been refused already, and the eval job does use its own flags.
    exempt = config.model.architecture.flat() | (config.evaluation.flat() if job.eval else {})
    asked = {name: value for name, value in config.flat().items() if name not in exempt}
    if config.training.max_iter == result.step:  # The given end is where the run stands.
        del asked["max_iter"], asked["early_stopping_patience"]
    remedy = how_to_go_on(run, result)
    refuse_unused_changes(run.path, run.config.flat(), asked, remedy)
    if dataset and job.data.data_path and not _is_own_data(run, dataset):
        raise InputError(
            f"The run {run.path} is finished, and was trained on other pairs than"
            f" --data_path={job.data.data_path} has. {remedy} to go on with these, or change"
            " --exp_name to start a new run."
        )


def how_to_go_on(run: Run, result: Result) -> str:
    if result.stopped_early and "early_stopping_patience" not in run.provenance.automatic:
        return "Raise --early_stopping_patience"
    return f"Give a --max_iter above {result.step}"


def _is_own_data(run: Run, dataset: Dataset) -> bool:
    if digest := run.provenance.data_digest:
        return digest == corpus_digest(dataset.training_tokens)
    return not run.has_data or dataset.path.resolve() == Path(run.data_path).resolve()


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
