"""The eval job that a trainer starts beside itself, as that trainer sees it.

The training loop: one compiled step inside a Python shell that logs, saves and stops.

Putting a run's model, data, objective and critic together, and training them.

A training job, on one worker or several, with its eval job beside it.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from tfrl.critic.client import CriticClient
from tfrl.critic.local_server import address_file, local_server, running_server
from tfrl.critic.pairing import check_own_critic, connect
from tfrl.errors import Error, InputError, Interrupted, NotFinite, explained
from tfrl.files.guards import check_free, is_locked, locked, wait_until_unlocked
from tfrl.rpc.security import is_loopback
from tfrl.settings import differences
from tfrl.summarizer import critic_features, networks
from tfrl.summarizer.actor_critic import Actor, ActorCritic, warm_up
from tfrl.summarizer.best_checkpoints import BestModels
from tfrl.summarizer.config import Lengths, OptimizerConfig, RunConfig, TrainingJob
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.objectives import Objective, Policy, TeacherForcing
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.summarizer.setup import Materials, Result, Setup, how_to_go_on
from tfrl.text.sources import find_sources
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.training.checkpoints import Checkpoint, by_path, values
from tfrl.training.devices import trimmed_if_grown
from tfrl.training.distribute import Cluster, DataParallel, WorkerLost
from tfrl.training.loop import MOST_SKIPPED_STEPS, NonFiniteGuard
from tfrl.training.metrics import MetricsWriter, SaveSchedule, StepTimer, progress_bar
from tfrl.training.optimize import make_train_step
from tfrl.training.processes import Process, child, failure, kept_alive
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # It has nothing to save, and scoring a checkpoint may take minutes.
_POLL_SECONDS = 0.1


class Evaluator:
    def __init__(self, run: SummarizerRun, status: "concurrent.futures.Future[int]") -> None:
        self._run = run
        self._status = status

    def check(self) -> None:
        """Raise if the job has failed."""
        if self._status.done() and (status := self._status.result()):
            raise failure(status, "The eval job failed")

    def wait_for_score(self, step: int, stop: threading.Event) -> None:
        """Return once the job has dealt with that checkpoint or has ended, or `stop` is set."""
        while saved_at := self._run.checkpoints.saved_at(step):
            has_tried = BestModels(self._run.eval_folder).has_tried(step, saved_at)
            if has_tried or self._status.done() or stop.wait(_POLL_SECONDS):
                return

    def wait_for_end(self, stop: threading.Event) -> None:
        while not self._status.done():
            if stop.wait(_POLL_SECONDS):
                raise Interrupted("Stopped before the last checkpoint was evaluated.")
        if status := self._status.result():
            raise failure(status, "Training is done and saved, but the eval job failed")


@contextlib.contextmanager
def started_evaluator(run: SummarizerRun, flags: Mapping[str, Any]) -> Iterator[Evaluator]:
    """Run `tfrl eval` with these flags, and start it again if it is killed."""
    with kept_alive("The eval job", functools.partial(_process, run, flags)) as status:
        yield Evaluator(run, status)


@contextlib.contextmanager
def _process(run: SummarizerRun, flags: Mapping[str, Any]) -> Iterator[Process]:
    wait_until_unlocked(run.eval_folder, _GRACE_SECONDS + 1)  # A killed trainer's may be ending.
    with child("eval", flags, grace=_GRACE_SECONDS) as process:
        yield process


_SHOWN = ["loss", "reward"]


class Trainer:
    def __init__(
        self,
        run: SummarizerRun,
        model: Seq2Seq,
        objective: Objective,
        shares: DataParallel,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._run = run
        self._config = run.config
        self._model = model
        self._objective = objective
        self._optimizer = optimizer_for(self._config.optimization, model)
        self._timer = StepTimer()
        self._cluster, limit = shares.cluster, self._config.optimization.max_grad_norm
        self._update = make_train_step(objective.loss, shares, self._optimizer, limit)
        self._streak = NonFiniteGuard("--lr")
        self._saved: int | None = None
        self._last_scheduled: int | None = None  # The newest checkpoint that is to be scored.
        self._evaluator = evaluator
        training = self._config.training
        # In lockstep, the eval job scores every scheduled checkpoint and no other. The best one,
        # and the step at which training stops, then depend on neither timing nor interruptions.
        must_repeat = training.early_stopping_patience or "eval" in run.provenance.automatic
        self._in_lockstep = bool(evaluator and training.checkpoint_steps and must_repeat)
        self.result = Result()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take up its step, and its optimizer unless that or the kind of training has changed."""

        def kind(config: RunConfig) -> tuple[str, str]:
            return config.optimization.optimizer, config.objective.rl_method

        state = by_path(self._optimizer.variables)  # A restored best checkpoint has none.
        if kind(config_of(checkpoint)) == kind(self._config) and state.keys() & checkpoint.arrays:
            checkpoint.restore(state)
        self.result = Result(**checkpoint.metadata["result"])
        self._saved = checkpoint.step
        self._last_scheduled = checkpoint.metadata.get("follows", checkpoint.step)
        _log.info("Resuming from step %d.", checkpoint.step)

    def train(self, pages: Callable[[int], list[TextBatch]], stop: threading.Event) -> Result:
        """Up to `max_iter`, or until the eval job stalls. It saves before it raises an `Error`."""
        first = self.result.step
        try:
            self._loop(pages, stop)
        except (Error, OSError) as error:
            if not self._cluster.is_chief:
                raise
            raise explained(error, self._rescue(first)) from error
        return self.result

    def _loop(self, pages: Callable[[int], list[TextBatch]], stop: threading.Event) -> None:
        result, final = self.result, self._config.training.max_iter
        result.stopped_early = False
        schedules = [SaveSchedule(self._config.training.checkpoint_steps)]
        if "checkpoint_steps" in self._run.provenance.automatic:
            schedules.append(SaveSchedule())  # So that a kill costs a minute, however slow a step.
        with self._report() as report:
            while result.step < final and not result.stopped_early:
                has_stalled = self._has_stalled(stop)
                with trimmed_if_grown():
                    figures = self._step(pages, stop)
                self._count(figures)
                report(figures | {"seconds": self._timer.lap()})
                is_sound = not self._streak.length
                # One step later, so that the eval job gets a new checkpoint marked as the last.
                result.stopped_early = has_stalled and is_sound and result.step < final
                is_last = result.step == final or result.stopped_early
                if is_last or (is_sound and any(x.is_due(result.step) for x in schedules)):
                    self.save(last=is_last)

    def _rescue(self, first: int) -> str:
        """Save what can be saved, and say where the run stands."""
        cause = ""
        if self.result.step > first and not self._streak.length:
            try:
                self.save(last=True)
            except (Error, OSError):
                cause = f"Step {self.result.step} could not be saved. "
        if self._saved is None:
            return f"{cause}The run has no checkpoint yet."
        return f"{cause}Step {self._saved} is saved, and the same command resumes from there."

    def _has_stalled(self, stop: threading.Event) -> bool:
        """Ask the eval job before each step that ends in a checkpoint."""
        training = self._config.training
        if training.checkpoint_steps and (self.result.step + 1) % training.checkpoint_steps:
            return False
        if self._evaluator and self._in_lockstep and self._last_scheduled is not None:
            self._evaluator.wait_for_score(self._last_scheduled, stop)
        if not (patience := training.early_stopping_patience):
            return False
        best = BestModels(self._run.eval_folder)
        stalled = best.objective == self._config.objective_name and best.since_best >= patience
        if stalled := stalled and self._cluster.is_chief:
            _log.info("Stopping early: %s was best at step %d.", best.metric, best.ranking()[0])
        return self._cluster.reduce_any(stalled)

    def _step(
        self, pages: Callable[[int], list[TextBatch]], stop: threading.Event
    ) -> dict[str, float]:
        """Every worker takes the step, or none does."""
        step, cluster = self.result.step, self._cluster
        inputs = None
        try:
            if stop.is_set():
                raise Interrupted("Stopped.")
            if self._evaluator:
                self._evaluator.check()
            with contextlib.suppress(NotFinite):
                inputs, seen = self._objective.inputs(pages(step), step)
        except Error:
            with contextlib.suppress(WorkerLost):
                cluster.reduce_any(True)
            raise
        if cluster.reduce_any(False):
            raise Interrupted("Another worker has stopped, and its message says why.")
        if cluster.reduce_any(inputs is None):
            return {"gradient_norm": math.nan}
        self._optimizer.learning_rate = learning_rate(self._config, step)
        return cluster.mean_of_workers(seen) | {
            k: float(v) for k, v in self._update(inputs).items()
        }

    @contextlib.contextmanager
    def _report(self) -> Iterator[Callable[[dict[str, float]], None]]:
        """What takes each step's figures."""
        if not self._cluster.is_chief:
            yield lambda figures: None
            return
        first, final = self.result.step, self._config.training.max_iter
        metrics = MetricsWriter(self._run.path, self._run.checkpoints.folder, first)
        with progress_bar("train", final, "step", first) as bar:

            def report(figures: dict[str, float]) -> None:
                metrics.write(self.result.step, figures)
                bar.set_postfix({k: figures[k] for k in _SHOWN if k in figures}, refresh=False)
                bar.update()

            yield report

    def _count(self, figures: dict[str, float]) -> None:
        result = self.result
        result.step += 1
        is_finite, longest = math.isfinite(figures["gradient_norm"]), MOST_SKIPPED_STEPS
        if is_finite:
            result.loss = figures["loss"]
            result.critic_updates = int(figures.get("critic_updates", 0))
        result.skipped_steps += not is_finite
        if result.step == self._config.training.max_iter:  # No later step will clear the weights.
            longest = min(2, result.step)
        self._streak.count(result.step, is_finite, longest)

    def save(self, last: bool) -> None:
        self.result.seconds_per_step = self._timer.median()
        if not self._cluster.is_chief:
            return
        arrays = values(by_path([*self._model.variables, *self._optimizer.variables]))
        note = checkpoint_note(self._config, self.result, last)
        step, training = self.result.step, self._config.training
        if self._in_lockstep and step % training.checkpoint_steps and step < training.max_iter:
            note["follows"] = self._last_scheduled  # It is saved only to be resumed from.
        unscored = self._last_scheduled if self._in_lockstep else None
        self._run.checkpoints.save(Checkpoint(step, arrays, note), keep=unscored)
        self._saved, self._last_scheduled = step, note.get("follows", step)


