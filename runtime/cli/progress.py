"""Shows on standard error what the library logs while it works."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

QUIET_SECONDS = 2.0  # without a terminal, at most one line this often, so that quick work prints nothing

log = logging.getLogger("antiphon")


class _Progress(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.status = console.status("")
        self._console = console
        self._shown = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno > logging.INFO:
            print(f"antiphon: {message}", file=sys.stderr)
        elif self._console.is_terminal and message.startswith("downloading"):
            self.status.stop()  # the hub draws its own bar
        elif self._console.is_terminal:
            self.status.update(Text(message))
            self.status.start()
        elif time.monotonic() - self._shown >= QUIET_SECONDS:
            self._shown = time.monotonic()
            print(f"{message} ...", file=sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[None]:
    handler, level = _Progress(Console(stderr=True)), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
            yield
    finally:
        handler.status.stop()
        log.removeHandler(handler)
        log.setLevel(level)
