"""Telling the user's code from the libraries that it calls."""

import functools
import re
import sys
import sysconfig
import traceback
from pathlib import Path

_OWN_PACKAGES = ("dsource", "dsource.cli", "dsource.models", "dsource.profiling")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORKS = {
    "tensorflow",
    "tensorflow_datasets",
    "keras",
    "tf_keras",
    "jax",
    "torch",
    "etils",
    "wrapt",
    "numpy",
    "tqdm",
}
_FRAME_IN_MESSAGE = re.compile(r'File "([^"]+)", line (\d+)')


@functools.cache
def library_of(file: str) -> str | None:
    """The installed package that a source file belongs to: `python` for its own, None for the user's files."""
    path = Path(file)
    if file.startswith("<frozen") or "__autograph_generated_" in path.name:
        return "python"
    for name in _OWN_PACKAGES:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return "dsource"
    for index, part in enumerate(path.parts[:-1]):
        if part in _INSTALL_FOLDERS:
            return Path(path.parts[index + 1]).stem
    if path.is_relative_to(sysconfig.get_path("stdlib")) or path.parent == Path(sysconfig.get_path("scripts")):
        return "python"
    # Compiled extensions report their sources by relative path, such as numpy/random/mtrand.pyx.
    return "python" if path.suffix == ".pyx" else None


def is_framework(file: str) -> bool:
    """Whether a file is part of Python or of a training framework, as opposed to code that uses them."""
    return library_of(file) in {"python", *_FRAMEWORKS}


def failing_line(error: BaseException) -> tuple[str, int] | None:
    """The innermost line of the user's code behind an error."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    # TensorFlow carries the traceback of a traced or called-back function inside its message.
    frames += [(file, int(line)) for file, line in _FRAME_IN_MESSAGE.findall(str(error))]
    own = [(file, line) for file, line in frames if library_of(file) is None and Path(file).is_file()]
    return own[-1] if own else None