def checkpoint_note(config: RunConfig, result: Result, last: bool) -> dict[str, Any]:
    """`last` tells the eval job that this trainer will save no more."""
    return {"flags": config.flat(), "result": vars(result), "last": last}


def learning_rate(config: RunConfig, step: int) -> float:
    updates, training = config.optimization, config.training
    epochs = updates.train_size and step * training.batch_size // updates.train_size
    left = training.max_iter - step
    return updates.lr / max(1, epochs) * left / max(left, updates.lr_decay * training.max_iter)


def optimizer_for(config: OptimizerConfig, model: Seq2Seq) -> keras.Optimizer:
    if config.optimizer == "adam":
        optimizer = keras.optimizers.Adam(config.lr, name="adam")
    else:
        start = config.adagrad_init_acc
        optimizer = keras.optimizers.Adagrad(config.lr, start, epsilon=0.0, name="adagrad")
    optimizer.build(model.trainable_variables)
    return optimizer


def fit(
    run: SummarizerRun,
    job: TrainingJob,
    materials: Materials,
    cluster: Cluster,
    stop: threading.Event,
    evaluator: Evaluator | None = None,
) -> Result:
    config, objective, reward = run.config, run.config.objective, materials.reward
    model, pages = _model(run, materials), _pages(run, materials.corpora, cluster)
    _check_agreement(model, materials, cluster)
    shares = DataParallel(cluster, config.training.accumulate_steps, model.trainable_variables)
    sizes = model.count_params(), sum(map(len, materials.corpora))
    _log.info(
        "Training %s parameters on %s examples, by %s.",
        *(f"{n:,}" for n in sizes),
        config.objective_name,
    )
    truncated = _count_truncated(materials.corpora, config.decoding.lengths)
    teacher = TeacherForcing(model)
    if objective.sampling.scheduled_sampling:
        teacher = ScheduledSampling(model, objective)

    with contextlib.ExitStack() as stack:
        policy: Policy | None = None
        if reward and objective.actor.ac_training:
            critic = _critic(stack, run, job, model, cluster, stop)
            actor = Actor(model, config, reward, shares.joined, run.tokenizer.match_ids)
            policy = ActorCritic(actor, critic.estimate, critic.add)
            updates = job.dqn_pretrain * job.dqn_pretrain_steps
            status = warm_up(actor, critic, pages, config, updates, stop)
        elif reward:
            policy = SelfCritic(model, config, reward, shares.joined)
        trainer = Trainer(run, model, Objective(model, config, teacher, policy), shares, evaluator)
        if materials.start and materials.is_resumed:
            trainer.resume(materials.start)
        trainer.result.truncated_articles, trainer.result.truncated_summaries = truncated
        if job.dqn_pretrain:
            if not materials.is_resumed:  # So that the next command finds the actor.
                trainer.save(last=True)
            result = dataclasses.replace(trainer.result, critic_updates=status.updates)
        else:
            result = trainer.train(pages, stop)
        cluster.barrier()  # The chief's server must outlast the others' calls.
        return result


