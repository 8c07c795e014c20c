"""Parses class names and split names, as they appear in directories and manifests."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

from vnpipe.console import format_names
from vnpipe.errors import InputError
from vnpipe.stores.catalog.annotations import UNKNOWN

_VIOLENT = "violence|violent|fights?|fighting"
_NON_VIOLENT = f"(?:no|non|not)(?:{_VIOLENT})|normal|calm|peaceful"
_UNDECIDED = (
    "un(?:sure|certain|clear|decided|known|label+ed|sorted|classified|reviewed)|not(?:sure|label+ed)"
    "|maybe|ambiguous|doubtful|review|todo|to(?:review|check|label|sort)|needs?review"
)
_CLASS_NAME = re.compile(
    f"[0-9]*(?:(?P<violent>{_VIOLENT})|(?P<undecided>{_UNDECIDED})|{_NON_VIOLENT})"
    "(?:videos?|clips?)?"
)
_SPLITS_BY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def normalize_name(name: str) -> str:
    """Return `name` without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(maxsize=1024)
def parse_class_name(name: str) -> int | None:
    """Return 1 for `Fights`, 0 for `Non Violence`, UNKNOWN for `unsure`, None for other names."""
    match = _CLASS_NAME.fullmatch(normalize_name(name))
    if match is None:
        return None
    return UNKNOWN if match["undecided"] else int(match["violent"] is not None)


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as `Training Set`, or else None."""
    return _SPLITS_BY_NAME.get(normalize_name(name).removesuffix("set"))


class ClassNames:
    """Maps a source's class names to labels, given the names passed as `--violent`.

    `--violent` makes every other name non-violent only if the source has no known class name.
    If it has one, an unknown name is not evidence of either class.
    """

    def __init__(
        self, names: Collection[str], violent_names: Collection[str], description: str
    ) -> None:
        """Raise `InputError` if a violent name is not in `names`.

        `description` is the plural noun for `names` in that error.
        """
        self._violent_names = {normalize_case(name.strip("/")) for name in violent_names}
        if missing_names := self._violent_names - set(map(normalize_case, names)):
            raise InputError(
                f"--violent names {format_names(sorted(missing_names))}, "
                f"but the {description} are: "
                f"{format_names(sorted(names), 10) or 'none'}."
            )
        self.has_class_indices = any(name.isdecimal() for name in self._violent_names)
        self.are_others_non_violent = bool(violent_names) and not any(
            parse_class_name(name) in (0, 1) for name in names if not self.is_declared_violent(name)
        )

    def is_declared_violent(self, name: str) -> bool:
        """Return whether `name` was passed as `--violent`."""
        return normalize_case(name) in self._violent_names

    def get_label(self, name: str) -> int | None:
        """Return the label of a declared or known class name, or else None."""
        return 1 if self.is_declared_violent(name) else parse_class_name(name)


def normalize_case(name: str) -> str:
    """Return a key that is equal for names that a file system may treat as the same file."""
    return unicodedata.normalize("NFC", name).casefold()
