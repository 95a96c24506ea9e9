"""A critic's checkpoints and its journal, which together hold every acknowledged episode.

The journal is a write-ahead log: each insert is on disk before it is acknowledged. It is a folder
of numbered segments. Every checkpoint starts a new segment and records its number, so a restarted
server restores a checkpoint and then repeats the inserts from that segment on. A segment is a file
of checksummed records: a header that names the format, and then one `AddEpisodesRequest` for each
insert.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tfrl.critic.types import Episodes, pack_episodes, unpack_episodes
from tfrl.files.documents import Damaged, Format
from tfrl.files.writing import RecordWriter, read_records
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.training.checkpoints import Checkpoint, CheckpointManager

_log = logging.getLogger(__name__)

_HEADER = Format("tfrl critic journal", 1, dict[str, Any])
_SEGMENT_NAME = re.compile(r"inserts-([0-9]+)\.log")
_NEXT_SEGMENT = "journal_segment"  # In a checkpoint's metadata: the first segment that it lacks.
_MIN_SEGMENT_BYTES = 64 * 2**20


class Insert(NamedTuple):
    """The episodes of one `AddEpisodes` call, and what identifies a retry of that call."""

    episodes: Episodes
    client_id: str
    sequence: int


class Storage:
    """The checkpoints and the journal in a critic's folder.

    One thread may `save` while another appends. No other two methods may run at once.
    """

    def __init__(self, folder: Path) -> None:
        self.checkpoints = CheckpointManager(folder / "train")
        self._journal = folder / "journal"
        self._checkpoint_bytes = 0
        # An earlier process's last segment may end in half a record, so nothing is added to it.
        self._switch_to(max(self._segments(), default=-1) + 1)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the journal has outgrown a checkpoint. Saving then bounds its size."""
        return self._writer.size > max(self._checkpoint_bytes, _MIN_SEGMENT_BYTES)

    def append(self, insert: Insert) -> None:
        """Returns once the insert is on disk, or raises `OSError` and leaves the journal as is."""
        request = pb.AddEpisodesRequest(client_id=insert.client_id, sequence=insert.sequence)
        request.episodes.CopyFrom(pack_episodes(insert.episodes))
        header = [] if self._writer.size else [_HEADER.dumps({}).encode()]
        self._writer.append(*header, request.SerializeToString())

    def start_segment(self) -> dict[str, int]:
        """Returns the metadata for a checkpoint that holds exactly the inserts so far."""
        if self._writer.size:
            self._switch_to(self._segment + 1)
        return {_NEXT_SEGMENT: self._segment}

    def inserts_after(self, checkpoint: Checkpoint) -> Iterator[Insert]:
        """Returns the inserts that the checkpoint lacks. Call this before anything is appended."""
        first = checkpoint.metadata.get(_NEXT_SEGMENT, 0)
        self._switch_to(max(self._segment, first))  # The journal may have been removed.
        paths = [self._path(number) for number in self._segments() if number >= first]
        return (insert for path in paths for insert in read_segment(path))

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint, and removes the segments that even the oldest kept one holds.

        The later segments stay, so that an older checkpoint can replace a damaged one and still
        lose no episode.
        """
        self.checkpoints.save(checkpoint)
        self._checkpoint_bytes = sum(array.nbytes for array in checkpoint.arrays.values())
        for step in self.checkpoints.steps():
            with contextlib.suppress(Damaged):
                first = self.checkpoints.read(step, only=()).metadata.get(_NEXT_SEGMENT, 0)
                for number in self._segments():
                    if number < first:
                        self._path(number).unlink()
                return

    def _switch_to(self, number: int) -> None:
        self._segment, self._writer = number, RecordWriter(self._path(number))

    def _path(self, number: int) -> Path:
        return self._journal / f"inserts-{number}.log"

    def _segments(self) -> list[int]:
        matches = (_SEGMENT_NAME.fullmatch(path.name) for path in self._journal.glob("*.log"))
        return sorted(int(match[1]) for match in matches if match)


def read_segment(path: Path) -> Iterator[Insert]:
    """Yields a segment's inserts in order, and warns of records that are incomplete or damaged."""
    is_intact = True
    for index, record in enumerate(read_records(path)):
        if record is None:
            is_intact = False
        elif index == 0:
            _HEADER.loads(record, path)
        else:
            try:
                request = pb.AddEpisodesRequest.FromString(record)
            except DecodeError:
                raise _HEADER.damaged(path) from None
            yield Insert(unpack_episodes(request.episodes), request.client_id, request.sequence)
    if not is_intact:
        _log.warning(
            "%s has an incomplete or damaged record, which is skipped. A crash leaves one when it"
            " interrupts an insert that was not yet acknowledged.",
            path,
        )
