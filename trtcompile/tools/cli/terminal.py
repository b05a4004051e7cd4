"""What the subcommands print, and what they keep from printing."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any


def print_rows(rows: dict[str, Any]) -> None:
    for label, value in rows.items():
        print(f"{label:13}{value}", flush=True)


@contextlib.contextmanager
def silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
