"""Keeping a file open from one time range to the next.

Opening a video reads its whole index, and a format without one is read from its start. Either cost
grows with the video's length, so repeating it for each range would take quadratic time.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from vnpipe.pipeline.media.containers.demuxing import OffsetPacket, translate_read_errors

_MAX_HISTORY_PACKETS, _MAX_HISTORY_BYTES = 2048, 64 * 2**20


class _Reader(Protocol):
    def close(self) -> None: ...


# For each reader type, at most one reader that is not in use, with the identity of its file.
_idle_readers: dict[object, tuple[object, Any]] = {}


@contextmanager
def open_reader[Reader: _Reader](
    reader_type: Callable[[Path, bool], Reader], path: Path, *, keep_open: bool
) -> Iterator[Reader]:
    """Yield `reader_type(path, keep_open)`. With `keep_open`, cache the reader for reuse."""
    status = path.stat()
    file_identity = path, status.st_ino, status.st_size, status.st_mtime_ns
    cached_identity, reader = None, None
    if keep_open:
        cached_identity, reader = _idle_readers.pop(reader_type, (None, None))
    if reader is not None and cached_identity != file_identity:
        reader.close()
        reader = None
    with translate_read_errors():
        reader = reader or reader_type(path, keep_open)
        try:
            yield reader
        except Exception:  # not GeneratorExit, which only means that the caller stopped reading
            keep_open = False
            raise
        finally:
            if keep_open:
                _idle_readers[reader_type] = file_identity, reader
            else:
                reader.close()


class PacketHistory:
    """Packets from `source`, of which the most recent can be read again if `is_enabled`."""

    def __init__(self, source: Iterator[OffsetPacket], is_enabled: bool, first_index: int = 0):
        self._source, self._size_bytes = source, 0
        self._max_packets = _MAX_HISTORY_PACKETS if is_enabled else 0
        self.buffer = deque[OffsetPacket]()
        self.next_index = first_index  # of the first packet that has not been read

    @property
    def first_index(self) -> int:
        """The index of the oldest packet that can still be read."""
        return self.next_index - len(self.buffer)

    def read_packets(self, start_index: int) -> Iterator[OffsetPacket]:
        """Yield the packets from `start_index`, which must be at least `first_index`."""
        yield from list(self.buffer)[start_index - self.first_index :]
        for offset_packet in self._source:
            self.next_index += 1
            self.buffer.append(offset_packet)
            self._size_bytes += offset_packet[0].size
            while len(self.buffer) > self._max_packets or self._size_bytes > _MAX_HISTORY_BYTES:
                self._size_bytes -= self.buffer.popleft()[0].size
            if self.next_index > start_index:
                yield offset_packet