def _count_truncated(corpora: list[TokenizedCorpus], lengths: Lengths) -> tuple[int, int]:
    """Return how many articles and summaries training does not see whole, and say so."""
    articles = sum(int((x.article_lengths > lengths.max_enc_steps).sum()) for x in corpora)
    summaries = sum(int((x.abstract_lengths > lengths.max_dec_steps).sum()) for x in corpora)
    total = sum(map(len, corpora))
    if articles or summaries:
        _log.info(
            f"Of {total:,} pairs, {articles:,} articles ({articles / total:.0%}) are truncated to"
            f" --max_enc_steps={lengths.max_enc_steps} tokens, and {summaries:,} summaries"
            f" ({summaries / total:.0%}) to --max_dec_steps={lengths.max_dec_steps}."
        )
    return articles, summaries


def _model(run: SummarizerRun, materials: Materials) -> Seq2Seq:
    keras.utils.set_random_seed(run.config.training.seed)
    model = networks.build_model(
        run.config.model,
        run.tokenizer.vocab_size,
        run.config.training.precision,
        materials.embeddings,
    )
    if materials.start:
        materials.start.restore(by_path(model.variables))
    return model


def _check_agreement(model: Seq2Seq, materials: Materials, cluster: Cluster) -> None:
    """Workers exchange only gradients, so they must start alike."""
    if cluster.workers == 1:
        return
    arrays = [
        *(v.numpy() for v in model.variables),
        *(corpus.offsets for corpus in materials.corpora),
    ]
    own = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    if cluster.reduce_any(abs(cluster.mean_of_workers({"sum": own})["sum"] - own) > 1e-3):
        raise InputError("The workers' data or starting weights differ. Give all the same files.")


