"""The options of `predict`, `watch` and `evaluate --videos`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.models.options import check_false_alarm_rate
from vnpipe.stores.catalog.recipe_choices import check_frame_rate

if TYPE_CHECKING:  # `--help` imports this module, and must not import PyAV
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.pipeline.media.video.scaling import Crop


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """Validated options. `vnpipe.predict` documents each of them."""

    threshold: float | None = None
    false_alarms_per_hour: float | None = None
    non_violent_videos: tuple[Path, ...] = ()
    crop: Crop | None = None
    source_fps: float | None = None
    features: tuple[str | FeatureExtractor, ...] = ()
    output_directory: Path | None = None
    cut_segments: bool = False
    device_name: str | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"--threshold must be between 0 and 1, got {self.threshold}.")
        check_false_alarm_rate(self.false_alarms_per_hour)
        if self.threshold is not None and self.false_alarms_per_hour is not None:
            raise InputError("Pass either --threshold or --false-alarms-per-hour, but not both.")
        if self.non_violent_videos and self.false_alarms_per_hour is None:
            raise InputError(
                "--non-violent requires --false-alarms-per-hour, the rate to allow in those videos."
            )
        check_frame_rate("--source-fps", self.source_fps)
        if self.cut_segments and self.output_directory is None:
            raise InputError("--cut requires --out, the directory for the clips.")

    @property
    def console(self) -> Console:
        return Console(self.quiet)
