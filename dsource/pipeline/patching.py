"""Temporary changes to a library, which never import it: a script may set it up first, or never use it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import wrapt


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a module or class inside the block."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


class SharedPatch:
    """A change to the whole process, which is in place while an `applied` block of any thread is open."""

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._patch = patch
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._open_blocks = 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._open_blocks += 1
                if self._open_blocks == 1:
                    self._begin()
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    self._undo.close()

    def _begin(self) -> None:
        self._undo.enter_context(self._patch())


class ImportPatch(SharedPatch):
    """A shared patch that waits until `module` is imported."""

    def __init__(self, module: str, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__(patch)
        self._module = module
        self._awaits_import = False

    def _begin(self) -> None:
        is_importable = sys.modules.get(self._module, True) is not None
        if is_importable and not self._awaits_import:
            self._awaits_import = True
            wrapt.register_post_import_hook(self._on_import, self._module)

    def _on_import(self, _module: object) -> None:
        with self._lock:
            self._awaits_import = False
            if self._open_blocks:
                super()._begin()
