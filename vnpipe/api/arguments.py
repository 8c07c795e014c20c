"""Converts the arguments of public calls to the types that the packages take."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution.process.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from vnpipe.models.runs import Run

PathLike = str | os.PathLike[str]


def ensure_list(value: Any) -> list[Any]:
    """Return a scalar argument as a list of one item, an iterable as a list, and None as []."""
    return [value] if isinstance(value, str | int | os.PathLike) else list(value or ())


def list_videos(sources: PathLike | Iterable[PathLike], quiet: bool) -> tuple[Path, ...]:
    """Return the paths of the videos that `sources` name, as files or as directories."""
    from vnpipe.pipeline.datasets.listing import list_video_paths

    return tuple(
        path
        for source in ensure_list(sources)
        for path in list_video_paths(to_local_path(source), Console(quiet))
    )


def open_run(run: PathLike) -> Run:
    """Open a run directory. The str "builtin" is the built-in run; a `Path` is a directory."""
    from vnpipe.models.actions import BUILTIN_DIRECTORY, BUILTIN_NAME
    from vnpipe.models.runs import Run

    return Run.open(BUILTIN_DIRECTORY if run == BUILTIN_NAME else to_local_path(run))


@contextmanager
def require_train_extra() -> Iterator[None]:
    """Wrap imports of the `train` extra, converting a missing module to an `InputError`."""
    try:
        with pause_garbage_collection():
            yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, from vnpipe's `train` extra. "
            "In vnpipe's directory, run: pip install '.[train]'"
        ) from None


def to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else to_local_path(path)


def to_output_path(path: PathLike, suffix: str) -> Path:
    """Return a local path that must end in `suffix`, so a typo can't overwrite a video or store."""
    if to_local_path(path).suffix.lower() != suffix:
        raise InputError(f"--out takes a name that ends in {suffix}, not {path}.")
    return to_local_path(path)


def to_local_path(path: PathLike) -> Path:
    """Return `path` with `~` expanded. Raise `InputError` for a URL."""
    if "://" in str(path):
        raise InputError(
            "Only a store or one live stream can be a URL. Runs and videos must be local paths."
        )
    return Path(path).expanduser()
