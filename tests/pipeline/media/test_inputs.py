"""Unusual files are stored correctly, and a corrupt file fails without affecting other clips."""

import os
import shutil
import socket
from functools import partial

import av
import cv2
import numpy as np
import pytest
from stored_clips import compute_clip
from synthetic_videos import (
    decode_frame_indices,
    extract_and_open,
    make_indexed_frames,
    make_panning_frames,
    make_tone,
    remux_video,
    run_cli_subprocess,
    write_video,
)

from vnpipe.errors import ClipError
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.containers.image_sequences import list_frame_files
from vnpipe.pipeline.media.containers.sniffing import is_video_file
from vnpipe.pipeline.media.timing.scan import scan_timeline

CODEC_BY_EXTENSION = {
    "mp4": "libx264",
    "mov": "libx265",
    "avi": "mpeg4",
    "mkv": "libx264",
    "webm": "libvpx",
    "flv": "flv",
    "wmv": "wmv2",
    "ivf": "libvpx-vp9",
    "ts": "libx264",
    "mts": "libx264",
    "mpg": "mpeg2video",
    "h264": "libx264",
}
EXTENSIONS_WITH_DECLARED_END = ["mp4", "mov", "avi", "mkv", "webm", "flv", "wmv", "ivf"]


def write_container(path, frames):
    extension = path.suffix[1:]
    muxer_options = {"movflags": "+faststart"} if extension in ("mp4", "mov") else None
    options = {"x265-params": "log-level=none"} if extension == "mov" else None
    return write_video(
        path, frames, CODEC_BY_EXTENSION[extension], muxer_options=muxer_options, options=options
    )


def read_frame_indices(store, index=0):
    return decode_frame_indices(store.read("rgb", index)[: store.clips[index].length])


def test_every_container_decodes_to_all_frames_in_order(source):
    for extension in CODEC_BY_EXTENSION:
        write_container(source / f"clip.{extension}", make_indexed_frames(30))
    result, store = extract_and_open(source, features="rgb")
    assert not result.failures
    assert store.clip_ids == sorted(f"clip.{extension}" for extension in CODEC_BY_EXTENSION)
    for index, clip_id in enumerate(store.clip_ids):
        assert read_frame_indices(store, index) == list(range(30)), clip_id
    assert [clip.frame_interval for clip in store.clips] == pytest.approx([0.04] * len(store))


def test_one_frame_is_stored_with_no_motion(source):
    write_video(source / "still.mp4", make_panning_frames(1))
    _, store = extract_and_open(source)
    assert store.clips[0].length == 1
    assert not store.read("flow", 0).any()
    assert not store.read("pseudo_flow", 0).any()


@pytest.mark.parametrize("frame_count", [255, 256, 257, 258, 1298])
def test_every_step_is_stored_at_chunk_and_shard_boundaries(source, frame_count):
    write_video(source / "long.mp4", make_indexed_frames(frame_count))
    _, store = extract_and_open(source, frames=frame_count, size=48, features="rgb,pseudo_flow")
    assert read_frame_indices(store) == [index % 256 for index in range(frame_count)]
    assert store.read("pseudo_flow", 0).any(axis=(1, 2, 3)).all()


def test_edit_list_selects_the_displayed_frames(source, tmp_path):
    original = write_video(
        tmp_path / "original.mp4", make_indexed_frames(100), options={"x264-params": "scenecut=0"}
    )
    remux_video(original, source / "trimmed.mp4", trim_seconds=1.52)
    assert read_frame_indices(extract_and_open(source, features="rgb")[1]) == list(range(38, 100))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize(("fit", "first_index"), [("head", 0), ("center", 20)])
def test_avi_with_b_frames_is_in_display_order(source, codec, fit, first_index):
    write_video(source / "b.avi", make_indexed_frames(70), codec, options={"bf": "3", "g": "12"})
    _, store = extract_and_open(source, features="rgb", frames=30, fit=fit)
    assert read_frame_indices(store) == list(range(first_index, first_index + 30))


