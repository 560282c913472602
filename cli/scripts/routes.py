"""The functions through which code reaches the disk, each made to use the mirror while that is holding."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType

from dsource.cli.scripts.mirror import WRITE_FLAGS, Access, Mirror
from dsource.patches import Function, Patches
from dsource.usercode import library_of

READ, REPLACE, UPDATE, REMOVE, MOVE = Access
_GFILE = "tensorflow.python.lib.io._pywrap_file_io"

# Each function's leading parameters, and what it does to those that are paths. "mode" means that the next one tells.
# NumPy, pandas, Pillow, pickle, pathlib, shutil and Keras come down to these.
_ROUTES: dict[str, dict[str, Access | str | None]] = {
    "builtins:open io:open": {"file": "mode", "mode": None},
    "os:open": {"path": "mode", "flags": None},
    "os:stat os:lstat os:access os:listdir os:scandir": {"path": READ},
    "os:mkdir os:mkfifo": {"path": REPLACE},
    "os:remove os:unlink os:rmdir shutil:rmtree": {"path": REMOVE},
    "os:truncate os:chmod os:chown os:utime os:setxattr": {"path": UPDATE},
    "os:listxattr os:getxattr": {"path": READ},
    "os:rename os:replace": {"src": MOVE, "dst": REPLACE},
    "os:link": {"src": UPDATE, "dst": REPLACE},
    "os:symlink": {"src": None, "dst": REPLACE},
    "sqlite3:connect": {"database": UPDATE},
    "h5py:File.__init__": {"name": "mode", "mode": None},
    "cv2:imread": {"filename": READ},
    "cv2:imwrite": {"filename": REPLACE},
    "pyarrow.parquet:ParquetWriter.__init__": {"where": REPLACE},
    "torch:save": {"obj": None, "f": REPLACE},
    "tensorflow:io.read_file": {"filename": READ},
    "tensorflow:io.TFRecordWriter.__init__ tensorflow:data.Dataset.save": {"path": REPLACE},
    "tensorflow:summary.create_file_writer": {"logdir": REPLACE},
    "tensorflow:train.Checkpoint._write": {"file_prefix": REPLACE},
    "tensorflow.python.saved_model.save:save_and_return_nodes": {"obj": None, "export_dir": REPLACE},
    f"{_GFILE}:WritableFile": {"path": "mode", "mode": None},
    f"{_GFILE}:BufferedInputStream {_GFILE}:FileExists {_GFILE}:IsDirectory {_GFILE}:Stat": {"path": READ},
    f"{_GFILE}:CreateDir {_GFILE}:RecursivelyCreateDir": {"path": REPLACE},
    f"{_GFILE}:DeleteFile {_GFILE}:DeleteRecursively": {"path": REMOVE},
    f"{_GFILE}:CopyFile": {"src": READ, "dst": REPLACE},
    f"{_GFILE}:RenameFile": {"src": MOVE, "dst": REPLACE},
}
# Python's audit events that change a file: the positions of their paths, and of a folder that those are relative to.
_EVENTS = {
    "open": ((0,), None),
    "os.truncate": ((0,), None),
    "os.mkdir": ((0,), 2),
    "os.remove": ((0,), 1),
    "os.rmdir": ((0,), 1),
    "os.rename": ((0, 1), 2),
}
_audited: list[Mirror] = []


def divert_writes(patches: Patches, mirror: Mirror) -> None:
    """Send the known routes to the mirror, and refuse what Python writes by any other."""
    for references, parameters in _ROUTES.items():
        for reference in references.split():
            patches.wrap(reference, functools.partial(_call_diverted, mirror, parameters))
    patches.wrap("tensorflow:io.write_file", functools.partial(_write_tensor, mirror))
    patches.when_imported("numpy", functools.partial(_map_privately, patches, mirror))
    _add_audit_hook()
    _audited.append(mirror)
    patches.callback(_audited.remove, mirror)


def gather_temporary_files(patches: Patches, folder: Path) -> None:
    """Make `tempfile` put its files and folders in `folder`, which stays writable and is removed at the end.

    The system's temporary folder is protected like any other, since people keep data and checkpoints there.
    """

    def choose_folder(original: Function, prefix: object, suffix: object, chosen: object) -> object:
        if chosen is None and not isinstance(prefix or suffix, bytes):
            chosen = str(folder)
        return original(prefix, suffix, chosen)

    patches.wrap("tempfile:_sanitize_params", choose_folder)


def _call_diverted(
    mirror: Mirror, parameters: dict[str, Access | str | None], original: Function, /, *args: object, **kwargs: object
) -> object:
    if not mirror.is_holding or kwargs.get("dir_fd") is not None:
        return original(*args, **kwargs)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    for name, access in parameters.items():
        path = given.get(name)
        if access is None or not isinstance(path, str | bytes | os.PathLike) or path in ("", ":memory:"):
            continue
        if isinstance(access, str):
            access = _access_of(given.get("mode", "r"), given.get("flags"))
        copy = mirror.divert(os.fsdecode(path), access)
        if copy is not None:
            given[name] = copy
    positional = [given.pop(name) for name in list(parameters)[: len(args)]]
    return original(*positional, *args[len(parameters) :], **given)


def _access_of(mode: object, flags: object) -> Access:
    if isinstance(flags, int):
        if flags & (os.O_TRUNC | os.O_EXCL):
            return REPLACE
        if flags & WRITE_FLAGS:
            return UPDATE
    elif set(str(mode)) & set("wx"):
        return REPLACE
    elif set(str(mode)) & set("a+"):
        return UPDATE
    return READ


def _write_tensor(mirror: Mirror, original: Function, /, filename: object, *args: object, **kwargs: object) -> object:
    """Choose the file each time the op runs, since a map function is traced long before it is."""

    def choose_file(name: object) -> bytes:
        path: bytes = sys.modules["numpy"].asarray(name, object).item()
        if not mirror.is_holding:
            return path
        return os.fsencode(mirror.divert(os.fsdecode(path), REPLACE) or path)

    tensorflow = sys.modules["tensorflow"]
    chosen = tensorflow.numpy_function(choose_file, [tensorflow.convert_to_tensor(filename)], tensorflow.string)
    return original(chosen, *args, **kwargs)


def _map_privately(patches: Patches, mirror: Mirror, numpy: ModuleType) -> None:
    """Make new memmaps copy-on-write. Their default mode is "r+", and their files are often too large to copy."""
    new = numpy.memmap.__new__

    def new_private(
        cls: type, filename: object, dtype: object = "uint8", mode: str = "r+", *args: object, **kwargs: object
    ) -> object:
        if mode == "r+" and isinstance(filename, str | os.PathLike) and mirror.is_holding:
            path = str(Path(filename).absolute())
            if mirror.protects(path) and mirror.divert(path, READ) is None:
                mode = "c"
        return new(cls, filename, dtype, mode, *args, **kwargs)

    patches.set(numpy.memmap, "__new__", staticmethod(new_private))


@functools.cache
def _add_audit_hook() -> None:
    """Add it once, since Python cannot remove one."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event not in _EVENTS or not _audited:
        return
    positions, folder = _EVENTS[event]
    if folder is not None and arguments[folder] not in (None, -1):
        return
    if event == "open" and _access_of(None, arguments[2]) is READ:
        return
    for position in positions:
        name = arguments[position]
        if isinstance(name, str | bytes | os.PathLike):
            _refuse_if_protected(_audited[-1], Path(os.fsdecode(name)).absolute())


def _refuse_if_protected(mirror: Mirror, path: Path) -> None:
    if "__pycache__" in path.parts:
        # The import system takes no for an answer. Libraries keep their bytecode, which makes them start faster.
        if library_of(str(path)) is None and not path.is_relative_to(mirror.folder.parent):
            raise PermissionError("dsource leaves no bytecode among your files.")
    elif mirror.is_holding and mirror.protects(str(path)):
        mirror.held_back.add(str(path))
        raise PermissionError(f"dsource only looks at this code, so it may not change {path}.")
