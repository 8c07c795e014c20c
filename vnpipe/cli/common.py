"""Options that several commands share, and printing a result."""

from typing import Annotated, Any, NoReturn

import typer

from vnpipe.console import escape_text
from vnpipe.errors import VnpipeError

PARTIAL_FAILURE_STATUS = 3


def create_argument(metavar: str, description: str) -> Any:
    return typer.Argument(metavar=metavar, help=description)


def create_option(metavar: str | None, description: str, default: str = "", *names: str) -> Any:
    """Return an option. `default` describes the behavior when the option is omitted."""
    return typer.Option(
        *names,
        metavar=metavar,
        help=f"{description}  [default: {default}]" if default else description,
    )


def create_flag(name: str, description: str) -> Any:
    return typer.Option(name, help=description)


StoreArgument = Annotated[
    str, create_argument("STORE", "A .zarr, .zarr.zip or .h5 store, or its URL.")
]
StoresOption = Annotated[
    list[str] | None, create_option("STORE", "A store to read. Repeatable.", "the one in features/")
]
RunArgument = Annotated[  # not a Path, which would drop the `./` of `./builtin`
    str, create_argument("RUN", "`builtin`, or a run directory that `vnpipe train` wrote.")
]
JsonFlag = Annotated[bool, create_flag("--json", "Print the result as JSON.")]
DeviceOption = Annotated[
    str | None, create_option("NAME", "cuda, cuda:N, mps or cpu.", "the fastest available")
]
ClusterFlag = Annotated[bool, create_flag("--cluster", "Join a running Ray cluster.")]
AddressOption = Annotated[
    str | None, create_option("HOST:PORT", "The Ray cluster's address.", "$RAY_ADDRESS")
]
DatasetOption = Annotated[
    str | None, create_option("NAME", "A name from `vnpipe datasets`.", "detected from the layout")
]


def print_and_exit(result: str, status: int = 0) -> NoReturn:
    try:
        print(escape_text(result), flush=True)
    except BrokenPipeError:  # as after `| head`: typer exits quietly
        raise
    except OSError as error:
        raise VnpipeError(f"Cannot write to standard output: {error.strerror}.") from None
    raise typer.Exit(status)
