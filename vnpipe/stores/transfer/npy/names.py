"""Converts clip ids, which are untrusted, to distinct relative paths."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import xxhash

_MAX_COMPONENT_BYTES = 200  # of 255: a hash and a suffix may follow
_MAX_PATH_BYTES = 600
_CLIP_ID = re.compile(r"(.*?)(\.(?=\d*[A-Za-z])\w{1,5})?(#(?:t|frames|audio)=.*)?", re.DOTALL)
_UNSAFE_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\\\u2028\u2029\ud800-\udfff]|^\.|^$")
_OUTPUT_SUFFIX = re.compile(r"\.(?=(npy|list|csv)/)", re.IGNORECASE)  # in a directory's name


def assign_stems(clip_ids: Iterable[str]) -> dict[str, str]:
    """Return each id without its extension. Ids that would collide keep it, or get a hash."""
    stems = {clip_id: _sanitize_path(_remove_extension(clip_id)) for clip_id in clip_ids}
    stems |= {clip_id: _sanitize_path(clip_id) for clip_id in _list_colliding(stems)}
    return _add_hashes(stems)


def assign_file_names(texts: Iterable[str]) -> dict[str, str]:
    """Return a distinct name, without directories, for each of `texts`."""
    return _add_hashes({text: _sanitize_path(text.replace("/", "_")) for text in texts})


def _remove_extension(clip_id: str) -> str:
    match = _CLIP_ID.fullmatch(clip_id)
    assert match
    return match[1] + (match[3] or "").replace("/", "_")


def _sanitize_path(text: str) -> str:
    components = (_UNSAFE_TEXT.sub("_", part) for part in text.lstrip("/").split("/"))
    parts = [part.encode()[:_MAX_COMPONENT_BYTES].decode(errors="ignore") for part in components]
    path = _OUTPUT_SUFFIX.sub("_", "/".join(parts))
    return path if len(path.encode()) <= _MAX_PATH_BYTES else parts[-1]


def _add_hashes(stems: dict[str, str]) -> dict[str, str]:
    while colliding := _list_colliding(stems):
        for text in colliding:
            stems[text] += f"~{xxhash.xxh32_hexdigest(ascii((text, stems[text])).encode())}"
    return stems


def _list_colliding(stems: dict[str, str]) -> list[str]:
    """Return the keys whose stems a file system that ignores case and normalization confuses."""
    folded = {key: unicodedata.normalize("NFD", stem).casefold() for key, stem in stems.items()}
    counts = Counter(folded.values())
    return [key for key, stem in folded.items() if counts[stem] > 1]
