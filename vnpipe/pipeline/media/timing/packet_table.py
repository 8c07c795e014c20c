"""A table with one row of timestamps and flags for each packet of a video stream."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vnpipe.errors import ClipError
from vnpipe.pipeline.limits import MAX_SOURCE_FRAMES
from vnpipe.pipeline.media.containers.demuxing import read_offset_packets

_COLUMNS = "pts", "dts", "pos", "offset", "is_keyframe", "is_discarded", "size"
_ROW_DTYPE = np.dtype([(name, "f8") for name in _COLUMNS])
_START_CODE = re.compile(b"\0\0\1(.)", re.DOTALL)
_NON_IDR_SLICE, _IDR_SLICE = 1, 5  # H.264 NAL unit types


@dataclass(frozen=True)
class PacketTable:
    rows: NDArray[np.void]  # in decoding order; NaN where a packet lacks a value
    last_packet: av.Packet[Any]
    has_recovery_points: bool  # H.264 packets flagged as keyframes but not IDR, as in intra refresh


def read_packet_table(container: InputContainer, stream: av.VideoStream) -> PacketTable:
    """Demux all of `stream` without decoding it."""
    values, last_packet, has_recovery_points = array("d"), None, False
    is_h264, extradata = stream.codec_context.name == "h264", stream.codec_context.extradata
    for index, (packet, offset) in enumerate(read_offset_packets(container, stream)):
        if index >= MAX_SOURCE_FRAMES:
            raise ClipError(f"the video has more than the limit of {MAX_SOURCE_FRAMES:,} frames")
        optional_values = (
            math.nan if value is None else value for value in (packet.pts, packet.dts, packet.pos)
        )
        values.extend(
            (*optional_values, offset, packet.is_keyframe, packet.is_discard, packet.size)
        )
        if is_h264 and index and packet.is_keyframe and not has_recovery_points:
            has_recovery_points = not _is_idr_frame(memoryview(packet), extradata or b"")
        last_packet = packet
    if last_packet is None:
        raise ClipError("the video stream has no frames")
    return PacketTable(np.frombuffer(values, _ROW_DTYPE), last_packet, has_recovery_points)


def _is_idr_frame(data: memoryview, extradata: bytes) -> bool:
    nal_types = (header & 0x1F for header in _read_nal_headers(data, extradata))
    slice_types = (nal_type for nal_type in nal_types if nal_type in (_NON_IDR_SLICE, _IDR_SLICE))
    return next(slice_types, None) == _IDR_SLICE


def _read_nal_headers(data: memoryview, extradata: bytes) -> Iterator[int]:
    """Yield each NAL unit's first byte. A unit follows its length (MP4) or a start code."""
    if len(extradata) < 5 or extradata[0] != 1:
        yield from (match[1][0] for match in _START_CODE.finditer(data))
        return
    position, length_bytes = 0, (extradata[4] & 3) + 1
    while (start := position + length_bytes) < len(data):
        yield data[start]
        position = start + int.from_bytes(data[position:start])
