"""What commands print: results on standard output, and everything else on standard error.

Text from a model or a file never acts on a terminal: its control characters are shown as escapes.
"""

import dataclasses
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from jitney.data.records import spelled

Update = Callable[[int, int], None]

LOG_EVERY_S = 10.0
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, apart from tabs and newlines."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def spelling(piece: bytes) -> str:
    """A token's bytes in quotes, so that its spaces show."""
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:
        return repr(piece)


def write(text: str, stream: TextIO | None = None) -> None:
    """Writes to standard output at once: exactly for a pipe or a file, and `printable` for a terminal."""
    stream = stream or sys.stdout
    stream.write(printable(text) if stream.isatty() else text)
    stream.flush()


def note(message: str) -> None:
    """A line on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def to_json(value: Any) -> str:
    """One line of strict JSON, with floats in full. Dataclasses are objects, and a float that is not finite is null."""
    return json.dumps(_plain(value), allow_nan=False, default=spelled)


def print_json(value: Any) -> None:
    write(f"{to_json(value)}\n")


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Sequence[int] = ()) -> None:
    """Columns that are never wrapped or cut, a row to a line. `right` lists those that are aligned to the right."""
    from rich.cells import cell_len

    lines = [[_cell(value) for value in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [gaps[at] + cell if at in right else cell + gaps[at] for at, cell in enumerate(line)]
        write("  ".join(cells).rstrip() + "\n")


@contextmanager
def progress(description: str) -> Iterator[Update]:
    """Gives `update(done, total)`."""
    with status(timed=True) as update:
        yield lambda done, total: update(done / total if total else None, f"{description}: {done}/{total}")


@contextmanager
def status(*, bar: bool = True, timed: bool = False) -> Iterator[Callable[[float | None, str], None]]:
    """Gives `update(share_done, text)`. A terminal gets a bar; a log gets a line every few seconds, and one at the end.

    A command that prints its results as it goes asks for no `bar`, which would draw over them. A `timed` bar
    adds its own estimate of the time left.
    """
    if not (bar and sys.stderr.isatty()):
        due, pending = time.monotonic() + LOG_EVERY_S, ""

        def log(_: float | None, text: str) -> None:
            nonlocal due, pending
            pending = text
            if time.monotonic() >= due:
                note(text)
                due, pending = time.monotonic() + LOG_EVERY_S, ""

        yield log
        if pending:
            note(pending)
        return
    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns = bars.BarColumn(20), bars.TaskProgressColumn(), text, *[bars.TimeRemainingColumn()] * timed
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=2
    ) as shown:
        task = shown.add_task("", total=None)
        yield lambda share, text: shown.update(task, description=_cell(text), completed=share, total=share and 1)


def _cell(value: object) -> str:
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
