"""Carrying out operations on copies of the user's files."""

import linecache
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dsource.cells import is_cell, typed_lines
from dsource.profiling.tuning.source import arguments, chains, functions, moves
from dsource.profiling.tuning.source import operations as ops
from dsource.profiling.tuning.source.configuration import Configuration
from dsource.profiling.tuning.source.document import Document
from dsource.profiling.tuning.source.operations import AlsoSet, Anchor, Call, CannotWrite, Operation
from dsource.profiling.tuning.source.patch import FileChange, Patch
from dsource.usercode import is_users_file


class Sources:
    """The user's files as they were when they ran, each parsed once. `texts` has their bytes, by their real paths."""

    def __init__(self, texts: Mapping[str, bytes]) -> None:
        self._texts = texts
        self._documents: dict[str, Document] = {}

    def content(self, file: str) -> bytes:
        if is_cell(file):
            lines = typed_lines.get(file) or linecache.getlines(file)
            return "".join(line.rstrip("\n") + "\n" for line in lines).encode()
        if not is_users_file(file):
            raise CannotWrite(f"{file} belongs to an installed package.")
        try:
            return self._texts.get(file) or Path(file).read_bytes()
        except OSError as error:
            raise CannotWrite(f"{file} cannot be read: {error.strerror}.") from None

    def original(self, file: str) -> Document:
        """Return the one document of the file that is only read. Edit a copy of it."""
        if file not in self._documents:
            self._documents[file] = Document(file, self.content(file))
        return self._documents[file]


class Draft:
    """The files with some operations carried out.

    `ran` returns every call that has built a stage. `require_one_use` raises if a call's function has other uses.
    """

    def __init__(
        self,
        sources: Sources,
        ran: Callable[[], Sequence[Call]] = list,
        require_one_use: Callable[[Call], object] = bool,
        configuration: Configuration | None = None,
    ) -> None:
        self._configuration = configuration or Configuration()
        self._sources, self._ran, self._require_one_use = sources, ran, require_one_use
        self._documents: dict[str, Document] = {}
        self.also_set: AlsoSet = {}  # the other calls whose argument the last operation has changed

    def copy(self) -> "Draft":
        twin = Draft(self._sources, self._ran, self._require_one_use, self._configuration.copy())
        twin._documents = {file: document.copy() for file, document in self._documents.items()}
        return twin

    def carry_out(self, operation: Operation) -> None:
        """Make one edit. After a CannotWrite, the draft is of no further use."""
        document = self._document_of(operation.call)
        match operation:
            case ops.Insert():
                self._refuse_unrun_stages(operation.stores, until=operation.call)
                self._require_together(document, operation.spans)
                chains.insert(document, operation)
            case ops.Move():
                self._move(document, operation)
            case ops.SetArguments():
                self.also_set = arguments.set_arguments(document, operation, self._configuration)
            case ops.SetAttributes():
                functions.set_attributes(document, operation)
            case ops.CallBase():
                functions.call_base(document, operation)
            case ops.Rename():
                functions.rename(document, operation)
            case ops.WrapFunction():
                functions.wrap_function(document, operation)
            case ops.PrependSize():
                functions.prepend_size(document, operation)
            case ops.ReplaceByHelper():
                functions.replace_by_helper(document, operation)
            case _:
                raise CannotWrite("dsource cannot write this kind of edit.")

    def patch(self) -> Patch:
        changes = []
        for file, document in sorted(self._documents.items()):
            if document.content != document.original:
                changes.append(FileChange(file, document.original, document.content, document.module.encoding))
        return Patch((*changes, *self._configuration.changes()))

    def _document_of(self, anchor: Anchor) -> Document:
        if isinstance(anchor, Call) and anchor.file not in self._documents:
            self._documents[anchor.file] = self._sources.original(anchor.file).copy()
        for document in self._documents.values():
            if document.holds(anchor):
                return document
        raise CannotWrite("The call is not in your own code.")

    def _move(self, source: Document, operation: ops.Move) -> None:
        destination = self._document_of(operation.to)
        if source is destination and moves.move_nearby(source, operation):
            return
        passed = (operation.call, *operation.across)
        for anchor in passed:
            if isinstance(anchor, Call):
                self._require_one_use(anchor)
        self._refuse_unrun_stages(passed)
        moves.move_far(source, destination, operation)

    def _require_together(self, document: Document, anchors: Sequence[Anchor]) -> None:
        calls = document.calls(anchors)
        if len(calls) < len(anchors) or len({(document.scope(call), *document.conditions(call)) for call in calls}) > 1:
            raise CannotWrite("The maps are not always run together.")
        if len(calls) > 1:
            self._refuse_unrun_stages(anchors, until=anchors[-1])

    def _refuse_unrun_stages(self, anchors: Sequence[Anchor], until: Anchor = None) -> None:
        for document in dict.fromkeys(self._document_of(anchor) for anchor in anchors if isinstance(anchor, Call)):
            last = next(iter(document.calls([until])), None)
            chains.refuse_unrun_stages(document, document.calls(anchors), tuple(self._ran()), last)
