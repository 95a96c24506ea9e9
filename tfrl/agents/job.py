"""Training an agent in its run folder, and testing its best checkpoint."""

import dataclasses
import math
import threading

from tfrl.agents.agent import Agent
from tfrl.agents.config import AgentConfig, run_kind
from tfrl.agents.playing import Purpose, episode_seeds, returns
from tfrl.agents.policy import Spaces
from tfrl.agents.stored import best_policy
from tfrl.agents.task import Task
from tfrl.errors import InputError
from tfrl.training.solo import Plan, RunDir, fit

_LOGGED_ROWS = 200


def train(
    run: RunDir, command: str, agent: Agent, config: AgentConfig, stop: threading.Event
) -> dict[str, float]:
    """The caller owns the run."""
    run.settle(run_kind(command), config, config.steps)
    if run.checkpoints.steps() and run.best_checkpoints.steps():
        _check_spaces(run, best_policy(run)[0].spaces, agent.task)
    logs, validations = (math.ceil(config.steps / n) for n in (_LOGGED_ROWS, config.validations))
    plan = Plan(config.steps, logs, validations, measure="return", rate_flag="--lr")
    note = {"spaces": dataclasses.asdict(agent.task.spaces), "activation": agent.activation}
    with agent.resources:
        figures = fit(run, agent, plan, note, stop)
    return figures | {"steps_per_second": figures["step"] / figures["seconds"]}


def test(run: RunDir, task: Task, seed: int, episodes: int) -> dict[str, float]:
    """On seeds that neither training nor validation can meet."""
    policy, best = best_policy(run)
    _check_spaces(run, policy.spaces, task)
    totals = returns(task, policy, episode_seeds(Purpose.TEST, [seed], episodes))
    return {
        "return": float(totals.mean()),
        "return_std": float(totals.std()),
        "episodes": episodes,
        "best_step": best.step,
        "valid_return": best.metadata["score"],
    }


def _check_spaces(run: RunDir, trained: Spaces, task: Task) -> None:
    if str(trained) != str(task.spaces):
        raise InputError(
            f"{run.path} was trained with {trained}, but {task.id} has {task.spaces}. Change --env"
            " or --exp_name."
        )
