"""Naming a line in a notebook's cell, whose code has a file name but no file."""

import re
import sys

# What each cell held before IPython turned its magics into Python, by the file name of its code.
typed_lines: dict[str, list[str]] = {}
# The number that the prompt showed. IPython keeps these too, but only from version 8.
prompt_numbers: dict[str, int] = {}

_NAMED = re.compile(r"(\.ipynb:cell \d+|^In\[[\d?]+\])$", re.IGNORECASE)
_IN_KERNEL = re.compile(r"^<ipython-input-(\d+)-\w+>$|[/\\](ipykernel_\d+[/\\]|ipython-input-)[\d-]+\.py$")


def name_in_notebook(path: object, number: int) -> str:
    """Return the file name for the code of a saved notebook's cell. Cells of all types count, from 1."""
    return f"{path}:cell {number}"


def is_cell(file: str) -> bool:
    return bool(_NAMED.search(readable_name(file)))


def readable_name(file: str) -> str:
    """Return `In[3]` for a cell of the running kernel, and any other file name as it is."""
    number: object = prompt_numbers.get(file)
    match = _IN_KERNEL.search(file)
    if number is None and match:
        number = match[1] or _known_to_ipython().get(file, "?")
    if number is None:
        return file
    return f"In[{number}]"


def place(file: str, line: int | None) -> str:
    """Return `train.py:6`, `train.ipynb, cell 3, line 6` or `cell In[3], line 6`."""
    name, form = readable_name(file), "{}:{}"
    if _NAMED.search(name):
        notebook, _, number = name.rpartition(":cell ")
        name, form = f"cell {number}", "{}, line {}"
        if notebook:
            name = f"{notebook}, {name}"
    if not line:
        return name
    return form.format(name, line)


def on_line(file: str, line: int) -> str:
    """Return `on line 6`, or `in cell 3, line 6`, for a sentence that need not name the file."""
    if is_cell(file):
        return f"in cell {readable_name(file).rpartition(':cell ')[2]}, line {line}"
    return f"on line {line}"


def _known_to_ipython() -> dict[str, int]:
    if "IPython" not in sys.modules:
        return {}
    compiler = getattr(sys.modules["IPython"].get_ipython(), "compile", None)
    return getattr(compiler, "_filename_map", {})
