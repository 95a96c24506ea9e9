"""Assigns files to the train, valid and test splits, by their names.

`marked_splits` reads the splits from names. On top of it, `assign_splits` serves the summarizer and
the graphs, and `files_by_split` the applications. Both refuse a layout in which held-out data might
be trained on. `holdout.py` makes the splits that no file gives.
"""

import collections
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import expand_glob, format_paths, suffix, visible_files

_log = logging.getLogger(__name__)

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
_TITLE_WORDS = {"the", "an", "and", "on", "from", "with", "without"}
_EVAL_WORDS = {"eval", "evaluation"}
_VERSION = re.compile(r"v\d{1,3}(\.\d+)*|\d{1,3}(\.\d+)+", re.IGNORECASE)
# Notes, word lists and code, which often lie beside a corpus.
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|vocab|vocabulary)(\.\w+)*|.*\.(py|ipynb|sh|log)"
)
_VERSION_FOLDER = re.compile(r"v\d+|v?\d+(\.\d+)+")

_VERSION_1_NAMES = {"train", "training", "valid", "validation", "val", "dev", "test", "testing"}


def split_of(name: str) -> str:
    """Returns the split that a whole word of a name mentions, or "".

    Of several, the last counts, except in a phrase like `test_from_training_site`.
    """
    words = _words(name)
    if (leading := _leading_split(name)) and _TITLE_WORDS.intersection(words):
        return leading
    return next(filter(None, map(_SPLIT_OF_NAME.get, reversed(words))), "")


def marked_splits(files: Iterable[Path]) -> dict[Path, str]:
    """Returns the split that each file's name or folder plainly marks, or "" for none.

    The files are judged together, because a name can mention a split without meaning it. These
    names mark one:

    - `train.txt`, `train_data/`, `partial-train/`, `test_000.bin`, `ptb.train.txt` and
      `train_from_web.csv`, always;
    - `news-test.txt` and `test_with_answers.txt`, beside a name that marks a split;
    - any that mentions a split, beside the same name with another split or none, or if all the
      names mention one.

    So `the-night-train.txt` among other stories marks none. A file's own name comes first, then its
    folders from the inside out. The folder that holds all the files marks nothing.
    """
    parts = _relative_parts(files)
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
    if all(mentioned.values()):
        return mentioned
    marked = set()
    for name in filter(mentioned.get, names):
        has_counterpart = len(splits_of_subject[subjects[name]]) > 1
        if _is_plain(name) or has_counterpart or _leading_split(name) == "train":
            marked.add(name)
    if marked:
        marked |= {n for n in names if _leading_split(n) or _TITLE_WORDS.isdisjoint(subjects[n])}
    return {name: mentioned[name] if name in marked else "" for name in names}


def _is_plain(name: str) -> bool:
    """Tells whether a name can only mean its split, as `train_data` and `ptb.train.txt` do."""
    return not _subject(name) or not _SPLIT_OF_NAME.keys().isdisjoint(name.lower().split("."))


def _leading_split(name: str) -> str:
    return _SPLIT_OF_NAME.get(next(iter(_words(name)), ""), "")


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
    splits, parts = marked_splits(files), _relative_parts(files)
    _check_versions(parts)
    _check_copies(parts, splits)
    _check_training_names(splits)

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
    return with_eval_resolved(splits)


def with_eval_resolved(splits: Mapping[Path, str]) -> dict[Path, str]:
    """Returns the splits with `eval` as the test, if another name gives the validation split."""
    parts = _relative_parts(splits)
    valid = [file for file, split in splits.items() if split == "valid"]
    evals = [f for f in valid if _EVAL_WORDS.intersection(_words(_marking(parts[f])[0]))]
    if not evals or len(evals) == len(valid):
        return dict(splits)
    if "test" in splits.values():
        raise InputError(
            f"{evals[0]} may be validation or test data, since there are files for both. Put"
            " `valid` or `test` in its name instead, or move it away."
        )
    return {**splits, **dict.fromkeys(evals, "test")}


def _is_plainly_marked(splits: Mapping[Path, str], split: str) -> bool:
    """Tells whether each file of a split has it from a name like `train.txt` or `train_data/`."""
    return all(
        any(split_of(name) == split and _is_plain(name) for name in names)
        for file, names in _relative_parts(splits).items()
        if splits[file] == split
    )


def _relative_parts(files: Iterable[Path]) -> dict[Path, tuple[str, ...]]:
    """Returns each file's folders and name, below the folder that holds all the files."""
    absolute = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100
    if not absolute:
        return {}
    depth = len(Path(os.path.commonpath({path.parent for path in absolute.values()})).parts)
    return {file: path.parts[depth:] for file, path in absolute.items()}


