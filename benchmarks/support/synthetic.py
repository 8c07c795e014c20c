"""Synthetic video of any size and length, at 30 fps."""

import av
import numpy as np


def write_video(path, width, height, frame_count, repeat_count=1):
    """Write a moving gradient. Packets are repeated, which is much faster than encoding."""
    image = np.add.outer(np.arange(height), np.arange(width)).astype(np.uint8)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", rate=30, options={"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        shifted = (np.roll(image, 3 * n, axis=1) for n in range(frame_count))
        video_frames = [av.VideoFrame.from_ndarray(pixels, format="gray") for pixels in shifted]
        packets = [packet for frame in [*video_frames, None] for packet in stream.encode(frame)]
        for index, original in enumerate(packets * repeat_count):
            packet = av.Packet(bytes(original))
            packet.stream, packet.is_keyframe = stream, original.is_keyframe
            packet.time_base = stream.codec_context.time_base
            packet.pts = packet.dts = index
            video.mux(packet)
