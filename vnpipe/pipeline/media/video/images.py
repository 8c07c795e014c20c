"""Decoding a directory of numbered frames."""

from contextlib import suppress
from pathlib import Path

import av

from vnpipe.errors import ClipError
from vnpipe.execution.process.watchdog import send_heartbeat
from vnpipe.pipeline.limits import MAX_FRAME_PIXELS
from vnpipe.pipeline.media.containers.image_sequences import list_frame_files

_CODEC_BY_SIGNATURE = {
    b"\xff\xd8": "mjpeg",
    b"\x89P": "png",
    b"BM": "bmp",
    b"II": "tiff",
    b"MM": "tiff",
    b"RI": "webp",
}


class ImageReader:
    """Reads the image files in `directory` as the frames of one video."""

    def __init__(self, directory: Path, _keep_history: bool = False) -> None:
        self.files = list_frame_files(directory)
        if not self.files:
            raise ClipError("the directory contains no sequence of numbered images")

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def read_frame(self, frame_index: int) -> av.VideoFrame:
        send_heartbeat()
        if frame_index >= len(self.files):
            raise ClipError("frames were removed from the directory while it was read")
        path = self.files[frame_index]
        with suppress(av.FFmpegError, OSError):
            data = path.read_bytes() if path.is_file() else b""
            if codec_name := _CODEC_BY_SIGNATURE.get(data[:2]):
                decoder = av.CodecContext.create(codec_name, "r")
                decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_FRAME_PIXELS)}
                for frame in decoder.decode(av.Packet(data)):
                    assert isinstance(frame, av.VideoFrame)
                    return frame
        raise ClipError(
            f"the frame {path.name} is not a readable image of up to {MAX_FRAME_PIXELS:,} pixels"
        )
