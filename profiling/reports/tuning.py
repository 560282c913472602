"""The result of `tune`. Times are milliseconds per batch, averaged over all epochs. A gain of 2 is twice as fast."""

from dataclasses import dataclass
from typing import Literal

from dsource.profiling.reports.profile import Choke, ProfileRecord
from dsource.profiling.reports.record import Record


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What to type at one line of the user's code."""

    instruction: str  # a sentence, such as "Add after this stage:"
    code: str | None = None  # what the sentence refers to, such as `.cache()`
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line


@dataclass(frozen=True, kw_only=True)
class Change:
    """One fix. Its gains are over the pipeline with the changes listed before it; an offer's are over all changes."""

    rewrite: str  # the kind of fix, such as `cache`
    title: str
    edits: tuple[Edit, ...]
    gain: float  # of the input alone
    end_to_end_gain: float | None = None  # with the model or the step time; None without either
    caveat: str | None = None  # what the user must know before making it
    switch: str | None = None  # for an offer, the flag that applies it; None if it can only be made by hand
    obstacle: str | None = None  # for an offer, why it cannot safely be written into the code


@dataclass(frozen=True, kw_only=True)
class Rejection:
    """A fix that was tried and dropped."""

    rewrite: str
    title: str
    reason: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Paste:
    """A notebook's cell with the changes made."""

    file: str
    code: str


@dataclass(frozen=True, kw_only=True)
class TuningRecord(Record):
    kind: Literal["tune"] = "tune"
    target: str
    mode: str
    epochs: int
    consumer: str | None = None  # the model's name, or the wait that stood in for one
    step_ms: float | None = None  # the step alone, which caps the gain end to end
    before_ms: float | None = None  # the input alone; None if it could not be measured
    after_ms: float | None = None
    gain: float = 1.0  # of all changes, on the input alone
    end_to_end_gain: float | None = None
    changes: tuple[Change, ...] = ()  # applied by `optimize`, in this order
    offers: tuple[Change, ...] = ()  # measured, and applied only on request
    rejected: tuple[Rejection, ...] = ()
    verification: str | None = None  # how the data was shown to be unchanged; None if nothing changed
    diff: str | None = None  # the changes as a proved patch; with it, the times and gains above are the patch's
    applied: bool = False  # whether the patch was written to the files
    why_no_diff: str | None = None  # where there are changes
    paste: tuple[Paste, ...] = ()
    choke: Choke | None = None  # the original's slowest stage, as `profile` finds it
    notes: tuple[str, ...] = ()
    search_seconds: float
    profile: ProfileRecord | None = None  # of the original
