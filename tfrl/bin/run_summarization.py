"""Run a command line of pointer-generator, RLSeq2Seq or TransferRL, through train, eval or decode.

Defaults are RLSeq2Seq's, or with --full_data_path TransferRL's. A run keeps its own sizes, and
--ac_training takes tfrl's critic and its defaults. docs/migration.md lists what differs."""

import dataclasses
import logging
from types import ModuleType
from typing import Any

from tfrl.bin import decode, eval, train
from tfrl.critic.config import CriticConfig
from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.interop import originals
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import Architecture, RunConfig
from tfrl.training.devices import start_tensorflow
from tfrl.training.run_dir import RunLocation

_log = logging.getLogger(__name__)

DEFAULT_RECIPE = "rlseq2seq"  # The defaults themselves.
DEFAULTS = originals.RLSEQ2SEQ
_COMMANDS = {"train": train, "eval": eval, "decode": decode}
# These come from the run when they are not given. The rest go back to their defaults.
_KEPT = {*CriticConfig().flat(), "reward_function", "seed"} - {
    "gamma",
    "sampling_probability",
    "calculate_true_q",
    "dqn_scheduled_sampling",
}


@dataclasses.dataclass(frozen=True)
class Jobless(Settings):
    """Each description says why."""

    debug: bool = setting(False, "No effect: a step that is not finite is skipped and reported.")
    example_queue_threads: int = setting(4, "No effect: the seed and the step fix each batch.")
    batch_queue_threads: int = setting(2, "No effect: the seed and the step fix each batch.")
    dqn_sleep_time: float = setting(2.0, "No effect: --dqn_replay_ratio paces the critic.")
    partial_rewarding: bool = setting(False, "No effect, as in TransferRL.")


@dataclasses.dataclass(frozen=True)
class Actions(Settings):
    convert_to_coverage_model: bool = setting(False, "Exit at once: no conversion is needed.")
    convert_to_reinforce_model: bool = setting(False, "Exit at once: no conversion is needed.")
    restore_best_model: bool = setting(
        False, "Take training back to the best checkpoint, and exit."
    )


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "The job.", choices=tuple(_COMMANDS))
    single_pass: bool = setting(False, "Decode every example once and score; else, until stopped.")
    full_data_path: str = setting("", "TransferRL's name for --data_path.")
    partial_decoding: bool = setting(True, "Decode --partial_data_path, if there is one.")
    eval_interval: int = setting(200, "Batches that a checkpoint is scored on.", at_least=1)
    actions: Actions = Actions()
    jobless: Jobless = Jobless()
    training: train.Options = train.Options()
    evaluation: eval.Options = eval.Options()
    decoding: decode.Options = decode.Options()


def run(options: Options, given: Given) -> dict[str, Any]:
    location = options.training.job.location
    require(log_root=location.log_root or location.exp_name or options.decoding.job.choice.model)
    for flag in Jobless.declarations():
        if flag.name in given.values:
            _log.info("--%s. %s", flag.name, flag.description)
    if actions := [name for name, is_set in options.actions.flat().items() if is_set]:
        if options.mode != "train":
            raise InputError(f"--{actions[0]} needs --mode=train.")
        return _act(actions, location)
    if options.single_pass and options.mode != "decode":
        raise InputError("--single_pass needs --mode=decode.")
    command = _COMMANDS[options.mode]
    values, used = translated(options, given.values)
    harmless = {"mode", "single_pass", *Actions().flat(), *Jobless().flat()}
    if idle := sorted(given.values.keys() - used - harmless):
        _log.info("--mode=%s has no use for --%s.", options.mode, ", --".join(idle))
    given = given._replace(values=values, recipe=given.recipe or DEFAULT_RECIPE)
    return dict(command.run(command.Options.from_flat(values), given))


def translated(options: Options, given: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The mode's own command's flags, and which of the given ones they come from."""
    values = _with_defaults(options, dict(given))
    known = _names(_COMMANDS[options.mode]) | Architecture().flat().keys()
    used = known | {"full_data_path"}
    if options.full_data_path and values.get("data_path"):
        raise InputError("--full_data_path and --data_path are one flag. Give one of them.")
    if options.full_data_path:
        values["data_path"] = options.full_data_path
    if values.get("embedding") == "None":
        del values["embedding"]
    if options.mode != "decode" and ("eval_interval" in given or options.full_data_path):
        values["eval_examples"] = given.get(
            "eval_examples", options.eval_interval * values["batch_size"]
        )
        used |= {"eval_interval", "batch_size"}
    if options.mode == "eval":  # The originals' eval job always keeps the best.
        values.setdefault("rerank", not values.get("once"))
    if options.mode == "decode":
        values |= _decoding(options, values)
        used |= {"ac_training", "partial_data_path", "partial_decoding"}
    return {name: value for name, value in values.items() if name in known}, used


def _with_defaults(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    job = options.training.job
    defaults = originals.TRANSFER_RL if options.full_data_path else originals.RLSEQ2SEQ
    if options.mode == "train":
        defaults = {k: v for k, v in RunConfig().flat().items() if k not in _KEPT} | defaults
    if given.get("ac_training") or not given.get("use_discounted_rewards"):
        defaults = defaults | {"gamma": CriticConfig().gamma}
    if "hidden_dim" in given:
        given = dict.fromkeys(("enc_hidden_dim", "dec_hidden_dim"), given["hidden_dim"]) | given
    is_new = not job.init_from and not any((job.location.path / "train").glob("*.index"))
    if options.mode != "train" or not is_new:
        defaults = {k: v for k, v in defaults.items() if k not in Architecture().flat()}
    return defaults | given


def _decoding(options: Options, values: dict[str, Any]) -> dict[str, Any]:
    changes = {
        "continuous": values.get("continuous") or not options.single_pass,
        "guided": values.get("guided") or values.get("ac_training", False),
    }
    label, target = values.get("decode_name", ""), values.get("partial_data_path")
    if target and options.partial_decoding:
        return changes | {"data_path": target, "decode_name": f"partial_{label}"}
    if options.full_data_path:
        return changes | {"decode_name": f"full_{label}"}
    return changes | {"decode_name": label or values["decode_from"]}


def _names(command: ModuleType) -> set[str]:
    return {flag.name for flag in command.Options.declarations()}


def _act(actions: list[str], location: RunLocation) -> dict[str, Any]:
    if "restore_best_model" not in actions:
        print("No conversion is needed. Go on with the next command, without this flag.")
        return {"run_dir": str(location.path)}
    start_tensorflow()
    from tfrl.summarizer.run import SummarizerRun, restore_best

    step = restore_best(SummarizerRun(location.path))
    print(f"{location.path}: training goes on from step {step}, the best.")
    return {"run_dir": str(location.path), "step": step}
