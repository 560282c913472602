"""Finding the splits, classes and files in a folder of images."""

import os
import unicodedata
import warnings
from pathlib import Path

from dsource.errors import DsourceError
from dsource.sources.files import children, is_clutter, split_in
from dsource.sources.images import starts_like_image

# HEIC cannot be read, and is listed so that it is refused aloud and not passed over.
_SUFFIXES = {
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "png",
    "bmp",
    "gif",
    "webp",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "pbm",
    "avif",
    "heic",
}

# Each class's files. Images that have no class are under None.
Classes = dict[str | None, list[str]]


def list_images(root: Path) -> dict[str, Classes]:
    if not root.is_dir():
        raise DsourceError(f"{root} is a file. Give the folder that holds one folder of images per class.")
    root = _unwrapped(root)
    splits = {split: found for split, folder in _split_folders(root).items() if (found := _classes(folder))}
    if not splits:
        raise DsourceError(
            f"Found no data in {root}. A folder may hold one folder of images per class, IDX files, .npz files or "
            "TFRecord files."
        )
    if None in splits.get("test", {}) and any(None not in classes for classes in splits.values()):
        splits["unlabeled"] = splits.pop("test")
    return splits


def is_image_file(path: str) -> bool:
    _, dot, suffix = path.rpartition(os.sep)[2].rpartition(".")
    if dot:
        return suffix.lower() in _SUFFIXES
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return starts_like_image(file.read(16))


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """Subfolders, and the images beside them."""
    entries = children(folder)
    folders = [entry for entry in entries if entry.is_dir()]
    return folders, [str(entry) for entry in sorted(set(entries) - set(folders)) if is_image_file(str(entry))]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not is_clutter(entry.name))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves a folder that holds only the real one."""
    inner = _subfolders(folder)
    if len(inner) == 1 and not inner[0].is_symlink() and not split_in(inner[0].name) and _subfolders(inner[0]):
        return folder if _contents(inner[0])[1] else _unwrapped(inner[0])
    return folder


def _split_folders(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    named = [(split, folder) for folder in folders if (split := split_in(folder.name))]
    splits = dict(named)
    # `train` beside `bus` and `car` is a class, unless it holds classes itself.
    if not any(_subfolders(folder) for _, folder in named) and not (named and len(splits) == len(folders)):
        return {"train": root}
    if len(splits) < len(named):
        names = ", ".join(folder.name for _, folder in named)
        raise DsourceError(f"{root} has two folders for one split among {names}. Rename or move one of them.")
    return {split: _unwrapped_twin(folder) for split, folder in splits.items()}


def _unwrapped_twin(folder: Path) -> Path:
    inner = _subfolders(folder)
    return inner[0] if len(inner) == 1 and split_in(inner[0].name) == split_in(folder.name) else folder


def _classes(folder: Path) -> Classes:
    folders, loose = _contents(folder)
    classes: Classes = {}
    for inner in folders:
        if files := _images_under(inner):
            # macOS stores accents decomposed, and other systems composed.
            name = unicodedata.normalize("NFC", os.fsencode(inner.name).decode(errors="replace"))
            classes.setdefault(name, []).extend(files)
    if classes and loose:
        warnings.warn(f"{len(loose)} images in no class folder are left out, such as {loose[0]}.", stacklevel=2)
    return classes or ({None: loose} if loose else {})


def _images_under(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise DsourceError(f"Cannot list {error.filename}: {error.strerror}.")

    files: list[str] = []
    seen = {os.path.realpath(folder.parent)}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        files += filter(is_image_file, (f"{parent}{os.sep}{name}" for name in sorted(names) if not is_clutter(name)))
    return files
