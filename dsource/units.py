"""Durations and amounts of memory as people write and read them."""

import math
import re

from dsource.errors import DsourceError

_SECONDS_IN = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "": 1.0, "m": 60.0, "min": 60.0}
_POWER_OF = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def to_seconds(duration: float | str) -> float:
    """Return seconds, for a number of them or for text such as `12ms`, `0.5s` or `2m`."""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-zµ]*)\s*", str(duration).lower())
    if match and match[2] in _SECONDS_IN:
        seconds = float(match[1]) * _SECONDS_IN[match[2]]
        if 0 < seconds < math.inf:
            return seconds
    raise DsourceError(f"{duration!r} is not a positive duration. Write it like 12ms, 0.5s or 2m.")


def to_bytes(size: float | str) -> float:
    """Return bytes, for a number of them or for text such as `500MB` or `4GiB`."""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if not match:
        raise DsourceError(f"{size!r} is not an amount of memory. Write it like 500MB or 4GiB.")
    base = 1024 if match[3] else 1000
    return float(match[1]) * base ** _POWER_OF[match[2] or ""]


def format_ms(milliseconds: float) -> str:
    """Return three significant digits, in the unit that suits them."""
    if milliseconds >= 999_500:
        return f"{milliseconds / 1000:,.0f} s"
    if milliseconds >= 999.5:
        return f"{milliseconds / 1000:.3g} s"
    if milliseconds >= 0.1:
        return f"{milliseconds:.3g} ms"
    if milliseconds >= 0.001:
        return f"{milliseconds * 1000:.2g} µs"
    return "<1 µs"


def format_duration(seconds: float) -> str:
    """Return a long time roughly, as suits a forecast."""
    for unit, size, below in (("s", 1, 100), ("min", 60, 100), ("h", 3600, 48)):
        if seconds / size < below - 0.5:
            return f"{seconds / size:.2g} {unit}"
    return f"{seconds / 86400:,.1f} days"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size * 1000:,.0f} TB"
