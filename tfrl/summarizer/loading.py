"""Loads what `--model` names for decoding or export: a run, or a pretrained model as it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfrl.errors import InputError
from tfrl.interop import huggingface
from tfrl.summarizer import networks
from tfrl.summarizer.config import DecodingConfig, PretrainedConfig, RewardConfig
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.seq2seq import Seq2Seq, Tokenizer


class LoadedModel(NamedTuple):
    """A network with its weights, and what is needed to decode with it."""

    network: Seq2Seq
    tokenizer: Tokenizer
    decoding: DecodingConfig
    step: int  # Of its checkpoint, or 0 if it is no run's.
    settings: dict[str, Any]  # Those that the network was built from.
    tokenizer_files: list[Path]


def load_model(name: str, given: Mapping[str, Any], prefer_best: bool = True) -> LoadedModel:
    """Loads a run, a folder in Hugging Face's layout, or `hf://OWNER/NAME`.

    Args:
        name: The model, as the user gave it.
        given: Flags that replace the model's own decoding settings or its prompt.
        prefer_best: Whether to take a run's best checkpoint, and not its latest.
    """
    prompt = PretrainedConfig.from_flat(given).prompt
    if huggingface.is_model(name):
        pretrained = Pretrained(huggingface.open_model(name))
        decoding = pretrained.default_decoding(given)
        pretrained.check_lengths(prompt, decoding.lengths)
        return _loaded(pretrained, pretrained.load(PretrainedConfig(prompt)), prompt, decoding, 0)

    run = SummarizerRun(Path(name))
    if prompt and not run.pretrained:
        raise InputError(f"--prompt needs a pretrained model, and {name} has none. Leave it out.")
    prompt = prompt or run.config.pretrained.prompt
    decoding = run.config_with({**given, "prompt": prompt}, free=["prompt"]).decoding
    checkpoint = run.choose(prefer_best).checkpoint
    config = config_of(checkpoint).overridden({"prompt": prompt})
    network = run.build_model(config)
    checkpoint.restore(networks.checkpointed(network))
    if run.pretrained:
        return _loaded(run.pretrained, network, prompt, decoding, checkpoint.step)
    files = [run.path / "vocab", run.path / "orthography.json"]
    return LoadedModel(
        network, run.tokenizer, decoding, checkpoint.step, config.model.flat(), files
    )


def reward_config(name: str, given: Mapping[str, Any]) -> RewardConfig:
    """Returns the rewards that `given` names. A run's own rewards keep its weights."""
    if huggingface.is_model(name):
        return RewardConfig.from_flat(given)
    flags = {key: given[key] for key in RewardConfig().flat() if given.get(key)}
    return SummarizerRun(Path(name)).config_with(flags).objective.reward


def _loaded(
    pretrained: Pretrained, network: Seq2Seq, prompt: str, decoding: DecodingConfig, step: int
) -> LoadedModel:
    assert isinstance(network, networks.PretrainedModel)
    files = [pretrained.folder.path / name for name in huggingface.TOKENIZER_FILES]
    files = [file for file in files if file.is_file()]
    tokenizer = pretrained.tokenizer(prompt)
    return LoadedModel(network, tokenizer, decoding, step, network.get_config(), files)
