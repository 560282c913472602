"""What is noted while files are resolved into a `Layout`: which are read, what is left out, and what the data chose."""

import dataclasses
import warnings
from collections.abc import Sequence

from dsource.explain import printable
from dsource.sources.names import listed

NAMED_FILES = 3


class ReadingWarning(UserWarning):
    """Data was left out, or was read in a way that its owner should check. `describe()` says so too."""


@dataclasses.dataclass
class Summary:
    """The notes on one source.

    Attributes:
        files: Those that were read, or are named in `left_out`.
        is_silent: Set while files are only looked at, to tell their format.
    """

    left_out: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)
    files: set[str] = dataclasses.field(default_factory=set)
    chosen_by_data: set[str] = dataclasses.field(default_factory=set)
    is_silent: bool = False

    def leave_out(self, what: str, *, warn: bool = True) -> None:
        """Note something that is not read. `warn` is for what could be examples."""
        self.left_out.append(what)
        if warn:
            self._raise_warning(f"Left out: {what}.")

    def leave_out_files(self, files: Sequence[str], why: str = "", *, warn: bool = True) -> None:
        if not files:
            return
        self.files.update(files)
        what = listed(files, NAMED_FILES)
        if why:
            what += f" ({why})"
        self.leave_out(what, warn=warn)

    def warn(self, remark: str) -> None:
        self.remarks.append(remark)
        self._raise_warning(remark)

    def chose_unless_given(self, **options: object) -> None:
        """Note that the examples' values settle those of these options that are None."""
        self.chosen_by_data.update(name for name, value in options.items() if value is None)

    def _raise_warning(self, text: str) -> None:
        if not self.is_silent:
            warnings.warn(printable(text), ReadingWarning, stacklevel=4)
