"""The directory for results that can be recomputed."""

import os
from pathlib import Path

from vnpipe.errors import InputError


def get_cache_directory(*parts: str) -> Path:
    """Return the subdirectory `parts` of `VNPIPE_CACHE` or of the user's cache, creating it."""
    from platformdirs import user_cache_path  # installed only with the `train` extra

    directory = Path(os.environ.get("VNPIPE_CACHE") or user_cache_path("vnpipe"), *parts)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache directory {directory}: {error.strerror}. "
            "Set VNPIPE_CACHE to another directory."
        ) from None
    return directory
