"""A pretrained model's files as a summarizer: its network, its tokenizer, and what suits them.

The files are a download, a folder of the user's, or a run's own `pretrained/` folder. That one has
the same layout, but of the weights it holds only those that the run does not train. Its
checkpoints hold the others.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.writing import remove_leftovers
from tfrl.interop.huggingface import TFRL_SETTINGS, ModelFolder, write_model
from tfrl.summarizer import networks
from tfrl.summarizer.config import ARTICLE, DecodingConfig, Lengths, PretrainedConfig
from tfrl.summarizer.networks import PretrainedModel
from tfrl.summarizer.subwords import SubwordTokenizer

_CHAT_PROMPT = f"Summarize this text.\n\n{ARTICLE}"
_COMPLETION_PROMPT = f"{ARTICLE}\n\nSummary:"
_MAX_LENGTHS = Lengths(1024, 128)  # For a model whose config gives none.
_T5_POSITIONS = 512  # T5 has no last position, but was trained on this many.
_EXPORT = Format("tfrl Hugging Face export", 1, dict[str, Any])  # The prompt and decoding flags.
# Older configs hold these, where `transformers` now takes them only from generation_config.json.
_GENERATION_OPTIONS = (
    *("max_length", "min_length", "num_beams", "length_penalty", "no_repeat_ngram_size"),
    *("early_stopping", "forced_bos_token_id", "forced_eos_token_id", "task_specific_params"),
)


class Pretrained:
    """A model in Hugging Face's layout, which is checked to be one that tfrl can run."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder, config = folder, folder.config
        with self._explaining():
            self.family = networks.family_of(config)
            self.has_encoder = self.family.stack_configs(config)[0] is not None
            np.array([config["vocab_size"], *np.atleast_1d(config["eos_token_id"])], int)
        self.tokenizer = functools.cache(self._tokenizer)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Adds the model's name and a remedy to a fault that the network finds in its files."""
        try:
            yield
        except (networks.Unsupported, KeyError, TypeError, ValueError, ArithmeticError) as error:
            cause = str(error)
            if not isinstance(error, networks.Unsupported):
                cause = f"its config.json lacks a value or has a wrong one ({error!r})"
            raise InputError(
                f"{self.folder.name} cannot be used: {cause}. tfrl runs unquantized T5, Flan-T5,"
                " BART, Llama and Qwen2 models, such as hf://google-t5/t5-small."
            ) from None

    # The prompt and the decoding settings.

    @functools.cached_property
    def _exported_flags(self) -> dict[str, Any]:
        """The flags that the model was exported with, if it comes from tfrl."""
        file = self.folder.path / TFRL_SETTINGS
        return _EXPORT.read(file) if file.is_file() else {}

    @property
    def default_prompt(self) -> str:
        if prompt := PretrainedConfig.from_flat(self._exported_flags).prompt:
            return prompt
        if self.folder.is_chat:
            return _CHAT_PROMPT
        if not self.has_encoder:
            return _COMPLETION_PROMPT
        prefix = "summarize: " if self.family.NAME == "t5" else ""
        return f"{self._summarization_config.get('prefix', prefix)}{ARTICLE}"

    def _tokenizer(self, prompt: str) -> SubwordTokenizer:
        return SubwordTokenizer(self.folder, prompt or self.default_prompt, self.has_encoder)

    @property
    def _summarization_config(self) -> dict[str, Any]:
        tasks = self.folder.config.get("task_specific_params") or {}
        return dict(tasks.get("summarization") or {})

    def max_lengths(self, prompt: str, summary: int) -> Lengths:
        """Returns default lengths that the model was made for, with up to `summary` tokens."""
        positions = self.folder.config.get("max_position_embeddings", _T5_POSITIONS)
        summary = min(summary, positions // 2)
        article = positions - self._prompt_length(prompt) - (0 if self.has_encoder else summary)
        return Lengths(max(1, min(article, _MAX_LENGTHS.max_enc_steps)), summary)

    def check_lengths(self, prompt: str, lengths: Lengths) -> None:
        """Refuses lengths that go beyond the model's last position."""
        article, summary = (
            self._prompt_length(prompt) + lengths.max_enc_steps,
            lengths.max_dec_steps,
        )
        needed = max(article, summary + 1) if self.has_encoder else article + summary
        if needed > (limit := self.folder.config.get("max_position_embeddings", needed)):
            raise InputError(
                f"{self.folder.name} has {limit:,} positions, and the prompt with these lengths"
                f" needs {needed:,}. Lower --max_enc_steps or --max_dec_steps."
            )

    def _prompt_length(self, prompt: str) -> int:
        tokenizer = self.tokenizer(prompt)
        return len(tokenizer.prompt_prefix) + len(tokenizer.prompt_suffix)

    def default_decoding(self, given: Mapping[str, Any]) -> DecodingConfig:
        """Returns the decoding that the model's authors chose, except for the given flags."""
        generation = self.folder.generation_config
        # A tuned model often keeps its base's options for the task, beside newer ones of its own.
        has_own_length = generation.get("max_length") or generation.get("max_new_tokens")
        chosen = self.folder.config | ({} if has_own_length else self._summarization_config)
        chosen |= generation
        chosen = {name: value for name, value in chosen.items() if value is not None}
        with self._explaining():
            # Their lengths also count the decoder's start, and any token that is forced.
            forced = 1 + ("forced_bos_token_id" in chosen) if self.has_encoder else 0
            summary = _MAX_LENGTHS.max_dec_steps
            if self.has_encoder:  # A decoder-only model's limit is meant for any kind of answer.
                if "max_length" in chosen:
                    summary = chosen["max_length"] - forced - ("forced_eos_token_id" in chosen)
                summary = chosen.get("max_new_tokens", summary)
            summary = given.get("max_dec_steps", summary)
            flags = self.max_lengths(given.get("prompt", ""), summary).flat() | {
                "beam_size": chosen.get("num_beams", 1),
                "min_dec_steps": chosen.get(
                    "min_new_tokens", max(chosen.get("min_length", 0) - forced, 0)
                ),
                "length_penalty": max(chosen.get("length_penalty", 1.0), 0.0),
                "avoid_trigrams": bool(chosen.get("no_repeat_ngram_size")),
                "patient_search": chosen.get("early_stopping") is not True,
            }
        return DecodingConfig.from_flat({**flags, **self._exported_flags, **given})

    # The network.

    def load(
        self,
        config: PretrainedConfig,
        precision: str = "float32",
        weights: Mapping[str, NDArray[Any]] | None = None,
        only_frozen: bool = False,
    ) -> PretrainedModel:
        """Returns the network, with any new adapters drawn from Keras's global seed.

        Args:
            config: The prompt, and what is trainable.
            precision: That of the large matrix products.
            weights: Weights to take instead of the folder's, in Hugging Face's layout.
            only_frozen: Whether to leave the trainable weights for a checkpoint to fill.
        """
        tokenizer = self.tokenizer(config.prompt)
        weights = self.folder.weights if weights is None else weights
        with self._explaining():
            model = self.family(
                _with_true_tying(self.folder.config, weights),
                prompt_prefix=tokenizer.prompt_prefix,
                prompt_suffix=tokenizer.prompt_suffix,
                lora_rank=config.lora_rank,
                freeze_encoder=config.freeze_encoder,
                precision=precision,
            )
            model.load_hugging_face_weights(weights, only_frozen)
        return model

    def write_for_run(self, model: PretrainedModel, folder: Path) -> None:
        """Stores all that a run needs beside its checkpoints, so that it never reads the source."""
        remove_leftovers(folder)
        self.folder.copy_tokenizer(folder)
        frozen = model.hugging_face_weights(only_frozen=True)
        write_model(folder, model.config, self.folder.generation_config, frozen)


def write_for_transformers(
    model: PretrainedModel, tokenizer: SubwordTokenizer, decoding: DecodingConfig, folder: Path
) -> None:
    """Writes a whole model, whose `generate` follows `decoding` as far as it has the options."""
    forced = len(model.forced_tokens[1:])  # These count as new tokens there.
    steps = decoding.lengths.max_dec_steps
    generation = {
        name: value
        for name, value in (model.config | tokenizer.folder.generation_config).items()
        if name.endswith("_token_id") and name != "forced_eos_token_id" and value is not None
    }
    generation |= {
        "num_beams": decoding.beam_size,
        "max_new_tokens": forced + steps,
        "min_new_tokens": forced + min(decoding.min_dec_steps, steps - 1),
        "no_repeat_ngram_size": 3 if decoding.avoid_trigrams else 0,
    }
    if decoding.beam_size > 1:
        generation["length_penalty"] = decoding.length_penalty
        generation["early_stopping"] = not decoding.patient_search
    config = {name: x for name, x in model.config.items() if name not in _GENERATION_OPTIONS}
    tokenizer.save(folder)
    write_model(folder, config, generation, model.hugging_face_weights())
    _EXPORT.write(folder / TFRL_SETTINGS, {"prompt": tokenizer.prompt, **decoding.flat()})


def _with_true_tying(config: dict[str, Any], weights: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Returns a config that unties the output layer if the weights have one of its own.

    `transformers` 5 saves Flan-T5 as tied, with both matrices, and unties them when they differ.
    """
    if config["model_type"] != "t5" or not config.get("tie_word_embeddings", True):
        return config
    embedding, head = weights.get("shared.weight"), weights.get("lm_head.weight")
    if embedding is None or head is None or np.array_equal(embedding, head):
        return config
    return {"scale_decoder_outputs": True} | config | {"tie_word_embeddings": False}
