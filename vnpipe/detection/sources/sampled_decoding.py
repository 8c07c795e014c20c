"""Decoding some frames of a whole video: faster than `VideoDecoder`, with the same pixels."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vnpipe.pipeline.media.containers.demuxing import (
    check_frame_size,
    get_video_stream,
    open_input,
    read_offset_packets,
)
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder


def decode_sampled_frames(
    path: Path, timeline: Timeline, positions: NDArray[np.intp], thread_count: int
) -> Iterator[av.VideoFrame]:
    """Yield the frames at the ascending `positions` of a whole video's `timeline`.

    From the first corrupt frame or irregular timestamp on, `VideoDecoder` decodes them.
    """
    frame_count = 0
    if timeline.keyframes[0].pts is not None:
        with suppress(av.FFmpegError), open_input(path) as container:
            for frame in _decode_by_timestamp(container, timeline, positions, thread_count):
                yield frame
                frame_count += 1
    if frame_count < len(positions):
        yield from VideoDecoder(path).decode_frames(timeline.select_frames(positions[frame_count:]))


def _decode_by_timestamp(
    container: InputContainer, timeline: Timeline, positions: NDArray[np.intp], thread_count: int
) -> Iterator[av.VideoFrame]:
    """Yield a prefix of the frames, with frame threads and without unneeded non-reference frames.

    `VideoDecoder` identifies frames by counting them, so it can skip none.
    """
    stream = get_video_stream(container)
    decoder, time_base = stream.codec_context, float(stream.time_base or 0)
    if decoder.codec.name not in ("h264", "hevc"):
        return
    decoder.thread_count, decoder.thread_type = thread_count, "FRAME"
    can_skip = decoder.codec.name == "h264"  # in HEVC, a higher sub-layer may reference such frames
    is_sampled = np.zeros(len(timeline), bool)
    is_sampled[positions] = True
    expected_positions = iter(positions)
    positions_by_pts: dict[int | None, int] = {}  # of the sampled frames inside the decoder
    packets = read_offset_packets(container, stream)
    first_packet_index = timeline.keyframes[0].packet_index
    for packet, offset in chain(islice(packets, first_packet_index, None), [(None, 0.0)]):
        if packet is not None:
            seconds = (packet.pts or 0) * time_base + offset
            is_needed = False
            if seconds >= timeline.origin and not packet.is_discard:
                position = int(timeline.times.searchsorted(seconds))
                if position == len(timeline) or timeline.times[position] != seconds:
                    return
                if is_needed := bool(is_sampled[position]):
                    positions_by_pts[packet.pts] = position
            decoder.skip_frame = "NONREF" if can_skip and not is_needed else "DEFAULT"
        for frame in decoder.decode(packet):
            check_frame_size(frame.width, frame.height)
            if frame.is_corrupt:
                return
            if frame.pts in positions_by_pts:
                if positions_by_pts.pop(frame.pts) != next(expected_positions, None):
                    return
                yield frame
