"""Which split a file belongs to by its name and folder, and which layouts leave that unclear."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import suffix

SPLITS = ("train", "valid", "test")
_SPLIT_OF_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development", "testa"), "valid"),
    **dict.fromkeys(("eval", "evaluation"), "valid"),
    **dict.fromkeys(("test", "testing", "testb", "heldout", "holdout"), "test"),
}
# Words that may stand beside a split's name without making it the name of something else.
_NEUTRAL_WORDS = {"data", "dataset", "set", "split", "part", "partial", "shard", "chunk", "of"}
_NEUTRAL_WORDS |= {"all", "full", "final", "clean", "cleaned", "new", "my", "small", "v"}
_TITLE_WORDS = {"the", "an", "and", "on", "from", "with"}
_EVAL_WORDS = {"eval", "evaluation"}
_VERSION = re.compile(r"v\d{1,3}(\.\d+)*|\d{1,3}(\.\d+)+", re.IGNORECASE)


def split_of(name: str) -> str:
    """Returns the split that a whole word of a name mentions, the last if several do, or ""."""
    named = [_SPLIT_OF_NAME.get(word) for word in _words(name)]
    return next(filter(None, reversed(named)), "")


def marked_splits(files: Iterable[Path]) -> dict[Path, str]:
    """Returns the split that each file's name or folder plainly marks, or "" for none.

    The files are judged together, because a name can mention a split without meaning it. These
    names mark one:

    - `train.txt`, `train_data/`, `partial-train/`, `test_000.bin` and `ptb.train.txt`, always;
    - `news-train.txt`, beside `news.txt`, beside a name that marks a split, or if all the names
      mention one.

    So `the-night-train.txt` among other stories marks none. A file's own name comes first, then its
    folders from the inside out. The folder that holds all the files marks nothing.
    """
    parts = _parts(files)
    of_file = _marks({file.name for file in parts})
    of_folder = _marks({name for names in parts.values() for name in names[:-1]})
    marks = {}
    for file, (*folders, name) in parts.items():
        candidates = [of_file[name], *(of_folder[folder] for folder in reversed(folders))]
        marks[file] = next(filter(None, candidates), "")
    return marks


def _marks(names: set[str]) -> dict[str, str]:
    """Returns the split that each of some files' or folders' names marks among the others."""
    mentioned = {name: split_of(name) for name in names}
    subjects = {name: _subject(name) for name in names}
    splits_of_subject = collections.defaultdict(set)
    for name in names:
        splits_of_subject[subjects[name]].add(mentioned[name])
    marked = {
        name
        for name in names
        if mentioned[name]
        and (
            not subjects[name]
            or len(splits_of_subject[subjects[name]]) > 1
            or not _SPLIT_OF_NAME.keys().isdisjoint(name.lower().split("."))
        )
    }
    if marked or all(mentioned.values()):
        marked |= {name for name in names if _TITLE_WORDS.isdisjoint(subjects[name])}
    return {name: mentioned[name] if name in marked else "" for name in names}


def _subject(name: str) -> tuple[str, ...]:
    """Returns what a name says beside its split, its numbers and its ending."""
    words = _words(Path(name.removesuffix(".gz")).stem)
    return tuple(w for w in words if w not in _SPLIT_OF_NAME and w not in _NEUTRAL_WORDS)


def _words(name: str) -> list[str]:
    """Splits a name into lower-case words, also within `TrainData` and `testset`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"(held|hold)[-_ ]out", r"\1out", spaced)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=(data|set)(?![a-z]))", " ", spaced))


def assign_splits(files: Sequence[Path]) -> dict[Path, str]:
    """Returns the split of each file of a corpus, and refuses a layout that leaves one unclear.

    Either every file gets a split or none does. Files without a mark are training data if only
    held-out files have one, and `eval` is the test split if another file is the validation split.
    """
    splits, parts = marked_splits(files), _parts(files)
    _check_versions(parts)
    _check_copies(parts, splits)
    for file, split in splits.items():
        if split in ("", "train"):
            _check_not_held_out(file, parts[file], split)

    unmarked = [file for file in files if not splits[file]]
    if training := next((file for file in files if splits[file] == "train"), None):
        if unmarked:
            raise InputError(
                f"{unmarked[0]} lies beside {training}, and its name gives no split, so it may hold"
                " test rows. Put `train`, `valid` or `test` in its name, move it away, or give a"
                " glob that leaves it out."
            )
    elif any(splits.values()):
        splits |= dict.fromkeys(unmarked, "train")

    valid = [file for file in files if splits[file] == "valid"]
    evals = [f for f in valid if _EVAL_WORDS.intersection(_words(_marking(parts[f])[0]))]
    if evals and len(evals) < len(valid):
        if "test" in splits.values():
            raise InputError(
                f"{evals[0]} may be validation or test data, since there are files for both. Put"
                " `valid` or `test` in its name instead, or move it away."
            )
        splits |= dict.fromkeys(evals, "test")
    return splits


def _parts(files: Iterable[Path]) -> dict[Path, tuple[str, ...]]:
    """Returns each file's folders and name, below the folder that holds all the files."""
    places = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100
    if not places:
        return {}
    depth = len(Path(os.path.commonpath({place.parent for place in places.values()})).parts)
    return {file: place.parts[depth:] for file, place in places.items()}


def _marking(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the end of a path, from the last name that mentions a split."""
    return parts[max((n for n, name in enumerate(parts) if split_of(name)), default=0) :]


def _check_versions(parts: dict[Path, tuple[str, ...]]) -> None:
    """Refuses folders like `1.0.0/` and `2.0.0/` side by side."""
    first: dict[tuple[str, ...], str] = {}
    for file, names in parts.items():
        for depth, name in enumerate(names[:-1]):
            if (
                _VERSION.fullmatch(name)
                and (other := first.setdefault(names[:depth], name)) != name
            ):
                folder = file.absolute().parents[len(names) - depth - 2]
                raise InputError(
                    f"{folder.with_name(other)} and {folder} look like two versions of the same"
                    " examples. Give one of those folders."
                )


def _check_copies(parts: dict[Path, tuple[str, ...]], splits: dict[Path, str]) -> None:
    """Refuses `train.csv` beside `train.jsonl`, and `a/train.csv` beside `b/train.csv`."""
    first: dict[tuple[str, ...], Path] = {}
    for file, names in parts.items():
        *folders, name = _marking(names) if splits[file] else names
        is_shard = "-of-" in suffix(file)  # TFDS numbers its shards after the ending.
        stem = name if is_shard else Path(name.lower().removesuffix(".gz")).stem
        other = first.setdefault((splits[file], *folders, stem), file)
        if other != file and stem != "*":  # That stands for a folder's stories.
            raise InputError(
                f"{other} and {file} look like the same examples. Move one away, or give a folder"
                " or a glob that holds only one."
            )


def _check_not_held_out(file: Path, names: tuple[str, ...], split: str) -> None:
    """Refuses a file that would train although its name or a folder's may mean otherwise."""
    for name in names:
        subject = _subject(name)
        is_meant = not subject if split else _TITLE_WORDS.isdisjoint(subject)
        if split_of(name) in ("valid", "test") and is_meant and "train" not in _words(name):
            raise InputError(
                f"{file}: cannot tell whether {name!r} means the {split_of(name)} split. Name it"
                f" `{split_of(name)}` if so, or take that word out of its name."
            )
