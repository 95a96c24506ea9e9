"""The critic's write-ahead log: each insert is on disk before it is acknowledged.

The log is a folder of numbered segments. Every checkpoint starts a new segment and records its
number, so a restarted server restores a checkpoint and then repeats the inserts from that segment
on. A segment is a file of checksummed records: a header that names the format, and then one
`AddEpisodesRequest` for each insert.
"""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tfrl.critic import types
from tfrl.critic.types import Episodes
from tfrl.files.appending import RecordWriter, read_records
from tfrl.files.documents import DictFormat
from tfrl.protos.critic.v1 import critic_pb2 as pb

_log = logging.getLogger(__name__)

_FORMAT = DictFormat("tfrl critic journal", 1)
_SEGMENT_NAME = re.compile(r"inserts-([0-9]+)\.log")


class Insert(NamedTuple):
    """The episodes of one `AddEpisodes` call, and what identifies a retry of that call."""

    episodes: Episodes
    client: str
    sequence: int


class Journal:
    """Appends inserts to the newest segment. It is not thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # An earlier process's last segment may end in half a record, so nothing is added to it.
        self._segment = max(self._segments(), default=-1) + 1
        self._writer = RecordWriter(self._path(self._segment))

    @property
    def segment_bytes(self) -> int:
        """The size of the segment that is being written."""
        return self._writer.size

    def append(self, insert: Insert) -> None:
        """Return once the insert is on disk, or raise `OSError` and leave the log as it was."""
        request = pb.AddEpisodesRequest(
            client_id=insert.client,
            sequence=insert.sequence,
            episodes=types.pack_episodes(insert.episodes),
        )
        header = [] if self._writer.size else [_FORMAT.dumps({}).encode()]
        self._writer.append(*header, request.SerializeToString())

    def start_segment(self) -> int:
        """Return a number that is above the segment of every insert so far, and of no later one."""
        if self._writer.size:
            self._switch_to(self._segment + 1)
        return self._segment

    def recover(self, first: int) -> Iterator[Insert]:
        """Return the inserts from segment `first` on. Call this before anything is appended."""
        self._switch_to(max(self._segment, first))  # The folder may have been emptied.
        paths = [self._path(number) for number in self._segments() if number >= first]
        return (insert for path in paths for insert in read_segment(path))

    def remove_before(self, first: int) -> None:
        for number in self._segments():
            if number < first:
                self._path(number).unlink()

    def _switch_to(self, number: int) -> None:
        self._segment, self._writer = number, RecordWriter(self._path(number))

    def _path(self, number: int) -> Path:
        return self._folder / f"inserts-{number}.log"

    def _segments(self) -> list[int]:
        matches = (_SEGMENT_NAME.fullmatch(path.name) for path in self._folder.glob("*.log"))
        return sorted(int(match[1]) for match in matches if match)


def read_segment(path: Path) -> Iterator[Insert]:
    """Yield a segment's inserts in order, and warn of records that are incomplete or damaged."""
    is_whole = True
    for place, record in enumerate(read_records(path)):
        if record is None:
            is_whole = False
        elif place == 0:
            _FORMAT.loads(record, path)
        else:
            try:
                request = pb.AddEpisodesRequest.FromString(record)
            except DecodeError:
                raise _FORMAT.damaged(path) from None
            yield Insert(
                types.unpack_episodes(request.episodes), request.client_id, request.sequence
            )
    if not is_whole:
        _log.warning(
            "%s has an incomplete or damaged record, which is skipped. A crash leaves one when it"
            " interrupts an insert that was not yet acknowledged.",
            path,
        )
