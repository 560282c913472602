"""HDF5 files."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsource.errors import DsourceError
from dsource.sources.array_files import ArrayFileSource, Member, claim_of, data_files
from dsource.sources.listing import STRAY, Claim, Listing

_SUFFIXES = ("h5", "hdf5", "hdf", "he5")
# A shuffled batch touches many chunks, and one that has left the cache is unpacked again.
_CACHE_BYTES = 2**26
_KERAS_GROUPS = {"model_weights", "optimizer_weights", "layers", "vars"}


class Hdf5Source(ArrayFileSource):
    """HDF5 files, with or without groups such as `train` and `test`. The names and the options are NpzSource's."""

    _format = "HDF5 arrays"

    def _members(self, listing: Listing) -> list[Member]:
        members = [member for file in data_files(listing, _SUFFIXES) for member in _members_of(listing, file)]
        # A file that another links to is read through that link, and not a second time.
        held_in = [Path(member.open().file.filename).resolve() for member in members]
        linked = {
            real for real, one in zip(held_in, members, strict=True) if real != (listing.root / one.file).resolve()
        }
        return [member for member in members if (listing.root / member.file).resolve() not in linked]


def _members_of(listing: Listing, file: str) -> list[Member]:
    import h5py

    path = listing.root / file
    try:
        opened = h5py.File(path, "r", rdcc_nbytes=_CACHE_BYTES)
        members = list(_arrays_in(opened, file, "", []))
    except (OSError, RuntimeError) as error:
        raise DsourceError(f"{path} is truncated, corrupt or no HDF5 file ({error}). Save it again.") from None
    if _KERAS_GROUPS.intersection(opened) or "layer_names" in opened.attrs:
        raise DsourceError(f"{path} holds a model's weights, and no data. Leave it out with --set exclude={file}.")
    if any("pandas_type" in opened[name].attrs for name in opened if opened.get(name) is not None):
        raise DsourceError(f"{path} is a pandas store, which may hold pickles. Save the table with to_parquet.")
    return members


def _arrays_in(group: Any, file: str, prefix: str, above: list[Any]) -> Iterator[Member]:
    """Yield a group's arrays under every name that they have. HDF5's own walk passes over links."""
    for name in group:
        item = group.get(name)
        if item is None:
            link = group.get(name, getlink=True)
            raise DsourceError(
                f"{prefix}{name} in {file} is a link to {getattr(link, 'filename', link.path)}, which is missing. Put "
                "it back, or remove the link."
            )
        if hasattr(item, "keys") and item not in [*above, group]:
            yield from _arrays_in(item, file, f"{prefix}{name}/", [*above, group])
        elif getattr(item, "shape", None) is not None:
            yield Member(file, prefix + name, item.shape, item.dtype, functools.partial(group.get, name), True)


def claim(listing: Listing) -> Claim:
    if not listing.ending_in(_SUFFIXES):
        return Claim([], STRAY)
    return claim_of(listing, data_files(listing, _SUFFIXES), _members_of)
