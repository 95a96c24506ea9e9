"""What the commands `dqn`, `ppo` and `impala` do."""

from typing import Any

from tfrl.agents.jobs import AgentJob, Options, require_agents_extra
from tfrl.flags import Given
from tfrl.training.devices import start_tensorflow
from tfrl.training.processes import stop_requests


def run_agent(command: str, options: Options, given: Given) -> dict[str, Any]:
    """Trains or tests an agent, and returns the command's JSON result."""
    require_agents_extra()
    common = options.common
    with stop_requests() as stop:
        start_tensorflow(common.gpu_num, threads=1)  # These networks are too small for more.
        job = AgentJob(command, options, given)
        if common.mode == "train":
            metrics = job.train(stop)
    if common.mode == "eval":  # It has nothing to save, so a signal may end it at once.
        metrics = job.test()
    print(
        f"{job.run.path}: return {metrics['return']:.1f} (standard deviation"
        f" {metrics['return_std']:.1f}) on {common.eval_episodes} fresh episodes, at step"
        f" {metrics['best_step']:,}."
    )
    return metrics | {"run_dir": str(job.run.path)}
