"""Train a summarizer. Ctrl-C saves, and the same command resumes.

It trains a pointer-generator from scratch, or with --init_from=hf://OWNER/NAME a pretrained model.

With no --config, a new run sizes its lengths, vocabulary and steps to the corpus, runs the eval
job, stops early and keeps the best checkpoint. It prints its choices as flags, and you can override
any of them. The defaults below apply to the other flags, unless a recipe sets them.

A resumed run keeps its stored settings, except for the flags that you give. With --init_from, the
model's sizes and decoding settings come from the starting run.

With --ac_training, the command starts a critic server, which the dqn_* flags configure. It uses an
existing server instead if you give --critic_address, or if one is running in the run's folder."""

from typing import Any

from tfrl.flags import Given
from tfrl.summarizer.jobs import MEMORY_ADVICE, TrainOptions
from tfrl.training.devices import memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

EXAMPLE = """tfrl train --data_path=data/mine --exp_name=mle
tfrl train --data_path=data/mine --exp_name=t5 --init_from=hf://google-t5/t5-small
tfrl train --data_path=data/mine --exp_name=rl --init_from=runs/mle --ac_training"""
COMMON_FLAGS = """
    config log_root exp_name init_from data_path article_field abstract_field max_iter batch_size lr
    seed hidden_dim max_enc_steps max_dec_steps prompt lora_rank rl_training ac_training
    group_baseline reward_function kl_target critic_address eval gpu_num json
"""
DEFAULT_RECIPE = "sized to the corpus"
Options = TrainOptions


@memory_advice(MEMORY_ADVICE)
def run(options: Options, given: Given) -> dict[str, Any]:
    placement = options.job.placement
    start_tensorflow(placement.gpu_num, split=placement)
    from tfrl.training.distribute import join

    cluster = join(placement)
    from tfrl.summarizer.resolve import resolve_training
    from tfrl.summarizer.train import train

    with stop_requests() as stop:
        plan = resolve_training(given.values, bool(given.recipe), cluster)
        result = train(plan, cluster, stop)
    folder = options.job.location.path
    if result.loss is None and result.step and not options.job.dqn_pretrain:
        print(f"{folder}: step {result.step}, {result.seconds_per_step:.3f} s per step.")
    elif options.job.dqn_pretrain or result.loss is None:
        print(f"{folder}: step {result.step}, {result.critic_updates:,} updates of the critic.")
    else:
        print(
            f"{folder}: step {result.step}, loss {result.loss:.3f},"
            f" {result.seconds_per_step:.3f} s per step."
        )
    return vars(result) | {"run_dir": str(folder)}