def _marking(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the end of a path, from the last name that mentions a split."""
    return parts[max((n for n, name in enumerate(parts) if split_of(name)), default=0) :]


def _check_versions(parts: dict[Path, tuple[str, ...]]) -> None:
    """Refuses folders like `1.0.0/` and `2.0.0/` side by side."""
    first: dict[tuple[str, ...], str] = {}
    for file, names in parts.items():
        for depth, name in enumerate(names[:-1]):
            other = first.setdefault(names[:depth], name) if _VERSION.fullmatch(name) else name
            if other != name:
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


def _check_training_names(splits: Mapping[Path, str]) -> None:
    """Refuses a file that would train although its name or a folder's may mean otherwise."""
    for file, names in _relative_parts(splits).items():
        for name in names if splits[file] in ("", "train") else ():
            if split_of(name) in ("", "train") or "train" in _words(name):
                continue
            if _is_story_title(name):
                _log.warning(
                    "%s is read as ordinary data, because its name looks like a title and not"
                    " like a split.",
                    file,
                )
            elif not splits[file] or _is_plain(name):
                raise InputError(
                    f"{file}: cannot tell whether {name!r} means the {split_of(name)} split. Name"
                    f" it `{split_of(name)}` if so, or take that word out of its name."
                )


def _is_story_title(name: str) -> bool:
    """Tells whether a name is like `the-acid-test.txt`."""
    return suffix(Path(name)) == ".txt" and _words(name)[0] == "the" and len(_subject(name)) > 1


def input_files(pattern: str, is_data: Callable[[Path], bool] = Path.is_file) -> list[Path]:
    """Returns the files of a path or a glob, and logs those that it leaves out.

    A folder gives its own files and those in subfolders that are named after a split, if `is_data`
    accepts them. Files like `README` and `vocab.txt` are left out, unless there are no others.
    """
    files, left_out = [], []
    for match in expand_glob(pattern):
        if not match.is_dir():
            files.append(match)
            continue
        inside = visible_files(match, False)
        for folder in sorted(x for x in match.iterdir() if x.is_dir() and x.name[0] != "."):
            if split_of(folder.name):
                inside += visible_files(folder, True)
            else:
                left_out.append(folder)
        for file in inside:
            (files if is_data(file) else left_out).append(file)
    if data := [file for file in files if not _NOT_DATA.fullmatch(file.name)]:
        left_out += [file for file in files if _NOT_DATA.fullmatch(file.name)]
    if left_out:
        _log.warning("Not read: %s. To read more, give a glob in quotes.", format_paths(left_out))
    return data or files


def files_by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Divides files among the splits that their names mark, and logs the result.

    The result always has "train". Files that mark no split are the training data if no file is
    marked as that. They are left out beside held-out files and a plain name like `train.txt`, since
    a file like `all.txt` holds the others again.

    Raises:
        InputError: If the names do not tell which files may be trained on.
    """
    _refuse_versions(files)
    marks = with_eval_resolved(marked_splits(files))
    _check_training_names(marks)
    present = [split for split in SPLITS if split in marks.values()]
    splits = {split: [file for file in files if marks[file] == split] for split in present}
    unmarked = [file for file in files if not marks[file]]
    if "train" not in splits and not unmarked:
        if len(splits) > 1:
            names = format_paths(files)
            raise InputError(f"{names}: all are named as held-out data. Add the training files.")
        splits = {"train": list(files)}  # With nothing beside it, `test.txt` is just data.
    elif "train" not in splits:
        splits = {"train": unmarked, **splits}
    elif unmarked and (len(splits) == 1 or not _is_plainly_marked(marks, "train")):
        raise InputError(
            f"{format_paths(unmarked)} may be more training data, or held out from"
            f" {format_paths(splits['train'])}. Put train, valid or test in each name, or give"
            " only the files to use."
        )
    elif unmarked:
        _log.warning(
            "Not read: %s. Beside named splits, a file needs train, valid or test in its name.",
            format_paths(unmarked),
        )
    for split, paths in splits.items():
        _log.info("Files for %s: %s.", split, format_paths(paths))
    return splits


def version_1_split_of(name: str) -> str:
    """Returns the split that a name gave in runs of split version 1, which keep their split."""
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in _VERSION_1_NAMES]
    return _SPLIT_OF_NAME[words[-1]] if words else ""


def _refuse_versions(files: Sequence[Path]) -> None:
    """Refuses files of one name in folders like `1.0.0` and `2.0.0`."""
    first: dict[tuple[str, ...], Path] = {}
    for file in files:
        folders = ("" if _VERSION_FOLDER.fullmatch(name) else name for name in file.parent.parts)
        other = first.setdefault((*folders, file.name), file)
        if other != file:
            raise InputError(f"{other} and {file} are versions of one corpus. Give one folder.")
