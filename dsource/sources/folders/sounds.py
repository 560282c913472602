"""Sound files in a folder for each class, or with a table of their labels. libsndfile decodes them."""

import collections
import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from dsource.errors import DsourceError
from dsource.nest import Element
from dsource.sources import names
from dsource.sources.folders.label_tables import claim_with_tables, find_examples
from dsource.sources.indexed import RowSource
from dsource.sources.labels import Labeling
from dsource.sources.listing import Claim, Listing, Paths, list_files
from dsource.sources.summary import Summary
from dsource.spec import Spec

MAX_SAMPLES = 2**24
_DEFAULT_MOST_SECONDS = 30
_SUFFIXES = ("wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "au")
# A recorder that streams cannot know the length, and writes one of about 2 or 4 GiB.
_UNKNOWN_BYTES = 0x7FFF0000


class SoundFolderSource(RowSource):
    """WAV, FLAC, MP3 or OGG files, laid out as for ImageFolderSource. An example is float32 samples in [-1, 1].

    Args:
        sample_rate: By default the commonest among the training files. Files at other rates are resampled.
        seconds: The length to which each is cut, or padded with silence. By default that of the longest training
            file, up to 30.
    """

    _missing_hint = "The modes read the folders train, val and test, each with one folder per class."

    def __init__(
        self,
        path: Paths,
        *,
        sample_rate: int | None = None,
        seconds: float | None = None,
        class_names: Sequence[str] | None = None,
        class_level: int | None = None,
        label_key: str | Sequence[str] | None = None,
        task: str | None = None,
        encoding: str = "utf-8",
        one_hot: bool = False,
        exclude: str | Sequence[str] = (),
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        listing, summary = list_files(path, exclude), Summary()
        files = listing.ending_in(_SUFFIXES)
        if not files:
            raise DsourceError(f"Found no data in {listing}: it holds no WAV, FLAC, MP3 or OGG files. Check the path.")
        if not (isinstance(sample_rate or 1, int) and isinstance(seconds or 1, int | float)):
            raise DsourceError(f"sample_rate and seconds must be numbers, not {sample_rate!r} and {seconds!r}.")
        examples = find_examples(listing, files, Labeling(label_key, task, class_names), class_level, encoding, summary)
        self._paths = list(map(listing.path_of, examples.files))
        rates, durations = np.zeros(len(self._paths), int), np.zeros(len(self._paths))
        for row in tqdm(examples.sample(len(files)), "Checking sounds", delay=1, leave=False, disable=None):
            with _opened(self._paths[row]) as sound:
                rates[row], durations[row] = sound.samplerate, sound.frames / sound.samplerate

        training = next(iter(examples.rows.values()))
        summary.chose_unless_given(sample_rate=sample_rate or None, seconds=seconds or None)
        self.sample_rate = sample_rate or collections.Counter(rates[training].tolist()).most_common(1)[0][0]
        kept_seconds = seconds or min(_DEFAULT_MOST_SECONDS, float(durations[training].max()))
        length = kept_seconds * self.sample_rate
        if not 1 <= length <= MAX_SAMPLES or self.sample_rate < 1:
            raise DsourceError(f"An example must have 1 to {MAX_SAMPLES:,} samples, not {length:,.0f}. Set seconds.")
        self._length = round(length)
        cut = [examples.files[row] for row in np.flatnonzero(np.round(durations * self.sample_rate) > self._length)]
        if cut and seconds is None:
            summary.leave_out(f"what follows {kept_seconds:.3g} s in {names.listed(cut, 3)} (set seconds)")
        layout = examples.layout("sounds", f"{self._length:,} samples at {self.sample_rate:,} Hz")
        super().__init__(
            layout.completed(summary, listing),
            Spec((self._length,), "float32", value_range=(-1, 1)),
            examples.rows,
            examples.labels,
            self._paths.__getitem__,
            one_hot=one_hot,
            shuffle=shuffle,
            seed=seed,
        )

    def _read_features(self, rows: np.ndarray) -> Element:
        sounds = np.zeros((len(rows), self._length), np.float32)
        for padded, row in zip(sounds, rows, strict=True):
            with _opened(self._paths[row]) as sound:
                rate = sound.samplerate
                frames = min(sound.frames, math.ceil((self._length / self.sample_rate + 1) * rate))
                samples = sound.read(frames, "float32", always_2d=True).mean(axis=1)
            samples = _resampled(samples, rate, self.sample_rate)[: self._length]
            padded[: len(samples)] = np.clip(samples, -1, 1)
        return sounds


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as sound:
            sizes = re.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_BYTES:
                raise OSError("it ends early")
            yield sound
    except (soundfile.SoundFileError, OSError) as error:
        cause = getattr(error, "error_string", error)
        raise DsourceError(f"{path} is broken, or is no sound file ({cause}). Repair it, or set exclude.") from None


def _resampled(samples: np.ndarray, rate: int, wanted_rate: int) -> np.ndarray:
    if rate == wanted_rate or not len(samples):
        return samples
    from scipy.signal import resample_poly

    common = math.gcd(rate, wanted_rate)
    return resample_poly(samples, wanted_rate // common, rate // common)


def claim(listing: Listing) -> Claim:
    return claim_with_tables(listing, listing.ending_in(_SUFFIXES))
