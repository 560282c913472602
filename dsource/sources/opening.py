"""`from_path`: the one opener, which lists what is there and gives it to the format that it looks like."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

from dsource import elements
from dsource.errors import DsourceError
from dsource.sources import hdf5, idx, names, npz, tfds, tfrecord
from dsource.sources.folders import masks, pictures, sounds, texts
from dsource.sources.indexed import IndexedSource
from dsource.sources.listing import (
    LABELED,
    POSSIBLE,
    Claim,
    Format,
    Listing,
    Paths,
    folder_of,
    is_aside_file,
    is_code,
    list_files,
    suffix_of,
)
from dsource.sources.summary import grouped_by_suffix
from dsource.sources.tables import source as tables

# Of two that claim the same files, the first reads them.
FORMATS = {
    module.FORMAT.name: module.FORMAT
    for module in (tfds, idx, tfrecord, npz, hdf5, masks, pictures, sounds, tables, texts)
}
_MANY_FILES = 10
_LABEL_ENDINGS = ("label", "labels", "annotations", "annos")
_ADVICE = {
    "Unpack the archive, and give the folder.": ("zip", "tar", "tgz", "7z", "rar"),
    "Save the sheet as CSV.": ("xlsx", "xls", "xlsm", "ods", "numbers"),
    "Pickles could run code and are never loaded. Save the data as .npz or Parquet.": ("pkl", "pickle", "p", "pt"),
    "Save the records as JSON Lines (.jsonl), CSV or Parquet.": ("json",),
    "Convert the sound to WAV.": ("mp3", "flac", "ogg", "m4a"),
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
    listing = dataclasses.replace(list_files(path, exclude), is_strict=True)
    if format is None:
        listing = pictures.with_pictures_named_by_table(listing, exclude)
        claims = {name: kind.claim(listing) for name, kind in FORMATS.items()}
        chosen = _choose(listing, {name: claim for name, claim in claims.items() if claim.files})
    elif format in FORMATS:
        claims, chosen = {}, FORMATS[format]
    else:
        raise DsourceError(f"There is no format {format!r}. Choose among: {', '.join(FORMATS)}.")
    _check_options(listing, chosen.source, options)
    source = chosen.source(listing, **options)
    _account_for_the_rest(listing, claims, chosen, source)
    return source


def _choose(listing: Listing, claims: dict[str, Claim]) -> Format:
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
    return FORMATS[rivals[0]]


def _no_data_error(listing: Listing) -> DsourceError:
    for advice, suffixes in _ADVICE.items():
        for file in listing.ending_in(suffixes)[:1]:
            return DsourceError(f"Found no data in {listing} that dsource reads: it cannot open {file}. {advice}")
    return DsourceError(
        f"Found no data in {listing}. dsource reads tables, NumPy, HDF5, IDX and TFRecord files, and folders of "
        "pictures, text files or WAV files. For such a file with an unusual name, give it as the path with "
        "--set format=table, say. For anything else, give a function that returns a Dataset, as file.py:NAME."
    )


def _check_options(listing: Listing, source: Callable[..., IndexedSource], options: dict[str, object]) -> None:
    known = list(inspect.signature(source).parameters)[1:]
    for key in options:
        if key not in known:
            raise DsourceError(f"{listing} has no argument {key!r}. It takes: {', '.join(known)}, format, exclude.")


def _account_for_the_rest(listing: Listing, claims: dict[str, Claim], chosen: Format, source: IndexedSource) -> None:
    """Name the files that the source did not read. Those that could be examples or their labels get a warning too."""
    summary = source._summary
    unread = [file for file in listing.files if file not in summary.files]
    data = {file for file in unread if _could_supply(file, source)}
    for claim in claims.values():
        if claim.weight == LABELED or (claim.weight == POSSIBLE and len(claim.files) >= _MANY_FILES):
            data.update(claim.files)
    if chosen.name in claims:  # It has warned of those that it needed.
        data.difference_update(claims[chosen.name].files)
    data_folders = set(map(folder_of, summary.files)) - {""}
    for group in grouped_by_suffix(unread):
        among_data = (file for file in group if folder_of(file) in data_folders and not is_aside_file(file))
        could_be_data = any(suffix_of(file) not in ("txt", "md", "json", "xml") for file in among_data)
        outnumbers_data = len(group) >= max(_MANY_FILES, 2 * sum(source._lengths.values()))
        summary.leave_out_files(group, warn=could_be_data or outnumbers_data or not data.isdisjoint(group))
    summary.leave_out_files(listing.excluded, "excluded", warn=False)
    if listing.litter:
        summary.leave_out(names.counted(listing.litter, "hidden or system file"), warn=False)


def _could_supply(file: str, source: IndexedSource) -> bool:
    """Return whether a file's name promises what the source lacks: examples to evaluate on, or labels."""
    if is_aside_file(file) or is_code(file):
        return False
    words = [word.lower() for word in names.words_in(file)]
    is_held_out = any(names.split_named(word) in ("val", "test") for word in words)
    if is_held_out and set(source._lengths) == {"train"}:
        return True
    return elements.unpack(source.example_spec)[1] is None and any(word.endswith(_LABEL_ENDINGS) for word in words)
