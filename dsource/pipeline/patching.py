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


class ImportPatch:
    """A patch that is in place while any `applied` block is open, from the moment that `module` is imported."""

    def __init__(self, module: str, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._module, self._patch = module, patch
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._open_blocks = 0
        self._awaits_import = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._open_blocks += 1
            is_importable = sys.modules.get(self._module, True) is not None
            if self._open_blocks == 1 and is_importable and not self._awaits_import:
                self._awaits_import = True
                wrapt.register_post_import_hook(self._apply, self._module)
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    self._undo.close()

    def _apply(self, _module: object) -> None:
        with self._lock:
            self._awaits_import = False
            if self._open_blocks:
                self._undo.enter_context(self._patch())
