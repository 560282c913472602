"""What a frontend provides for one of its library's loaders."""

import abc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dsource.errors import DsourceError
from dsource.explain import explain
from dsource.nest import Element, Specs
from dsource.pipeline.stage import Stage


class Workspace:
    """What the loaders of one command share, so that two modes built on one stage also get one copy of it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # temporary; copies write here what the originals would write elsewhere
        self.copies: dict[Any, Any] = {}  # by the original


class Loader(abc.ABC):
    """The user's loader as a graph of stages, from which copies are made to read."""

    original: Iterable[Element]  # only real training iterates it
    is_one_shot = False  # what has been read is gone
    blocks_interrupts = False  # Ctrl-C does not reach a thread that waits for its next element

    @property
    @abc.abstractmethod
    def root(self) -> Stage:
        """The last stage."""

    @abc.abstractmethod
    def copy(self) -> Iterable[Element]:
        """Return the same elements, from something whose reading writes none of the user's files."""

    @abc.abstractmethod
    def diagnose_stall(self) -> str:
        """Return where the copy is stuck, with the user's line. Call it while another thread waits for an element."""

    def stated_spec(self) -> Specs | None:
        """Return the nest of `Spec` for an element, if it is known without reading."""
        return None

    def explain(self, error: Exception) -> DsourceError:
        """Return a short error, with the user's line, for one that reading raised."""
        return DsourceError(f"The pipeline failed. {explain(error)}")

    def restore(self) -> None:  # noqa: B027
        """Put back the state, such as a seed variable, that copies share with the original."""
