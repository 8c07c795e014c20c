import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import trustme
from scenes import add_black_bars, assert_one_segment, make_scene, write_timed_video
from standard_input import replace_stdin
from synthetic_videos import CLI_COMMAND, make_panning_frames, make_tone, write_video

import vnpipe
from vnpipe import InputError, VnpipeError
from vnpipe.detection.options import DetectionOptions
from vnpipe.detection.sources import live
from vnpipe.detection.sources.frames import FrameSampling
from vnpipe.detection.sources.live import LiveSource
from vnpipe.detection.sources.streams import redact_url
from vnpipe.stores.catalog.recipe import Recipe

HTTP_OK = b"HTTP/1.0 200 OK\r\n\r\n"
SAMPLING = FrameSampling(Recipe(7, 32), 0.04)


@contextmanager
def serve_connections(*responses):
    """Yield a loopback address that sends each response, an iterable of bytes, to one client."""

    def send_responses():
        for response in responses:
            with suppress(OSError), server.accept()[0] as connection:
                connection.recv(4096)
                for chunk in response:
                    connection.sendall(chunk)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_responses, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def read_frame_times(source, sequence_count=None, source_fps=None):
    """Return the start and end of each frame, as one array (N, 2) for each sequence."""
    with LiveSource(source, SAMPLING, DetectionOptions(source_fps=source_fps)) as stream:
        sequences = islice(stream.read_sequences(), sequence_count)
        return [np.array([frame[:2] for frame in sequence.frames]) for sequence in sequences]


def read_piped_frame_times(path, source_fps=None):
    with Path(path).open("rb") as file, replace_stdin(file.fileno()):
        return read_frame_times("-", source_fps=source_fps)


def encode_fight(**options):
    return write_video("a.ts", make_scene(25, 1, (0, 1)), **options).read_bytes()


def get_event_names(events):
    return [event["event"] for event in events]


def test_a_piped_file_yields_events_and_drops_no_frames(trained_run):
    data = write_video("a.ts", make_scene()).read_bytes()
    process = subprocess.run(
        [*CLI_COMMAND, "predict", trained_run.path, "-"],
        input=data,
        capture_output=True,
        check=True,
    )
    start, end = map(json.loads, process.stdout.splitlines())
    assert (start["event"], end["event"], b"dropped" in process.stderr) == ("start", "end", False)
    assert (
        list(start)
        == list(end)
        == ["event", "time", "source", "start", "end", "score", "region", "threshold"]
    )
    assert_one_segment([(end["start"], end["end"])])
    assert abs((datetime.fromisoformat(end["time"]) - datetime.now(UTC)).total_seconds()) < 120


def test_a_stream_reconnects_and_its_password_is_never_shown(trained_run, capsys):
    data = write_video("a.ts", make_scene()).read_bytes()
    with serve_connections([HTTP_OK, data], [HTTP_OK, data]) as address:
        url = f"http://me:hunter2@{address}/hunter2?key=hunter2"
        events = list(islice(vnpipe.watch(trained_run.path, url), 4))
    assert get_event_names(events) == ["start", "end"] * 2
    assert_one_segment([(events[1]["start"], events[1]["end"])])
    assert events[2]["start"] > 7  # times continue from the first connection
    with pytest.raises(VnpipeError, match="No video came from http://127") as error:
        next(vnpipe.watch(trained_run.path, url))
    messages = capsys.readouterr().err
    assert "Reconnecting" in messages
    assert "hunter2" not in f"{events} {messages} {error.value}"


def test_a_lost_stream_ends_its_segment_and_the_command_can_still_be_stopped(trained_run):
    data = write_video("a.ts", make_scene()[:95]).read_bytes()  # it ends in the middle of the fight
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = [
            *CLI_COMMAND,
            "predict",
            trained_run.path,
            f"tcp://127.0.0.1:{server.getsockname()[1]}",
        ]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
            with server.accept()[0] as connection:
                connection.sendall(data)
            assert [json.loads(next(process.stdout))["event"] for _ in range(2)] == ["start", "end"]
            process.terminate()
            assert process.wait(10) == 1


