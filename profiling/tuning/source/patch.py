"""Edited files as a unified diff, and writing them over the user's own."""

import contextlib
import difflib
import io
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from dsource.cells import is_cell
from dsource.errors import DsourceError
from dsource.files import atomic_path


@dataclass(frozen=True)
class FileChange:
    file: str  # its real path, or the name of a cell
    before: bytes
    after: bytes
    encoding: str

    def diff(self, folder: Path) -> bytes:
        name = os.fsencode(Path(self.file).relative_to(folder).as_posix())
        if b" " in name:
            name += b"\t"  # Otherwise `patch` takes the rest for a date.
        # Only a line feed ends a line for git.
        before, after = (io.BytesIO(content).readlines() for content in (self.before, self.after))
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


@dataclass(frozen=True)
class Patch:
    changes: tuple[FileChange, ...]

    @property
    def has_cells(self) -> bool:
        return any(is_cell(change.file) for change in self.changes)

    def folder(self, working: Path) -> Path:
        """Return where the diff's paths start: the working folder, or else the files' repository or folder."""
        common = Path(os.path.commonpath([Path(change.file).parent for change in self.changes]))
        if common.is_relative_to(working.resolve()):
            return working.resolve()
        return next((folder for folder in (common, *common.parents) if (folder / ".git").exists()), common)

    def diff(self, working: Path) -> bytes:
        """Return the diff in the files' own encodings and line endings."""
        return b"".join(change.diff(self.folder(working)) for change in self.changes)

    def diff_text(self, working: Path) -> str:
        parts = [change.diff(self.folder(working)).decode(change.encoding, "replace") for change in self.changes]
        return "".join(parts)

    def apply(self) -> None:
        """Replace the files, keeping their permissions. None is replaced until all have been written and checked."""
        try:
            with contextlib.ExitStack() as drafts:
                self._refuse_changed_files()
                for change in self.changes:
                    draft, status = drafts.enter_context(atomic_path(change.file)), Path(change.file).stat()
                    draft.write_bytes(change.after)
                    with contextlib.suppress(OSError, AttributeError):  # Only some users may give a file away.
                        os.chown(draft, status.st_uid, status.st_gid)
                    shutil.copymode(change.file, draft)
                self._refuse_changed_files()
        except OSError as error:
            raise DsourceError(f"Nothing was applied: {error}. Make the edit that the diff shows.") from None

    def _refuse_changed_files(self) -> None:
        for change in self.changes:
            path = Path(change.file)
            if path.read_bytes() != change.before:
                raise DsourceError(f"Nothing was applied, since {path} changed during the search. Run tune again.")
            if not os.access(path, os.W_OK):
                raise DsourceError(f"Nothing was applied, since {path} is read-only. Make it writable, and try again.")
