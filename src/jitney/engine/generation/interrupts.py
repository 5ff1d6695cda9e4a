"""Turns Ctrl-C into a cancellation, so that it cannot land in the middle of the bookkeeping."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(cancel: Callable[[], None]) -> Iterator[None]:
    """A second Ctrl-C interrupts as usual. A program that has its own handler keeps it."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        cancel()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
