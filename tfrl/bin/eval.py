"""Score each of a run's checkpoints on validation data as it appears, and keep the best three.

It exits when training has ended, and the same command resumes it. If the best checkpoints were
chosen with other data or lengths, it only prints scores. Add --rerank to choose them again."""

import contextlib
from typing import Any

from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.summarizer.config import EvalConfig, EvalJob, Lengths, RewardConfig, TargetCorpus
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

COMMON_FLAGS = """
    log_root exp_name data_path once rerank rouge_based_eval reward_based_eval eval_examples gpu_num
    json
"""
FROM_RUN = (*EvalConfig().flat(), *Lengths().flat(), "partial_data_path")


class Options(Settings):
    job: EvalJob = EvalJob()
    evaluation: EvalConfig = EvalConfig()
    lengths: Lengths = Lengths()
    reward: RewardConfig = RewardConfig()
    target: TargetCorpus = TargetCorpus()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --max_enc_steps or --max_dec_steps, or change --gpu_num.")
def run(options: Options, given: Given) -> dict[str, Any]:
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.evaluate import TrainerWatch, describe, evaluate
    from tfrl.summarizer.rewards import load_reward
    from tfrl.summarizer.run import SummarizerRun
    from tfrl.summarizer.validation import Validation
    from tfrl.text.dataset import Dataset

    job, run_dir = options.job, SummarizerRun(options.job.location.path)
    if job.data.data_path:
        Dataset(job.data.data_path, job.data.reading)  # A wrong path should show before the wait.
    with stop_requests() as stop:
        trainer = TrainerWatch(run_dir, job, stop)
        trainer.wait_for_first_checkpoint()
        config = run_dir.config_with(given.values)
        reward = load_reward(config.objective.reward, given.values.get("reward_function"))
        is_target_given = bool(options.target.partial_data_path)
        validation = Validation(run_dir, job, config, reward, is_target_given)
        with contextlib.closing(validation):
            result = evaluate(run_dir, job, validation, trainer)
    print(f"Step {result['step']}: {describe(result)}. The best is step {result['best_step']}.")
    return result
