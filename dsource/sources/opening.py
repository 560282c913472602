"""`from_path`: the one opener, which lists what is there and gives it to the format that it looks like."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsource.errors import DsourceError
from dsource.sources import hdf5, idx, names, npz, tfds, tfrecord
from dsource.sources.folders import pictures, sounds, texts
from dsource.sources.indexed import IndexedSource
from dsource.sources.listing import Claim, Listing, Paths, list_files
from dsource.sources.tables import source as tables


class Format(NamedTuple):
    """`claim` is quick, and leaves it to `source` to refuse files that are wrong."""

    claim: Callable[[Listing], Claim]
    source: Callable[..., IndexedSource]


# Of two that claim the same files, the first reads them.
FORMATS = {
    "tfds": Format(tfds.claim, tfds.TfdsSource),
    "idx": Format(idx.claim, idx.IdxSource),
    "tfrecord": Format(tfrecord.claim, tfrecord.TFRecordSource),
    "numpy": Format(npz.claim, npz.NpzSource),
    "hdf5": Format(hdf5.claim, hdf5.Hdf5Source),
    "pictures": Format(pictures.claim, pictures.ImageFolderSource),
    "masks": Format(lambda _: Claim([]), functools.partial(pictures.ImageFolderSource, task="masks")),
    "sounds": Format(sounds.claim, sounds.SoundFolderSource),
    "table": Format(tables.claim, tables.TableSource),
    "texts": Format(texts.claim, texts.TextFolderSource),
}
_ADVICE = {
    "Unpack the archive, and give the folder.": ("zip", "tar", "tgz", "7z", "rar"),
    "Export it as .xlsx or CSV.": ("numbers",),
    "Pickles could run code and are never loaded. Save the data as .npz or Parquet.": ("pkl", "pickle", "p", "pt"),
    "If it holds records, give it as the path.": ("json",),
    "Convert the sound to FLAC or WAV.": ("m4a", "aac", "wma"),
}


def from_path(
    path: Paths, *, format: str | None = None, exclude: str | Sequence[str] = (), **options: object
) -> IndexedSource:
    """Return the source for a data file, a folder, a pattern or a list of files. `describe()` says what it read.

    Args:
        format: Chooses where the files could be read in two ways. The error for such files lists the choices.
        exclude: The names or patterns of files and folders to leave out.
        options: Those of the format's source, such as `label_key` and `image_size`.
    """
    listing = pictures.list_with_named_pictures(path, exclude) if format != "table" else list_files(path, exclude)
    if format is None and "dsource.json" in listing.files:
        from dsource.sources import stored  # Only now, since checking a manifest takes a library of its own.

        _check_options(listing, stored.source_class(listing), options)
        return stored.source_class(listing)(listing, **options)  # type: ignore[arg-type]
    if format is None:
        claims = {name: kind.claim(listing) for name, kind in FORMATS.items()}
        format = _choose(listing, {name: claim for name, claim in claims.items() if claim.files})
    if format not in FORMATS:
        raise DsourceError(f"There is no format {format!r}. Choose among: {', '.join(FORMATS)}.")
    _check_options(listing, FORMATS[format].source, options)
    return FORMATS[format].source(listing, **options)


def _choose(listing: Listing, claims: dict[str, Claim]) -> str:
    if not claims:
        raise _no_data_error(listing)
    heaviest = max(claim.weight for claim in claims.values())
    files = {name: set(claim.files) for name, claim in claims.items() if claim.weight == heaviest}
    rivals: list[str] = []
    for name in sorted(files, key=lambda name: -len(files[name])):
        if not any(files[name] <= files[other] for other in rivals):
            rivals.append(name)
    if len(rivals) > 1:
        readings = [f"--set format={name} for {names.listed(claims[name].files, 2)}" for name in rivals]
        raise DsourceError(f"{listing} holds data in more than one format. Choose with {', or '.join(readings)}.")
    return rivals[0]


def _no_data_error(listing: Listing) -> DsourceError:
    for advice, suffixes in _ADVICE.items():
        for file in listing.ending_in(suffixes)[:1]:
            return DsourceError(f"Found no data in {listing} that dsource reads: it cannot open {file}. {advice}")
    return DsourceError(
        f"Found no data in {listing}. dsource reads tables, NumPy, HDF5, IDX and TFRecord files, and folders of "
        "pictures, text files or sounds. For such a file with an unusual name, give it as the path with "
        "--set format=table, say. For anything else, give a function that returns a Dataset, as file.py:NAME."
    )


def _check_options(listing: Listing, source: Callable[..., IndexedSource], options: dict[str, object]) -> None:
    known = list(inspect.signature(getattr(source, "func", source).__init__).parameters)[2:]
    for key in options:
        if key not in known:
            raise DsourceError(f"{listing} has no argument {key!r}. It takes: {', '.join(known)}, format.")
