"""The versions of the libraries that compute a store's values."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

_LIBRARIES = ("vnpipe", "av", "numba", "numpy", "opencv", "scipy", "soundfile")
_OPENCV_DISTRIBUTIONS = (  # each of them installs the module cv2
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
    "opencv-python-headless",
    "opencv-python",
)


def get_library_versions(libraries: Iterable[str] = _LIBRARIES) -> dict[str, str]:
    """Return each library's version, by the name of its installed distribution."""
    return dict(map(_find_distribution, libraries))


def _find_distribution(library: str) -> tuple[str, str]:
    """Return the distribution's name and version. Without package metadata, import `library`."""
    from importlib.metadata import PackageNotFoundError, version

    is_opencv = library == "opencv"
    for distribution in _OPENCV_DISTRIBUTIONS if is_opencv else [library]:
        with suppress(PackageNotFoundError):
            return distribution, version(distribution)
    module = import_module("cv2" if is_opencv else library)
    return library, getattr(module, "__version__", "unknown")
