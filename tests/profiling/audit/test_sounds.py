"""Sound files of two rates, with and without something that resamples them."""

import re
import wave

import keras
import numpy as np
import pytest
from scipy import signal
from scipy.io import wavfile

from dsource.profiling import check


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        samples = rng.normal(0, 3000, 1200).astype("int16")
        wavfile.write(tmp_path / str(index % 2) / f"{index}.wav", 8000 if index % 3 else 16_000, samples)
    return sorted(tmp_path.glob("*/*.wav"))


def dropped(path):
    _, samples = wavfile.read(path)
    return samples


def with_rate(path):
    rate, samples = wavfile.read(path)
    return samples, rate


def handed_on(path):
    return with_rate(path)[0]


def by_frames(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(1200), "int16")


def resampled(path):
    samples, rate = with_rate(path)
    return signal.resample_poly(samples / 1.0, 8000, rate)


class Spectra(keras.utils.PyDataset):
    def __init__(self, files, read):
        super().__init__()
        self.files, self.read = files, read

    def __len__(self):
        return len(self.files) // 4

    def __getitem__(self, index):
        return np.stack([np.abs(np.fft.rfft(self.read(file), 100)) for file in self.files[4 * index : 4 * index + 4]])


def audit(data):
    return check(data, duration=3600, ignore=["frozen-order", "frozen-batches"])


@pytest.mark.parametrize("read", [dropped, handed_on, by_frames])
def test_rates_that_nothing_heeds_are_found(files, read):
    (finding,) = audit(Spectra(files, read)).findings
    assert (finding.code, "read" in finding.source) == ("mixed-sample-rates", True)
    assert re.search(r"6\d% at 8,000 Hz, about 3\d% at 16,000 Hz", finding.message)


def test_resampled_files_and_those_of_one_rate_pass(files):
    assert "mixed-sample-rates" in audit(Spectra(files, resampled)).passed
    assert "mixed-sample-rates" in audit(Spectra([file for file in files if int(file.stem) % 3], dropped)).passed


def test_sounds_that_are_loaded_beforehand_count(files):
    (finding,) = audit(lambda: np.stack([dropped(file) for file in files]) / 3000).findings
    assert finding.source == "_, samples = wavfile.read(path)"


def test_a_graph_that_drops_the_rate_is_found(files):
    def build():
        return keras.utils.audio_dataset_from_directory(files[0].parents[1], output_sequence_length=100, verbose=False)

    (finding,) = audit(build).findings
    assert (finding.code, "audio_dataset_from_directory" in finding.source) == ("mixed-sample-rates", True)
