"""Decoding the frames of a timeline."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
from av.video.frame import PictureType

from vnpipe.errors import ClipError
from vnpipe.pipeline.media.containers.demuxing import (
    check_frame_size,
    get_video_stream,
    open_input,
    read_offset_packets,
)
from vnpipe.pipeline.media.containers.readers import PacketHistory, open_reader
from vnpipe.pipeline.media.timing.timeline import Keyframe, Timeline, find_preceding_keyframe
from vnpipe.pipeline.media.video.images import ImageReader
from vnpipe.pipeline.media.video.scaling import FrameScaler, RgbFrame

_MIN_SEEK_PACKETS = 256  # a shorter distance is as fast to read sequentially


class FramesMissingError(ClipError):
    """The decoder produced fewer frames than the timeline has."""


class VideoDecoder:
    """Decodes a video file or a directory of frames. Decoding sets the public attributes.

    With `keep_open`, the file stays open for this process's next decoder that also sets it.
    """

    def __init__(self, path: Path, *, keep_open: bool = False) -> None:
        self._path, self._keep_open = path, keep_open
        self.concealed_frames = 0
        self.has_audio = False
        self.sample_aspect_ratio = Fraction(1)

    def decode_rgb(self, timeline: Timeline, scaler: FrameScaler) -> Iterator[RgbFrame]:
        """Yield each frame of `timeline` as scaled RGB (3, size, size)."""
        return map(scaler, self.decode_frames(timeline))

    def decode_frames(self, timeline: Timeline) -> Iterator[av.VideoFrame]:
        """Yield each frame of `timeline`, decoding as few others as its I-frames allow."""
        frame_indices = timeline.frame_indices.tolist()
        if self._path.is_dir():
            with open_reader(ImageReader, self._path, keep_open=self._keep_open) as image_reader:
                yield from map(image_reader.read_frame, frame_indices)
            return
        with open_reader(_VideoReader, self._path, keep_open=self._keep_open) as reader:
            self.has_audio, self.sample_aspect_ratio = reader.has_audio, reader.sample_aspect_ratio
            for frame in reader.read_frames(frame_indices, timeline.keyframes):
                self.concealed_frames = reader.concealed_frames
                yield frame

    def count_frames(self, keyframe: Keyframe) -> int:
        """Return the number of frames that decode from `keyframe` to the end."""
        with open_reader(_VideoReader, self._path, keep_open=False) as reader:
            return sum(1 for _ in reader.decode_from_keyframe(keyframe))


class _VideoReader:
    """An open file's video stream, and the position that decoding has reached."""

    def __init__(self, path: Path, keep_history: bool) -> None:
        self._path, self._keep_history = path, keep_history
        self._open_file()
        self.has_audio = bool(self._container.streams.audio)
        ratio = self._stream.sample_aspect_ratio
        self.sample_aspect_ratio = (
            Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)
        )
        self.concealed_frames = 0
        self._has_invalid_keyframes = False
        # The keyframe from which all frames so far were decoded without a seek, if there is one.
        self._start_keyframe: Keyframe | None = None
        self._indexed_frames: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._next_frame_index = 0

    def _open_file(self) -> None:
        self._container = open_input(self._path)
        self._stream = get_video_stream(self._container)
        packets = read_offset_packets(self._container, self._stream)
        self._history = PacketHistory(packets, self._keep_history)

    def close(self) -> None:
        self._indexed_frames = iter(())  # breaks a reference cycle that holds the decoder's memory
        self._container.close()

    def read_frames(
        self, frame_indices: list[int], keyframes: Sequence[Keyframe]
    ) -> Iterator[av.VideoFrame]:
        """Yield the frames at ascending `frame_indices`, exactly as a newly opened reader would."""
        if self._has_invalid_keyframes:
            keyframes = keyframes[:1]
        is_first = True
        for frame_index in frame_indices:
            keyframe = keyframes[find_preceding_keyframe(keyframes, frame_index)]
            frame = self._read_frame(frame_index, keyframe, is_first)
            if frame is None and len(keyframes) > 1:  # a keyframe flag or the index was wrong
                self._has_invalid_keyframes, keyframes = True, keyframes[:1]
                self._start_keyframe = None
                frame = self._read_frame(frame_index, keyframes[0], is_first=True)
            if frame is None:
                raise FramesMissingError("the video decodes to fewer frames than it has packets")
            is_first = False
            yield frame

    def _read_frame(
        self, frame_index: int, keyframe: Keyframe, is_first: bool
    ) -> av.VideoFrame | None:
        """Decode up to `frame_index`, restarting at `keyframe` if needed. None if it is missing."""
        if is_first:
            must_restart = keyframe != self._start_keyframe or frame_index < self._next_frame_index
        else:
            must_restart = keyframe.packet_index > self._history.next_index
        if must_restart:
            self._start_keyframe = keyframe if is_first else None
            self.concealed_frames = 0 if is_first else self.concealed_frames
            frames = self.decode_from_keyframe(keyframe)
            self._indexed_frames = enumerate(frames, start=keyframe.frame_index)
        self._next_frame_index = frame_index + 1
        return next((frame for index, frame in self._indexed_frames if index == frame_index), None)

    def decode_from_keyframe(self, keyframe: Keyframe) -> Iterator[av.VideoFrame]:
        """Yield frames in display order; none if a later `keyframe` is not an intact I-frame."""
        if not self._prepare_packets(keyframe):
            return
        decoder, is_first = self._stream.codec_context, True
        if decoder.is_open:
            decoder.flush_buffers()
        for packet, _ in chain(self._history.read_packets(keyframe.packet_index), [(None, 0)]):
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                self.concealed_frames += 1
                continue
            for frame in frames:
                if is_first:
                    if _is_leading_frame(frame, keyframe):
                        continue  # this frame references frames before the keyframe
                    if keyframe.frame_index and not _is_intact_i_frame(frame, keyframe):
                        return
                    is_first = False
                check_frame_size(frame.width, frame.height)
                self.concealed_frames += frame.is_corrupt
                yield frame

    def _prepare_packets(self, keyframe: Keyframe) -> bool:
        """Make the keyframe's packet readable from the history. False if the index is wrong."""
        is_behind = keyframe.packet_index < self._history.first_index
        is_far_ahead = keyframe.packet_index - self._history.next_index > _MIN_SEEK_PACKETS
        if keyframe.seek_position and (is_behind or is_far_ahead):
            return self._seek_container(keyframe.packet_index, *keyframe.seek_position)
        if is_behind:
            self._container.close()
            self._open_file()
        return True

    def _seek_container(self, packet_index: int, timestamp: int, byte_offset: int) -> bool:
        """Seek to `timestamp`, and return whether the packet at `byte_offset` was reached."""
        head = []
        packets = read_offset_packets(self._container, self._stream)
        with suppress(av.FFmpegError):
            self._container.seek(timestamp, stream=self._stream)
            from_offset = dropwhile(lambda item: (item[0].pos or 0) < byte_offset, packets)
            head = list(islice(from_offset, 1))
        self._history = PacketHistory(chain(head, packets), self._keep_history, packet_index)
        return [packet.pos for packet, _ in head] == [byte_offset]


def _is_leading_frame(frame: av.VideoFrame, keyframe: Keyframe) -> bool:
    """Return whether `frame` is displayed before `keyframe`, as in an open GOP."""
    return keyframe.pts is not None and frame.pts is not None and frame.pts < keyframe.pts


def _is_intact_i_frame(frame: av.VideoFrame, keyframe: Keyframe) -> bool:
    """Return whether `frame` is `keyframe`, and an I-frame. Intra refresh flags P-frames too."""
    has_expected_pts = keyframe.pts in (None, frame.pts)
    return has_expected_pts and frame.pict_type == PictureType.I and not frame.is_corrupt
