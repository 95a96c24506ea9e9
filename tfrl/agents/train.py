"""An agent's run: starting it from another, training it, and testing its best checkpoint."""

import logging
import math
import threading
from collections.abc import Sequence
from typing import Any

from tfrl.agents.agent import Agent
from tfrl.agents.envs import EnvFactory
from tfrl.agents.policy import load_for_env
from tfrl.agents.rollouts import Phase, episode_returns, episode_seeds
from tfrl.errors import InputError
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.loop import LoopConfig, Progress, train_loop
from tfrl.training.run_dir import RunDir

_log = logging.getLogger(__name__)

_LOGGED_ROWS = 200  # Of mean metrics, in a whole run.
_MONITOR = "valid/return"


def start_from(origin: RunDir, agent: Agent) -> None:
    """Gives a new agent the best weights and statistics of another run, if they fit it."""
    theirs, best = load_for_env(origin, agent.env_factory, "Change --env or --init_from.")
    ours = agent.policy()
    if theirs.is_dqn != ours.is_dqn:
        raise InputError(
            f"{origin.path} is a run of `tfrl {origin.kind.command}`. DQN can start only from DQN,"
            " and PPO and IMPALA only from each other. Change --init_from."
        )
    sizes = [[len(bias) for _, bias in policy.layers[:-1]] for policy in (theirs, ours)]
    if sizes[0] != sizes[1] or bool(theirs.statistics) != bool(ours.statistics):
        raise InputError(
            f"{origin.path} has --hidden1={sizes[0][0]} --hidden2={sizes[0][1]}"
            f" --normalize_observations={bool(theirs.statistics)}, and a run that starts from it"
            " needs the same. Give those."
        )
    agent.take_weights(best.arrays)


def train(
    run: RunDir, agent: Agent, test_episodes: int, stop: threading.Event, callbacks: Sequence[Any]
) -> dict[str, float]:
    """Trains or resumes a run, tests its best checkpoint, and stores and returns the result."""
    config = agent.config
    loop_config = LoopConfig(
        config.steps,
        log_steps=math.ceil(config.steps / _LOGGED_ROWS),
        eval_steps=math.ceil(config.steps / config.validations),
        monitor=_MONITOR,
    )
    for callback in callbacks:
        callback.set_model(agent.network)
        callback.set_params({"steps": config.steps, "epochs": None, "verbose": 0})
    agent.network.stop_training = False
    with run.lock():
        run.save_config(config, config.steps)
        if run.is_resumed and run.best_checkpoints.steps():
            _validate_best_again(run, agent)
        with agent.resources:
            if not run.is_resumed:  # Otherwise `restore` starts it, if any steps are left.
                agent.start(0)
            progress = train_loop(
                run, agent, loop_config, evaluate=agent.evaluate, callbacks=callbacks, stop=stop
            )
        if is_unfinished := progress.step < config.steps:  # A callback has stopped it.
            _keep_if_best(run, agent, progress)
        metrics = progress.metrics() | {"steps_per_second": progress.step / progress.seconds}
        metrics |= evaluate_best(run, agent.env_factory, config.seed, test_episodes)
        if not is_unfinished:
            run.write_result(metrics)
    return metrics


def _validate_best_again(run: RunDir, agent: Agent) -> None:
    """Renews the best checkpoint's score, since the user may have edited the environment."""
    policy, best = load_for_env(run, agent.env_factory)
    score, stored = agent.evaluate(policy)[_MONITOR], best.metadata["score"]
    if score != stored:
        _log.info("The best checkpoint now validates at %.2f, and not at %.2f.", score, stored)
        run.save_best(best, score)


def _keep_if_best(run: RunDir, agent: Agent, progress: Progress) -> None:
    score, best = agent.evaluate()[_MONITOR], run.best_checkpoints.latest(only=())
    if not best or score >= best.metadata["score"]:
        run.save_best(Checkpoint(progress.step, agent.weights(), agent.metadata(progress)), score)


def evaluate_best(
    run: RunDir, env_factory: EnvFactory, seed: int, episodes: int
) -> dict[str, float]:
    """Tests a run's best policy on episodes that neither training nor validation can meet."""
    policy, best = load_for_env(run, env_factory)
    seeds = episode_seeds(Phase.TEST, [seed], episodes)
    returns = episode_returns(env_factory, policy.greedy, seeds)
    return {
        "return": float(returns.mean()),
        "return_std": float(returns.std()),
        "episodes": episodes,
        "best_step": best.step,
        "valid_return": best.metadata["score"],
    }