def test_a_slow_scorer_drops_frames_to_keep_up_with_real_time(capsys):
    data = write_video("a.ts", make_panning_frames(250), rate=100).read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def send_video():
            with server.accept()[0] as connection:
                connection.sendall(data)

        threading.Thread(target=send_video, daemon=True).start()
        url, frame_count = f"tcp://127.0.0.1:{server.getsockname()[1]}", 0
        with LiveSource(url, FrameSampling(Recipe(5, 32), 0.01), DetectionOptions()) as source:
            sequences = source.read_sequences()
            for frame in chain.from_iterable(sequence.frames for sequence in sequences):
                frame_count += 1
                time.sleep(0.03)
                if frame.start > 2.2:
                    break
    assert frame_count < 150
    assert "dropped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:secret@camera.local:554/stream", "rtsp://camera.local:554"),
        ("http://host/user=admin&password=p@ssW0RD&channel=1", "http://host"),
        ("http://10.0.0.2:81/user=admin&password=p@ssW0RD", "http://10.0.0.2:81"),
        ("http://host?password=p@ssW0RD", "http://host"),
        ("http://host#p@ssW0RD", "http://host"),
        ("rtsp://admin:p@ssW0RD@[::1]:554/a@b", "rtsp://[::1]:554"),
        ("rtmp://host/live/secret app=secret\nsecret", "rtmp://host"),
        ("rtsp://admin:pass/word@host/stream", "rtsp://"),
        ("rtsp://admin:p@ss/word@host/stream", "rtsp://"),
        ("rtsp://admin:1234?5@host/stream", "rtsp://admin"),
        ("http://host&password=p@ssW0RD", "http://"),
        ("http://host;password=secret", "http://"),
    ],
)
def test_a_url_is_reduced_to_its_scheme_and_host(url, expected):
    assert redact_url(url) == expected


def test_an_unsupported_protocol_is_rejected_without_its_url(trained_run):
    with pytest.raises(InputError, match="use a pipe") as error:
        next(vnpipe.watch(trained_run, "srt://127.0.0.1:1?passphrase=secret"))
    assert "srt" not in str(error.value)


def test_an_mjpeg_camera_is_timed_by_arrival():
    def send_frames():
        yield b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=f\r\n\r\n"
        for frame in make_panning_frames(16):
            jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
            header = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            sent_times.append(time.monotonic())
            yield header + jpeg + b"\r\n"
            time.sleep(1 / 8)

    sent_times = []
    with serve_connections(send_frames()) as address:
        (times,) = read_frame_times(f"http://{address}/", 1)
    assert len(times) == 16
    assert times[-1, 0] == pytest.approx(sent_times[-1] - sent_times[0], abs=0.5)


@pytest.mark.parametrize(
    ("name", "codec", "source_fps", "expected_fps"),
    [("a.h264", "libx264", None, 10), ("a.mjpeg", "mjpeg", 8, 8), ("a.mjpeg", "mjpeg", None, 25)],
)
def test_a_raw_stream_in_a_pipe_is_timed_as_its_file_is(
    name, codec, source_fps, expected_fps, capsys
):
    if codec == "mjpeg":
        Path(name).write_bytes(
            b"".join(cv2.imencode(".jpg", frame)[1].tobytes() for frame in make_panning_frames(20))
        )
    else:
        write_video(name, make_panning_frames(20), rate=10)
    (times,) = read_piped_frame_times(name, source_fps)
    assert times[:, 0] == pytest.approx(np.arange(20) / expected_fps)
    assert ("--source-fps" in capsys.readouterr().err) == (expected_fps == 25)


def test_a_file_on_standard_input_waits_for_a_slow_scorer():
    with (
        write_video("a.ts", make_panning_frames(60), rate=200).open("rb") as file,
        replace_stdin(file.fileno()),
        LiveSource("-", FrameSampling(Recipe(2, 32), 0.005), DetectionOptions()) as source,
    ):
        time.sleep(0.5)
        assert [len(list(sequence.frames)) for sequence in source.read_sequences()] == [60]


def test_stalled_frames_in_a_pipe_are_kept():
    timestamps = np.minimum(np.arange(60), 15) / 25 + np.arange(60) / 90_000
    (times,) = read_piped_frame_times(
        write_timed_video("a.ts", make_panning_frames(60), timestamps)
    )
    assert times[:, 0] == pytest.approx(np.arange(60) / 25, abs=0.002)


def test_a_gap_in_a_pipe_keeps_its_length_and_is_reported(trained_run, capsys):
    frames = add_black_bars(make_scene(25, 2, (1, 2)), 0, 96)
    video = write_timed_video("a.ts", frames, np.arange(50) / 25 + np.repeat([0, 30], 25))
    with video.open("rb") as file, replace_stdin(file.fileno()):
        _, end = vnpipe.watch(trained_run, "-")
    assert (end["start"], end["end"]) == pytest.approx((31, 32))
    assert "Not scored: 1.000 s to 31.000 s" in capsys.readouterr().err
    assert end["score"] == pytest.approx(vnpipe.predict(trained_run, video)[0].score, abs=0.01)


