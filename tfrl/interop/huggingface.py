"""Models in Hugging Face's layout: downloading one, reading its folder, and writing such a folder.

Only JSON, safetensors and the chat template are read. Pickled weights are never opened, no
downloaded Python code runs, and the template is rendered in Jinja's sandbox.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import jinja2.sandbox
import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for.
import numpy as np
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.files.reading import read_bytes
from tfrl.files.writing import move_into_place, replacing, scratch_beside, write_text
from tfrl.training.imports import require_extra

if TYPE_CHECKING:
    import tokenizers

SCHEME = "hf://"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, _WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
SENTENCEPIECE = "spiece.model"
TFRL_SETTINGS = "tfrl.json"  # In a folder that `tfrl export` wrote.
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_TOKENS, _CHAT_TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
TOKENIZER_FILES = _TOKENIZER, _TOKENIZER_CONFIG, _SPECIAL_TOKENS, _CHAT_TEMPLATE, SENTENCEPIECE
_TOKEN_OPTIONS = "eos_token_id", "decoder_start_token_id", "forced_bos_token_id"
_NAME = re.compile(rf"{SCHEME}(?P<repository>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[\w./-]+))?/?")


def is_model(name: str) -> bool:
    """Tells whether `name` means a Hugging Face model, by its scheme or by its folder's files."""
    is_run = Path(name, "settings.json").is_file()
    return name.startswith(SCHEME) or (bool(name) and Path(name, CONFIG).is_file() and not is_run)


def open_model(name: str) -> "ModelFolder":
    """Returns the model of a folder, or of `hf://OWNER/NAME[@REVISION]`.

    It downloads only the small files. The weights follow when they are first read.
    """
    _require_libraries()
    if not name.startswith(SCHEME):
        return ModelFolder(Path(name), name)
    if not (match := _NAME.fullmatch(name)):
        raise InputError(f"{name} is not like {SCHEME}OWNER/NAME or {SCHEME}OWNER/NAME@REVISION.")
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, files = (
        match["repository"],
        [CONFIG, GENERATION_CONFIG, TFRL_SETTINGS, _WEIGHTS_INDEX],
    )
    with _explaining_hub(name), disable_progress_bars():
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=match["revision"], allow_patterns=[*files, *TOKENIZER_FILES]
        )
    return ModelFolder(Path(snapshot), name, repository, revision=Path(snapshot).name)


def _require_libraries() -> None:
    require_extra("pretrained", "huggingface_hub", "safetensors", "tokenizers")