def _pages(
    run: SummarizerRun, corpora: list[TokenizedCorpus], cluster: Cluster
) -> Callable[[int], list[TextBatch]]:
    config: RunConfig = run.config
    # The target corpus has one width, since each pair of widths would compile.
    settings = config.training, dataclasses.replace(config.training, length_buckets=1)
    streams = [
        DataLoader(run.tokenizer, tokens, config.decoding.lengths).shuffled(
            training, cluster.roster.worker, cluster.workers
        )
        for tokens, training in zip(corpora, settings, strict=False)
    ]
    return lambda step: [stream(step) for stream in streams]


def _critic(
    stack: contextlib.ExitStack,
    run: SummarizerRun,
    job: TrainingJob,
    model: Seq2Seq,
    cluster: Cluster,
    stop: threading.Event,
) -> CriticClient:
    given, patience = job.critic.critic_address, job.critic.critic_wait_seconds
    schema = critic_features.schema(model, run.config)
    if cluster.is_chief and not given and not running_server(run.path, patience):
        check_own_critic(run.path, job.critic, schema)
        if len(set(cluster.roster.hosts)) > 1 and not all(map(is_loopback, cluster.roster.hosts)):
            raise InputError(
                "Workers on several hosts need a server that all can reach. Start `tfrl"
                f" critic-server {run_flags(run.path)}` with a --host first."
            )
        if job.critic.credentials.tls_ca:
            raise InputError("--tls_ca is for a server that you start. Give its --critic_address.")
        flags: dict[str, Any] = {"seed": run.config.training.seed, "dqn_gpu_num": job.dqn_gpu_num}
        flags["token_file"] = job.critic.credentials.token_file
        stack.enter_context(local_server(run.path, run.config.critic.flat() | flags))
    cluster.barrier()
    address = given or address_file(run.path).read_text().strip()
    client = connect(run.path, job.critic.with_address(address), schema, stop)
    return stack.enter_context(contextlib.closing(client))


