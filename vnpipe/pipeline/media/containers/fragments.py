"""Fragmented MP4, which recorders write so that an interrupted file stays readable."""

import struct
from pathlib import Path


def find_interruption(path: Path) -> int | None:
    """Return the end offset of the last complete fragment, if `path` ends inside the next one."""
    file_size, offset, data_end, is_fragmented = path.stat().st_size, 0, 0, False
    box_type = b""
    with path.open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            return None
        while offset < file_size:
            file.seek(offset)
            size, box_type, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
            size = large_size if size == 1 else size or file_size - offset  # 0: up to the end
            is_fragmented |= box_type == b"moof"
            if not (8 <= size <= file_size - offset and any(box_type)):
                break
            offset += size
            if box_type == b"mdat":
                data_end = offset
    is_incomplete = offset < file_size or box_type == b"moof"
    return data_end if is_fragmented and is_incomplete and data_end else None
