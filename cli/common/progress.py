"""Draws progress bars on standard error, if that is a terminal."""

import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

from rich.console import Console
from rich.progress import Progress, TextColumn

_ROWS_AN_UPDATE = 500


def progress_bars() -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        TextColumn("{task.fields[rows]:,} rows"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def import_bar(
    progress: Progress, total: int | None, title: str = "Importing"
) -> Callable[[int], None]:
    """Add a bar, and give the function to call with the number of rows done."""
    bar = progress.add_task(title, total=total, rows=0)
    return lambda done: progress.update(bar, completed=done, rows=done)


def check_rows(counts: Iterable[int], file: BinaryIO, progress: Progress) -> int:
    """Add up the rows as they are checked, and rewind, so that a faulty file writes nothing."""
    start = file.tell()
    bar = progress.add_task("Checking", total=os.fstat(file.fileno()).st_size, rows=0)
    count = shown = 0
    for rows in counts:
        count += rows
        if count >= shown + _ROWS_AN_UPDATE:
            progress.update(bar, completed=file.tell(), rows=(shown := count))
    progress.remove_task(bar)
    file.seek(start)
    return count
