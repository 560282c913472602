"""WAV files in a folder for each class, or with a table of their labels."""

import collections
import math
import struct
import warnings
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.folders.files_source import FilesSource
from dsource.sources.folders.label_tables import Labeling, claim_with_tables, find_examples
from dsource.sources.listing import Claim, Format, Listing, Paths, list_files
from dsource.sources.summary import Summary
from dsource.spec import Spec

MAX_SAMPLES = 2**24
_DEFAULT_MOST_SECONDS = 30
_SUFFIXES = ("wav", "wave")


class WavFolderSource(FilesSource):
    """WAV files, laid out as for ImageFolderSource. An example is one channel of float32 samples in [-1, 1].

    Args:
        sample_rate: By default the commonest among the training files. Files at other rates are resampled.
        seconds: The length to which each is cut, or padded with silence. By default that of the longest training
            file, up to 30.
    """

    _prefers_dataset = False

    def __init__(
        self,
        path: Paths,
        *,
        sample_rate: int | None = None,
        seconds: float | None = None,
        class_names: Sequence[str] | None = None,
        class_level: int | None = None,
        label_key: str | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        one_hot: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, self._summary = list_files(path), Summary("WAV files")
        if not listing.ending_in(_SUFFIXES):
            raise DsourceError(f"Found no data in {listing}: it holds no WAV files. Check the path.")
        if not (isinstance(sample_rate or 1, int) and isinstance(seconds or 1, int | float)):
            raise DsourceError(f"sample_rate and seconds must be numbers, not {sample_rate!r} and {seconds!r}.")
        labeling = Labeling(class_names, class_level, label_key, task, encoding)
        examples = find_examples(listing, listing.ending_in(_SUFFIXES), self._summary, labeling)
        rates, durations = {}, {}
        files = [file for found in examples.files.values() for file in found]
        for file in tqdm(files, "Reading sounds", delay=1, leave=False, disable=None):
            rates[file], samples = _read_wav(listing.path_of(file))
            durations[file] = len(samples) / rates[file]
        training = next(iter(examples.files.values()))
        self.sample_rate = sample_rate or collections.Counter(map(rates.__getitem__, training)).most_common(1)[0][0]
        kept_seconds = seconds or min(_DEFAULT_MOST_SECONDS, max(map(durations.__getitem__, training)))
        length = kept_seconds * self.sample_rate
        if not 1 <= length <= MAX_SAMPLES or self.sample_rate < 1:
            raise DsourceError(f"An example must have 1 to {MAX_SAMPLES:,} samples, not {length:,.0f}. Set seconds.")
        self._length = round(length)
        self._options_from_data = []
        if not sample_rate:
            self._options_from_data.append("sample_rate")
        if not seconds:
            self._options_from_data.append("seconds")
        cut = [file for file in files if round(durations[file] * self.sample_rate) > self._length]
        if cut and seconds is None:
            self._summary.leave_out(f"what follows {kept_seconds:.3g} s in {names.listed(cut, 3)} (set seconds)")
        self._summary.features = f"{self._length:,} samples at {self.sample_rate:,} Hz"
        features = Spec((self._length,), "float32", value_range=(-1, 1))
        super().__init__(listing, examples, features, one_hot=one_hot, shuffle=shuffle, seed=seed)

    def _read(self, split: str, rows: np.ndarray) -> Element:
        sounds = np.zeros((len(rows), self._length), np.float32)
        for sound, row in zip(sounds, rows, strict=True):
            samples = _as_floats(*_read_wav(self._paths[split][row]), self.sample_rate)[: self._length]
            sound[: len(samples)] = samples
        return self._with_labels(sounds, split, rows)


def _read_wav(path: str) -> tuple[int, np.ndarray]:
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Chunk .* not understood")  # Recorders add notes of their own.
            warnings.filterwarnings("error", "Reached EOF prematurely")
            rate, samples = wavfile.read(path)
        if rate < 1:
            raise ValueError("its sample rate is 0")
    except (ValueError, OSError, EOFError, struct.error, UnboundLocalError, wavfile.WavFileWarning) as error:
        raise DsourceError(f"{path} is broken, or is no plain WAV file ({error}). Repair it, or set exclude.") from None
    return rate, samples


def _as_floats(rate: int, samples: np.ndarray, wanted_rate: int) -> np.ndarray:
    values: np.ndarray = samples.astype(np.float32)
    if samples.dtype.kind == "u":
        values = values / 128 - 1
    elif samples.dtype.kind == "i":
        values /= -float(np.iinfo(samples.dtype).min)
    if values.ndim == 2:
        values = values.mean(axis=1)
    if rate != wanted_rate and len(values):
        from scipy.signal import resample_poly

        common = math.gcd(rate, wanted_rate)
        values = resample_poly(values, wanted_rate // common, rate // common)
    return np.clip(values, -1, 1)


def _claim(listing: Listing) -> Claim:
    return claim_with_tables(listing, listing.ending_in(_SUFFIXES))


FORMAT = Format("sounds", _claim, WavFolderSource)
