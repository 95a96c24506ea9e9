"""The plain files that an application reads, and the split that each belongs to.

Every file that a path names is either read, or named in a message.
"""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.text.sources import SPLITS, marked_splits, matches, split_of, visible_files
from tfrl.text.splits import check_training_names, is_plainly_marked, with_eval_resolved

_log = logging.getLogger(__name__)

# Notes, word lists and code, which often lie beside a corpus.
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|vocab|vocabulary)(\.\w+)*|.*\.(py|ipynb|sh|log)"
)
_VERSION = re.compile(r"v\d+|v?\d+(\.\d+)+")
_MOST_NAMED = 10
_VERSION_1_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def input_files(pattern: str, is_data: Callable[[Path], bool] = Path.is_file) -> list[Path]:
    """Returns the files of a path or a glob, and logs those that it leaves out.

    A folder gives its own files and those in subfolders that are named after a split, if `is_data`
    accepts them. Files like `README` and `vocab.txt` are left out, unless there are no others.
    """
    files, left_out = [], []
    for match in matches(pattern):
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
        _log.warning("Not read: %s. To read more, give a glob in quotes.", listed(left_out))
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
    check_training_names(marks)
    splits = {name: some for name in SPLITS if (some := [f for f in files if marks[f] == name])}
    unmarked = [file for file in files if not marks[file]]
    if "train" not in splits and not unmarked:
        if len(splits) > 1:
            raise InputError(
                f"{listed(files)}: all are named as held-out data. Add the training files."
            )
        splits = {"train": list(files)}  # With nothing beside it, `test.txt` is just data.
    elif "train" not in splits:
        splits = {"train": unmarked, **splits}
    elif unmarked and (len(splits) == 1 or not is_plainly_marked(marks, "train")):
        raise InputError(
            f"{listed(unmarked)} may be more training data, or held out from"
            f" {listed(splits['train'])}. Put train, valid or test in each name, or give only the"
            " files to use."
        )
    elif unmarked:
        _log.warning(
            "Not read: %s. Beside named splits, a file needs train, valid or test in its name.",
            listed(unmarked),
        )
    for name, some in splits.items():
        _log.info("Files for %s: %s.", name, listed(some))
    return splits


def listed(paths: Sequence[Path]) -> str:
    """Names the first few paths, and counts the rest."""
    rest = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + rest


def version_1_split_of(name: str) -> str:
    """Returns the split that a name gave in runs of split version 1, which keep their split."""
    named = [_VERSION_1_NAMES.get(word) for word in re.findall("[a-z]+", name.lower())]
    return next(filter(None, reversed(named)), "")


def _refuse_versions(files: Sequence[Path]) -> None:
    """Refuses files of one name in folders like `1.0.0` and `2.0.0`."""
    first: dict[tuple[str, ...], Path] = {}
    for file in files:
        folders = ("" if _VERSION.fullmatch(name) else name for name in file.parent.parts)
        if (other := first.setdefault((*folders, file.name), file)) != file:
            raise InputError(f"{other} and {file} are versions of one corpus. Give one folder.")
