"""Refuses flags of `tfrl train` that contradict each other, and warns of those with no effect."""

import logging
from collections.abc import Mapping
from typing import Any

from tfrl.critic.config import CriticConfig
from tfrl.critic.local_server import critic_folder
from tfrl.errors import InputError
from tfrl.files.guards import is_locked
from tfrl.summarizer import defaults
from tfrl.summarizer.config import GROUP_SIZE, LCS, ModelConfig, PretrainedConfig, RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.pretrained import Pretrained
from tfrl.training.devices import CPU

_log = logging.getLogger(__name__)

Flags = Mapping[str, Any]
# Each of these asks for a method, so it is an error if that cannot run. Other flags get a warning.
_METHOD_FLAGS = {
    *("E2EBackProp", "use_intermediate_rewards", "use_discounted_rewards"),
    *("calculate_true_q", "dqn_scheduled_sampling", "fixed_zeta"),
}
_POINTER_GENERATOR_FLAGS = (
    *ModelConfig().flat(),
    *("cov_loss_wt", "word_dropout", "scheduled_sampling", "E2EBackProp"),
    *("embedding", "vocab_path", "keep_vocabulary", "auto_size"),
)


def check_config(config: RunConfig, given: Flags) -> None:
    """Refuses a config that contradicts itself, and reports given flags that it would not use.

    A flag in `given` that has its default value is not reported.
    """
    defaults = RunConfig().flat()
    changed = {name for name, value in defaults.items() if given.get(name, value) != value}
    for prerequisite, names in _unused_flags(config).items():
        if methods := sorted(changed & names & _METHOD_FLAGS):
            raise InputError(f"--{methods[0]} needs {prerequisite}. Add that, or leave this out.")
        if unused := sorted(changed & names):
            _log.warning(
                "Without %s, these have no effect: --%s.", prerequisite, ", --".join(unused)
            )
        changed -= names
    _refuse_contradictions(config)


def check_flags_suit_model(pretrained: Pretrained | None, given: Flags) -> None:
    """Refuses a flag that only the other kind of model has, unless it is off or empty."""
    if not pretrained:
        if names := [name for name in PretrainedConfig().flat() if given.get(name)]:
            raise InputError(
                f"--{names[0]} needs a pretrained model. Add one, such as"
                f" --init_from={defaults.SMALL_PRETRAINED_MODEL}, or leave this out."
            )
        return
    if names := [name for name in _POINTER_GENERATOR_FLAGS if given.get(name)]:
        raise InputError(
            f"Only the pointer-generator can take --{', --'.join(names)}, and this model is"
            " pretrained. Use `tfrl train` without that, and without any --config that sets it."
        )
    if given.get("freeze_encoder") and not pretrained.has_encoder:
        raise InputError(
            "--freeze_encoder needs a model with an encoder, such as T5 or BART. To train fewer"
            " weights of this one, give --lora_rank instead."
        )


def _unused_flags(config: RunConfig) -> dict[str, set[str]]:
    """Returns the flags that this config does not use, by the prerequisite that they lack."""
    objective, critic, sampling = config.objective, config.critic, config.objective.sampling
    is_rl, is_actor_critic = bool(objective.rl_method), objective.actor.ac_training
    is_self_critic = objective.rl_method == "self-critic"
    is_discounted = is_self_critic and objective.self_critical.use_discounted_rewards
    is_sampled = sampling.scheduled_sampling or critic.dqn_scheduled_sampling
    shared = {"gamma", "sampling_probability"}  # Two methods use each of these.
    critic_flags = {*critic.flat(), "critic_warmup_batches"} - shared
    transfer_flags = {*objective.transfer.flat()} - {"partial_data_path"}
    is_lcs_critic = is_actor_critic and objective.reward.name == LCS
    # For each prerequisite: whether it is met, and the flags that need it.
    prerequisites = {
        "--scheduled_sampling": (sampling.scheduled_sampling, {*sampling.flat()} - shared),
        "--scheduled_sampling or --dqn_scheduled_sampling": (is_sampled, {"sampling_probability"}),
        "--nohard_argmax": (not sampling.hard_argmax, {"alpha"}),
        "--rl_training": (
            is_rl,
            {*objective.mix.flat(), *objective.safety.flat(), "max_rouge_drop"},
        ),
        "a --kl_weight": (objective.safety.kl_weight > 0, {"kl_target", "kl_ramp"}),
        "--noac_training or another reward": (
            not is_lcs_critic,
            {"group_baseline", "normalize_rewards"},
        ),
        "--rl_training or --E2EBackProp": (is_rl or sampling.E2EBackProp, {"k"}),
        "--rl_training and --noac_training": (
            is_rl and not is_actor_critic,
            {*objective.self_critical.flat()},
        ),
        "--group_baseline=none": (not objective.has_groups, {*objective.self_critical.flat()}),
        "--ac_training": (is_actor_critic, critic_flags),
        "--ac_training or --use_discounted_rewards": (is_actor_critic or is_discounted, {"gamma"}),
        "--rl_training and --partial_data_path": (objective.transfers, transfer_flags),
        "--fixed_zeta": (objective.transfer.fixed_zeta, {"zeta"}),
        "--nofixed_zeta": (not objective.transfer.fixed_zeta, {"zeta_clipping", "rl_start_step"}),
        "an unset --eta": (objective.mix.eta < 0, {"mle_weight"}),
        "--nodqn_polyak_averaging": (not critic.dqn_polyak_averaging, {"dqn_target_update"}),
    }
    return {text: names for text, (is_met, names) in prerequisites.items() if not is_met}