def test_non_utf8_title_is_ignored(source):
    path = write_video(
        source / "a.avi",
        make_panning_frames(5),
        configure_stream=lambda container, _: container.metadata.update(title="ZZZZ"),
    )
    path.write_bytes(path.read_bytes().replace(b"ZZZZ", b"\xe9\xff\xfe\xe8"))
    assert extract_and_open(source)[1].clips[0].length == 5


def set_orientation(degrees, is_flipped, _container, video):
    video.set_display_rotation(degrees, hflip=is_flipped)


def test_rotation_and_flips_in_metadata_are_applied(source):
    frames, orientations = make_panning_frames(3, size=(48, 72)), {}
    for degrees in 0, 90, 180, 270:
        for is_flipped in False, True:
            name = f"{degrees}-{is_flipped}.mp4"
            orientations[name] = degrees // 90, is_flipped
            write_video(
                source / name,
                frames,
                "mpeg4",  # deterministic, unlike x264
                configure_stream=partial(set_orientation, degrees, is_flipped),
            )
    _, store = extract_and_open(source, features="rgb")
    unrotated = store.read("rgb", store.clip_ids.index("0-False.mp4"))
    for index, clip in enumerate(store.clips):
        quarter_turns, is_flipped = orientations[clip.clip_id]
        rotated = np.rot90(unrotated, quarter_turns, (2, 3))
        np.testing.assert_array_equal(
            store.read("rgb", index), rotated[..., :: -1 if is_flipped else 1]
        )
        assert (clip.width, clip.height) == ((48, 72) if quarter_turns % 2 else (72, 48))


def test_concatenated_recordings_of_two_sizes_are_one_video(source, tmp_path):
    first_path = write_video(
        tmp_path / "1.ts", make_indexed_frames(25), audio=make_tone(1, 0), audio_codec="mp2"
    )
    second_path = write_video(
        tmp_path / "2.ts",
        make_indexed_frames(25, (96, 128), 25),
        audio=make_tone(1),
        audio_codec="mp2",
        audio_sample_rate=44100,
    )
    (source / "joined.ts").write_bytes(first_path.read_bytes() + second_path.read_bytes())
    _, store = extract_and_open(source, features="rgb,envelope")
    assert read_frame_indices(store) == list(range(50))
    assert store.clips[0].frame_interval == pytest.approx(0.04)
    is_loud = store.read("envelope", 0).mean((1, 2)) > 50
    assert not is_loud[:9].any()
    assert is_loud[11:18].all()


def test_packets_before_the_first_i_frame_are_counted_and_skipped(source, tmp_path):
    options = {"x264-params": "keyint=10:scenecut=0:bframes=0"}
    remux_video(
        write_video(tmp_path / "a.ts", make_indexed_frames(30), options=options),
        source / "a.ts",
        skip_packets=4,
    )
    _, store = extract_and_open(source, features="rgb")
    assert read_frame_indices(store) == list(range(10, 30))
    assert store.clips[0].skipped_packets == 6


@pytest.mark.parametrize("fit", ["head", "spread"])
def test_corrupt_packet_is_concealed_and_counted(source, fit):
    path = write_container(source / "corrupt.mp4", make_panning_frames(40))
    with av.open(str(path)) as video:
        position = list(video.demux(video=0))[20].pos
    with path.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * 8)
    _, store = extract_and_open(source, fit=fit, frames=40)
    assert store.clips[0].length == 39
    assert store.clips[0].concealed_frames >= 1


