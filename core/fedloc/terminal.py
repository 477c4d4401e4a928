"""What the three commands share: how they start, log and fail."""

import errno
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

from fedloc.errors import FedlocError

_OUTPUT_ERRNOS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


def run_command(command: Callable[[], object]) -> None:
    """Run a click command. A user's mistake ends as one message, with no traceback."""
    # Small matrices gain nothing from BLAS threads, and lose much when processes share cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    # Our own copy of stderr, which `redirect_native_stderr` leaves alone.
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.raiseExceptions = False  # a log on a full disk is no reason for a traceback
    logging.basicConfig(format="%(message)s")
    for package in ("fedloc", "fedloc_edge", "fedloc_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except FedlocError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Split the survey, or use a larger machine.")
    except OSError as error:
        if error.filename is None and error.errno not in _OUTPUT_ERRNOS:
            raise  # not about a file or the output, so the caller should have handled it
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the output again
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        target = error.filename or "the output"
        sys.exit(
            f"Error: Cannot use {target}: {error.strerror}. Check its disk and its permissions."
        )
    finally:
        gc.freeze()  # or Python would search every module for garbage before it exits


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + signal_number)


def suppress_stop_signals() -> AbstractContextManager[None]:
    """For a service, Ctrl-C and SIGTERM are the normal way to end."""
    return suppress(KeyboardInterrupt, SystemExit)


def to_printable(text: str) -> str:
    """Replace control characters in untrusted `text`, so that it cannot control a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else to_printable(str(cell)) for cell in row))
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[..., None]]:
    """Yield a callback `(completed, total, detail)`. The bar appears only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda completed, total, detail="": None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield lambda completed, total, detail="": progress.update(
            task, completed=completed, total=total, description=f"{title} {detail}"
        )


@contextmanager
def redirect_native_stderr(destination: str = os.devnull) -> Iterator[None]:
    """Redirect descriptor 2 to `destination`: TensorFlow's C++ logging cannot be turned off."""
    saved_descriptor = os.dup(2)
    with open(destination, "wb") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
