"""Choosing and decoding the audio track of a video file."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vnpipe.pipeline.media.audio.downmix import Downmixer
from vnpipe.pipeline.media.containers.demuxing import (
    OffsetPacket,
    is_indexed,
    open_input,
    read_offset_packets,
)
from vnpipe.pipeline.media.containers.readers import PacketHistory
from vnpipe.pipeline.media.notices import IGNORED_AUDIO_TRACKS, UNDECODABLE_AUDIO

# The frame's start in seconds, or NaN if it directly follows the previous frame.
TimedAudioFrame = tuple[float, av.AudioFrame]

_SEEK_MARGIN_SECONDS = 15  # muxers interleave audio and video only approximately
_MIN_AUDIBLE_PEAK = 0.01  # -40 dB
_PHASE_SAMPLE_PACKETS = 3
_MIN_REPORTED_ERRORS, _MIN_REPORTED_ERROR_FRACTION = 4, 0.1  # a few corrupt packets are common


class AudioReader:
    """An open file's audio: the default track, unless it is inaudible and another is louder."""

    def __init__(self, path: Path, keep_history: bool) -> None:
        self._path, self._keep_history = path, keep_history
        self._container = open_input(path, audio_only=True)
        self._track_count = len(self._container.streams.audio)
        self._track_index = _choose_track(path, self._container)
        self._history: PacketHistory | None = None
        self._is_from_start = True  # whether the history's packet 0 is the track's first

    def close(self) -> None:
        self._container.close()

    def read_frames(self, start: float, notices: set[str]) -> Iterator[TimedAudioFrame]:
        """Yield the frames that end after `start` seconds, and add to `notices`."""
        if (track_index := self._track_index) is None:
            if self._track_count:
                notices.add(UNDECODABLE_AUDIO)
            return
        if self._track_count > 1:
            ignored = [str(index + 1) for index in range(self._track_count) if index != track_index]
            notices.add(
                IGNORED_AUDIO_TRACKS.format(used=track_index + 1, ignored=", ".join(ignored))
            )
        history = self._prepare_packets(start, track_index)
        packets = (
            offset_packet
            for offset_packet in history.read_packets(history.first_index)
            if not _get_end_seconds(offset_packet) < start  # also true for NaN
        )
        yield from _decode_packets(self._container.streams.audio[track_index], packets, notices)

    def _prepare_packets(self, start: float, track_index: int) -> PacketHistory:
        """Return a history with every packet from `start` on, reading as few others as possible."""
        can_seek = is_indexed(self._container) and start > 2 * _SEEK_MARGIN_SECONDS
        if (history := self._history) and history.buffer:
            oldest_end, newest_end = (_get_end_seconds(history.buffer[index]) for index in (0, -1))
            covers_start = oldest_end < start or (self._is_from_start and not history.first_index)
            if covers_start and not (can_seek and start - newest_end > 2 * _SEEK_MARGIN_SECONDS):
                return history
        self._is_from_start = not (can_seek and self._seek_container(start - _SEEK_MARGIN_SECONDS))
        if history and self._is_from_start:
            self._container.close()
            self._container = open_input(self._path, audio_only=True)
        packets = read_offset_packets(self._container, self._container.streams.audio[track_index])
        self._history = PacketHistory(packets, self._keep_history)
        return self._history

    def _seek_container(self, seconds: float) -> bool:
        try:
            self._container.seek(round(seconds * av.time_base))
        except av.FFmpegError:
            return False
        return True


def has_simple_audio(container: InputContainer) -> bool:
    """Return whether there is at most one track, which is mono or in-phase stereo.

    The phase is estimated from a few packets in the middle, so this moves the read position.
    """
    if not (tracks := container.streams.audio):
        return True
    if len(tracks) > 1 or tracks[0].codec_context is None or tracks[0].codec_context.channels > 2:
        return False
    if tracks[0].codec_context.channels < 2:
        return True
    downmixer = Downmixer(2, tracks[0].codec_context.sample_rate or 1)
    with suppress(av.FFmpegError):
        container.seek((container.start_time or 0) + (container.duration or 0) // 2, any_frame=True)
        packets = islice(read_offset_packets(container, tracks[0]), _PHASE_SAMPLE_PACKETS)
        for _, frame in _decode_packets(tracks[0], packets, set()):
            if frame.layout.nb_channels == 2:
                downmixer.mix_block(_convert_to_floats(frame))
    return not downmixer.has_opposite_phase


def _choose_track(path: Path, container: InputContainer) -> int | None:
    """Return an index into the audio streams, or None if FFmpeg can decode none of them."""
    streams, default_stream = container.streams.audio, container.streams.best("audio")
    indices = [index for index, stream in enumerate(streams) if stream.codec_context is not None]
    indices.sort(key=lambda index: streams[index] is not default_stream)
    if len(indices) < 2:
        return next(iter(indices), None)
    peaks = {}
    for index in indices:
        peaks[index] = _measure_peak(path, index)
        if peaks[index] >= _MIN_AUDIBLE_PEAK:
            break
    return max(peaks, key=peaks.__getitem__)


def _measure_peak(path: Path, track_index: int) -> float:
    """Return the track's largest amplitude, or the first that reaches `_MIN_AUDIBLE_PEAK`."""
    peak = -math.inf
    with open_input(path, audio_only=True) as container:
        stream = container.streams.audio[track_index]
        for _, frame in _decode_packets(stream, read_offset_packets(container, stream), set()):
            peak = max(peak, float(np.abs(_convert_to_floats(frame)).max(initial=0)))
            if peak >= _MIN_AUDIBLE_PEAK:
                break
    return peak


def _convert_to_floats(frame: av.AudioFrame) -> NDArray[np.float32]:
    """Return an array (samples, channels) from -1 to 1. A resampler would be slow to create."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    full_scale = 2.0 ** (frame.format.bits - 1)
    return np.asarray(values / full_scale - (values.dtype.kind == "u"), np.float32)


def _get_end_seconds(offset_packet: OffsetPacket) -> float:
    """Return the packet's end time, or NaN if it has no timestamp."""
    packet, offset = offset_packet
    if packet.pts is None:
        return math.nan
    return (packet.pts + (packet.duration or 0)) * float(packet.time_base or 0) + offset


def _decode_packets(
    stream: av.AudioStream, packets: Iterable[OffsetPacket], notices: set[str]
) -> Iterator[TimedAudioFrame]:
    """Yield the frames that decode. Corrupt packets are skipped, which leaves silence."""
    time_base, offset, error_count = float(stream.time_base or 0), 0.0, 0
    with _open_decoder(stream) as decoder:
        for index, offset_packet in enumerate(chain(packets, [None])):
            packet, offset = offset_packet or (None, offset)
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                error_count += 1
                if error_count >= max(_MIN_REPORTED_ERRORS, _MIN_REPORTED_ERROR_FRACTION * index):
                    notices.add(UNDECODABLE_AUDIO)
                continue
            for frame in frames:
                yield (math.nan if frame.pts is None else frame.pts) * time_base + offset, frame


@contextmanager
def _open_decoder(stream: av.AudioStream) -> Iterator[av.AudioCodecContext]:
    """Yield an unused decoder. Flushing a used one does not reset AAC's noise generator."""
    if not stream.codec_context.is_open:
        yield stream.codec_context
        return
    # This is PyAV's only way to copy all of a stream's codec parameters.
    with av.open(io.BytesIO(), "w", "null") as output:
        decoder = output.add_stream_from_template(stream, opaque=True).codec_context
        decoder.pkt_timebase = stream.codec_context.pkt_timebase
        yield decoder
