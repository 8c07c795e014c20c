"""Writing part of a video to a separate file."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from vnpipe.pipeline.media.audio.samples import SAMPLE_RATE, read_track_frames, split_audio_segments
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.scaling import is_transposed, to_upright_image
from vnpipe.stores.files import open_atomic_writer

_TIME_BASE = Fraction(1, 90_000)


def write_video_segment(source: Path, timeline: Timeline, target: Path) -> None:
    """Write the frames of `timeline` to `target`, as H.264 with mono AAC audio in MP4.

    The frames are re-encoded, because a stream copy could only start at an I-frame.
    """
    decoder, start = VideoDecoder(source), float(timeline.times[0])
    with open_atomic_writer(target) as file, av.open(file, "w", "mp4") as output:
        rate = Fraction(timeline.frame_rate).limit_denominator(1001)
        video = output.add_stream("libx264", rate, {"preset": "veryfast"}, time_base=_TIME_BASE)
        audio = None
        for index, source_frame in enumerate(decoder.decode_frames(timeline)):
            image = to_upright_image(source_frame)
            if index == 0:
                encoder, aspect_ratio = video.codec_context, decoder.sample_aspect_ratio
                # H.264 requires even dimensions.
                encoder.height, encoder.width = (max(2, side // 2 * 2) for side in image.shape[:2])
                encoder.sample_aspect_ratio = (
                    1 / aspect_ratio if is_transposed(source_frame) else aspect_ratio
                )
                if decoder.has_audio:
                    audio = output.add_stream("aac", SAMPLE_RATE, layout="mono")
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = round((timeline.times[index] - start) / _TIME_BASE)
            frame.time_base = _TIME_BASE
            output.mux(video.encode(frame))
        output.mux(video.encode())
        if audio is not None:
            sample_count = round((timeline.end - start) * SAMPLE_RATE)
            edges = [*range(0, sample_count, SAMPLE_RATE), sample_count]
            for samples in split_audio_segments(
                read_track_frames(source, start), start, timeline.end, edges
            ):
                audio_frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
                audio_frame.sample_rate = SAMPLE_RATE
                output.mux(audio.encode(audio_frame))
            output.mux(audio.encode())
