"""Game files: checking them, splitting a folder of them, and generating new ones."""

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

from tfrl.applications.text_games.config import Generation
from tfrl.errors import Error, InputError, Interrupted
from tfrl.files.reading import format_paths, read_bytes, visible_files
from tfrl.files.writing import move_together, remove_leftovers, scratch_beside
from tfrl.text.splits import SPLITS, split_by_hash, split_of, version_1_split_of, with_eval_resolved
from tfrl.training.metrics import progress_bar
from tfrl.training.processes import Map
from tfrl.training.solo import SPLIT_VERSION

_log = logging.getLogger(__name__)

Splits = dict[str, list[Path]]
_HELD_OUT = {"test": 0.2, "valid": 0.15}
# A story file starts with its version, and has its length in eights and its checksum at byte 26.
_HEADER = struct.Struct(">B25xHH34x")


class Order(NamedTuple):
    path: Path
    split: str
    rooms: int
    ingredients: int
    seed: int


def metadata(path: Path) -> dict[str, Any]:
    """Of a whole cooking game. The interpreter would crash on a damaged one."""
    story, described = read_bytes(path, ""), path.with_suffix(".json")
    version, eights, checksum = _HEADER.unpack_from(story.ljust(_HEADER.size, b"\0"))
    body = np.frombuffer(story[_HEADER.size : 8 * eights], np.uint8)
    is_whole = len(story) >= 8 * eights > _HEADER.size and int(body.sum()) % 2**16 == checksum
    if path.suffix != ".z8" or version != 8 or not is_whole:
        raise InputError(f"{path}: not a whole game whose name ends in .z8. Make or copy it again.")
    if not described.is_file():
        raise InputError(
            f"{path}: {described.name} is missing. Copy it from where tw-make wrote it."
        )
    try:
        found = dict(json.loads(read_bytes(described, ""))["metadata"])
        split = str(found.get("settings", {}).get("split"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{described}: not a TextWorld game's JSON. Make the game again."
        ) from None
    if "recipe" not in found:
        raise InputError(f"{path}: not a cooking game. Make it with `tw-make tw-cooking`.")
    return found | {"split": split if split in SPLITS else ""}


def found_in(folder: Path, seed: int, split_version: int = SPLIT_VERSION) -> Splits:
    """A game's split is named by its folder, or else by its JSON. A missing split is held out."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Leave --games_dir out to generate games.")
    files = visible_files(folder, True)
    paths = [path for path in files if path.suffix.lower() == ".z8"]
    stems = {path.with_suffix("") for path in paths}  # tw-make writes other files beside a game.
    if others := [path for path in files if path.with_suffix("") not in stems]:
        _log.warning("Not read, since only .z8 games are: %s.", format_paths(others))
    own = {path: metadata(path)["split"] for path in paths}
    named = split_of if split_version > 1 else version_1_split_of
    names = {p: named(str(p.parent.relative_to(folder))) or own[p] or "train" for p in paths}
    if split_version > 1:
        folders = {path.parent: named(str(path.parent.relative_to(folder))) for path in paths}
        resolved = with_eval_resolved(folders)
        names = {path: resolved[path.parent] or name for path, name in names.items()}
    if "train" not in names.values():
        names = dict.fromkeys(paths, "train")
    splits = {name: [path for path in paths if names[path] == name] for name in SPLITS}
    splits = _hashed(splits, folder, seed) if split_version > 1 else _shuffled(splits, seed)
    if not all(splits.values()):
        raise InputError(
            f"{folder}: {len(paths)} .z8 games are too few for training, validation and a test."
            " Give more, or leave --games_dir out to generate them."
        )
    return splits


def _hashed(named: Splits, folder: Path, seed: int) -> Splits:
    """Keeps one copy of each game, and fills an empty split by a hash of the games' names."""
    first: dict[bytes, tuple[Path, str]] = {}
    for name in reversed(SPLITS):  # A held-out copy is the one that is kept.
        for path in named[name]:
            first.setdefault(hashlib.sha256(read_bytes(path, "")).digest(), (path, name))
    names = dict(first.values())
    if copies := [path for paths in named.values() for path in paths if path not in names]:
        _log.warning("Dropped as copies of other games: %s.", format_paths(copies))
    rest = [path for path, name in names.items() if name == "train"]
    keys = [path.relative_to(folder).as_posix() for path in rest]
    fractions = {name: share for name, share in _HELD_OUT.items() if name not in names.values()}
    names |= zip(rest, split_by_hash(keys, fractions, seed), strict=True)
    splits = {name: [path for path in names if names[path] == name] for name in SPLITS}
    for name, paths in splits.items():
        _log.info("Games for %s: %s.", name, format_paths(paths) or "none")
    return splits


def _shuffled(splits: Splits, seed: int) -> Splits:
    """Fills an empty split at random, as a run of split version 1 did."""
    splits = dict(splits)
    for name, share in _HELD_OUT.items():
        if not splits[name]:
            rest, order = splits["train"], np.random.default_rng(seed).permutation
            splits[name] = [rest[n] for n in order(len(rest))[: max(round(share * len(rest)), 1)]]
            splits["train"] = [path for path in rest if path not in splits[name]]
    return splits


def planned(folder: Path, config: Generation, seed: int) -> list[Order]:
    orders, counts = [], (config.train_games, config.valid_games, config.test_games)
    for kind, (split, count) in enumerate(zip(SPLITS, counts, strict=True)):
        for n, drawn in enumerate(np.random.default_rng([seed, kind]).integers(2**31, size=count)):
            size = 1 + n % config.ingredients
            path = folder / split / f"go{config.rooms}-recipe{size}-seed{drawn}.z8"
            orders.append(Order(path, split, config.rooms, size, int(drawn)))
    return orders


def generate(orders: Sequence[Order], mapped: Map, stop: threading.Event) -> None:
    """Those that are there already are kept."""
    for folder in {order.path.parent for order in orders}:
        remove_leftovers(folder)
    if missing := [order for order in orders if not order.path.exists()]:
        with progress_bar("generating", len(orders), "game", len(orders) - len(missing)) as bar:
            for _ in mapped(_make, missing):
                bar.update()
                if stop.is_set():
                    raise Interrupted("Stopped. The same command makes the remaining games.")
    for order in orders:
        metadata(order.path)


def _make(order: Order) -> None:
    size = order.ingredients
    settings = {"recipe": size, "take": size, "go": order.rooms, "split": order.split}
    settings |= {"open": True, "cook": True, "cut": True, "drop": False, "recipe_seed": 0}
    with scratch_beside(order.path) as scratch:
        options, made = textworld.GameOptions(), scratch / "game.z8"
        options.seeds, options.path = order.seed, str(made.absolute())
        try:
            textworld.generator.compile_game(
                textworld.challenges.cooking.make(settings, options), options
            )
        except textworld.generator.CouldNotCompileGameError as error:
            raise Error(f"Inform 7 could not compile {order.path}: {error}") from None
        move_together({made.with_suffix(x): order.path.with_suffix(x) for x in (".json", ".z8")})
