"""A live source as frame sequences: standard input, or a stream that is reconnected when lost."""

import math
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Self

import av
import numpy as np
from av.container import InputContainer

from vnpipe.console import format_count
from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.sources.backlog import Backlog
from vnpipe.detection.sources.clock import StreamClock
from vnpipe.detection.sources.frames import (
    AudioBuffer,
    DecodedFrame,
    Frame,
    FrameSampling,
    FrameSequence,
)
from vnpipe.detection.sources.letterbox import BorderTracker
from vnpipe.detection.sources.streams import STANDARD_INPUT, check_source, open_stream, redact_url
from vnpipe.errors import ClipError, InputError, VnpipeError
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.containers.demuxing import check_frame_size, get_video_stream
from vnpipe.pipeline.media.timing.timestamps import (
    RateLimiter,
    estimate_interval,
    is_mean_rate_above,
)
from vnpipe.pipeline.media.video.source_frame import SourceFrame

VIDEO_TIMEOUT_SECONDS = 15.0  # without a video frame, before a connection counts as lost
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 30.0
_BACKLOG_WINDOWS = 4
_RATE_SAMPLE_FRAMES = 8
_MAX_AUDIO_FRAMES = 10_000  # several minutes of audio


class LiveSource:
    """Receives and decodes frames in a background thread, while its `with` block is active."""

    def __init__(
        self,
        source: str,
        sampling: FrameSampling,
        options: DetectionOptions,
        reduce_frame: Callable[[SourceFrame], SourceFrame] | None = None,
        *,
        decode_only: bool = False,
    ) -> None:
        """`reduce_frame` gives each frame's `source`. Without it, frames have none.

        With `decode_only`, frames have `decoded` instead of `rgb`, and audio is not read.
        """
        check_source(source)
        self._reduce_frame, self._decode_only = reduce_frame, decode_only
        self._source, self._sampling = source, sampling
        self._crop, self._console = options.crop, options.console
        self._is_pipe = source == STANDARD_INPUT
        self._is_file = self._is_pipe and stat.S_ISREG(os.fstat(0).st_mode)
        self._backlog = Backlog(_BACKLOG_WINDOWS * sampling.recipe.fixed_frames)
        self._audio = AudioBuffer(max_frame_count=_MAX_AUDIO_FRAMES)
        self._frame_count = 0
        self._error: Exception | None = None
        self.name = redact_url(source)
        self.clock = StreamClock(options.source_fps, is_network=not self._is_pipe)

    def __enter__(self) -> Self:
        threading.Thread(target=self._run_receiver, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._backlog.close()

    def read_sequences(self) -> Iterator[FrameSequence]:
        """Yield sequences. Each ends at a gap, a lost connection, or a drop from the backlog."""
        for is_end, items in groupby(self._take_items(), lambda item: item is None):
            if not is_end:
                frames = filter(None, items)
                # The rate is measured, because declared rates are unreliable.
                first_frames = list(islice(frames, _RATE_SAMPLE_FRAMES))
                interval = estimate_interval([frame.start for frame in first_frames])
                yield FrameSequence(
                    chain(first_frames, frames), interval or self._sampling.interval, self._audio
                )
        if self._error:
            raise self._error

    def _take_items(self) -> Iterator[Frame | None]:
        """Yield the backlog's frames until it closes, and None at the end of each sequence."""
        timeout_seconds = None
        while True:
            items, dropped_count = self._backlog.take_items(timeout_seconds)
            if dropped_count:
                self._console.print_message(
                    f"Falling behind: dropped {format_count(dropped_count, 'frame')}."
                )
                yield None
            elif not items:
                if self._backlog.is_closed:
                    return
                self._console.print_message(
                    f"Lost {self.name} ({_describe_timeout()}). Waiting for more video."
                )
                yield None
            yield from items
            # The receiver detects the loss of a connection, but has no timeout on a pipe.
            timeout_seconds = VIDEO_TIMEOUT_SECONDS if self._is_pipe and items else None

    def _run_receiver(self) -> None:
        try:
            self._receive_connections()
        except Exception as error:  # raised by `read_sequences`, in the caller's thread
            self._error = error
        self._backlog.close()

    def _receive_connections(self) -> None:
        retry_seconds = _MIN_RETRY_SECONDS
        while not self._backlog.is_closed:
            previous_count, reason = self._frame_count, self._receive_connection()
            if not self._frame_count:
                raise VnpipeError(f"No video came from {self.name}: {reason or 'it ended'}.")
            if self._is_pipe and reason:
                raise VnpipeError(f"Lost {self.name}: {reason}.")
            if self._is_pipe or self._backlog.is_closed:
                return
            self._backlog.finish_sequence()
            retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
            if self._frame_count > previous_count:
                retry_seconds = _MIN_RETRY_SECONDS
            self._console.print_message(
                f"Lost {self.name} ({reason or 'the stream ended'}). "
                f"Reconnecting in {retry_seconds:g} s."
            )
            time.sleep(retry_seconds)

    def _receive_connection(self) -> str | None:
        """Receive frames until the connection ends. Return the reason, unless it ended normally."""
        try:
            with open_stream(self._source, VIDEO_TIMEOUT_SECONDS) as container:
                self._receive_frames(container)
        except av.ExitError, TimeoutError:
            return _describe_timeout()
        except (av.FFmpegError, ConnectionError) as error:
            return str(error.strerror)  # the whole message would quote the URL
        except ClipError as error:
            if not self._frame_count:
                raise InputError(f"{self.name}: {error}.") from None
            return str(error)
        return None

    def _receive_frames(self, container: InputContainer) -> None:
        stream, clock, sampling = get_video_stream(container), self.clock, self._sampling
        clock.start_connection(container, stream)
        if clock.is_rate_assumed:
            self._console.print_message(f"{self.name}: {notices.NO_FRAME_RATE}.")
        border_tracker = BorderTracker(sampling, self._crop)
        for frame in self._decode_video(container, stream):
            check_frame_size(frame.width, frame.height)
            seconds, follows_gap = clock.assign_frame_time(frame)
            is_recropped = border_tracker.update_crop(frame, seconds)
            if follows_gap or is_recropped:  # always true for a connection's first frame
                self._backlog.finish_sequence()
                limiter = RateLimiter(1 / sampling.interval)
            is_too_fast = is_mean_rate_above(clock.interval, sampling.max_fps)
            if limiter.keep_frame(seconds, clock.interval) or not is_too_fast:
                end = seconds + (sampling.interval if is_too_fast else clock.interval)
                decoded = DecodedFrame(frame, border_tracker.scaler)
                queued_frame = self._create_frame(seconds, end, decoded)
                # A file always waits for the scorer. Other sources wait while ahead of real time.
                timeout_seconds = None if self._is_file else clock.get_lead_seconds(seconds)
                self._backlog.put_frame(queued_frame, timeout_seconds)
                self._frame_count += 1

    def _create_frame(self, start: float, end: float, decoded: DecodedFrame) -> Frame:
        if self._decode_only:
            return Frame(start, end, np.empty((3, 0, 0), np.uint8), decoded=decoded)
        source = SourceFrame.from_decoded(start, *decoded)
        reduced_source = self._reduce_frame(source) if self._reduce_frame else None
        return Frame(start, end, source.rgb, source=reduced_source)

    def _decode_video(
        self, container: InputContainer, video_stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        """Yield the video frames, and add the audio frames to the audio buffer."""
        audio_stream = None if self._decode_only else container.streams.best("audio")
        streams = [
            stream for stream in (video_stream, audio_stream) if stream and stream.codec_context
        ]
        deadline = time.monotonic() + VIDEO_TIMEOUT_SECONDS
        for packet in container.demux():  # all streams, so that the deadline is checked often
            if self._backlog.is_closed:
                return
            if packet.stream in streams:
                with suppress(av.FFmpegError):  # a corrupt packet is normal in a stream
                    for frame in packet.decode():
                        if isinstance(frame, av.VideoFrame):
                            yield frame
                            deadline = time.monotonic() + VIDEO_TIMEOUT_SECONDS
                        elif isinstance(frame, av.AudioFrame):
                            timestamp = math.nan if frame.time is None else frame.time
                            self._audio.add_frame((timestamp + self.clock.offset, frame))
            if time.monotonic() > deadline and not self._is_pipe:
                raise TimeoutError


def _describe_timeout() -> str:
    return f"no video for {VIDEO_TIMEOUT_SECONDS:g} s"
