"""Checks of the numbers that a guarantee rests on."""

import math
import numbers
from typing import SupportsInt

from dsource.errors import DsourceError

ACCOUNTANTS = ("pld", "rdp")
# The units of privacy that have no name of the user's.
ROW, GROUP = "example", "group"
_LARGEST_DEFAULT_DELTA = 1e-5


def default_delta(population: int) -> float:
    """Return a tenth of 1 / population, rounded down to one digit, and at most 1e-5."""
    exact = min(_LARGEST_DEFAULT_DELTA, 0.1 / max(population, 1))
    digits, _, exponent = f"{exact:.9e}".partition("e")
    return float(f"{digits[0]}e{exponent}")


def checked_rate(value: object) -> float:
    if not 0 <= _number(value) <= 1:
        raise DsourceError(f"sampling_rate must be batch size / examples, from 0 to 1, not {value!r}.")
    return _number(value)


def checked_noise(value: object) -> float:
    if not 0 <= _number(value) < math.inf:
        raise DsourceError(f"noise_multiplier must be a number that is not negative, such as 1.1, not {value!r}.")
    return _number(value)


def checked_delta(value: object) -> float:
    if not 0 < _number(value) < 1:
        raise DsourceError(f"delta must lie between 0 and 1, well below 1 / examples, such as 1e-5, not {value!r}.")
    return _number(value)


def checked_positive(name: str, value: object) -> float:
    if not 0 < _number(value) < math.inf:
        raise DsourceError(f"{name} must be a positive, finite number, not {value!r}.")
    return _number(value)


def checked_count(name: str, value: SupportsInt, *, least: int = 0) -> int:
    if not (least <= _number(value) < math.inf and value == int(value)):
        raise DsourceError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def checked_accountant(value: object) -> str:
    if value not in ACCOUNTANTS:
        raise DsourceError(f"accountant must be 'pld' or 'rdp', not {value!r}.")
    return str(value)


def _number(value: object) -> float:
    """Return NaN, which fails every comparison, for what is no number."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    return math.nan
