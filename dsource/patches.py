"""Changes to other people's modules that can all be undone."""

import contextlib
import functools
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

import wrapt

Function = Callable[..., object]


class Patches(contextlib.ExitStack):
    """Closing it restores every attribute, and cancels the patches that still wait for an import."""

    is_open = True

    def close(self) -> None:
        self.is_open = False
        super().close()

    def set(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def set_variable(self, name: str, value: str) -> None:
        """Set an environment variable."""
        if name in os.environ:
            self.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self.callback(os.environ.pop, name, None)
        os.environ[name] = value

    def when_imported(self, module: str, patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` once the module is imported. A script may choose its backend first, or never need it."""

        def patch_if_open(imported: ModuleType) -> None:
            if self.is_open:
                patch(imported)

        wrapt.register_post_import_hook(patch_if_open, module)

    def wrap(self, reference: str, wrapper: Function) -> None:
        """Turn calls of `module:dotted.name` into `wrapper(original, *args, **kwargs)`, if this version has it."""
        module_name, _, dotted = reference.partition(":")
        *parents, name = dotted.split(".")

        def call(original: Function, _: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            if self.is_open:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        def patch(module: ModuleType) -> None:
            with contextlib.suppress(AttributeError):
                owner = functools.reduce(getattr, parents, module)
                replacement = _Wrapped(getattr(owner, name), call)
                replacement._self_reference = reference
                self.set(owner, name, replacement)

        self.when_imported(module_name, patch)


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace an attribute of a module or class inside the block."""
    with Patches() as patches:
        patches.set(owner, name, replacement)
        yield


class SharedPatch:
    """A change to the whole process, which is in place while an `applied` block of any thread is open.

    With `once_imported`, the change waits until that module is imported.
    """

    def __init__(
        self, patch: Callable[[], contextlib.AbstractContextManager[None]], *, once_imported: str | None = None
    ) -> None:
        self._patch, self._module = patch, once_imported
        self._patches = Patches()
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
                    self._patches.close()

    def _begin(self) -> None:
        self._patches = patches = Patches()

        def apply() -> None:
            with self._lock:  # Another thread may import the module just as the last block ends.
                if patches.is_open:
                    patches.enter_context(self._patch())

        if self._module:
            patches.when_imported(self._module, lambda _: apply())
        else:
            apply()


class _Wrapped(wrapt.FunctionWrapper):
    # Tells AutoGraph to call it as it is.
    autograph_info__ = None
    _self_reference: str

    def __reduce_ex__(self, protocol: object) -> tuple[Function, tuple[str]]:
        """Pickle it by name, like the function that it replaces."""
        return pkgutil.resolve_name, (self._self_reference,)
