"""Run a command line of pointer-generator, RLSeq2Seq or TransferRL, through train, eval or decode.

The defaults are RLSeq2Seq's, or TransferRL's if --full_data_path is given. An existing run keeps
its own architecture, and --ac_training uses tfrl's critic with its defaults.
docs/how-to/migration.md lists what differs."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.bin import decode, eval, train
from tfrl.critic.config import CriticConfig
from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.interop import originals
from tfrl.settings import Settings
from tfrl.summarizer.config import Architecture, RewardConfig, RunConfig, SafetyConfig
from tfrl.training.devices import start_tensorflow
from tfrl.training.run_dir import RunLocation

_log = logging.getLogger(__name__)

EXAMPLE = """tfrl run-summarization --mode=train --data_path='finished_files/chunked/train_*' \\
    --vocab_path=finished_files/vocab --log_root=runs --exp_name=mine --coverage=True"""
COMMON_FLAGS = """
    mode single_pass config log_root exp_name data_path vocab_path vocab_size hidden_dim emb_dim
    pointer_gen coverage max_enc_steps max_dec_steps min_dec_steps beam_size max_iter batch_size lr
    rl_training eta ac_training scheduled_sampling gpu_num
"""
DEFAULT_RECIPE = "rlseq2seq"  # It sets nothing, since these are the defaults.
DEFAULTS = originals.RLSEQ2SEQ

_COMMANDS = {"train": train, "eval": eval, "decode": decode}
# The originals remember no flags, so a flag that is not given goes back to its default. Only these
# come from the run instead.
_REMEMBERED = {*CriticConfig().flat(), *RewardConfig().flat(), *SafetyConfig().flat(), "seed"} - {
    *("gamma", "sampling_probability", "calculate_true_q", "dqn_scheduled_sampling")
}


class Options(Settings):
    original: originals.OriginalFlags = originals.OriginalFlags()
    location: RunLocation = RunLocation()
    training: train.Options = train.Options()
    evaluation: eval.Options = eval.Options()
    decoding: decode.Options = decode.Options()


def run(options: Options, given: Given) -> dict[str, Any]:
    location, mode = options.location, options.original.mode
    require(log_root=location.log_root or location.exp_name or given.values.get("model", ""))
    for flag in originals.IgnoredFlags.declarations():
        if flag.name in given.values:
            _log.info("--%s. %s", flag.name, flag.description)
    if actions := [name for name, is_set in options.original.actions.flat().items() if is_set]:
        if mode != "train":
            raise InputError(f"--{actions[0]} needs --mode=train.")
        if "restore_best_model" in actions:
            return _restore_best(location.path)
        print("No conversion is needed. Go on with the next command, without this flag.")
        return {"run_dir": str(location.path)}
    flags = command_flags(options, given.values)
    given = given._replace(values=flags, recipe=given.recipe or DEFAULT_RECIPE)
    command = _COMMANDS[mode]
    return dict(command.run(command.Options.from_flat(flags), given))


def command_flags(options: Options, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags for the command that --mode names, and logs given ones that it lacks."""
    mode, architecture = options.original.mode, Architecture().flat().keys()
    defaults = originals.default_flags(given)
    if mode == "train":
        defaults = {k: v for k, v in RunConfig().flat().items() if k not in _REMEMBERED} | defaults
    has_checkpoint = any(options.location.path.glob("train/*.index"))
    if mode != "train" or has_checkpoint or given.get("init_from"):
        defaults = {k: v for k, v in defaults.items() if k not in architecture}
    flags, used = originals.translate(given, defaults)
    # Every command checks a given architecture against the run's.
    known = _COMMANDS[mode].Options().flat().keys() | architecture
    if unused := sorted(given.keys() - known - used - options.original.ignored.flat().keys()):
        _log.info("--mode=%s ignores --%s.", mode, ", --".join(unused))
    return {name: value for name, value in flags.items() if name in known}


def _restore_best(folder: Path) -> dict[str, Any]:
    start_tensorflow()
    from tfrl.summarizer.run import SummarizerRun

    step = SummarizerRun(folder).restore_best()
    print(f"{folder}: training goes on from step {step}, the best.")
    return {"run_dir": str(folder), "step": step}
