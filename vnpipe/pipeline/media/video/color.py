"""Frames that FFmpeg's scaler does not convert to SDR RGB: HDR, and rare color matrices."""

from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray

# Matrix coefficients, numbered as in ITU-T H.273.
_BT601, _BT2020 = 5, 9
_SUPPORTED_MATRICES = {0, 1, 2, 4, _BT601, 6, 7, _BT2020}
_BT2020_VARIANTS = {10, 14, 15}  # constant luminance, ICtCp, IPT-C2

_PQ, _HLG = int(ColorTrc.SMPTE2084), int(ColorTrc.ARIB_STD_B67)
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408
_BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_KNEE = 0.6  # of reference white; brighter light is compressed
_SDR_GAMMA = 2.4  # ITU-R BT.1886


def replace_unsupported_matrix(frame: av.VideoFrame) -> bool:
    """Tag `frame` with the nearest matrix that FFmpeg converts. Return whether it was changed."""
    if frame.colorspace in _SUPPORTED_MATRICES:
        return False
    frame.colorspace = _BT2020 if frame.colorspace in _BT2020_VARIANTS else _BT601
    return True


def is_hdr(source: av.VideoFrame | av.VideoCodecContext) -> bool:
    """Return whether the transfer function is PQ or HLG."""
    return source.color_trc in (_PQ, _HLG)


def convert_to_sdr(
    frame: av.VideoFrame, reformatter: VideoReformatter, width: int, height: int
) -> NDArray[np.uint8]:
    """Scale an HDR frame, then tone-map it to BT.709 RGB (height, width, 3) with a fixed curve.

    FFmpeg's own conversion clips the highlights, and builds a table for over a second per video.
    """
    signal = reformatter.reformat(frame, width, height, "rgb48le", threads=1).to_ndarray()
    light = _build_linear_table(frame.color_trc)[np.asarray(signal, np.uint16)]
    if frame.color_trc == _HLG:  # from scene light to display light, with a system gamma of 1.2
        light *= (cv2.transform(light, _BT2020_LUMINANCE) ** 0.2).reshape(height, width, 1)
    if frame.color_primaries != ColorPrimaries.BT709:
        light = np.maximum(cv2.transform(light, _BT2020_TO_BT709), 0).astype(np.float32)
    # The brightest channel sets one gain for all three, which keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak)[..., None]
    image: NDArray[np.uint8] = np.rint(255 * light ** (1 / _SDR_GAMMA)).astype(np.uint8)
    return image


@cache
def _build_linear_table(transfer: int) -> NDArray[np.float32]:
    """Map each 16-bit code to linear light, where 1 is reference white (ITU-R BT.2100)."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = (root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, highlights)
        # Raised to 1.2 by the caller's system gamma.
        return np.asarray(scene * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS) ** (1 / 1.2), np.float32)
    return np.asarray(nits / _REFERENCE_WHITE_NITS, np.float32)
