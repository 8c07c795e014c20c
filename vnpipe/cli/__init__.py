"""The `vnpipe` command: each subcommand parses options, makes one API call and prints."""

import atexit
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from io import TextIOWrapper
from typing import Annotated, NoReturn, cast

import typer

from vnpipe.cli import annotations, runs, stores, training, transfer
from vnpipe.cli.common import print_and_exit
from vnpipe.console import Console
from vnpipe.errors import VnpipeError

_MODEL_COMMANDS = {"demo", "evaluate", "experiment", "predict", "train"}
_RESUME_ADVICE = "Finished work is kept. Run the command again to resume."
_ADVICE_AFTER_STOP = {
    "extract": _RESUME_ADVICE,
    "train": _RESUME_ADVICE,
    "experiment": _RESUME_ADVICE,
    "copy": "Run the command again to complete the copy.",
    "merge": "Run the command again to complete the merge.",
    "predict": "With --out, finished videos are kept, and the same command resumes.",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _commands in stores.app, annotations.app, transfer.app, training.app, runs.app:
    app.add_typer(_commands)


@dataclass
class _Invocation:
    command: str = ""
    exit_status: int = 1

    def handle_stop_signal(self, _signal: int, _frame: object) -> NoReturn:
        # Not an `Exception`, so that no handler can treat it as a clip failure and continue.
        sys.exit(f"Stopped. {_ADVICE_AFTER_STOP.get(self.command, '')}".rstrip())

    def exit_without_finalizing(self) -> NoReturn:
        """Skip the teardown of modules, which takes a second with PyTorch loaded.

        Threads have been joined by now, and the libraries' own exit handlers have run.
        """
        with suppress(OSError):  # `print_and_exit` has reported a failure to write the result
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(self.exit_status)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_and_exit(f"vnpipe {version('vnpipe')}")


@app.callback()
def _prepare_command(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn videos into a feature store, and train violence detectors from it.

    Start with `vnpipe demo`. On your own videos, run extract, audit, train and predict.
    """
    context.ensure_object(_Invocation).command = context.invoked_subcommand or ""
    if context.invoked_subcommand in _MODEL_COMMANDS:
        from vnpipe.cli.tuning import tune_process

        tune_process()


def main() -> None:
    invocation = _Invocation()
    atexit.register(invocation.exit_without_finalizing)  # registered first, so it runs last
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGINT, invocation.handle_stop_signal)
    signal.signal(signal.SIGTERM, invocation.handle_stop_signal)
    try:
        app(prog_name="vnpipe", obj=invocation)
    except VnpipeError as error:
        Console().print_message(f"Error: {error}")
        invocation.exit_status = error.exit_status
        sys.exit(error.exit_status)
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, str):
            invocation.exit_status = exit_request.code or 0
        raise
