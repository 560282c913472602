"""Compiling the user's files: from texts that are pinned, and with a rehearsal's hooks. Nothing is written."""

import io
import os
import tokenize
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from dsource.patches import Function, Patches
from dsource.profiling.rehearsal import hooks
from dsource.profiling.rehearsal.instrument import compile_with_hooks
from dsource.usercode import library_of

_pinned: list[dict[str, bytes]] = []


def pin_sources(patches: Patches, texts: dict[str, bytes]) -> None:
    """Run the user's files from `texts`, which has them by their real paths, and gains those that it lacks.

    So one process can learn exactly what it ran, and another can run an edit of that without touching the files.
    """

    def open_source(original: Function, filename: str) -> object:
        content = texts.get(os.path.realpath(filename))
        if content is None:
            return original(filename)
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return io.TextIOWrapper(io.BytesIO(content), encoding)

    _pinned.append(texts)
    patches.callback(_pinned.pop)
    rewrite_imports(patches)
    patches.wrap("tokenize:open", open_source)  # Tracebacks and AutoGraph read a function's lines through it.


def read_source(file: str) -> bytes:
    texts, path = _pinned[-1] if _pinned else {}, os.path.realpath(file)
    if path not in texts:
        texts[path] = Path(path).read_bytes()
    return texts[path]


def compile_script(source: bytes, file: str) -> CodeType:
    """Compile a file of the user's, with the hooks if it is being rehearsed."""
    if hooks.listeners:
        return compile_with_hooks(source, file)
    return compile(source, file, "exec", dont_inherit=True)


def rewrite_imports(patches: Patches) -> None:
    """Send each of the user's files that is imported from now on through `compile_script`."""
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if library_of(loader.path) is not None:
            return original(loader, name)
        return compile_script(read_source(loader.path), loader.path)

    patches.set(SourceFileLoader, "get_code", get_code)
