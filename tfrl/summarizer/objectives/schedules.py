"""What changes with the step. Steps count a resumed run's earlier training too."""

import math
from typing import NamedTuple

from scipy import special

from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.objectives.config import SamplingConfig

_SHARPEST = 710.0


class Mix(NamedTuple):
    """The weight of each term of the loss."""

    likelihood: float
    coverage: float
    policy: float


def mix(config: RunConfig, step: int) -> Mix:
    settings, coverage = config.objective.mix, config.training.cov_loss_wt
    if not config.objective.policy:
        return Mix(1.0, coverage, 0.0)
    if settings.eta < 0:
        return Mix(settings.mle_weight, settings.mle_weight * coverage, 1.0)
    eta = settings.eta if settings.fixed_eta else min(1.0, step * settings.eta)
    return Mix(1 - eta, coverage, eta)


def zeta(config: RunConfig, step: int) -> float:
    """The target corpus's share of the RL loss."""
    settings = config.objective.transfer
    if settings.fixed_zeta:
        return settings.zeta
    share = (step - settings.rl_start_step) / (zeta_horizon(config) - settings.rl_start_step)
    return min(max(share, 0.0), settings.zeta_clipping)


def zeta_horizon(config: RunConfig) -> float:
    """The step at which an unclipped ζ would be 1: where η is, or else the run's last."""
    settings = config.objective.mix
    return (
        1 / settings.eta
        if settings.eta > 0 and not settings.fixed_eta
        else config.training.max_iter
    )


def sampling_chance(config: SamplingConfig, step: int) -> float:
    """ε of Bengio et al. 2015, as the chance of the model's own word."""
    rate = config.sampling_probability
    if config.fixed_sampling_probability:
        return rate
    if config.decay_function == "exponential":
        return 1 - (1 - rate) ** step
    if config.decay_function == "inv_sigmoid":  # 1 − κ / (κ + exp(step / κ))
        kappa = math.exp(special.lambertw(0.5 / rate).real)  # ½ where the linear one is.
        return float(special.expit(step / kappa - math.log(kappa)))
    return min(1.0, step * rate)


def sharpness(config: SamplingConfig, step: int) -> float:
    return min(step * config.alpha, _SHARPEST)
