"""Detecting the constant black bars of letterboxed and pillarboxed video.

Bars are black in every sampled frame, lie on two opposite sides, and end in a straight, sharp edge.
Night scenes and fades are dark too, but have no such edge.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import ClipError
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.scaling import Crop, to_upright_image
from vnpipe.stores.catalog.features.timing import sample_even_indices

_SAMPLE_FRAME_COUNT = 8
_MAX_BLACK_LEVEL = 20  # of 255; black is 16 if limited range was interpreted as full range
_NOISE_LEVELS, _MIN_EDGE_LEVELS = 6, 12
_EDGE_PIXELS = 2  # the width over which scaling and compression blur an edge
_DETECTION_SIZE = 224  # maximum shorter side; at this size, upscaled edges fit in _EDGE_PIXELS
_EDGE_SEARCH_PIXELS = 4  # at _DETECTION_SIZE
_MIN_GRADIENT_RATIO = 0.25  # of the steepest gradient; ringing is below this
_MIN_BLACK_FRACTION = 0.9  # of a bar's pixels; the rest may be subtitles and logos
_MIN_BAR_FRACTION, _MAX_BAR_FRACTION = 0.015, 0.4  # of the frame's width or height, for each bar


def detect_content_crop(path: Path, timeline: Timeline) -> Crop | None:
    """Return the region inside the video's black bars, or None if it has none.

    For most videos without bars, only the first frame is decoded.
    """
    keyframe_indices = [keyframe.frame_index for keyframe in timeline.keyframes]
    positions = np.flatnonzero(np.isin(timeline.frame_indices, keyframe_indices))
    if len(positions) < _SAMPLE_FRAME_COUNT:  # I-frames are the fastest to decode, but too few
        positions = np.arange(len(timeline))
    positions = np.unique(positions[sample_even_indices(_SAMPLE_FRAME_COUNT, len(positions))])
    frames = VideoDecoder(path).decode_frames(timeline.select_frames(positions))
    with suppress(ClipError):  # the caller gets the same error when it decodes
        return find_content_crop(map(to_upright_image, frames))
    return None


def find_content_crop(images: Iterable[NDArray[np.uint8]]) -> Crop | None:
    """Return the region inside the black bars that all RGB `images` (H, W, 3) share, or None.

    Each side is at the center of its bar's edge, so the region scales with the resolution.
    """
    if (frames := _stack_green_planes(images)) is None:
        return None
    scale = max(1, min(frames.shape[1:]) / _DETECTION_SIZE)
    if (bounds := _find_downscaled_bounds(frames, scale)) is None:
        return None
    max_levels, radius = frames.max(axis=0), round(_EDGE_SEARCH_PIXELS * scale)
    rows, columns = np.s_[bounds.y : bounds.y + bounds.height, bounds.x : bounds.x + bounds.width]
    top, bottom = _center_edges(max_levels[:, columns].mean(axis=1), rows, radius)
    left, right = _center_edges(max_levels[rows].mean(axis=0), columns, radius)
    return Crop(left, top, right - left, bottom - top) if right > left and bottom > top else None


def find_content_bounds(images: Iterable[NDArray[np.uint8]]) -> Crop | None:
    """Return the region inside the bars of low-resolution `images`, blurred edges included."""
    frames = _stack_green_planes(images)
    return None if frames is None else _find_bounds(frames)


def _find_downscaled_bounds(frames: NDArray[np.uint8], scale: float) -> Crop | None:
    """Detect the bars at 1 / `scale` of the resolution, and return the bounds in `frames`."""
    _, height, width = frames.shape
    size = round(width / scale), round(height / scale)
    planes = [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in frames]
    if (bounds := _find_bounds(np.array(planes, np.uint8))) is None:
        return None
    factors = np.tile(np.divide((width, height), size), 2)
    return Crop(*(round(value) for value in factors * bounds))


def _center_edges(levels: NDArray[np.float64], content: slice, radius: int) -> tuple[int, int]:
    """Return the start and stop of `content`, moved to the centers of the edges in `levels`."""
    return (
        _find_edge_center(levels, content.start, radius),
        len(levels) - _find_edge_center(levels[::-1], len(levels) - content.stop, radius),
    )


def _find_edge_center(levels: NDArray[np.float64], start: int, radius: int) -> int:
    """Return the centroid of the first steep rise of `levels` within `radius` of `start`."""
    if start == 0:  # this side has no bar
        return 0
    offset = max(1, start - radius)
    gradient = np.diff(levels[offset - 1 : start + radius + 1])
    if gradient.sum() < _NOISE_LEVELS:  # the content is dark next to this bar
        return start
    is_steep = np.append(gradient >= _MIN_GRADIENT_RATIO * gradient.max(), False)
    first = int(is_steep.argmax())
    indices = np.arange(first, first + is_steep[first:].argmin())
    return offset + round(float(np.average(indices, weights=gradient[indices])))


def _stack_green_planes(images: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint8] | None:
    """Return the planes (T, H, W), or None at the first image that rules out constant bars."""
    planes: list[NDArray[np.uint8]] = []
    for image in images:
        green = image[..., 1].copy()
        is_resized = bool(planes) and green.shape != planes[0].shape
        if is_resized or min(map(_measure_outer_level, (green, green.T))) > _MAX_BLACK_LEVEL:
            return None
        planes.append(green)
    return np.array(planes) if planes else None


def _find_bounds(frames: NDArray[np.uint8]) -> Crop | None:
    # With bars on all sides, most of each row is black, so the first estimate uses its middle.
    inset = frames.shape[2] // 6
    top, bottom = _find_content_rows(frames[:, :, inset : frames.shape[2] - inset])
    left, right = _find_content_rows(frames[:, top:bottom].swapaxes(1, 2))
    if (rows := _find_content_rows(frames[:, :, left:right])) != (top, bottom):
        top, bottom = rows
        left, right = _find_content_rows(frames[:, top:bottom].swapaxes(1, 2))
    if (bottom - top, right - left) == frames.shape[1:]:
        return None
    return Crop(left, top, right - left, bottom - top)


def _measure_outer_level(plane: NDArray[np.uint8]) -> float:
    """Return the median level of the first row or of the last, whichever is brighter."""
    middle = plane.shape[1] // 2
    return float(np.partition(plane[[0, -1]], middle)[:, middle].max())


def _find_content_rows(frames: NDArray[np.uint8]) -> tuple[int, int]:
    """Return the start and stop of the rows of `frames` (T, H, W) between the two bars."""
    max_levels, height = frames.max(axis=0), frames.shape[1]
    black_level = _measure_outer_level(max_levels)
    is_black = max_levels <= black_level + _NOISE_LEVELS
    is_content_row = is_black.sum(axis=1, dtype=np.int32) < frames.shape[2] / 2
    top, bottom = int(is_content_row.argmax()), int(is_content_row[::-1].argmax())
    thickness = min(top, bottom)
    is_plausible = _MIN_BAR_FRACTION <= thickness / height <= _MAX_BAR_FRACTION
    if black_level > _MAX_BLACK_LEVEL or not is_plausible:
        return 0, height

    from_thinner_bar = frames if top <= bottom else frames[:, ::-1]
    outside, inside = (
        from_thinner_bar[:, np.clip(row, 0, height - 1)].astype(np.int16)
        for row in (thickness - 1 - _EDGE_PIXELS, thickness + _EDGE_PIXELS)
    )
    has_edge = ((inside - outside >= _MIN_EDGE_LEVELS).mean(axis=1) >= 0.5).any()
    black_fraction = min(
        np.count_nonzero(bar) / bar.size for bar in (is_black[:thickness], is_black[-thickness:])
    )
    if not has_edge or black_fraction < _MIN_BLACK_FRACTION:
        return 0, height
    if abs(top - bottom) > _EDGE_PIXELS:  # the content is dark next to the thicker bar
        top = bottom = thickness
    return top, height - bottom
