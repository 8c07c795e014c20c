"""Rendering features as images for HTML pages."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.reports.html import encode_data_uri

RgbImage = NDArray[np.uint8]  # (H, W, 3)

THUMBNAIL_SIZE = 160


def encode_jpeg(image: RgbImage) -> str:
    """Return `image` as a JPEG data URI."""
    _, data = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])
    return encode_data_uri("jpeg", data.tobytes())


def make_thumbnail(planes: NDArray[Any]) -> RgbImage:
    """Resize RGB (3, H, W) or grayscale (H, W) `planes` to a square of `THUMBNAIL_SIZE`."""
    levels = planes.astype(np.uint8)
    pixels = cv2.merge([levels] * 3 if levels.ndim == 2 else list(levels))
    return np.asarray(
        cv2.resize(pixels, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    )


def render_filmstrip(frames: NDArray[np.uint8]) -> str:
    """Return a data URI of the RGB `frames` (T, 3, H, W), side by side."""
    return encode_jpeg(np.hstack([make_thumbnail(frame) for frame in frames]))


def render_flow(flow: NDArray[np.float32], max_speed: float) -> NDArray[Any]:
    """Return RGB (3, H, W) in which hue is direction, and brightness is speed / `max_speed`."""
    speed, degrees = cv2.cartToPolar(flow[0], flow[1], angleInDegrees=True)
    hsv = cv2.merge([degrees, np.ones_like(speed), (speed / max_speed).clip(0, 1)])
    return 255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).transpose(2, 0, 1)


def scale_to_levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Map the minimum of `values` to 0, and the maximum to 255."""
    values = values.astype(np.float64)
    return np.asarray(255 * (values - values.min()) / (np.ptp(values) or 1), np.uint8)


def render_timeline(values: NDArray[Any], positions: NDArray[np.float64]) -> list[RgbImage]:
    """Return a heat map of `values` (steps, channels) for each of `positions`, with a cursor there.

    Time runs from left (0) to right (1). Each channel's mean is subtracted, unless none varies.
    """
    changes = values - values.mean(axis=0, dtype=np.float64)
    levels = scale_to_levels(changes if changes.any() else values).T
    resized = cv2.resize(levels, (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_NEAREST)
    heat_map = cv2.applyColorMap(resized, cv2.COLORMAP_VIRIDIS)[..., ::-1]
    images = np.repeat(heat_map[None], len(positions), axis=0)
    images[np.arange(len(positions)), :, (positions * THUMBNAIL_SIZE).astype(np.intp)] = 255
    return list(images)
