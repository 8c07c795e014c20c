"""The public calls that import and export a store's annotations."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from vnpipe.api.arguments import PathLike, ensure_list, to_local_path
from vnpipe.api.stores import locate_store
from vnpipe.console import Console

if TYPE_CHECKING:
    from vnpipe.pipeline.annotations.importing import AnnotationImport


def import_annotations(
    store: PathLike, file: PathLike, *, violent: str | Iterable[str] = (), quiet: bool = False
) -> AnnotationImport:
    """Apply a spreadsheet's labels, categories, groups, splits and time ranges to a store.

    It needs no videos, and recomputes nothing. A missing column or an empty cell keeps the clip's
    value, and `?` clears it. Imported values outrank the source's, and `extract` keeps them.

    Args:
        store: The store's path or URL, or an open store. Open it again to see the changes.
        file: A file in any manifest format, with a `path` or `clip_id` column.
        violent: Labels that mean violent, as for `extract`.
        quiet: Whether to suppress messages and progress.

    Returns:
        What changed.

    Raises:
        InputError: `store` is not a store, or a row is invalid. Nothing is changed.
        DamagedStoreError: The store is corrupt, or has edits that `verify` has not resolved.
        VnpipeError: The store is locked or can't be written.
    """
    from vnpipe.pipeline.annotations.importing import import_table

    violent_names = [str(name) for name in ensure_list(violent)]
    return import_table(locate_store(store), to_local_path(file), violent_names, Console(quiet))


def export_annotations(
    store: PathLike, file: PathLike, *, overwrite: bool = False, quiet: bool = False
) -> Path:
    """Write a store's annotations as a CSV file that `import_annotations` and `extract` read.

    Args:
        store: The store's path or URL, or an open store.
        file: The `.csv` file to write.
        overwrite: Whether to replace any existing file, with no backup. By default only an earlier
            export is replaced, and it is kept as `<file>.bak`.
        quiet: Whether to suppress messages.

    Returns:
        The path of the file.

    Raises:
        InputError: `store` is not a store, or `file` does not end in `.csv` or is another file.
        DamagedStoreError: The store is corrupt, or has edits that `verify` has not resolved.
    """
    from vnpipe.pipeline.annotations.exporting import export_table

    path = to_local_path(file)
    export_table(locate_store(store), path, Console(quiet), overwrite=overwrite)
    return path
