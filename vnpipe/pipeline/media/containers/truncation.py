"""Detecting a file that ends before the end that its container declares.

FFmpeg reads such a file without an error, and frame counts and durations in headers are often
wrong. Sizes in bytes are reliable, so those are compared wherever a format declares one.
"""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from vnpipe.errors import ClipError
from vnpipe.pipeline.media.containers.demuxing import get_format_name, is_broadcast

_PROBE_BYTES = 4096
_AVI_TOLERANCE_BYTES = 8  # some writers count the RIFF header in its own size
_ASF_FILE_PROPERTIES_ID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")


def _read_mp4_size(_file: BinaryIO, container: InputContainer) -> int:
    indexes = [stream.index_entries for stream in container.streams]
    return max((index[-1].pos + index[-1].size for index in indexes if len(index)), default=0)


def _read_avi_size(file: BinaryIO, _container: InputContainer) -> int:
    end = 0
    while (header := file.read(8))[:4] == b"RIFF":  # a large AVI has several RIFF chunks
        size = int.from_bytes(header[4:], "little")
        if size == 0xFFFFFFFF:  # written to a pipe
            return 0
        end = file.seek(end + 8 + size + size % 2)
    return end - _AVI_TOLERANCE_BYTES


def _read_matroska_size(file: BinaryIO, _container: InputContainer) -> int:
    header, segment_id, segment = file.read(_PROBE_BYTES).partition(_MATROSKA_SEGMENT_ID)
    if not segment:
        return 0
    width = 9 - segment[0].bit_length()  # the leading zeros of an EBML integer give its width
    unknown_size = (1 << 7 * width) - 1
    size = int.from_bytes(segment[:width]) & unknown_size
    return 0 if size == unknown_size else len(header + segment_id) + width + size


def _read_asf_size(file: BinaryIO, _container: InputContainer) -> int:
    _, _, properties = file.read(16 * _PROBE_BYTES).partition(_ASF_FILE_PROPERTIES_ID)
    is_live = len(properties) <= 72 or properties[72] & 1
    return 0 if is_live else int.from_bytes(properties[24:32], "little")


def _read_flv_size(file: BinaryIO, _container: InputContainer) -> int:
    match = re.search(b"\x00\x08filesize\x00(.{8})", file.read(_PROBE_BYTES), re.DOTALL)
    return int(struct.unpack(">d", match[1])[0]) if match else 0


# Each returns the declared file size in bytes, or 0 if the file declares none.
_SIZE_READERS: dict[str, Callable[[BinaryIO, InputContainer], int]] = {
    "mov": _read_mp4_size,
    "avi": _read_avi_size,
    "matroska": _read_matroska_size,
    "asf": _read_asf_size,
    "flv": _read_flv_size,
}
_DURATION_ONLY_FORMATS = {"ivf", "mxf", "rm"}


def check_truncation(
    path: Path,
    container: InputContainer,
    last_packet: av.Packet[Any],
    codec_name: str,
    duration_seconds: float,
) -> None:
    """Raise `ClipError` if the file is truncated. Its video has been read up to `last_packet`."""
    format_name, size = get_format_name(container), path.stat().st_size
    with path.open("rb") as file:
        read_size = _SIZE_READERS.get(format_name)
        declared_size = read_size(file, container) if read_size else 0
        file.seek(max(0, size - _PROBE_BYTES))
        ends_in_zeros = not any(file.read()) and codec_name != "rawvideo"
    if size < declared_size:
        raise ClipError(f"the file is truncated: it has {size:,} of about {declared_size:,} bytes")
    if is_broadcast(container):
        return
    if last_packet.is_corrupt:
        raise ClipError("the file is truncated inside a frame")

    declared_seconds = (container.duration or 0) / av.time_base
    ends_early = duration_seconds < 0.95 * declared_seconds - 0.1
    if ends_in_zeros and (ends_early or not any(bytes(last_packet))):
        raise ClipError("the file is truncated: it ends in zeros, as an unfinished download does")
    if ends_early and format_name in _DURATION_ONLY_FORMATS:
        raise ClipError(
            f"the file is truncated: it has {duration_seconds:.1f} of {declared_seconds:.1f} s"
        )
