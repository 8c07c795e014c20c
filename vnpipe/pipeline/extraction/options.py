"""The options of `extract`. `--help` loads this module, so slow imports are inside functions."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vnpipe.errors import InputError
from vnpipe.stores.catalog.recipe_choices import Fit, FlowMethod, FrameCount, check_frame_rate

if TYPE_CHECKING:
    from vnpipe.execution.executors import ExecutorOptions
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.stores.catalog.recipe import Recipe
    from vnpipe.stores.locations import Location

DEFAULT_STORE_DIRECTORY = Path("features")

_DEFAULT_TIMEOUT_SECONDS = 7200.0  # for the work on one clip
_MAX_SNIPPET_FRAMES = 1000
_RECIPE_FIELDS = "frames", "size", "fit", "fps", "flow"


@dataclass(frozen=True, kw_only=True)
class ExtractOptions:
    """The validated arguments of `vnpipe.extract`, which documents them. None means omitted."""

    source: Path | None = None
    dataset_name: str | None = None
    store_location: Location | None = None
    features: tuple[str | FeatureExtractor, ...] | None = None
    frames: FrameCount | None = None
    snippet_frames: int | None = None
    size: int | None = None
    fit: Fit | None = None
    fps: float | None = None
    flow: FlowMethod | None = None
    violent_names: tuple[str, ...] = ()
    window_seconds: float | None = None
    source_fps: float | None = None
    overwrite: bool = False
    prune: bool = False
    device: str | None = None
    workers: int | None = None
    cluster: bool = False
    address: str | None = None
    timeout_seconds: float | None = None
    space_check: bool = True

    def __post_init__(self) -> None:
        # Each of these two constructors validates its own fields.
        self.to_executor_options()
        self.to_recipe()
        if self.timeout_seconds is not None and not self.timeout_seconds > 0:
            raise InputError(f"--time-limit must be above 0 seconds, got {self.timeout_seconds}.")
        if self.features == ():
            raise InputError("--features names no feature.")
        if self.snippet_frames not in (None, *range(1, _MAX_SNIPPET_FRAMES + 1)):
            raise InputError(
                f"--snippet-frames takes an integer from 1 to {_MAX_SNIPPET_FRAMES:,}, "
                f"not {self.snippet_frames}."
            )
        check_frame_rate("--source-fps", self.source_fps)
        if self.window_seconds is not None and not 0.1 <= self.window_seconds <= 600:
            raise InputError(
                f"--window must be from 0.1 to 600 seconds, got {self.window_seconds}."
            )

    @property
    def recipe_values(self) -> dict[str, Any]:
        """The `Recipe` fields that were specified, by name."""
        return {
            name: value for name in _RECIPE_FIELDS if (value := getattr(self, name)) is not None
        }

    def get_timeout_seconds(self, frame_count: int = 0) -> float:
        """Return `--time-limit`. Its default grows with a `frame_count` above any fixed length."""
        from vnpipe.stores.catalog.recipe import MAX_FRAMES

        return self.timeout_seconds or _DEFAULT_TIMEOUT_SECONDS * max(1, frame_count / MAX_FRAMES)

    def to_recipe(self) -> Recipe:
        """Return the recipe of a new store, with defaults for the omitted fields."""
        from vnpipe.stores.catalog.recipe import Recipe

        return Recipe(**self.recipe_values)

    def to_executor_options(self, extractors: Collection[FeatureExtractor] = ()) -> ExecutorOptions:
        from vnpipe.execution.executors import ExecutorOptions

        return ExecutorOptions(
            self.workers,
            self.cluster,
            self.address,
            device=self.device,
            uses_device=any(extractor.uses_device for extractor in extractors),
            model_bytes=sum(extractor.get_model_bytes() for extractor in extractors),
        )
