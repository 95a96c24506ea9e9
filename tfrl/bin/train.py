"""Train a pointer-generator summarizer. Ctrl-C saves, and the same command resumes.

With no --config, a new run sizes its lengths, vocabulary and steps to the corpus, runs the eval
job, stops early and keeps the best checkpoint. It prints the flags that it chose, and given flags
win. The defaults below are for the flags that it does not choose, and that no recipe sets.

A resumed run keeps its settings where none is given. With --init_from, the model's sizes and
decoding come from that run. With --ac_training and no --critic_address, it uses the server that is
running in its folder, or else starts and stops one, with the dqn_* flags."""

import dataclasses
import logging
from typing import Any

from tfrl.critic.config import CriticConfig
from tfrl.critic.local_server import critic_folder
from tfrl.files.guards import is_locked
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.summarizer.config import RunConfig, TrainingJob
from tfrl.training.devices import memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

DEFAULT_RECIPE = "sized to the corpus"


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    job: TrainingJob = TrainingJob()
    config: RunConfig = RunConfig()


@memory_advice(
    "Raise --accumulate_steps, or lower --batch_size, --max_enc_steps or --max_dec_steps."
)
def run(options: Options, given: Given) -> dict[str, Any]:
    changed = options.config.critic.flat().items() - CriticConfig().flat().items()
    unheard = sorted({name for name, _ in changed} - {"sampling_probability"})
    unheard += given.values.keys() & {"dqn_gpu_num"}
    is_served = is_locked(critic_folder(options.job.location.path))
    if unheard and (options.job.critic.critic_address or is_served):
        logging.getLogger(__name__).warning(
            "A running server keeps its own settings. Give it --%s instead.", ", --".join(unheard)
        )
    placement = options.job.placement
    start_tensorflow(placement.gpu_num, split=placement)
    from tfrl.training.distribute import join

    cluster = join(placement)
    from tfrl.summarizer.train import train

    has_recipe = bool(given.recipe) or "auto_size" in given.values
    with stop_requests() as stop:
        result = train(options.job, given.values, has_recipe, cluster, stop)
    folder = options.job.location.path
    if options.job.dqn_pretrain or result.loss is None:
        print(f"{folder}: step {result.step}, {result.critic_updates:,} updates of the critic.")
    else:
        print(
            f"{folder}: step {result.step}, loss {result.loss:.3f},"
            f" {result.seconds_per_step:.3f} s per step."
        )
    return vars(result) | {"run_dir": str(folder)}