def test_truncated_file_fails_at_any_truncation_offset(source, tmp_path):
    for extension in EXTENSIONS_WITH_DECLARED_END:
        noise = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
        data = write_container(source / f"complete.{extension}", list(noise)).read_bytes()
        with av.open(str(source / f"complete.{extension}")) as video:
            packet_offset = list(video.demux(video=0))[30].pos
        (source / f"half.{extension}").write_bytes(data[: len(data) // 2])
        (source / f"packet_offset.{extension}").write_bytes(data[:packet_offset])
        (source / f"zeros.{extension}").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    result, store = extract_and_open(source)
    assert store.clip_ids == sorted(
        f"complete.{extension}" for extension in EXTENSIONS_WITH_DECLARED_END
    )
    assert len(result.failures) == 3 * len(EXTENSIONS_WITH_DECLARED_END)


def test_unreadable_files_fail_individually_with_their_reasons(source, tmp_path):
    write_video(source / "good.mp4", make_panning_frames(5))
    write_video(source / "audio.mp4", [], audio=make_tone(1))
    (source / "empty.mp4").touch()
    (source / "text.mp4").write_text("<html>Not found</html>")
    (source / "link.mp4").symlink_to("nowhere")
    os.mkfifo(source / "pipe.mp4")

    process = run_cli_subprocess("extract", source, "--out", "store.zarr", "--size", 32)
    assert process.returncode == 3
    assert "store.zarr: 1 clip, 5 failed" in process.stdout
    info_output = run_cli_subprocess("info", "store.zarr").stdout
    for line in [
        "audio.mp4: the file has no video stream",
        "empty.mp4: the file is empty",
        "text.mp4: not a video",
        "link.mp4: the file does not exist",
        "pipe.mp4: the file is not a",
    ]:
        assert line in process.stdout
        assert line in info_output
    assert str(tmp_path) not in run_cli_subprocess("info", "store.zarr", "--json").stdout


def test_a_playlist_opens_no_other_file_or_address(source):
    write_video(source / "real.ts", make_panning_frames(5))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        (source / "local.mp4").write_text(hls.format("real.ts"))
        (source / "remote.mp4").write_text(
            hls.format(f"http://127.0.0.1:{server.getsockname()[1]}/a.ts")
        )
        (source / "concat.mp4").write_text("ffconcat version 1.0\nfile real.ts\n")
        result, store = extract_and_open(source)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert store.clip_ids == ["real.ts"]
    assert len(result.failures) == 3


def test_any_file_name_is_a_distinct_clip_and_os_metadata_files_are_ignored(
    source, tmp_path, monkeypatch
):
    clip = write_video(tmp_path / "clip.mp4", make_panning_frames(3))
    names = ["a/1.mp4", "b/1.mp4", "a b #1.mp4", "clip:1.mp4", "école.MP4", "-i.mp4", "100%d.mp4"]
    metadata_files = ["._clip.mp4", ".DS_Store", "__MACOSX/a/1.mp4", "Thumbs.db"]
    for name in [*names, *metadata_files, os.fsdecode(b"\xe9.mp4")]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, source / name)
    (source / "a" / "loop").symlink_to(source)
    monkeypatch.chdir(source)
    result, store = extract_and_open(".", tmp_path / "store.zarr")
    assert not result.failures
    assert sorted(store.clip_ids) == sorted([*names, "\\xe9.mp4"])


def test_frames_over_the_size_limit_are_rejected(source):
    write_video(source / "good.mp4", make_panning_frames(3))
    (source / "huge.y4m").write_bytes(b"YUV4MPEG2 W9000 H9000 F25:1 C420\nFRAME\n" + b"\1" * 999)
    assert "9000x9000 frames are over the limit" in extract_and_open(source)[0].failures["huge.y4m"]


@pytest.mark.parametrize("with_audio", [False, True])
@pytest.mark.parametrize("flags", ["frag_keyframe+empty_moov", "frag_keyframe"])
def test_interrupted_fragmented_mp4_is_read_to_its_last_complete_fragment(
    tmp_path, flags, with_audio
):
    options = {"x264-params": "keyint=10:scenecut=0"}
    audio = make_tone(1.6) if with_audio else None
    path = tmp_path / "a.mp4"
    write_video(
        path,
        make_indexed_frames(40),
        options=options,
        muxer_options={"movflags": flags},
        audio=audio,
    )
    assert (len(scan_timeline(path)), scan_timeline(path).notices) == (40, ())
    data = path.read_bytes()
    header, payload, end = (data.rindex(box) - 4 for box in (b"moof", b"mdat", b"mfra"))
    sizes = [*range(header + 9, payload, 13), payload, payload + 8, (payload + end) // 2, end - 1]
    for size in sizes:
        path.write_bytes(data[:size])
        metadata, values = compute_clip(path)
        assert decode_frame_indices(values) == list(range(30)), size - header
        assert metadata["notices"] == (notices.INTERRUPTED_RECORDING,)


@pytest.mark.parametrize("muxer", ["mjpeg", "mpjpeg"])
def test_motion_jpeg_decodes_to_all_frames(tmp_path, muxer):
    def set_pixel_format(_container, video):
        video.codec_context.pix_fmt = "yuvj420p"

    path = write_video(
        tmp_path / "a.mjpg",
        make_indexed_frames(25),
        "mjpeg",
        format=muxer,
        configure_stream=set_pixel_format,
    )
    assert decode_frame_indices(compute_clip(path)[1]) == list(range(25))


@pytest.mark.parametrize(
    "pattern", ["{}.jpg", "img_{:05}.png", "cam2 {}%d.bmp", "{}.webp", "{}.tif"]
)
def test_numbered_images_are_one_video_in_numeric_order(tmp_path, pattern):
    for index, frame in enumerate(make_indexed_frames(12)):
        cv2.imwrite(tmp_path / pattern.format(index + 1), frame)
        cv2.imwrite(tmp_path / f"flow_x_{index}.jpg", frame * 0)
    metadata, values = compute_clip(tmp_path)
    assert decode_frame_indices(values) == list(range(12))
    assert (metadata["audio"], metadata["notices"]) == ("absent", (notices.NO_FRAME_RATE,))
    timeline = scan_timeline(tmp_path, default_fps=4).select_time_range(1, 2)
    assert decode_frame_indices(compute_clip(tmp_path, timeline=timeline)[1]) == [4, 5, 6, 7]

    (tmp_path / pattern.format(3)).write_text("not an image")
    with pytest.raises(ClipError, match=f"the frame {pattern.format(3)} is not a readable image"):
        compute_clip(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "1.jpg",
        "cat.jpg dog.jpg",
        "1.jpg 1.mp4 2.jpg 2.mp4",
        "._1.jpg ._2.jpg",
        "a1.jpg b1.jpg c1.jpg",
    ],
)
def test_other_images_are_not_a_video(tmp_path, names):
    for name in names.split():
        (tmp_path / name).touch()
    assert list_frame_files(tmp_path) == []


def test_video_is_recognized_by_its_content(tmp_path):
    videos = [
        write_video(tmp_path / name, make_panning_frames(5), format=muxer)
        for name, muxer in [("a", "mp4"), ("b.insv", "mp4"), ("c.dat", "mpegts"), ("d.1", "h264")]
    ]
    write_video(tmp_path / "audio", [], format="mp4", audio=make_tone(1))
    (tmp_path / "photo").write_bytes(cv2.imencode(".jpg", make_panning_frames(1)[0])[1].tobytes())
    (tmp_path / "noise.bin").write_bytes(np.random.default_rng(0).bytes(100_000))
    (tmp_path / "playlist").write_text("ffconcat version 1.0\nfile a\n")
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    assert sorted(filter(is_video_file, tmp_path.iterdir())) == videos
    with pytest.raises(ClipError, match="still image"):
        scan_timeline(tmp_path / "photo")


REAL_FRAME_COUNTS = {
    "resolution_change_500frames-vp9.ivf": 500,
    "input_3sec_rotation_90deg.mp4": 75,
    "input_hdr.mov": 30,
    "fixture.asf": 153,
    "fixture.flv": 25,
    "fixture.wmv.asf": 1,
    "edts.mp4": 225,
    "sar_2x1.mp4": 150,
    "no_duration.webm": 74,
    "pigs_in_a_polka.gif": 30,
    "sample.3gp": 74,
    "av1_video.mkv": 125,
    "discard_first_keyframe.mp4": 25,
    "nasa_13013.mp4": 390,
    "test_non_zero_start.mp4": 12,
    "testsrc2_odd_height_and_width_vp9.mp4": 25,
}


def test_real_unusual_files_have_the_expected_frame_counts(real_data):
    result, store = extract_and_open(real_data / "formats", "formats.zarr", frames=600)
    frame_counts = {clip.clip_id.split("/")[1]: clip.length for clip in store.clips}
    assert frame_counts == REAL_FRAME_COUNTS
    assert list(result.failures) == ["ffmpegcore/input_audio_only_10sec.mp4"]
