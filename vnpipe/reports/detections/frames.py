"""Frames of a scored video, for the report: the peak with its region, and each segment's."""

from pathlib import Path

import cv2
import numpy as np

from vnpipe.detection.results import Detection, Span
from vnpipe.errors import ClipError
from vnpipe.pipeline.extractors.actions.layout import Region
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.scaling import Crop, FrameScaler
from vnpipe.reports.detections.summary import summarize_video
from vnpipe.reports.images import THUMBNAIL_SIZE, RgbImage, encode_jpeg, render_filmstrip
from vnpipe.stores.catalog.recipe import Recipe

_FILMSTRIP_RECIPE = Recipe(frames=6, size=THUMBNAIL_SIZE, fit="spread")
_MAX_FILMSTRIPS = 200  # per video, for the segments with the highest scores
_ROUNDING_SECONDS = 0.0005  # segment times are whole milliseconds
_PEAK_PIXEL_COUNT = 480 * 270
_REGION_COLOR = 255, 230, 0


def select_segment_frames(detection: Detection, segment: Span) -> Timeline:
    assert detection.timeline is not None
    start, end = segment.start - _ROUNDING_SECONDS, segment.end - _ROUNDING_SECONDS
    return detection.timeline.select_time_range(start, end)


def render_filmstrips(detection: Detection, crop: Crop | None) -> list[str]:
    """Return a data URI for each segment, or "" for a segment without an image."""
    ranked_segments = sorted(detection.segments, key=lambda segment: -segment.score)
    top_segments = set(ranked_segments[:_MAX_FILMSTRIPS])

    def render_segment(segment: Span) -> str:
        scaler = FrameScaler(_FILMSTRIP_RECIPE.size, crop)
        try:
            timeline = select_segment_frames(detection, segment).limit_frame_count(
                _FILMSTRIP_RECIPE
            )
            frames = list(VideoDecoder(Path(detection.video)).decode_rgb(timeline, scaler))
        except ClipError, OSError:  # such as a video that was deleted after it was scored
            return ""
        return render_filmstrip(np.array(frames))

    return [
        render_segment(segment) if segment in top_segments else "" for segment in detection.segments
    ]


def render_peak_frame(detection: Detection, crop: Crop | None) -> str:
    """Return a data URI of the whole upright frame at the peak, or "" if that has no region.

    The region is outlined, and everything outside `crop` is darkened.
    """
    summary, timeline = summarize_video(detection), detection.timeline
    if not summary or not timeline or not (region := _find_region(detection, summary.peak_seconds)):
        return ""
    time = timeline.origin + summary.peak_seconds
    position = max(0, int(np.searchsorted(timeline.times, time, "right")) - 1)
    scaler, decoder = FrameScaler(THUMBNAIL_SIZE), VideoDecoder(Path(detection.video))
    try:
        (image,) = (
            scaler.resize_frame(frame, _PEAK_PIXEL_COUNT).copy()
            for frame in decoder.decode_frames(timeline.slice_frames(position, position + 1))
        )
    except ClipError, OSError:
        return ""
    if crop:
        fractions = np.divide(crop, [scaler.width, scaler.height] * 2)
        (left, top), (right, bottom) = _get_corners(Region(*fractions), image)
        cropped_image, image = image[top : bottom + 1, left : right + 1], image // 3
        image[top : bottom + 1, left : right + 1] = cropped_image
    corners = _get_corners(region, image)
    cv2.rectangle(image, *corners, (0, 0, 0), 5)  # for contrast on a bright background
    cv2.rectangle(image, *corners, _REGION_COLOR, 2)
    return encode_jpeg(image)


def _find_region(detection: Detection, seconds: float) -> Region | None:
    """Return the region of the window that covers `seconds`. Such windows do not overlap."""
    pairs = zip(detection.windows, detection.regions, strict=False)
    return next((region for window, region in pairs if window.start <= seconds < window.end), None)


def _get_corners(region: Region, image: RgbImage) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the top left and the bottom right pixel of `region`, each as (x, y)."""
    max_x, max_y = image.shape[1] - 1, image.shape[0] - 1
    return (
        (round(region.x * max_x), round(region.y * max_y)),
        (round((region.x + region.width) * max_x), round((region.y + region.height) * max_y)),
    )
