"""Changes to other people's modules that can all be undone."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable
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


class _Wrapped(wrapt.FunctionWrapper):
    # Tells AutoGraph to call it as it is.
    autograph_info__ = None
    _self_reference: str

    def __reduce_ex__(self, protocol: object) -> tuple[Function, tuple[str]]:
        """Pickle it by name, like the function that it replaces."""
        return pkgutil.resolve_name, (self._self_reference,)
