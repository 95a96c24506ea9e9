"""Score each of a run's checkpoints on validation data as it appears, and keep the best three.

It exits when training has ended, and the same command resumes it. If the best checkpoints were
chosen with other data or lengths, it only prints scores. Add --rerank to choose them again."""

from typing import Any

from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.summarizer.config import EvalConfig, Lengths, RewardConfig, TargetCorpus
from tfrl.summarizer.jobs import EvalJob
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
    from tfrl.summarizer.evaluate import describe, run_eval_job
    from tfrl.text.dataset import Dataset

    data = options.job.data
    if data.data_path:
        Dataset(data.data_path, data.reading)  # A wrong path should show before the wait.
    with stop_requests() as stop:
        result = run_eval_job(options.job, given.values, stop)
    print(f"Step {result['step']}: {describe(result)}. The best is step {result['best_step']}.")
    return result