def _refuse_contradictions(config: RunConfig) -> None:
    objective, mix, transfer = config.objective, config.objective.mix, config.objective.transfer
    if objective.rl_method and mix.eta == 0:
        raise InputError("--eta=0 would switch RL off. Give a positive one, or leave it out.")
    if objective.rl_method and mix.fixed_eta and mix.eta < 0:
        raise InputError("--fixed_eta needs an --eta.")
    if objective.sampling.scheduled_sampling and not objective.sampling.sampling_probability:
        raise InputError(
            "--scheduled_sampling would never sample. Give a positive --sampling_probability."
        )
    if objective.has_groups and objective.k == 1:
        raise InputError(
            "--group_baseline compares the samples of an article, so --k must be 2 or more. Leave"
            f" --k out for {GROUP_SIZE}."
        )
    credit = objective.self_critical
    # Both flags need a reward for each word. Discounting also scales a summary's rewards to a norm
    # of 1, so of a single reward for the whole summary, it would keep only the sign.
    kind = "discounted" if credit.use_discounted_rewards else "intermediate"
    is_per_word = credit.use_intermediate_rewards or credit.use_discounted_rewards
    if objective.rl_method == "self-critic" and is_per_word and objective.reward.is_users:
        raise InputError(
            f"--use_{kind}_rewards needs a built-in reward: yours scores whole summaries."
        )
    if objective.rl_method == "self-critic" and is_per_word and objective.safety.normalize_rewards:
        raise InputError(f"--use_{kind}_rewards needs --nonormalize_rewards. Add that.")
    uses_true_q = objective.actor.ac_training and config.critic.uses_true_q
    if uses_true_q and objective.reward.name != LCS:
        raise InputError(
            f"True Q-values need every candidate's reward, so --reward_function={LCS}."
        )
    zeta_rises = objective.transfers and not transfer.fixed_zeta
    if zeta_rises and transfer.rl_start_step >= config.zeta_horizon:
        raise InputError(
            f"ζ rises from --rl_start_step to step {config.zeta_horizon:.0f} (1 / --eta, or else"
            " --max_iter), so --rl_start_step must be before that step. Lower it."
        )


def check_job(job: TrainingJob, config: RunConfig, has_origin: bool, is_resumed: bool) -> None:
    """Refuses the flags of a start that lacks what they need, such as a run to start from."""
    needs_critic = {
        "critic_address": job.critic.critic_address,
        "critic_id": job.critic.critic_id,
        "dqn_pretrain": job.dqn_pretrain,
    }
    for name, is_given in needs_critic.items():
        if is_given and not config.objective.actor.ac_training:
            raise InputError(f"--{name} is given without --ac_training. Add it, or drop both.")
    if job.keep_vocabulary and (job.vocab_path or not has_origin):
        raise InputError(
            "--keep_vocabulary needs --init_from or a run to resume, and no --vocab_path."
        )
    if job.dqn_gpu_num != CPU and not config.objective.actor.ac_training:
        _log.warning("Without --ac_training, --dqn_gpu_num has no effect.")
    if job.dqn_pretrain_steps != TrainingJob().dqn_pretrain_steps and not job.dqn_pretrain:
        _log.warning("Without --dqn_pretrain, --dqn_pretrain_steps has no effect.")
    if job.embedding and is_resumed:
        _log.info("The run has its embeddings already, so --embedding is not read again.")
    elif job.embedding and has_origin:
        raise InputError(
            "--embedding would replace what --init_from has learned. Give one of them."
        )


def warn_of_unused_critic_flags(job: TrainingJob, given: Flags) -> None:
    """Warns of the critic's flags if its server runs already."""
    changed = CriticConfig.from_flat(given).flat().items() - CriticConfig().flat().items()
    unused = sorted({name for name, _ in changed} - {"sampling_probability"})
    unused += given.keys() & {"dqn_gpu_num"}
    if unused and (job.critic.critic_address or is_locked(critic_folder(job.location.path))):
        flags = ", --".join(unused)
        _log.warning("A running server keeps its own settings. Give it --%s instead.", flags)
