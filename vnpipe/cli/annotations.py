"""The `annotations` commands."""

from pathlib import Path
from typing import Annotated

import typer

import vnpipe
from vnpipe.cli.common import (
    StoreArgument,
    create_argument,
    create_flag,
    create_option,
    print_and_exit,
)
from vnpipe.reports.text.annotations import format_annotation_import

app = typer.Typer(
    name="annotations",
    help="Import or export a store's labels as a spreadsheet.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("import")
def import_annotations(
    store: StoreArgument,
    file: Annotated[Path, create_argument("FILE", "A CSV file with a path or clip_id column.")],
    violent: Annotated[
        list[str] | None, create_option("NAME", "A label that means violent. Repeatable.")
    ] = None,
) -> None:
    """Apply a spreadsheet to a store. An empty cell keeps a value, and ? clears it."""
    result = vnpipe.import_annotations(store, file, violent=violent or ())
    print_and_exit(format_annotation_import(store, result))


@app.command("export")
def export_annotations(
    store: StoreArgument,
    file: Annotated[Path, create_argument("FILE", "The .csv file to write.")],
    overwrite: Annotated[
        bool, create_flag("--overwrite", "Replace any existing FILE, with no backup.")
    ] = False,
) -> None:
    """Write a store's annotations as a CSV file that import and extract read."""
    print_and_exit(str(vnpipe.export_annotations(store, file, overwrite=overwrite)))
