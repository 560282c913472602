"""HDF5 files."""

import functools

from dsource.errors import DsourceError
from dsource.sources.array_files import ArrayFileSource, Member, claim_of, data_files
from dsource.sources.listing import STRAY, Claim, Format, Listing

_SUFFIXES = ("h5", "hdf5", "hdf", "he5")
# A shuffled batch touches many chunks, and one that has left the cache is unpacked again.
_CACHE_BYTES = 2**26
_KERAS_GROUPS = {"model_weights", "optimizer_weights", "layers", "vars"}


class Hdf5Source(ArrayFileSource):
    """HDF5 files, with or without groups such as `train` and `test`. The names and the options are NpzSource's."""

    _format = "HDF5 arrays"

    def _members(self, listing: Listing) -> list[Member]:
        return [member for file in data_files(listing, _SUFFIXES) for member in _members_of(listing, file)]


def _members_of(listing: Listing, file: str) -> list[Member]:
    import h5py

    path, members = listing.root / file, []

    def add(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            members.append(Member(file, name, item.shape, item.dtype, functools.partial(opened.get, name), True))

    try:
        opened = h5py.File(path, "r", rdcc_nbytes=_CACHE_BYTES)
        opened.visititems(add)
    except (OSError, RuntimeError) as error:
        raise DsourceError(f"{path} is truncated, corrupt or no HDF5 file ({error}). Save it again.") from None
    if _KERAS_GROUPS.intersection(opened) or "layer_names" in opened.attrs:
        raise DsourceError(f"{path} holds a model's weights, and no data. Leave it out with --set exclude={file}.")
    if any("pandas_type" in opened[name].attrs for name in opened if opened.get(name) is not None):
        raise DsourceError(f"{path} is a pandas store, which may hold pickles. Save the table with to_parquet.")
    return members


def _claim(listing: Listing) -> Claim:
    if not listing.ending_in(_SUFFIXES):
        return Claim([], STRAY)
    return claim_of(listing, data_files(listing, _SUFFIXES), _members_of)


FORMAT = Format("hdf5", _claim, Hdf5Source)
