"""Refuses combinations of training flags that make no sense, and warns of flags without effect."""

import logging
from collections.abc import Mapping
from typing import Any

from tfrl.errors import InputError
from tfrl.summarizer.config import LCS, RunConfig

_log = logging.getLogger(__name__)

# Each of these asks for a method, so it is an error if that cannot run. Other flags get a warning.
_METHOD_FLAGS = {
    *("E2EBackProp", "use_intermediate_rewards", "use_discounted_rewards"),
    *("calculate_true_q", "dqn_scheduled_sampling", "fixed_zeta"),
}


def check(config: RunConfig, given: Mapping[str, Any]) -> None:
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
    # For each prerequisite: whether it is met, and the flags that need it.
    prerequisites = {
        "--scheduled_sampling": (sampling.scheduled_sampling, {*sampling.flat()} - shared),
        "--scheduled_sampling or --dqn_scheduled_sampling": (is_sampled, {"sampling_probability"}),
        "--nohard_argmax": (not sampling.hard_argmax, {"alpha"}),
        "--rl_training": (is_rl, {*objective.mix.flat()}),
        "--rl_training or --E2EBackProp": (is_rl or sampling.E2EBackProp, {"k"}),
        "--rl_training and --noac_training": (is_self_critic, {*objective.self_critical.flat()}),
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
    credit = objective.self_critical
    is_per_word = credit.use_intermediate_rewards and not credit.use_discounted_rewards
    if objective.rl_method == "self-critic" and is_per_word and objective.reward.is_users:
        raise InputError(
            "--use_intermediate_rewards needs a built-in reward: yours scores whole summaries."
        )
    uses_true_q = objective.actor.ac_training and config.critic.uses_true_q
    if uses_true_q and objective.reward.reward_function != LCS:
        raise InputError(
            f"True Q-values need every candidate's reward, so --reward_function={LCS}."
        )
    zeta_rises = objective.transfers and not transfer.fixed_zeta
    if zeta_rises and transfer.rl_start_step >= config.zeta_horizon:
        raise InputError(
            f"ζ rises from --rl_start_step to step {config.zeta_horizon:.0f} (1 / --eta, or else"
            " --max_iter), which must be later."
        )
