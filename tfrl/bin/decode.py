"""Summarize a held-out split by beam search, and score it beside the Lead baseline."""

import dataclasses
from typing import Any

from tfrl.bin.tables import rouge_table
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.interop.decode_outputs import ATTENTION_FILE
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodeJob, DecodingConfig, RewardConfig
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

EXAMPLE = "tfrl decode --model=runs/mine --split=test --beam_size=4"
COMMON_FLAGS = """
    model decode_from data_path split all_references guided gpu_num json max_enc_steps max_dec_steps
    min_dec_steps beam_size length_penalty
"""
FROM_RUN = tuple(DecodingConfig().flat())


class Options(Settings):
    job: DecodeJob = DecodeJob()
    continuous: bool = setting(
        False, "Show random articles' summaries until stopped, and score nothing."
    )
    reward: RewardConfig = RewardConfig()
    decoding: DecodingConfig = DecodingConfig()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --beam_size, --max_enc_steps or --max_dec_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    is_guided = options.job.guided or bool(options.job.critic.critic_address)
    job = dataclasses.replace(options.job, guided=is_guided)
    for name in ("critic_weight", "critic_id"):
        if name in given.values and not is_guided:
            raise InputError(f"--{name} needs --guided. Add that, or leave this out.")
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.decode import SplitDecoder
    from tfrl.summarizer.inference import truncation_notice
    from tfrl.summarizer.rewards import load_reward
    from tfrl.summarizer.run import SummarizerRun

    run_dir = SummarizerRun(job.choice.path)
    config = run_dir.config_with(given.values).decoding
    reward = None
    if "reward_function" in given.values:
        reward = load_reward(options.reward, options.reward.reward_function)
    decoder = SplitDecoder(run_dir, job, config, reward)
    if options.continuous:
        with stop_requests() as stop:
            count = decoder.decode_continuously(stop)
        return {"examples": count, "output_dir": str(run_dir.path / ATTENTION_FILE.parent)}

    result = decoder.decode(run_dir.choose(job.choice.prefers_best))
    count, lead = result["examples"], result["lead"]
    guidance = " The critic guided the search." if is_guided else ""
    print(f"{count:,} {decoder.split} examples; {decoder.rouge}.{guidance}")
    if notice := truncation_notice(result, count, config.lengths):
        print(notice)
    print(rouge_table({f"Lead ({lead['rule']})": lead, "Model": result}))
    if "reward" in result:
        print(f"Mean of {options.reward.reward_function}: {result['reward']:.4f}")
    print(f"Summaries are in {result['output_dir']}")
    return result