def test_a_stream_without_video_is_lost_and_retried(trained_run, monkeypatch, capsys):
    monkeypatch.setattr(live, "VIDEO_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(live, "_MIN_RETRY_SECONDS", 0.05)
    video_then_audio = encode_fight(audio=make_tone(60))
    audio_only = write_video("b.ts", [], audio=make_tone(1)).read_bytes()

    def send_slowly():
        split = len(video_then_audio) // 3
        yield HTTP_OK + video_then_audio[:split]
        for start in range(split, len(video_then_audio), 376):
            yield video_then_audio[start : start + 376]
            time.sleep(0.02)

    responses = send_slowly(), [HTTP_OK, audio_only], [HTTP_OK, encode_fight()]
    with serve_connections(*responses) as address:
        events = list(islice(vnpipe.watch(trained_run, f"http://{address}"), 4))
    assert get_event_names(events) == ["start", "end"] * 2
    messages = capsys.readouterr().err
    assert "(no video for 1 s). Reconnecting" in messages
    assert "no video stream). Reconnecting" in messages


def test_a_pipe_that_stops_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(live, "VIDEO_TIMEOUT_SECONDS", 0.3)
    data = write_video("a.ts", make_panning_frames(200, 0, size=(16, 16))).read_bytes()
    reader, writer = socket.socketpair()
    with reader, writer, replace_stdin(reader.fileno()):
        writer.sendall(data)
        (times,) = read_frame_times("-", 1)
    assert len(times) > 150
    assert "Lost standard input (no video for 0.3 s)" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["/files/a.ts", "/files/a.m3u8", "/master.m3u8", "/redirect.m3u8"])
def test_https_trusts_the_certificates_of_ssl_cert_file(monkeypatch, path):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/redirect.m3u8":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/files/a.m3u8")
            return self.end_headers()

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    write_video("files/a.ts", make_panning_frames(25))
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"
    Path("files/a.m3u8").write_text(playlist)
    Path("master.m3u8").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nfiles/a.m3u8\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as stack:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(server.shutdown)
        url = f"https://127.0.0.1:{server.server_port}{path}"
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        with pytest.raises(VnpipeError, match=r"No video came from https://127.*certificate"):
            read_frame_times(url, 1)
        monkeypatch.setenv("SSL_CERT_FILE", str(Path("ca.pem").absolute()))
        assert len(read_frame_times(url, 1)[0]) == 25


@pytest.fixture
def rtsp_url():
    """A path on a mediamtx server whose only listener is RTSP over TCP, on loopback."""
    if shutil.which("mediamtx") is None and "CI" not in os.environ:
        pytest.skip("mediamtx is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        address = f"127.0.0.1:{port_probe.getsockname()[1]}"
    disabled = ["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"]
    settings = {"rtspAddress": address, "rtspTransports": ["tcp"], "paths": {"camera": {}}}
    Path("mediamtx.yml").write_text(json.dumps(settings | dict.fromkeys(disabled, False)))
    with subprocess.Popen(["mediamtx", "mediamtx.yml"], stdout=subprocess.PIPE) as server:
        try:
            assert any(address.encode() in line for line in server.stdout)
            yield f"rtsp://{address}/camera"
        finally:
            server.terminate()


@contextmanager
def publish_fight(url):
    """Send a fight to `url` in real time, until the block ends."""
    is_publishing, is_stopped = threading.Event(), threading.Event()

    def send_frames():
        with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", 25, {"tune": "zerolatency", "g": "5"})
            stream.codec_context.width = stream.codec_context.height = 64
            for image in cycle(make_panning_frames(16, 4, seed=999)):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                is_publishing.set()
                if is_stopped.wait(0.04):
                    return

    thread = threading.Thread(target=send_frames)
    thread.start()
    try:
        assert is_publishing.wait(30)
        yield
    finally:
        is_stopped.set()
        thread.join()


def test_an_rtsp_camera_disconnects_and_returns(trained_run, rtsp_url, capsys):
    events = []
    with closing(vnpipe.watch(trained_run, f"{rtsp_url}?password=p@ssW0RD")) as watcher:
        for _ in range(2):
            with publish_fight(rtsp_url):
                events.append(next(watcher))
            events.append(next(watcher))
    assert get_event_names(events) == ["start", "end"] * 2
    assert events[2]["start"] > events[1]["end"]
    assert {event["source"] for event in events} == {rtsp_url.removesuffix("/camera")}
    messages = capsys.readouterr().err
    assert "Reconnecting" in messages
    assert "ssW0RD" not in messages
