"""The commands that copy and merge stores."""

from typing import Annotated, Literal

import typer

import vnpipe
from vnpipe.cli.common import create_argument, create_option, print_and_exit
from vnpipe.reports.text.stores import format_npy_export, format_verification

app = typer.Typer()


@app.command("copy")
def copy_store(
    source: Annotated[str, create_argument("FROM", "The store to copy.")],
    target: Annotated[
        str,
        create_argument(
            "TO", "A .zarr, .zarr.zip or .h5 path, an s3:// URL, or a directory for --format npy."
        ),
    ],
    features: Annotated[str | None, create_option("A,B", "Copy only these features.")] = None,
    split: Annotated[
        list[str] | None, create_option("NAME", "Copy only the clips in this split. Repeatable.")
    ] = None,
    label: Annotated[
        list[int] | None,
        create_option(
            "1|0|-1", "Copy only the clips with this label (-1 is unlabeled). Repeatable."
        ),
    ] = None,
    format: Annotated[
        Literal["store", "npy"],
        create_option(None, "Write a store, or one .npy file for each clip and feature."),
    ] = "store",
) -> None:
    """Copy a store to any format, and verify the copy. Run it again to resume."""
    from vnpipe.stores.integrity.verification import Verification

    result = vnpipe.copy(
        source, target, features=features, split=split or (), label=label or (), format=format
    )
    if not isinstance(result, Verification):
        print_and_exit(format_npy_export(source, result))
    print_and_exit(format_verification(target, result))


@app.command("merge")
def merge_stores(
    stores: Annotated[list[str], create_argument("STORE...", "The stores to join.")],
    out: Annotated[
        str, create_option("STORE", "A new store, or one of the stores, which is then updated.")
    ],
) -> None:
    """Join the clips, features and annotations of stores."""
    result = vnpipe.merge_stores(stores, out=out)
    print_and_exit(format_verification(out, result), 0 if result.ok else 1)
