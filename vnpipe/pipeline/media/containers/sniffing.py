"""Recognizing a video by its content, for files with an unknown extension or none."""

import mimetypes
from itertools import islice
from pathlib import Path

from vnpipe.errors import ClipError

_MIN_PACKETS = 3  # a photo may hold a second image, such as a gain map


def is_video_file(path: Path) -> bool:
    """Return whether `path` is a regular file with a readable video stream. Never raises."""
    media_type = mimetypes.guess_file_type(path)[0] or ""
    if media_type.startswith("image/") or not path.is_file():
        return False
    from vnpipe.pipeline.media.containers.demuxing import (
        get_video_stream,
        open_container,
        read_packets,
    )

    try:
        with open_container(path) as container:
            stream = get_video_stream(container)
            packet_count = sum(1 for _ in islice(read_packets(container, stream), _MIN_PACKETS))
            # FFmpeg misdetects some binary data as a raw stream, which then has no frame size.
            return packet_count == _MIN_PACKETS and stream.codec_context.width > 0
    except ClipError, OSError:
        return False
