"""Messages and progress, on stderr."""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

type ProgressCallback = Callable[[int, str], None]  # the completed count, and a status line

_LOG_INTERVAL_SECONDS = 30


def escape_line(text: str) -> str:
    """Escape control characters, newlines included, so that a file name stays on one line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_text(text: str) -> str:
    """Escape control characters except newlines, so that `text` holds no terminal commands."""
    return "\n".join(map(escape_line, text.split("\n")))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    """Join the first `max_count` names, and count the rest."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(escape_line, names[:max_count])) + suffix


@dataclass(frozen=True)
class Console:
    quiet: bool = False

    def print_message(self, message: str) -> None:
        if not self.quiet:
            print(escape_text(message), file=sys.stderr, flush=True)

    def report_warning(self, message: str) -> None:
        """Print `message`, or issue it as a Python warning if the console is quiet."""
        if self.quiet:
            warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
        self.print_message(message)

    def track_progress[Item](
        self, items: Iterable[Item], total: int, title: str, unit: str
    ) -> Iterator[Item]:
        """Yield `items`, and show the rate and remaining time as a bar or as log lines."""
        if self.quiet or not total:
            return iter(items)
        open_display = _open_progress_bar if sys.stderr.isatty() else _open_progress_log
        return _iter_with_progress(items, total, unit, open_display(title, total))


def _iter_with_progress[Item](
    items: Iterable[Item], total: int, unit: str, display: AbstractContextManager[ProgressCallback]
) -> Iterator[Item]:
    start_time = time.perf_counter()
    with display as report_progress:
        for count, item in enumerate(items, start=1):
            yield item  # before reporting, because the caller may do the work for this item
            item_seconds = (time.perf_counter() - start_time) / count
            is_fast = item_seconds < 1
            rate = f"{1 / item_seconds:,.1f} {unit}/s" if is_fast else f"{item_seconds:,.1f} s each"
            remaining_time = timedelta(seconds=round((total - count) * item_seconds))
            suffix = f", {remaining_time} left" if count < total else ""
            report_progress(count, f"{count:,}/{total:,}, {rate}{suffix}")


@contextmanager
def _open_progress_bar(title: str, total: int) -> Iterator[ProgressCallback]:
    import rich.console
    from rich.progress import BarColumn, Progress

    terminal = rich.console.Console(stderr=True)
    with Progress(title, BarColumn(), "{task.description}", console=terminal) as bar:
        task = bar.add_task("", total=total)
        yield lambda count, status: bar.update(task, completed=count, description=status)


@contextmanager
def _open_progress_log(title: str, total: int) -> Iterator[ProgressCallback]:
    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def report_progress(count: int, status: str) -> None:
        nonlocal next_log_time
        if count == total or time.monotonic() > next_log_time:
            print(f"{title}: {status}", file=sys.stderr, flush=True)
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    yield report_progress
