"""Watching which sample rates the decoders of sound find, and whether the code that calls them heeds those."""

import ast
import contextlib
import functools
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from dsource.patches import Function, Patches
from dsource.usercode import Line, library_of, user_line

# Each returns the samples and the rate, with the rate at this place.
_DECODERS = {"scipy.io.wavfile:read": 0, "soundfile:read": 1, "torchaudio:load": 1, "librosa:load": 1}
_WAVE_RATES = ("getframerate", "getparams")


class Sounds:
    def __init__(self) -> None:
        self.rates: dict[Line, Counter[int]] = {}  # by the line that reads
        self._rate_places: dict[Line, int] = {}
        self._factor = 1

    @property
    def count(self) -> int:
        return sum(rates.total() for rates in self.rates.values())

    def watch(self, patches: Patches) -> None:
        for reference, place in _DECODERS.items():
            patches.wrap(reference, functools.partial(self._decode, place))
        patches.wrap("wave:Wave_read.readframes", self._read_frames)

    @contextlib.contextmanager
    def doubling_rates(self) -> Iterator[None]:
        """Have the decoders claim twice the true rate. Code that resamples then makes something else of a file."""
        self._factor = 2
        try:
            yield
        finally:
            self._factor = 1

    def is_rate_dropped(self, line: Line) -> bool:
        """Return whether the statement throws the rate away, or gives it a name that nothing uses."""
        try:
            tree = ast.parse("".join(linecache.getlines(line.file)))
        except (SyntaxError, ValueError):
            return False
        place = self._rate_places.get(line)
        if place is None:
            return not any(isinstance(node, ast.Attribute) and node.attr in _WAVE_RATES for node in ast.walk(tree))
        scopes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _spans(node, line)]
        nodes = list(ast.walk(scopes[-1] if scopes else tree))
        used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        for node in nodes:
            if not isinstance(node, ast.Subscript | ast.Assign) or not _is_decoding(node.value, line):
                continue
            if isinstance(node, ast.Subscript):
                return ast.unparse(node.slice) == str(1 - place)
            names = getattr(node.targets[0], "elts", ())
            return len(names) == 2 and isinstance(names[place], ast.Name) and names[place].id not in used
        return False

    def _decode(self, place: int, original: Function, *args: Any, **kwargs: Any) -> object:
        result: Any = original(*args, **kwargs)
        line = _reading_line()
        if line is None:
            return result
        self._rate_places[line] = place
        if self._factor == 1:
            self.rates.setdefault(line, Counter())[int(result[place])] += 1
            return result
        return tuple(value * self._factor if index == place else value for index, value in enumerate(result))

    def _read_frames(self, original: Any, *args: Any, **kwargs: Any) -> object:
        line = _reading_line()
        if line and self._factor == 1:
            self.rates.setdefault(line, Counter())[original.__self__.getframerate()] += 1
        return original(*args, **kwargs)

    def can_double(self, line: Line) -> bool:
        return line in self._rate_places


def _reading_line() -> Line | None:
    """Return the user's line, unless the caller is a ready-made source or librosa, which resample by themselves."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, Patches.__module__, "wrapt.wrappers"):
        frame = frame.f_back
    if library_of(frame.f_code.co_filename) in ("dsource", "librosa"):
        return None
    return user_line(frame)


def _spans(node: ast.stmt | ast.expr, line: Line) -> bool:
    return node.lineno <= line.number <= (node.end_lineno or node.lineno)


def _is_decoding(node: ast.expr, line: Line) -> bool:
    return isinstance(node, ast.Call) and _spans(node, line) and ast.unparse(node.func).endswith(("read", "load"))
