"""A critic's checkpoints and its journal, which together hold every acknowledged episode."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tfrl.files.documents import Damaged
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl_server.journal import Insert, Journal

_SEGMENT = "journal_segment"  # In a checkpoint's metadata: the first segment that it does not hold.
_MIN_SEGMENT_BYTES = 64 * 2**20


class Storage:
    """The critic's folder. One thread may `save` while another appends to the journal."""

    def __init__(self, folder: Path) -> None:
        self.checkpoints = CheckpointManager(folder / "train")
        self.journal = Journal(folder / "journal")
        self._checkpoint_bytes = 0

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the journal has outgrown a checkpoint. Saving then bounds its size."""
        return self.journal.segment_bytes > max(self._checkpoint_bytes, _MIN_SEGMENT_BYTES)

    def mark(self) -> dict[str, int]:
        """Return the metadata for a checkpoint that holds exactly the inserts so far."""
        return {_SEGMENT: self.journal.start_segment()}

    def inserts_after(self, checkpoint: Checkpoint) -> Iterator[Insert]:
        return self.journal.recover(checkpoint.metadata.get(_SEGMENT, 0))

    def save(self, checkpoint: Checkpoint) -> None:
        """Write it, and remove the segments that even the oldest kept checkpoint holds.

        The later segments stay, so that an older checkpoint can replace a damaged one and still
        lose no episode.
        """
        self.checkpoints.save(checkpoint)
        self._checkpoint_bytes = sum(array.nbytes for array in checkpoint.arrays.values())
        for step in self.checkpoints.steps():
            with contextlib.suppress(Damaged):
                oldest = self.checkpoints.read(step, only=())
                self.journal.remove_before(oldest.metadata.get(_SEGMENT, 0))
                return
