"""The command lines of pointer-generator, RLSeq2Seq and TransferRL, which tfrl reimplements.

Most of their flags are flags of `train`, `eval` or `decode` too. This module has the others, the
originals' defaults, and the translation that `tfrl run-summarization` applies.
docs/how-to/migration.md lists what differs.
"""

from collections.abc import Mapping
from typing import Any

from tfrl.errors import InputError
from tfrl.settings import Settings, setting

# Each program's defaults, where they are not those of `tfrl train`.
POINTER_GENERATOR: dict[str, Any] = {
    "vocab_size": 50_000,
    "hidden_dim": 256,
    "emb_dim": 128,
    "rand_unif_init_mag": 0.02,
    "trunc_norm_init_std": 1e-4,
    "coverage": False,
    "max_enc_steps": 400,
    "max_dec_steps": 100,
    "min_dec_steps": 35,
    "avoid_trigrams": False,
    "batch_size": 16,
    "optimizer": "adagrad",
    "lr": 0.15,
}
RLSEQ2SEQ = POINTER_GENERATOR | {
    "log_root": "",
    "exp_name": "",
    "batch_size": 64,
    "max_iter": 55_000,
    "avoid_trigrams": True,
    "decode_from": "train",
    "gamma": 0.99,
}
TRANSFER_RL = RLSEQ2SEQ | {"avoid_trigrams": False, "train_size": 287_226}


class IgnoredFlags(Settings):
    """The flags that are accepted and have no effect. Each description says why."""

    TITLE = "Accepted and ignored"

    debug: bool = setting(False, "No effect: a step that is not finite is skipped and reported.")
    example_queue_threads: int = setting(4, "No effect: the seed and the step fix each batch.")
    batch_queue_threads: int = setting(2, "No effect: the seed and the step fix each batch.")
    dqn_sleep_time: float = setting(2.0, "No effect: --dqn_replay_ratio paces the critic.")
    partial_rewarding: bool = setting(False, "No effect, as in TransferRL.")


class CheckpointActions(Settings):
    """The flags with which the originals rewrite a checkpoint and exit, instead of training."""

    convert_to_coverage_model: bool = setting(False, "Exit at once: no conversion is needed.")
    convert_to_reinforce_model: bool = setting(False, "Exit at once: no conversion is needed.")
    restore_best_model: bool = setting(False, "Reset training to the best checkpoint, and exit.")


class OriginalFlags(Settings):
    """The originals' flags that `train`, `eval` and `decode` do not have."""

    TITLE = "The originals' own"

    mode: str = setting("train", "The command to run.", choices=("train", "eval", "decode"))
    single_pass: bool = setting(
        False,
        "Decode each example once, and score the summaries. Without this, decode random examples"
        " until stopped.",
    )
    full_data_path: str = setting("", "TransferRL's name for --data_path.")
    partial_decoding: bool = setting(True, "Decode --partial_data_path, if there is one.")
    eval_interval: int = setting(200, "Score each checkpoint on this many batches.", at_least=1)
    actions: CheckpointActions = CheckpointActions()
    ignored: IgnoredFlags = IgnoredFlags()


def default_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns TransferRL's defaults if --full_data_path is given, and otherwise RLSeq2Seq's."""
    defaults = dict(TRANSFER_RL if given.get("full_data_path") else RLSEQ2SEQ)
    # Their discount applies to self-critic's discounted rewards. tfrl's critic keeps its own.
    if given.get("ac_training") or not given.get("use_discounted_rewards"):
        del defaults["gamma"]
    return defaults


def translate(
    given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Translates an original's flags into those of the tfrl command that --mode names.

    Args:
        given: The flags of the command line and its recipe.
        defaults: The values of the flags that are not given.

    Returns:
        The flags with their translations added, from which the command takes those that it has,
        and the names of the flags that the translation has used up.
    """
    original, flags = OriginalFlags.from_flat(given), {**defaults, **given}
    used = {"mode", "single_pass", "full_data_path", *original.actions.flat()}
    if original.single_pass and original.mode != "decode":
        raise InputError("--single_pass needs --mode=decode.")
    if original.full_data_path:
        if flags.get("data_path"):
            raise InputError("--full_data_path and --data_path are one flag. Give one of them.")
        flags["data_path"] = original.full_data_path
    if "hidden_dim" in given:
        for name in ("enc_hidden_dim", "dec_hidden_dim"):
            flags[name] = given.get(name, given["hidden_dim"])
    if flags.get("embedding") == "None":
        del flags["embedding"]
    if original.mode == "decode":
        flags |= _decoding_flags(original, flags)
        used |= {"ac_training", "partial_data_path", "partial_decoding"}
    elif "eval_interval" in given or original.full_data_path:
        examples = original.eval_interval * flags["batch_size"]
        flags["eval_examples"] = given.get("eval_examples", examples)
        used |= {"eval_interval", "batch_size"}
    if original.mode == "eval":  # The originals' eval job always keeps the best.
        flags.setdefault("rerank", not flags.get("once"))
    return flags, used


def _decoding_flags(original: OriginalFlags, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with which `decode` reads the originals' data and names their folder."""
    changes = {
        "continuous": flags.get("continuous") or not original.single_pass,
        "guided": flags.get("guided") or flags.get("ac_training", False),
    }
    label, target = flags.get("decode_name", ""), flags.get("partial_data_path")
    if target and original.partial_decoding:
        return changes | {"data_path": target, "decode_name": f"partial_{label}"}
    if original.full_data_path:
        return changes | {"decode_name": f"full_{label}"}
    return changes | {"decode_name": label or flags["decode_from"]}