@contextlib.contextmanager
def _explaining_hub(name: str) -> Iterator[None]:
    """Turns a failed download into an error with its remedy."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{name.removeprefix(SCHEME).partition('@')[0]}"
        raise InputError(
            f"{name} is gated. Accept its terms at {page}, and log in with `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} was not found on Hugging Face. Check the name, and for a private model log in"
            " with `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise _no_safetensors(name) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{name} is not in the local cache, and could not be downloaded ({cause}). Check the"
            " name, your network and your access, or give a folder that holds the model."
        ) from None
    except Exception as error:  # The HTTP library's own, from a download that broke off.
        if isinstance(error, OSError):
            raise
        raise Error(f"The download of {name} failed: {error!r}. Try again.") from None


def _no_safetensors(name: str) -> InputError:
    return InputError(
        f"{name} has no {WEIGHTS}. tfrl reads no other weights, because loading a pickle can run"
        " code. If you trust the model, load it with `transformers`, call `save_pretrained`, and"
        " give that folder."
    )


@dataclasses.dataclass
class ModelFolder:
    """A folder with a model's config, tokenizer and weights."""

    path: Path
    name: str  # As the user gave it.
    repository: str = ""  # If it is a snapshot in the Hub's cache, which may lack the weights yet.
    revision: str = ""  # The snapshot's commit.

    def __post_init__(self) -> None:
        _require_libraries()

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json, with the special tokens that generation uses."""
        if not (self.path / CONFIG).is_file():
            raise InputError(f"{self.name} has no {CONFIG}, so it is no `transformers` model.")
        generation = self._json(GENERATION_CONFIG)
        tokens = {name: generation.get(name) for name in _TOKEN_OPTIONS}
        return self._json(CONFIG) | {name: x for name, x in tokens.items() if x is not None}

    @property
    def generation_config(self) -> dict[str, Any]:
        """The content of generation_config.json, if there is one."""
        return self._json(GENERATION_CONFIG)

    @functools.cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._json(_SPECIAL_TOKENS) | self._json(_TOKENIZER_CONFIG)

    def read_tokenizer(self) -> "tokenizers.Tokenizer":
        """Returns a new tokenizer, which neither truncates nor pads."""
        import tokenizers

        if not (file := self.path / _TOKENIZER).is_file():
            raise InputError(
                f"{self.name} has no {_TOKENIZER}. Load its tokenizer with `transformers`, and call"
                " `save_pretrained` on a folder that holds the model."
            )
        try:
            tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # The library has no class of its own.
            raise InputError(f"{file}: damaged ({error}). Download or copy it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def is_chat(self) -> bool:
        """Whether the model has a chat template, in which its end-of-text token ends an answer.

        Some base models, such as Qwen's, come with a template that they have not learned to follow.
        """
        if not self._chat_template:
            return False
        tokenizer, after_answer = self.read_tokenizer(), self.as_chat("Hello.", "Hi.")
        ends = map(tokenizer.id_to_token, np.atleast_1d(self.config["eos_token_id"]).tolist())
        return any(end and end in after_answer.rpartition("Hi.")[2] for end in ends)

    @functools.cached_property
    def _chat_template(self) -> str:
        if (file := self.path / _CHAT_TEMPLATE).is_file():
            return read_bytes(file, "").decode(errors="replace")
        template = self.tokenizer_config.get("chat_template") or ""
        if isinstance(template, list):  # It has several, by name.
            template = {each["name"]: each["template"] for each in template}.get("default", "")
        return str(template)

    def as_chat(self, message: str, answer: str = "") -> str:
        """Returns a user's message in the chat template, and the answer or where it would start."""
        messages = [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.tokenizer_config.items()
            if name.endswith("_token")
        }
        try:
            return environment.from_string(self._chat_template).render(
                tokens,
                messages=messages if answer else messages[:1],
                add_generation_prompt=not answer,
                # Some templates state today's date. A fixed one lets a run repeat and resume.
                strftime_now=datetime.date(2025, 1, 1).strftime,
            )
        except Exception as error:  # A template can fail in any way.
            raise InputError(
                f"The chat template of {self.name} cannot be rendered ({error}). Correct it in a"
                " copy of the model's folder, and give that."
            ) from None

    @functools.cached_property
    def weights(self) -> "Weights":
        """The arrays of the model's one safetensors file, or of all its shards."""
        shards = self._json(_WEIGHTS_INDEX).get("weight_map", {}).values()
        names = sorted({Path(str(shard)).name for shard in shards}) or [WEIGHTS]
        if self.repository:
            import huggingface_hub

            with _explaining_hub(self.name):
                for name in names:
                    huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision)
        if not shards and not (self.path / WEIGHTS).is_file():
            raise _no_safetensors(self.name)
        return Weights([self.path / name for name in names])

    def copy_tokenizer(self, folder: Path) -> None:
        """Copies the tokenizer's files into a folder, and removes those that another one left."""
        for name in TOKENIZER_FILES:
            if (self.path / name).is_file():
                with replacing(folder / name) as file:
                    file.write(read_bytes(self.path / name, ""))
            else:
                (folder / name).unlink(missing_ok=True)

    def _json(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's object, which is empty if there is no such file."""
        if not (file := self.path / name).is_file():
            return {}
        try:
            return dict(json.loads(read_bytes(file, "")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{file}: damaged ({error}). Download or copy it again.") from None


class Weights(Mapping[str, NDArray[Any]]):
    """The arrays of some safetensors files by name. Each is read only when it is asked for."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._file_of: dict[str, Path] = {}
        for file in files:
            with _opened(file) as opened:
                self._file_of |= dict.fromkeys(opened.keys(), file)

    def __getitem__(self, name: str) -> NDArray[Any]:
        with _opened(self._file_of[name]) as opened:
            return np.asarray(opened.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(file, "numpy") as opened:
            yield opened
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{file} cannot be read ({error}). Download or copy it again.") from None


def write_model(
    folder: Path,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    weights: dict[str, NDArray[np.float32]],
) -> None:
    """Writes a model's two configs and its float32 weights into a folder."""
    import safetensors.numpy

    precision = dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
    for name, content in (
        (CONFIG, {**config, **precision}),
        (GENERATION_CONFIG, generation_config),
    ):
        write_text(folder / name, json.dumps(content, indent=2) + "\n")
    with scratch_beside(folder / WEIGHTS) as scratch:
        try:
            safetensors.numpy.save_file(weights, scratch, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise Error(f"{folder / WEIGHTS} could not be written: {error}.") from None
        scratch.chmod((folder / CONFIG).stat().st_mode)  # The library makes it private.
        move_into_place(scratch, folder / WEIGHTS)
