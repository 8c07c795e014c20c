"""Loads the user's extractors and models. Only a name that the user gives is ever imported."""

import os
import pkgutil
import sys
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from vnpipe.errors import InputError


def list_plugins(group: str) -> dict[str, EntryPoint]:
    """Return the installed entry points of `group` by name, without importing them."""
    return {entry_point.name: entry_point for entry_point in entry_points(group=group)}


def load_plugin(name: str, group: str) -> Any | None:
    """Return the object that `name` names: `pkg.module:name`, or an entry point of `group`.

    Return None if it is neither.
    """
    entry_point = list_plugins(group).get(name)
    if entry_point is None and ":" not in name:
        return None
    # As with `python -m`, a module may be in the working directory. There it shadows nothing.
    if entry_point is None and (directory := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(directory)
    try:
        return entry_point.load() if entry_point else pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"{name} can't be loaded: {type(error).__name__}: {error}") from error
