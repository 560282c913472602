"""Durations as people write and read them."""

import math
import re

from dsource.errors import DsourceError

_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "": 1.0, "m": 60.0, "min": 60.0}


def to_seconds(duration: float | str) -> float:
    """Seconds, from a number of seconds or text such as `12ms`, `0.5s` or `2m`."""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-zµ]*)\s*", str(duration).lower())
    seconds = float(match[1]) * _UNITS.get(match[2], math.nan) if match else math.nan
    if not 0 < seconds < math.inf:
        raise DsourceError(f"{duration!r} is not a positive duration. Write it like 12ms, 0.5s or 2m.")
    return seconds


def format_ms(milliseconds: float) -> str:
    """Three significant digits, in the unit that suits them."""
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.3g} s" if milliseconds < 999_500 else f"{milliseconds / 1000:,.0f} s"
    if milliseconds >= 0.1:
        return f"{milliseconds:.3g} ms"
    return f"{milliseconds * 1000:.2g} µs" if milliseconds >= 0.001 else "<1 µs"
