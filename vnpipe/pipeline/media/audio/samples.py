"""A clip's audio as mono samples, aligned with the video's timestamps."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from pathlib import Path

import av
import numpy as np

from vnpipe.errors import ClipError
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.pipeline.media.audio.downmix import Downmixer, Samples, get_channel_view
from vnpipe.pipeline.media.audio.tracks import AudioReader, TimedAudioFrame
from vnpipe.pipeline.media.containers.readers import open_reader
from vnpipe.pipeline.media.timing.timeline import Gap

__all__ = [
    "LEAD_IN_SECONDS",
    "SAMPLE_RATE",
    "Samples",
    "TimedAudioFrame",
    "read_audio_file_frames",
    "read_track_frames",
    "split_audio_segments",
]

SAMPLE_RATE = 48_000

LEAD_IN_SECONDS = 1  # decoders and the resampler need some audio before the first sample to keep
_JITTER_SAMPLES = SAMPLE_RATE // 50

type _Block = tuple[int, Samples]  # the index of the first sample, and the samples


def read_track_frames(
    path: Path, start: float, *, notices: set[str] | None = None, keep_open: bool = False
) -> Iterator[TimedAudioFrame]:
    """Yield a video's audio from `LEAD_IN_SECONDS` before `start`, and add to `notices`."""
    if path.is_dir():
        return
    with open_reader(AudioReader, path, keep_open=keep_open) as reader:
        yield from reader.read_frames(
            start - LEAD_IN_SECONDS, set() if notices is None else notices
        )


def read_audio_file_frames(path: Path, start: float, origin: float) -> Iterator[TimedAudioFrame]:
    """Yield a separate audio file from `LEAD_IN_SECONDS` before `start`.

    The file's first sample plays at `origin`. Both times are seconds on the video's clock.
    """
    import soundfile

    try:
        with path.open("rb") as raw_file, soundfile.SoundFile(raw_file) as file:
            rate = file.samplerate
            offset = min(file.frames, max(0, round((start - origin - LEAD_IN_SECONDS) * rate)))
            file.seek(offset)
            seconds, downmixer = origin + offset / rate, Downmixer(file.channels, rate)
            for block in file.blocks(rate, dtype="float32", always_2d=True):
                send_heartbeat()
                frame = av.AudioFrame.from_ndarray(downmixer.mix_block(block)[None], "flt", "mono")
                frame.sample_rate = rate
                yield seconds, frame
                seconds = math.nan
    except soundfile.LibsndfileError as error:
        raise ClipError(
            f"the audio file {path.name} cannot be read ({error.error_string})"
        ) from None


def split_audio_segments(
    frames: Iterable[TimedAudioFrame],
    start: float,
    end: float,
    edges: Sequence[int],
    gaps: Sequence[Gap] = (),
) -> Iterator[Samples]:
    """Yield the samples between each two of `edges`, which count samples from `start` seconds.

    Samples from `end` on are zero. `gaps` are omitted, and count toward neither `end` nor `edges`.
    """
    blocks = _resample_frames(frames, start)
    if gaps:
        blocks = _remove_gaps(blocks, gaps, start)
    end_index = round((end - start) * SAMPLE_RATE)
    block = next(blocks, None)
    for left, right in pairwise(edges):
        segment = np.zeros(right - left, np.float32)
        while block is not None and block[0] < min(right, end_index):
            offset, samples = block
            low, high = max(offset, left), min(offset + len(samples), right, end_index)
            if low < high:
                segment[low - left : high - left] = samples[low - offset : high - offset]
            if offset + len(samples) > right:
                break
            block = next(blocks, None)
        yield segment if np.isfinite(segment).all() else np.nan_to_num(segment, posinf=1, neginf=-1)


def _resample_frames(frames: Iterable[TimedAudioFrame], start: float) -> Iterator[_Block]:
    """Yield mono blocks at `SAMPLE_RATE`. Sample index 0 is at `start` seconds."""
    cursor = None
    # A resampler accepts only one input format, so each run of frames needs a new one.
    for (*_, channel_count), run in groupby(frames, _get_frame_format):
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        downmixer = Downmixer(channel_count, SAMPLE_RATE)
        for seconds, frame in chain(run, [(math.nan, None)]):
            if not math.isnan(seconds):
                sample_index = round((seconds - start) * SAMPLE_RATE)
                if cursor is None or abs(sample_index - cursor) > _JITTER_SAMPLES:
                    cursor = sample_index
            for block in resampler.resample(frame):
                yield cursor or 0, downmixer.mix_block(get_channel_view(block))
                cursor = (cursor or 0) + block.samples


def _get_frame_format(timed_frame: TimedAudioFrame) -> tuple[str, str, int, int]:
    _, frame = timed_frame
    return frame.format.name, frame.layout.name, frame.sample_rate, frame.layout.nb_channels


def _remove_gaps(blocks: Iterable[_Block], gaps: Sequence[Gap], start: float) -> Iterator[_Block]:
    """Drop the samples inside `gaps`, and shift later ones earlier by each gap's length."""
    gap_starts = [round((gap.start - start) * SAMPLE_RATE) for gap in gaps]
    gap_ends = [round((gap.end - start) * SAMPLE_RATE) for gap in gaps]
    removed_counts = np.cumsum([0, *np.subtract(gap_ends, gap_starts)]).tolist()
    for offset, samples in blocks:
        stop = offset + len(samples)
        for run in range(bisect_right(gap_starts, offset), bisect_right(gap_ends, stop) + 1):
            low = max(offset, gap_ends[run - 1]) if run else offset
            high = min(stop, gap_starts[run]) if run < len(gaps) else stop
            yield low - removed_counts[run], samples[low - offset : high - offset]