def train(
    job: TrainingJob,
    overrides: Mapping[str, Any],
    has_recipe: bool,
    cluster: Cluster,
    stop: threading.Event,
) -> Result:
    """Only the chief writes to the run folder. Other workers read it once that is settled."""
    if cluster.is_chief:
        SummarizerRun(job.location.path).check_writable()
        check_free(SummarizerRun(job.location.path).checkpoints.folder, "trainer")
    else:
        cluster.barrier()
    setup = Setup(job, overrides, has_recipe)
    run = setup.run
    _check_cluster(cluster, setup.config, run)
    if not cluster.is_chief:
        return setup.finished or fit(run, job, setup.read_folder(), cluster, stop)

    eval_flags = _eval_flags(setup, overrides) if setup.evaluates else {}
    is_watched = setup.evaluates or setup.finished or is_locked(run.eval_folder)
    if setup.config.training.early_stopping_patience and not is_watched:
        _log.warning(
            "--early_stopping_patience needs the eval job: add --eval, or run `tfrl eval %s`.",
            run_flags(run.path),
        )
    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with locked(run.checkpoints.folder, "trainer"), run.settings_on_trial():
            materials = None if setup.finished else setup.write_folder()
            evaluator: Evaluator | None = None
            if setup.evaluates:
                evaluator = stack.enter_context(started_evaluator(run, eval_flags))
            cluster.barrier()
            if result := setup.finished:
                remedy = how_to_go_on(run, result)
                _log.info("The run is finished, at step %d. %s to go on.", result.step, remedy)
            else:
                assert materials
                result = fit(run, job, materials, cluster, stop, evaluator)
        if evaluator:
            evaluator.wait_for_end(stop)
    return result


def _check_cluster(cluster: Cluster, config: RunConfig, run: SummarizerRun) -> None:
    size, turns = config.training.batch_size, config.training.accumulate_steps
    if size % (cluster.replicas * turns):
        raise InputError(
            f"--batch_size={size} does not split evenly over {cluster.replicas} device(s) and"
            f" --accumulate_steps={turns}. Make it a multiple of {cluster.replicas * turns}."
        )
    if cluster.is_chief:
        return
    if not run.checkpoints.folder.is_dir():
        raise InputError(f"{run.path} is not the first worker's folder. Share one --log_root.")
    is_finished = max(run.checkpoints.steps(), default=0) >= config.training.max_iter
    if not is_finished and (clash := differences(run.config.flat(), config.flat())):
        raise InputError(f"The first worker differs: its {clash}. Give all the same flags.")


def _eval_flags(setup: Setup, overrides: Mapping[str, Any]) -> dict[str, Any]:
    job, config, datasets = setup.job, setup.config, setup.datasets
    if eval_data_path := setup.provenance.eval_data_path:
        find_sources(eval_data_path)  # A wrong path should not come to light days later.
    elif not datasets[0].has("valid"):
        raise InputError(f"{datasets[0].path}: no valid split for --eval. Give --eval_data_path.")
    if not all(target.has("valid") for target in datasets[1:]):
        raise InputError(
            f"{datasets[1].path}: no valid split for --eval. Run `tfrl eval"
            f" {run_flags(setup.run.path)}` apart, with another --partial_data_path."
        )
    flags = job.location.flat() | job.data.reading.flat() | job.critic.flat()
    flags |= config.evaluation.flat() | config.decoding.lengths.flat()
    flags |= config.objective.transfer.target.flat()
    if "reward_function" in overrides:
        flags |= config.objective.reward.flat()
    flags |= {"gpu_num": job.placement.gpu_num, "rerank": not setup.finished}
    return flags | {"data_path": eval_data_path or datasets[0].path}
