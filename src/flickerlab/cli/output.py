"""Writes a command's results to the terminal, to files, or to standard output if the file name is `-`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from flickerlab.errors import UsageError, translate_to_flags
from flickerlab.outputs import OutputFile, Recognizer, validate_outputs
from flickerlab.storage import write_file

if TYPE_CHECKING:
    from rich.console import RenderableType

    from flickerlab.results.result import StoredRecord


def print_note(note: str) -> None:
    from flickerlab.report.formatting import to_printable

    print(f"flickerlab: note: {to_printable(translate_to_flags(note))}", file=sys.stderr)


def validate_named_outputs(
    outputs: Iterable[tuple[str | Path | None, Recognizer]], inputs: Iterable[Path], *, overwrite: bool
) -> None:
    """Call `validate_outputs` on the options that name a file, skipping those that are None or `-`."""
    requested = [(name, recognizer) for name, recognizer in outputs if name is not None]
    if sum(name == "-" for name, _ in requested) > 1:
        raise UsageError("Only one output can be - (standard output). Pass a file name for the other.")
    files = [OutputFile(Path(name), recognizer) for name, recognizer in requested if name != "-"]
    validate_outputs(files, inputs, overwrite=overwrite)


def print_result(summary: RenderableType, result: StoredRecord, json: str | None) -> None:
    """Print `summary`, and write `result` to `json`. If `json` is `-`, the summary goes to standard error."""
    from flickerlab.cli.console import make_console

    make_console(stderr=json == "-").print(summary)
    write_named_output(result.to_json(), json)


def write_named_output(text: str, name: str | None) -> None:
    if name == "-":
        from flickerlab.cli.console import discard_output

        try:
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            discard_output(sys.stdout)
    elif name is not None:
        write_file(Path(name), text)
