"""Summarize a held-out split by beam search, and score it beside the Lead baseline."""

import dataclasses
from typing import Any

from tfrl.bin.tables import rouge_table
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.interop.decode_outputs import ATTENTION_FILE
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, RewardConfig
from tfrl.summarizer.jobs import DecodeJob
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

EXAMPLE = "tfrl decode --model=runs/mine --split=test --beam_size=4"
COMMON_FLAGS = """
    model decode_from data_path split all_references guided gpu_num json max_enc_steps max_dec_steps
    min_dec_steps beam_size length_penalty temperature num_outputs reward_function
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
    from tfrl.summarizer.rewards import Reward
    from tfrl.summarizer.run import SummarizerRun

    run_dir = SummarizerRun(job.choice.path)
    config = run_dir.config_with(given.values)
    reward = None
    if "reward_function" in given.values:
        reward = Reward(config.objective.reward)
    decoder = SplitDecoder(run_dir, job, config.decoding, reward)
    if options.continuous:
        with stop_requests() as stop:
            count = decoder.decode_continuously(stop)
        return {"examples": count, "output_dir": str(run_dir.path / ATTENTION_FILE.parent)}

    result = decoder.decode(run_dir.choose(job.choice.prefers_best))
    count, outputs = result["examples"], job.outputs
    remarks = " The critic guided the search." if is_guided else ""
    if outputs.num_outputs > 1:
        ranking = "the one with the highest reward" if reward else "the first"
        remarks = f" Of each article's {outputs.num_outputs} summaries, {ranking} is scored."
    print(f"{count:,} {decoder.split} examples; {decoder.rouge or 'no references'}.{remarks}")
    if notice := truncation_notice(result, count, config.decoding.lengths):
        print(notice)
    if lead := result.get("lead"):
        print(rouge_table({f"Lead ({lead['rule']})": lead, "Model": result}))
    elif not reward:
        print("Give --reward_function to score the summaries.")
    if reward and "reward" in result:
        print(f"Mean of {reward.name}: {result['reward']:.4f}")
    if reward and len(reward.config.functions) > 1:
        for name in (name for name in result if name.startswith("reward/")):
            print(f"  {name.removeprefix('reward/')}: {result[name]:.4f}")
    print(f"Summaries are in {result['output_dir']}")
    return result
