"""A folder of numbered model versions, as TensorFlow Serving reads it.

Each export is the next version, and appears whole or not at all.
"""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.writing import move_into_place, scratch_beside
from tfrl.training.checkpoints import write_failure

_METADATA_FILE = "assets.extra/tfrl.json"


def write_saved_model(
    module: tf.Module, signature: Any, folder: Path, kind: Format[Any], metadata: dict[str, Any]
) -> Path:
    """Writes a SavedModel with its metadata as the next version, and returns its path."""
    previous = latest_version(folder)
    if (previous / _METADATA_FILE).is_file():
        # This refuses another kind of model, or a newer tfrl's, which a server would replace.
        kind.read(previous / _METADATA_FILE)
    elif (previous / "config.json").is_file():
        raise other_format(previous)
    with scratch_beside(folder / "new") as scratch:
        try:
            tf.saved_model.save(module, str(scratch), signature)
        except tf.errors.OpError as error:
            raise write_failure(error, folder) from None
        kind.write(scratch / _METADATA_FILE, metadata)
        return publish(scratch, folder)


def latest_version(folder: Path) -> Path:
    """Returns the highest numbered folder, which is 0 if there is none yet."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    numbers = [int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()]
    return folder / str(max(numbers, default=0))


def publish(scratch: Path, folder: Path) -> Path:
    """Moves a finished export into `folder` as the next version, and returns its path."""
    version = folder / str(int(latest_version(folder).name) + 1)
    move_into_place(scratch, version)
    return version


def other_format(version: Path) -> InputError:
    return InputError(f"{version} is an export in the other format. Choose another --output_dir.")
