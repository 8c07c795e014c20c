"""Audio decoding, downmixing and alignment with the video, and the audio features."""

import av
import numpy as np
import pytest
import soundfile
from scipy import signal
from stored_clips import compute_clip
from synthetic_videos import (
    FRAME_RATE,
    SAMPLE_RATE,
    extract_and_open,
    make_panning_frames,
    make_tone,
    write_video,
)

from vnpipe.pipeline.extractors.audio_images import render_envelope, render_spectrogram
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.audio.samples import (
    read_audio_file_frames,
    read_track_frames,
    split_audio_segments,
)
from vnpipe.pipeline.media.timing.scan import scan_timeline


def find_loud_segments(store, index=0):
    return np.flatnonzero(store.read("envelope", index).mean((1, 2)) > 64).tolist()


def test_envelope_column_spans_its_minimum_to_its_maximum():
    samples = np.zeros((227, 10), np.float32)
    samples[5, :2], samples[9] = (1, -0.5), 7
    image = render_envelope(samples.ravel())
    assert np.flatnonzero(image[:, 0]).tolist() == [113]
    assert np.flatnonzero(image[:, 5]).tolist() == list(range(171))
    assert np.flatnonzero(image[:, 9]).tolist() == [0]


@pytest.mark.parametrize("seconds", [0.1, 20])
def test_spectrogram_of_a_tone_matches_scipy(seconds):
    samples = make_tone(seconds, 0.1, 3000)
    _, power = signal.welch(samples, 48_000, nperseg=1024, scaling="spectrum")
    column = render_spectrogram(samples)[::-1, 100]
    assert column.argmax() == power.argmax()
    assert column.max() == pytest.approx(255 + 2.55 * 10 * np.log10(2 * power.max()), abs=1)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts"])
def test_audio_that_starts_late_and_ends_early_stays_aligned(source, name):
    write_video(source / name, make_panning_frames(100), audio=make_tone(2), audio_start_seconds=1)
    assert find_loud_segments(extract_and_open(source)[1]) == list(range(5, 15))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frames": 50}, range(10, 20)),
        ({"frames": 50, "fit": "center"}, range(10)),
        ({"frames": 50, "fit": "spread"}, range(5, 10)),
        ({"frames": 250}, range(2, 4)),
    ],
)
def test_audio_covers_the_same_time_range_as_the_frames(source, options, expected):
    write_video(
        source / "clip.mp4",
        make_panning_frames(100),
        audio=np.r_[make_tone(1, 0), make_tone(1), make_tone(2, 0)],
    )
    assert find_loud_segments(extract_and_open(source, **options)[1]) == list(expected)


def test_absent_and_silent_audio_are_distinguished_and_have_flat_features(source):
    write_video(source / "absent.mp4", make_panning_frames(25))
    write_video(source / "present.mp4", make_panning_frames(25), audio=make_tone(1))
    write_video(source / "silent.mp4", make_panning_frames(25), audio=make_tone(1, 0))
    _, store = extract_and_open(source, features="envelope,spectrogram")
    assert [clip.audio for clip in store.clips] == ["absent", "present", "silent"]
    for index in 0, 2:
        assert np.flatnonzero(store.read("envelope", index).any(axis=(0, 2))).tolist() == [113]
        assert not store.read("spectrogram", index).any()


def test_stereo_is_as_loud_as_mono(source):
    write_video(source / "1.mkv", make_panning_frames(25), audio=make_tone(1), audio_codec="flac")
    write_video(
        source / "2.mkv",
        make_panning_frames(25),
        audio=np.array([make_tone(1)] * 2),
        audio_codec="flac",
    )
    _, store = extract_and_open(source)
    np.testing.assert_array_equal(store.read("envelope", 0), store.read("envelope", 1))


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg"])
def test_separate_audio_file_is_cut_to_the_time_range(source, extension):
    write_video(source / "clip.mp4", make_panning_frames(100))
    samples = np.r_[make_tone(3, 0, rate=22050), make_tone(1, rate=22050)]
    soundfile.write(source / f"audio.{extension}", samples, 22050)
    (source / "broken.wav").write_text("not audio")
    (source / "list.csv").write_text(
        f"path,start,audio\nclip.mp4,2,audio.{extension}\nclip.mp4,,broken.wav"
    )
    result, store = extract_and_open(source)
    assert "broken.wav cannot be read" in result.failures["clip.mp4"]
    assert store.recipe.frames == 75
    assert find_loud_segments(store) == list(range(7, 13))


