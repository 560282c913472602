"""What a rewrite asks to have edited.

New code is written with `tf`, `np` and `grain`, whatever the file calls them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dsource.profiling.reports.tuning import Edit


class CannotWrite(Exception):
    """An edit cannot be made safely. The message says why, in a sentence."""


@dataclass(frozen=True)
class Call:
    """A call in the user's code, where it was before any edit."""

    file: str
    line: int
    name: str
    end: tuple[int, int] | None = None  # its last line and the column after it; without that, the name must tell


@dataclass(frozen=True)
class Added:
    """The last call that an earlier operation inserted with this key."""

    key: object


# None stands for a call that is not in the user's code.
Anchor = Call | Added | None
# The other calls that are given a setting which an edit has changed, each with its keyword. None stands for any call,
# since a configuration file is read from anywhere.
AlsoSet = Mapping[Call | None, str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """An edit at one call. This base class stands for one that only the user can make."""

    call: Anchor
    words: Edit | None = None  # the same, for a reader; None if those of another operation cover it
    suits_any_pipeline: bool = False  # so the others that its line serves need not be known
    needs_one_use: bool = False  # it suits only this pipeline, so its function may have no other


@dataclass(frozen=True, eq=False, kw_only=True)
class Insert(Operation):
    """Add method calls to a chain, such as `.cache()`."""

    code: str
    key: object = None
    is_before: bool = False
    setup: str = ""  # statements to put ahead, which define `options`
    length_before: Anchor = None  # LENGTH in the code is the length of what this call is made on
    takes: tuple[str, str] | None = None  # a keyword and its default; the call gets None, and TAKEN is what it had
    spans: tuple[Anchor, ...] = ()  # calls that must all run with it, and with no other stage among them
    stores: tuple[Anchor, ...] = ()  # the calls whose results it keeps for later epochs


@dataclass(frozen=True, eq=False, kw_only=True)
class Move(Operation):
    """Move a method call to directly before, or directly after, another in the same pipeline."""

    to: Anchor
    is_ahead: bool
    across: tuple[Anchor, ...]  # every call that it may pass, `to` included
    keeps_length: bool = True  # of the data sets on the way


@dataclass(frozen=True, eq=False, kw_only=True)
class SetArguments(Operation):
    values: Mapping[str, object]  # each as its code, or as something that prints as that
    positional: tuple[str, ...] = ()  # the parameters' names, in order
    present: Mapping[str, object] = field(default_factory=dict)  # their values now, by which a setting is traced
    only_with: str | None = None  # a count, without which the call refuses the other values


@dataclass(frozen=True, eq=False, kw_only=True)
class SetOptions(SetArguments):
    """Set the arguments of an object that the call is given, as in `read_options=grain.ReadOptions(...)`."""

    parameter: str
    position: int | None
    constructor: str


@dataclass(frozen=True, eq=False, kw_only=True)
class SetAttributes(Operation):
    """Assign to attributes of what the call returns."""

    values: Mapping[str, object]


@dataclass(frozen=True, eq=False, kw_only=True)
class CallBase(Operation):
    """Start the `__init__` that is defined at `call` with `super().__init__(...)`."""

    values: Mapping[str, object]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rename(Operation):
    name: str


@dataclass(frozen=True, eq=False, kw_only=True)
class WrapFunction(Operation):
    """Replace the call's first argument by `code`, in which FUNCTION is what it was, and OTHER that of `other`."""

    code: str
    other: Anchor = None
    only_renames: bool = False  # the edit only gives a lambda's parameters better names, and may be left out
    handed_to: str = ""  # a method call on FUNCTION, to insert before this call
    key: object = None  # of that


@dataclass(frozen=True, eq=False, kw_only=True)
class PrependSize(Operation):
    """Put a size in front of the shape that is the call's second argument."""

    size: str


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplaceByHelper(Operation):
    """Define a function, and call it in place of a library's."""

    name: str
    positional: tuple[str, ...]
    define: Callable[[set[str]], str]  # returns its source, given the parameters that it must take
