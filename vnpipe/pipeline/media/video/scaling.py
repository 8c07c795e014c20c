"""Converting a decoded frame to upright RGB of the recipe's size."""

import math
from fractions import Fraction
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from vnpipe.errors import ClipError, InputError
from vnpipe.pipeline.media import notices
from vnpipe.pipeline.media.video import color

RgbFrame = NDArray[np.uint8]  # (3, H, W)

_MIN_SIDE = 32
_IDENTITY = np.eye(2, dtype=np.int32)


class Crop(NamedTuple):
    """A region in pixels of the upright image, measured from its top left corner."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def from_option(cls, value: str | tuple[int, ...]) -> Self:
        """Parse the value of `--crop`: "X,Y,W,H", or four integers."""
        try:
            crop = cls(*map(int, value.split(",") if isinstance(value, str) else value))
            if min(crop) >= 0 and min(crop.width, crop.height) >= 2:
                return crop
        except TypeError, ValueError:
            pass
        raise InputError(f"--crop must be X,Y,W,H in pixels, such as 0,0,640,360; got {value}.")


class FrameScaler:
    """Crops, rotates and scales the frames of one video to `size` x `size` RGB."""

    def __init__(self, size: int, crop: Crop | None = None) -> None:
        self._size, self._crop, self._reformatter = size, crop, VideoReformatter()
        self._image_reformatter = VideoReformatter()  # each keeps the tables of one conversion
        self._crop_graphs: dict[tuple[int, int, str], Graph] = {}
        self.width = self.height = 0  # of the first frame, upright
        self.notices: set[str] = set()

    def __call__(self, frame: av.VideoFrame) -> RgbFrame:
        """Return `frame` as a new array (3, size, size)."""
        self.inspect_frame(frame)
        return self._scale_frame(frame, self._size, self._size)

    def convert_frame(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        """Return `frame` as RGB (H, W, 3), with the size of the crop or of the first frame."""
        self.inspect_frame(frame)
        _, _, width, height = self._crop or (0, 0, self.width, self.height)
        return self._scale_frame(frame, width, height, is_planar=False)

    def resize_frame(self, frame: av.VideoFrame, pixel_count: int) -> NDArray[np.uint8]:
        """Like `convert_frame`, but scale the image to about `pixel_count` pixels."""
        self.inspect_frame(frame)
        _, _, width, height = self._crop or (0, 0, self.width, self.height)
        planes = self._scale_frame(frame, *fit_pixel_count(width, height, pixel_count))
        return planes.transpose(1, 2, 0)

    def inspect_frame(self, frame: av.VideoFrame) -> None:
        """Record the size and the orientation of `frame`, if it is the first."""
        if not self.width:
            self._orientation, dimensions = _get_orientation(frame), (frame.width, frame.height)
            self.width, self.height = dimensions[::-1] if is_transposed(frame) else dimensions

    def _scale_frame(
        self, frame: av.VideoFrame, width: int, height: int, *, is_planar: bool = True
    ) -> NDArray[np.uint8]:
        """Return the cropped, upright frame: (3, height, width), or else (height, width, 3)."""
        orientation = self._orientation
        if orientation[0, 1]:
            width, height = height, width
        if color.replace_unsupported_matrix(frame):
            self.notices.add(notices.APPROXIMATE_COLORS)
        if self._crop is not None:
            frame = self._crop_frame(frame, self._crop)
        if color.is_hdr(frame):
            self.notices.add(notices.TONE_MAPPED)
            image = color.convert_to_sdr(frame, self._reformatter, width, height)
            image = _apply_orientation(image, orientation)
            return np.ascontiguousarray(image.transpose(2, 0, 1) if is_planar else image)
        if not is_planar:
            packed = self._image_reformatter.reformat(frame, width, height, "rgb24", threads=1)
            return np.ascontiguousarray(_apply_orientation(packed.to_ndarray(), orientation))
        # Planar RGB is the stored layout, and FFmpeg scales to it faster than to packed RGB.
        green, blue, red = (
            np.frombuffer(memoryview(plane), np.uint8).reshape(height, -1)[:, :width]
            for plane in self._reformatter.reformat(frame, width, height, "gbrp", threads=1).planes
        )
        return np.array([_apply_orientation(plane, orientation) for plane in (red, green, blue)])

    def _crop_frame(self, frame: av.VideoFrame, crop: Crop) -> av.VideoFrame:
        key = frame.width, frame.height, frame.format.name
        if key not in self._crop_graphs:
            self._crop_graphs[key] = self._build_crop_graph(frame, crop)
        self._crop_graphs[key].vpush(frame)
        return self._crop_graphs[key].vpull()

    def _build_crop_graph(self, frame: av.VideoFrame, crop: Crop) -> Graph:
        # Orienting the coordinate grids like the image maps `crop` to the coded frame's pixels.
        region = np.s_[crop.y : crop.y + crop.height, crop.x : crop.x + crop.width]
        grids = np.broadcast_arrays(*np.ogrid[: frame.height, : frame.width])
        rows, columns = (_apply_orientation(grid, self._orientation)[region] for grid in grids)
        if rows.shape != (crop.height, crop.width):
            raise ClipError(f"--crop extends outside the {self.width}x{self.height} frame")
        arguments = f"{np.ptp(columns) + 1}:{np.ptp(rows) + 1}:{columns.min()}:{rows.min()}"
        graph = Graph()
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000)
        )
        graph.link_nodes(source, graph.add("crop", arguments), graph.add("buffersink")).configure()
        return graph


def fit_pixel_count(width: int, height: int, pixel_count: int) -> tuple[int, int]:
    """Return a width and a height with the same ratio, whose product is about `pixel_count`."""
    scale = math.sqrt(pixel_count / (width * height))
    return max(_MIN_SIDE, round(width * scale)), max(_MIN_SIDE, round(height * scale))


def to_upright_image(frame: av.VideoFrame) -> NDArray[np.uint8]:
    """Return `frame` as upright RGB (H, W, 3), without scaling it."""
    color.replace_unsupported_matrix(frame)
    if color.is_hdr(frame):
        image = color.convert_to_sdr(frame, VideoReformatter(), frame.width, frame.height)
    else:
        image = np.asarray(frame.to_ndarray(format="rgb24", threads=1), np.uint8)
    return _apply_orientation(image, _get_orientation(frame))


def is_transposed(frame: av.VideoFrame) -> bool:
    """Return whether the frame's width and height are swapped for display."""
    return bool(_get_orientation(frame)[0, 1])


def _get_orientation(frame: av.VideoFrame) -> NDArray[np.int32]:
    """Return the display matrix, rounded to 90° and flips: (x, y) is shown at (x, y) @ matrix."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return _IDENTITY
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    swaps_axes = abs(matrix[0, 1]) > abs(matrix[0, 0])
    permutation = 1 - _IDENTITY if swaps_axes else _IDENTITY
    orientation: NDArray[np.int32] = np.where(matrix < 0, -1, 1) * permutation
    return orientation


def _apply_orientation(image: NDArray[Any], orientation: NDArray[np.int32]) -> NDArray[Any]:
    """Return a view of `image` (H, W, ...), rotated and flipped for display."""
    (a, b), (c, d) = orientation.tolist()
    return image.swapaxes(0, 1)[::b, ::c] if b else image[::d, ::a]
