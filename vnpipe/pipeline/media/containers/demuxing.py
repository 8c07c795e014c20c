"""Opening a video file and reading its packets. No other file or URL is ever opened."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer

from vnpipe.errors import ClipError
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.pipeline.limits import MAX_FRAME_PIXELS
from vnpipe.pipeline.media.containers.fragments import find_interruption
from vnpipe.pipeline.media.timing.timestamps import (
    MAX_BACKWARD_STEP_SECONDS,
    MAX_FORWARD_STEP_SECONDS,
)

# Playlists (hls, concat, dash) are excluded, because they would open other files and URLs.
DEMUXERS = (
    "mov,avi,matroska,mpegts,mpeg,mpegvideo,flv,live_flv,asf,ivf,gif,h264,hevc,m4v,obu,av1,"
    "mjpeg,jpeg_pipe,mpjpeg,ogg,mxf,dv,rm,nut,yuv4mpegpipe,dhav,wtv"
)
_OPEN_OPTIONS = {"format_whitelist": DEMUXERS, "protocol_whitelist": "file"}
_AUDIO_ONLY_OPTIONS = {"skip_frame": "all"}  # FFmpeg otherwise decodes frames to probe their format
# FFmpeg synthesizes the timestamps of these, at 25 fps unless the codec's header has a rate.
_RAW_FORMATS = {"h264", "hevc", "m4v", "mpegvideo", "obu", "av1", "mjpeg", "jpeg_pipe", "mpjpeg"}

type OffsetPacket = tuple[av.Packet[Any], float]  # with the seconds to add to its timestamps


def open_input(path: Path, *, audio_only: bool = False) -> InputContainer:
    """Open `path`. The caller closes it, and reads it under `translate_read_errors`."""
    if not path.stat().st_size:
        raise ClipError("the file is empty")
    options = _OPEN_OPTIONS | (_AUDIO_ONLY_OPTIONS if audio_only else {})
    try:
        if end_byte := find_interruption(path):  # FFmpeg rejects a file that ends inside a header
            options |= {"protocol_whitelist": "subfile,file", "end": str(end_byte)}
            return av.open(f"subfile:{path.absolute()}", options=options)
        return av.open(path, options=options)  # as a string, `clip:1.mp4` would be a URL
    except av.FFmpegError as error:
        raise ClipError(f"not a video, or its header is corrupt ({error.strerror})") from None


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Raise FFmpeg's errors inside the block as `ClipError`."""
    try:
        yield
    except av.FFmpegError as error:
        raise ClipError(f"the file is corrupt ({error.strerror})") from None


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open `path` for the duration of the block, under `translate_read_errors`."""
    with translate_read_errors(), open_input(path) as container:
        yield container


def get_video_stream(container: InputContainer) -> av.VideoStream:
    """Return the stream that a player would show, set to decode in one thread."""
    stream = cast(av.VideoStream | None, container.streams.best("video"))
    if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
        raise ClipError("the file has no video stream")
    if stream.codec_context is None:
        raise ClipError("FFmpeg has no decoder for the video stream")
    check_frame_size(stream.codec_context.width, stream.codec_context.height)
    stream.codec_context.thread_count = 1
    return stream


def check_frame_size(width: int, height: int) -> None:
    """Raise `ClipError` if the frame has more than `MAX_FRAME_PIXELS` pixels."""
    if width * height > MAX_FRAME_PIXELS:
        raise ClipError(
            f"the {width}x{height} frames are over the limit of {MAX_FRAME_PIXELS:,} pixels"
        )


def read_packets(container: InputContainer, stream: av.stream.Stream) -> Iterator[av.Packet[Any]]:
    """Yield the packets of `stream`, except the empty ones that would flush a decoder."""
    # Multipart JPEG ends in a boundary with no image after it, which FFmpeg reports as an error.
    is_multipart = get_format_name(container) == "mpjpeg"
    with suppress(av.InvalidDataError) if is_multipart else nullcontext():
        for packet in container.demux(stream):
            send_heartbeat()
            if packet.size:
                yield packet


def get_format_name(container: InputContainer) -> str:
    """Return FFmpeg's first name for the format: `mov` includes MP4, and `matroska` WebM."""
    return container.format.name.partition(",")[0]


def has_timestamps(container: InputContainer) -> bool:
    """Return whether the container stores timestamps. Raw H.264 and Motion JPEG do not."""
    return get_format_name(container) not in _RAW_FORMATS


def get_declared_rate(container: InputContainer, stream: av.VideoStream) -> float | None:
    """Return the frames per second in the codec's header, else in the container's, else None."""
    rates = stream.codec_context.framerate, has_timestamps(container) and stream.average_rate
    return next((float(rate) for rate in rates if rate and rate < 1000), None)


def is_indexed(container: InputContainer) -> bool:
    """Return whether packets and timestamps after a seek equal those of a sequential read."""
    return get_format_name(container) in ("mov", "matroska", "avi")


def is_broadcast(container: InputContainer) -> bool:
    """Return whether the format declares no end and allows clock resets, as MPEG-TS does."""
    return av.format.Flags.ts_discont in av.format.Flags(container.format.flags)


def read_offset_packets(
    container: InputContainer, stream: av.stream.Stream
) -> Iterator[OffsetPacket]:
    """Yield each packet with the offset that undoes clock resets and isolated corrupt timestamps.

    A forward jump that the next packet confirms is a gap in the recording, and is kept.
    """
    if not is_broadcast(container):
        yield from zip(read_packets(container, stream), repeat(0.0))
        return
    time_base, offset, previous_seconds, interval = float(stream.time_base or 0), 0.0, math.nan, 0.0
    for packet, next_packet in pairwise(chain(read_packets(container, stream), [None])):
        assert packet is not None
        if packet.dts is not None:
            seconds = packet.dts * time_base
            step, previous_seconds = seconds - previous_seconds, seconds
            is_confirmed = next_packet is not None and (
                next_packet.dts is None
                or next_packet.dts * time_base > seconds - MAX_BACKWARD_STEP_SECONDS
            )
            is_outlier = step > MAX_FORWARD_STEP_SECONDS and not is_confirmed
            if step < -MAX_BACKWARD_STEP_SECONDS or is_outlier:
                offset += interval - step
            elif 0 < step <= MAX_FORWARD_STEP_SECONDS:
                interval = step
        yield packet, offset
