"""Color, aspect ratio and black bars."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from stored_clips import compute_clip
from synthetic_videos import extract_and_open, make_panning_frames, make_texture, write_video

from vnpipe.detection.sources.frames import FrameSampling
from vnpipe.detection.sources.letterbox import create_file_scaler
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.cutting import write_video_segment
from vnpipe.pipeline.media.timing.scan import scan_timeline
from vnpipe.pipeline.media.video.borders import detect_content_crop, find_content_crop
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.margins import Margins, MarginScaler, measure_margins
from vnpipe.pipeline.media.video.scaling import Crop

PQ, HLG = 16, 18
BT709_TO_BT2020 = np.array(  # ITU-R BT.2087
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)


def configure_encoder(_container, video, **settings):
    for name, value in settings.items():
        setattr(video.codec_context, name, value)


def write_hdr_video(path, nits, transfer):
    """Encode BT.709 light (H, W, 3) with the forward functions of ITU-R BT.2100."""
    light = nits @ BT709_TO_BT2020.T
    if transfer == PQ:
        power = (light / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        luminance = light @ [0.2627, 0.678, 0.0593] / 1000
        scene = light / 1000 * luminance[..., None] ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    frame = av.VideoFrame.from_ndarray(np.uint16(signal.clip(0, 1) * 65535), "rgb48le")
    frame = frame.reformat(format="yuv444p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 25, {"qp": "1"}, pix_fmt="yuv444p10le")
        tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
        configure_encoder(container, video, width=frame.width, height=frame.height, **tags)
        container.mux([*video.encode(frame), *video.encode()])
    return path


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_is_stored_as_its_sdr_original_and_keeps_its_highlights(tmp_path, transfer):
    original = 40 + make_texture(32, 32) * 0.6
    nits = 203 * (original / 255) ** 2.4
    nits[:4] = np.repeat([203, 300, 500, 1000], 8)[:, None]
    path = write_hdr_video(tmp_path / "a.mp4", nits, transfer)
    metadata, values = compute_clip(path)
    stored = values[0].transpose(1, 2, 0)
    assert np.abs(stored - original)[4:].mean() < 2
    highlights = stored[1, 4::8, 1].astype(int)
    assert highlights[0] > 220
    assert (np.diff(highlights) > 0).all()
    assert (metadata["notices"], scan_timeline(path).min_revision) == ((notices.TONE_MAPPED,), 2)


@pytest.mark.parametrize("matrix", ["YCgCo", "bt2020c", "ICtCp", "chroma-derived-nc"])
def test_unsupported_color_matrix_is_approximated(tmp_path, matrix):
    frames = [
        np.repeat(frame[..., :1], 3, axis=2) for frame in make_panning_frames(25, size=(32, 32))
    ]
    options = {"x264-params": f"colormatrix={matrix}"}
    path = write_video(tmp_path / "a.mp4", frames, options=options)
    metadata, values = compute_clip(path)
    assert np.abs(values.transpose(0, 2, 3, 1) - np.array(frames, int)).mean() < 3
    assert metadata["notices"] == (notices.APPROXIMATE_COLORS,)
    write_video_segment(path, scan_timeline(path), tmp_path / "cut.mp4")
    assert len(scan_timeline(tmp_path / "cut.mp4")) == 25


@pytest.mark.parametrize(("degrees", "expected"), [(0, 16 / 9), (90, 9 / 16)])
def test_segment_of_anamorphic_video_keeps_its_aspect_ratio(tmp_path, degrees, expected):
    def configure_stream(_container, video):
        video.codec_context.sample_aspect_ratio = Fraction(4, 3)
        video.set_display_rotation(degrees)

    path = write_video(
        tmp_path / "a.mp4", make_panning_frames(5, size=(48, 64)), configure_stream=configure_stream
    )
    write_video_segment(path, scan_timeline(path), tmp_path / "cut.mp4")
    with av.open(tmp_path / "cut.mp4") as cut:
        assert float(cut.streams.video[0].display_aspect_ratio) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (5, 7)])
def test_a_tiny_video_can_be_cut(tmp_path, shape):
    frames = [np.full((*shape, 3), 200, np.uint8)] * 5
    path = write_video(tmp_path / "a.mkv", frames, "ffv1")
    write_video_segment(path, scan_timeline(path), tmp_path / "cut.mp4")
    metadata, values = compute_clip(tmp_path / "cut.mp4")
    assert (metadata["length"], values.mean()) == (5, pytest.approx(200, abs=3))


def add_bars(frames, x, y, level=0):
    return [np.pad(frame, ((y, y), (x, x), (0, 0)), constant_values=level) for frame in frames]


@pytest.mark.parametrize(("x", "y"), [(0, 16), (24, 0), (8, 20), (60, 12), (40, 40), (0, 0)])
def test_black_bars_are_detected_despite_a_fade_from_black(tmp_path, x, y):
    frames = [
        np.uint8(frame * min(1, index / 10)) for index, frame in enumerate(make_panning_frames(20))
    ]
    path = write_video(tmp_path / "a.mp4", add_bars(frames, x, y))
    assert detect_content_crop(path, scan_timeline(path)) == (
        Crop(x, y, 64, 64) if x or y else None
    )


@pytest.mark.parametrize("interpolation", [cv2.INTER_LINEAR, cv2.INTER_LANCZOS4])
@pytest.mark.parametrize("scale", [1, 2.5, 5])
def test_the_crop_of_an_upscaled_video_is_the_upscaled_crop(scale, interpolation):
    (frame,) = add_bars([128 + make_texture(198, 330) // 2], 15, 45)
    upscaled = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=interpolation)
    left, top, width, height = find_content_crop([upscaled])
    expected_edges = np.multiply((15, 45, 345, 243), scale)
    assert (left, top, left + width, top + height) == pytest.approx(expected_edges, abs=0.5)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv420p10le"])
def test_subsampled_chroma_is_cropped_at_odd_offsets(pixel_format):
    (image,) = add_bars([np.full((31, 31, 3), 200, np.uint8)], 7, 7)
    frame = av.VideoFrame.from_ndarray(image[:-1, :-1], "rgb24").reformat(format=pixel_format)
    rgb = MarginScaler(31, Crop(7, 7, 31, 31), Margins())(frame)
    np.testing.assert_allclose(rgb, 200, atol=3)


def test_gray_bars_with_a_subtitle_are_detected_around_dark_content():
    frames = add_bars(
        [16 + frame // 6 for frame in make_panning_frames(4, size=(90, 160))], 0, 30, level=16
    )
    cv2.putText(frames[1], "Hey", (60, 140), cv2.FONT_HERSHEY_PLAIN, 1, (255, 255, 255))
    assert find_content_crop(frames) == Crop(0, 30, 160, 90)


def test_dark_content_is_not_detected_as_bars():
    rows, columns = np.ogrid[-45:45, -80:80]
    lamp = np.uint8(200 * np.exp(-((rows / 18) ** 2) - (columns / 70) ** 2))[..., None].repeat(3, 2)
    black, night_sky = np.zeros_like(lamp), make_texture(90, 160)
    night_sky[:40] = 0
    squares = [
        np.roll(np.pad(make_texture(20, 20), ((35, 35), (0, 140), (0, 0))), 20 * index, 1)
        for index in range(8)
    ]
    partly_letterboxed = [
        *add_bars(make_panning_frames(3, size=(50, 160)), 0, 20),
        make_texture(90, 160),
    ]
    for frames in [lamp], [black], [night_sky], squares, partly_letterboxed, [black[:1, :1]]:
        assert find_content_crop(frames) is None


@pytest.mark.parametrize(("x", "y"), [(0, 0), (0, 32)])
def test_bars_are_replaced_with_those_of_the_training_clips(source, tmp_path, x, y):
    frames = [
        cv2.resize(frame, (128 - 2 * x, 128 - 2 * y))
        for frame in make_panning_frames(3, size=(24, 24))
    ]
    training_video = write_video(source / "a.mp4", add_bars(frames, x, y))
    _, store = extract_and_open(source, features="rgb", size=64)
    margins, stored = measure_margins([(store, 0)]), store.read("rgb", 0)
    assert margins == pytest.approx(Margins(x / 128, y / 128), abs=1 / 64)
    store.clips[0].margins = None  # as in a store from release 0.2.0
    assert measure_margins([(store, 0)]) == margins

    def scale_video(path):
        timeline = scan_timeline(path)
        scaler = MarginScaler(64, detect_content_crop(path, timeline), Margins(x / 128, y / 128))
        return np.array(list(VideoDecoder(path).decode_rgb(timeline, scaler)))

    sampling = FrameSampling(store.recipe, 0.04, margins=margins)
    scaler = create_file_scaler(training_video, scan_timeline(training_video), sampling, None)
    np.testing.assert_array_equal(
        list(VideoDecoder(training_video).decode_rgb(scan_timeline(training_video), scaler)), stored
    )
    for bars in (0, 0), (x, y), (40, 0), (0, 56):
        path = write_video(tmp_path / "b.mp4", add_bars(frames, *bars))
        assert np.abs(scale_video(path) - stored.astype(int)).mean() < 4
