"""Failures that are explained to the user in a message, without a traceback."""

import errno


class Error(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(Error):
    """A file or a flag is wrong. The message gives the place, the cause and the remedy."""

    exit_status = 2


class Interrupted(Error):
    """A signal ended the work early, after whatever could be saved was saved."""


class NotFinite(Error):
    """A training step must be skipped, because the outputs of the model are not finite."""


class OutOfMemory(Error):
    """An allocation failed. XLA may crash in its clean-up after that, so the process skips it."""


def explained(error: Error | OSError, addition: str = "") -> Error:
    """Returns a system error or one of ours as an `Error`, with `addition` after its message."""
    if isinstance(error, Error):
        return type(error)(f"{error} {addition}") if addition else error
    place = f"{error.filename2 or error.filename}: " if error.filename else ""
    remedy = " Free some space." * (error.errno in (errno.ENOSPC, errno.EDQUOT))
    is_misplaced = isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError)
    kind = InputError if is_misplaced else Error
    return explained(kind(f"{place}{error.strerror or error}.{remedy}"), addition)
