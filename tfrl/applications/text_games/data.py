"""Game files: checks them, splits a folder of them, and generates new ones.

Worker processes import this module, so it must not import TensorFlow.
"""

import hashlib
import json
import logging
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import textworld.challenges

from tfrl.applications.text_games.config import GenerationConfig
from tfrl.errors import Error, InputError, Interrupted
from tfrl.files.reading import format_paths, read_bytes, visible_files
from tfrl.files.writing import move_together, remove_leftovers, scratch_beside
from tfrl.text.holdout import split_by_hash
from tfrl.text.splits import SPLITS, split_of, version_1_split_of, with_eval_resolved
from tfrl.training.metrics import progress_bar
from tfrl.training.processes import Map
from tfrl.training.run_dir import SPLIT_VERSION

_log = logging.getLogger(__name__)

GameSplits = dict[str, list[Path]]
_HELD_OUT_FRACTIONS = {"test": 0.2, "valid": 0.15}
# A story file starts with its version. At byte 26 are its length divided by 8, and its checksum.
_HEADER = struct.Struct(">B25xHH34x")


def read_metadata(path: Path) -> dict[str, Any]:
    """Returns a cooking game's metadata, whose `split` is empty if the game names none.

    It refuses a damaged game, on which the interpreter would crash.
    """
    story, json_path = read_bytes(path, ""), path.with_suffix(".json")
    version, eighths, checksum = _HEADER.unpack_from(story.ljust(_HEADER.size, b"\0"))
    body = np.frombuffer(story[_HEADER.size : 8 * eighths], np.uint8)
    is_intact = len(story) >= 8 * eighths > _HEADER.size and int(body.sum()) % 2**16 == checksum
    if path.suffix != ".z8" or version != 8 or not is_intact:
        raise InputError(f"{path}: not a whole game whose name ends in .z8. Make or copy it again.")
    if not json_path.is_file():
        raise InputError(
            f"{path}: {json_path.name} is missing. Copy it from where tw-make wrote it."
        )
    try:
        metadata = dict(json.loads(read_bytes(json_path, ""))["metadata"])
        split = str(metadata.get("settings", {}).get("split"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{json_path}: not a TextWorld game's JSON. Make the game again."
        ) from None
    if "recipe" not in metadata:
        raise InputError(f"{path}: not a cooking game. Make it with `tw-make tw-cooking`.")
    return metadata | {"split": split if split in SPLITS else ""}


def find_games(folder: Path, seed: int, split_version: int = SPLIT_VERSION) -> GameSplits:
    """Returns a folder's games by split.

    A game's split is named by its subfolder, or else by its JSON. A split that has no games is
    taken from the training games.
    """
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Leave --games_dir out to generate games.")
    files = visible_files(folder, True)
    paths = [path for path in files if path.suffix.lower() == ".z8"]
    stems = {path.with_suffix("") for path in paths}  # tw-make writes other files beside a game.
    if others := [path for path in files if path.with_suffix("") not in stems]:
        _log.warning("Not read, since only .z8 games are: %s.", format_paths(others))
    by_json = {path: read_metadata(path)["split"] for path in paths}
    subfolders = {path.parent: str(path.parent.relative_to(folder)) for path in paths}
    if split_version == 1:
        by_folder = {parent: version_1_split_of(name) for parent, name in subfolders.items()}
    else:
        by_folder = with_eval_resolved({parent: split_of(x) for parent, x in subfolders.items()})
    names = {path: by_folder[path.parent] or by_json[path] or "train" for path in paths}
    if "train" not in names.values():
        names = dict.fromkeys(paths, "train")
    splits = {name: [path for path in paths if names[path] == name] for name in SPLITS}
    if split_version == 1:
        splits = _hold_out_by_shuffle(splits, seed)
    else:
        splits = _hold_out_by_hash(splits, folder, seed)
    if not all(splits.values()):
        raise InputError(
            f"{folder}: {len(paths)} .z8 games are too few for training, validation and a test."
            " Give more, or leave --games_dir out to generate them."
        )
    return splits


def _hold_out_by_hash(given: GameSplits, folder: Path, seed: int) -> GameSplits:
    """Keeps one copy of each game, and fills an empty split by a hash of the games' names."""
    by_digest: dict[bytes, tuple[Path, str]] = {}
    for name in reversed(SPLITS):  # A held-out copy is the one that is kept.
        for path in given[name]:
            by_digest.setdefault(hashlib.sha256(read_bytes(path, "")).digest(), (path, name))
    names = dict(by_digest.values())
    if copies := [path for paths in given.values() for path in paths if path not in names]:
        _log.warning("Dropped as copies of other games: %s.", format_paths(copies))
    train = [path for path, name in names.items() if name == "train"]
    keys = [path.relative_to(folder).as_posix() for path in train]
    fractions = {name: x for name, x in _HELD_OUT_FRACTIONS.items() if name not in names.values()}
    names |= zip(train, split_by_hash(keys, fractions, seed), strict=True)
    splits = {name: [path for path in names if names[path] == name] for name in SPLITS}
    for name, paths in splits.items():
        _log.info("Games for %s: %s.", name, format_paths(paths) or "none")
    return splits


def _hold_out_by_shuffle(given: GameSplits, seed: int) -> GameSplits:
    """Fills an empty split at random, as a run of split version 1 did."""
    splits = dict(given)
    for name, fraction in _HELD_OUT_FRACTIONS.items():
        if not splits[name]:
            train = splits["train"]
            order = np.random.default_rng(seed).permutation(len(train))
            splits[name] = [train[n] for n in order[: max(round(fraction * len(train)), 1)]]
            splits["train"] = [path for path in train if path not in splits[name]]
    return splits


class GameSpec(NamedTuple):
    """A game to generate, and the file that it goes to."""

    path: Path
    split: str
    rooms: int
    ingredients: int
    seed: int


def game_specs(folder: Path, config: GenerationConfig, seed: int) -> list[GameSpec]:
    """Returns the games of all splits. Their recipes cycle through the sizes."""
    specs, counts = [], (config.train_games, config.valid_games, config.test_games)
    for stream, (split, count) in enumerate(zip(SPLITS, counts, strict=True)):
        game_seeds = np.random.default_rng([seed, stream]).integers(2**31, size=count).tolist()
        for number, game_seed in enumerate(game_seeds):
            size = 1 + number % config.ingredients
            path = folder / split / f"go{config.rooms}-recipe{size}-seed{game_seed}.z8"
            specs.append(GameSpec(path, split, config.rooms, size, game_seed))
    return specs


def generate_games(specs: Sequence[GameSpec], parallel_map: Map, stop: threading.Event) -> None:
    """Generates the games that do not exist yet, and checks all of them."""
    for folder in {spec.path.parent for spec in specs}:
        remove_leftovers(folder)
    if missing := [spec for spec in specs if not spec.path.exists()]:
        with progress_bar("generating", len(specs), "game", len(specs) - len(missing)) as bar:
            for _ in parallel_map(_generate_game, missing):
                bar.update()
                if stop.is_set():
                    raise Interrupted("Stopped. The same command makes the remaining games.")
    for spec in specs:
        read_metadata(spec.path)


def _generate_game(spec: GameSpec) -> None:
    size = spec.ingredients
    settings = {"recipe": size, "take": size, "go": spec.rooms, "split": spec.split}
    settings |= {"open": True, "cook": True, "cut": True, "drop": False, "recipe_seed": 0}
    with scratch_beside(spec.path) as scratch:
        options, story = textworld.GameOptions(), scratch / "game.z8"
        options.seeds, options.path = spec.seed, str(story.absolute())
        game = textworld.challenges.cooking.make(settings, options)
        try:
            textworld.generator.compile_game(game, options)
        except textworld.generator.CouldNotCompileGameError as error:
            raise Error(f"Inform 7 could not compile {spec.path}: {error}") from None
        move_together({story.with_suffix(x): spec.path.with_suffix(x) for x in (".json", ".z8")})
