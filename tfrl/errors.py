"""Failures that are explained to the user in a message, without a traceback."""


class Error(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(Error):
    """A file or a flag is wrong. The message gives the place, the cause and the remedy."""

    exit_status = 2


class Interrupted(Error):
    """A signal ended the work early, after whatever could be saved was saved."""


class OutOfMemory(Error):
    """An allocation failed. XLA may crash in its clean-up after that, so the process skips it."""
