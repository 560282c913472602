"""What happens when a newer Keras lacks a private part."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsource.errors import DsourceError


class MissingPartError(DsourceError):
    """The installed Keras lacks a private part."""

    def __init__(self, part: str) -> None:
        version = sys.modules["keras"].__version__
        super().__init__(
            f"dsource needs a private part of Keras that version {version} lacks ({part}). "
            "It is tested with Keras 3.10 to 3.16: install one of those, or upgrade dsource."
        )


@contextmanager
def private_parts() -> Iterator[None]:
    """Raise MissingPartError for a name that this very package fails to find. It also serves as a decorator."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        *_, innermost = traceback.extract_tb(error.__traceback__)
        if Path(innermost.filename).parent != Path(__file__).parent or "keras" not in sys.modules:
            raise
        raise MissingPartError(str(error).partition(" (")[0]) from error
