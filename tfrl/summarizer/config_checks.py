"""Combinations of flags that make no sense, and flags that would have no effect."""

import logging
from collections.abc import Mapping
from typing import Any

from tfrl.errors import InputError
from tfrl.summarizer.config import LCS, RunConfig

_log = logging.getLogger(__name__)

# Asking for one of these without what it needs is a mistake. Other flags are merely idle.
_METHODS = {
    "E2EBackProp",
    "use_intermediate_rewards",
    "use_discounted_rewards",
    "calculate_true_q",
    "dqn_scheduled_sampling",
    "fixed_zeta",
}


def check(config: RunConfig, overrides: Mapping[str, Any]) -> None:
    """Of `overrides`, only what differs from the defaults counts as asked for."""
    defaults = RunConfig().flat()
    asked = {name for name in defaults if overrides.get(name, defaults[name]) != defaults[name]}
    for need, names in _unmet(config).items():
        if methods := sorted(asked & names & _METHODS):
            raise InputError(f"--{methods[0]} needs {need}. Add that, or leave this out.")
        if idle := sorted(asked & names):
            _log.warning("Without %s, these have no effect: --%s.", need, ", --".join(idle))
        asked -= names
    for holds, message in _contradictions(config):
        if holds:
            raise InputError(message)


def _unmet(config: RunConfig) -> dict[str, set[str]]:
    """The flags that are idle, by what they lack."""
    objective, critic, sampling = config.objective, config.critic, config.objective.sampling
    shared, is_self_critic = {"gamma", "sampling_probability"}, objective.rl_method == "self-critic"
    discounts = is_self_critic and objective.self_critical.use_discounted_rewards
    transfer = objective.transfer.flat().keys() - {"partial_data_path"}
    needs = {
        "--scheduled_sampling": (sampling.scheduled_sampling, sampling.flat().keys() - shared),
        "--scheduled_sampling or --dqn_scheduled_sampling": (
            sampling.scheduled_sampling or critic.dqn_scheduled_sampling,
            {"sampling_probability"},
        ),
        "--nohard_argmax": (not sampling.hard_argmax, {"alpha"}),
        "--rl_training": (objective.rl_method, objective.mix.flat().keys()),
        "--rl_training or --E2EBackProp": (objective.rl_method or sampling.E2EBackProp, {"k"}),
        "--rl_training and --noac_training": (
            is_self_critic,
            objective.self_critical.flat().keys(),
        ),
        "--ac_training": (
            objective.actor.ac_training,
            {*critic.flat(), "critic_warmup_batches"} - shared,
        ),
        "--ac_training or --use_discounted_rewards": (
            objective.actor.ac_training or discounts,
            {"gamma"},
        ),
        "--rl_training and --partial_data_path": (objective.transfers, transfer),
        "--fixed_zeta": (objective.transfer.fixed_zeta, {"zeta"}),
        "--nofixed_zeta": (not objective.transfer.fixed_zeta, {"zeta_clipping", "rl_start_step"}),
        "an unset --eta": (objective.mix.eta < 0, {"mle_weight"}),
        "--nodqn_polyak_averaging": (not critic.dqn_polyak_averaging, {"dqn_target_update"}),
    }
    return {need: set(names) for need, (is_met, names) in needs.items() if not is_met}


def _contradictions(config: RunConfig) -> list[tuple[Any, str]]:
    objective, mix, transfer = config.objective, config.objective.mix, config.objective.transfer
    shaping = objective.self_critical
    per_word = shaping.use_intermediate_rewards and not shaping.use_discounted_rewards
    return [
        (
            objective.rl_method and mix.eta == 0,
            "--eta=0 would switch RL off. Give a positive one, or leave it out.",
        ),
        (objective.rl_method and mix.fixed_eta and mix.eta < 0, "--fixed_eta needs an --eta."),
        (
            objective.sampling.scheduled_sampling and not objective.sampling.sampling_probability,
            "--scheduled_sampling would never sample. Give a positive --sampling_probability.",
        ),
        (
            objective.rl_method == "self-critic" and per_word and objective.reward.is_users,
            "--use_intermediate_rewards needs a built-in reward: yours scores whole summaries.",
        ),
        (
            objective.actor.ac_training
            and config.critic.uses_true_q
            and objective.reward.reward_function != LCS,
            f"True Q-values need every candidate's reward, so --reward_function={LCS}.",
        ),
        (
            objective.transfers
            and not transfer.fixed_zeta
            and transfer.rl_start_step >= config.zeta_horizon,
            f"ζ rises from --rl_start_step to step {config.zeta_horizon:.0f} (1 / --eta, or else"
            " --max_iter), which must be later.",
        ),
    ]
