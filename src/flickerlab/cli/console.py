"""Rich consoles and progress display. Results go to standard output, and progress and errors to standard error."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from flickerlab.progress import ProgressCallback

_LOG_INTERVAL_SECONDS = 15
_NON_TERMINAL_WIDTH = 140


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which means FAIL, before the result's files are written."""
        self.quiet = True
        discard_output(self.file)


def discard_output(stream: IO[str]) -> None:
    """Redirect a stream whose reader has gone, as after `| head`, so that later writes succeed."""
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


def make_console(stderr: bool = False) -> Console:
    rich_console = _PipeSafeConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not rich_console.is_terminal:
        rich_console.width = _NON_TERMINAL_WIDTH
    return rich_console


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar on a terminal, and otherwise logs a line at most every 15 seconds."""
    error_console = make_console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left"
    with Progress(*columns, console=error_console, transient=True, disable=not error_console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)
        last_log_time = time.monotonic()

        def update_progress(stage: str, completed: float, total: float | None) -> None:
            nonlocal task, last_log_time
            if not completed:
                bar.remove_task(task)
                task = bar.add_task(stage, total=total)
            bar.update(task, completed=completed)
            if bar.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time, seconds_left = time.monotonic(), bar.tasks[0].time_remaining
                error_console.print(
                    f"{stage}: {completed / total:.0%}, about {seconds_left:.0f} s left"
                    if total and seconds_left
                    else f"{stage}..."
                )

        yield update_progress