def read_mono(frames):
    """Return 0.1 to 0.9 s of the audio."""
    return next(split_audio_segments(frames, 0.1, 0.9, [0, 38_400]))


@pytest.mark.parametrize(
    ("gains", "revision"),
    [
        ([1, 1], 0),
        ([1, -1], 2),
        ([0, 0, 1, 0, 0, 0], 2),  # the center channel
        ([0, 0, 0, 0, 0, 1], 2),
        ([1, -1, 0, 0, 0, 0], 2),
        ([1, 1, 1, 1, 1, 1], 2),
    ],
)
def test_a_tone_keeps_its_level_in_any_channels_and_phase(tmp_path, gains, revision):
    channels = np.float32(gains)[:, None] * make_tone(1, 0.6, 100)
    video = write_video(
        tmp_path / "a.mov", make_panning_frames(25), audio=channels, audio_codec="pcm_s16le"
    )
    soundfile.write(tmp_path / "a.wav", channels.T, SAMPLE_RATE)
    for frames in (
        read_track_frames(video, 0),
        read_audio_file_frames(tmp_path / "a.wav", 0, 0),
    ):
        assert np.abs(read_mono(frames)).max() == pytest.approx(0.6, abs=0.01)
    assert scan_timeline(video).min_revision == revision


def test_uncorrelated_stereo_channels_are_averaged(tmp_path):
    channels = np.random.default_rng(0).uniform(-0.5, 0.5, (2, SAMPLE_RATE)).astype(np.float32)
    video = write_video(
        tmp_path / "a.mov", make_panning_frames(25), audio=channels, audio_codec="pcm_f32le"
    )
    expected = channels.mean(axis=0)[4800:-4800]
    np.testing.assert_array_equal(read_mono(read_track_frames(video, 0)), expected)


@pytest.mark.parametrize(
    ("default_track_level", "track_number", "level"), [(0, 2, 0.6), (0.002, 2, 0.6), (0.2, 1, 0.2)]
)
def test_another_track_replaces_an_inaudible_default_one(
    tmp_path, default_track_level, track_number, level
):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("flac", SAMPLE_RATE, layout="mono") for _ in range(2)]
        streams[0].disposition = av.stream.Disposition.default
        for stream, amplitude in zip(streams, [default_track_level, 0.6], strict=True):
            block = av.AudioFrame.from_ndarray(make_tone(1, amplitude)[None], "fltp", "mono")
            block.sample_rate, block.pts = SAMPLE_RATE, 0
            container.mux([*stream.encode(block), *stream.encode()])
    actual_notices = set()
    samples = read_mono(read_track_frames(tmp_path / "a.mkv", 0, notices=actual_notices))
    assert samples.max() == pytest.approx(level, abs=0.01)
    assert actual_notices == {
        f"audio track {track_number} was read, and not track {3 - track_number}"
    }


@pytest.mark.parametrize("corruption", ["unknown codec", "every packet", "one packet"])
def test_undecodable_audio_is_reported_and_not_recorded_as_silent(tmp_path, corruption):
    path = write_video(
        tmp_path / "a.mkv", make_panning_frames(25), audio=make_tone(1), audio_codec="ac3"
    )
    data = path.read_bytes()
    with av.open(path) as container:
        packets = [bytes(packet) for packet in container.demux(audio=0) if packet.size]
    if corruption == "unknown codec":
        data = data.replace(b"A_AC3", b"A_XYZ")
    else:
        for packet in packets if corruption == "every packet" else packets[10:11]:
            data = data.replace(packet, b"\xff" * len(packet), 1)
    path.write_bytes(data)
    metadata, _ = compute_clip(path, "envelope")
    is_undecodable = corruption != "one packet"
    assert metadata["audio"] == ("absent" if is_undecodable else "present")
    assert metadata.get("notices", ()) == (notices.UNDECODABLE_AUDIO,) * is_undecodable


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_audio_stays_aligned_across_a_gap(tmp_path, name):
    times = np.r_[0:25, 325:350] / FRAME_RATE
    audio = np.r_[make_tone(1, 0), make_tone(11), make_tone(1.5, 0), make_tone(0.5)]
    path = write_video(
        tmp_path / name, make_panning_frames(50), times=times, audio=audio, audio_codec="mp2"
    )
    _, values = compute_clip(path, "envelope")
    assert np.flatnonzero(values.mean((1, 2)) > 64).tolist() == list(range(15, 20))
