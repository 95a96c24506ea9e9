"""Summarize a held-out split by beam search, and score it beside the Lead baseline."""

import dataclasses
from typing import Any

from tfrl.bin.tables import rouge_table
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodeJob, DecodingConfig, RewardConfig
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

FROM_RUN = tuple(DecodingConfig().flat())


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    job: DecodeJob = DecodeJob()
    continuous: bool = setting(False, "Show random articles' summaries until stopped; no scores.")
    reward: RewardConfig = RewardConfig()
    decoding: DecodingConfig = DecodingConfig()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --beam_size, --max_enc_steps or --max_dec_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.decode import Decoder, decode, watch
    from tfrl.summarizer.inference import truncation_notice

    is_guided = options.job.guided or bool(options.job.critic.critic_address)
    decoder = Decoder(dataclasses.replace(options.job, guided=is_guided), given.values)
    if options.continuous:
        with stop_requests() as stop:
            return watch(decoder, stop)
    report = decode(decoder)
    search = " The critic guided the search." * is_guided
    print(f"{report.examples:,} {decoder.split} examples; {report.scoring}.{search}")
    counts = report.truncated_articles, report.truncated_summaries, report.examples
    if notice := truncation_notice(*counts, decoder.config.lengths):
        print(notice)
    print(rouge_table({f"Lead ({report.lead_rule})": report.lead, "Model": report.model}))
    if "reward" in report.model:
        print(f"Mean of {options.reward.reward_function}: {report.model['reward']:.4f}")
    print(f"Summaries are in {report.output_dir}")
    return report.model | {
        "lead": report.lead | {"rule": report.lead_rule},
        "examples": report.examples,
        "split": decoder.split,
        "truncated_articles": report.truncated_articles,
        "truncated_summaries": report.truncated_summaries,
        "step": report.step,
        "seconds_per_article": report.seconds_per_article,
        "output_dir": str(report.output_dir),
    }
